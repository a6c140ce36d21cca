"""Running a torch module in a format, and leaving it as it was."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpconv.core.errors import first_line
from fpconv.core.formats import Format
from fpconv.inference.evaluator import Outputs, RunError
from fpconv.inference.torch.arithmetic import Arithmetic, OperatorHook
from fpconv.inference.torch.lazy import is_wide_float, lazy, read_all
from fpconv.inference.torch.samples.sample import Sample


@dataclass
class TorchEvaluator:
    """The `Evaluator` of a module, with every tensor in `dtype`, or in its own if that is None."""

    module: nn.Module
    dtype: torch.dtype | None = None
    hook: OperatorHook | None = None
    used: set[str] = field(default_factory=set)  # the parameters that its runs have read

    @property
    def main_dtype(self) -> torch.dtype:
        """The type of most of its weights, which float inputs take too."""
        sizes: Counter[torch.dtype] = Counter()
        for value in self.module.parameters():
            if is_wide_float(value.dtype):
                sizes[value.dtype] += value.numel()
        return self.dtype or max(sizes, key=sizes.__getitem__, default=torch.float32)

    def run(self, samples: Sequence[Sample]) -> list[Outputs]:
        return [self._run(sample) for sample in samples]

    def _run(self, sample: Sample) -> Outputs:
        args, kwargs = sample.in_format(self.main_dtype)
        with in_format(self.module, self.dtype, self.hook, self.used.add):
            try:
                result = sample.forward(self.module, *args, **kwargs)
            except MemoryError:
                raise
            except Exception as error:  # a model's code may raise anything
                raise RunError(first_line(error)) from error
            return {name: _as_output(value) for name, value in _values_in(result, "", set())}


def torch_dtype(fmt: Format | None) -> torch.dtype | None:
    return getattr(torch, fmt.name) if fmt else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def in_format(
    module: nn.Module,
    dtype: torch.dtype | None,
    hook: OperatorHook | None = None,
    on_use: Callable[[str], None] = lambda name: None,
) -> Iterator[None]:
    """Make the module as after `.to("cpu", dtype).eval()`, with a fixed seed, and then undo that.

    With no `dtype`, each tensor keeps its type. `on_use` is told each parameter that is read.
    """
    swapped: dict[int, Tensor] = {}

    def parameter(name: str, value: Tensor) -> Tensor:
        if not is_wide_float(value.dtype):
            return value.detach().cpu()
        return lazy(value, dtype or value.dtype, partial(on_use, name))

    def buffer(name: str, value: Tensor) -> Tensor:
        wanted = dtype if is_wide_float(value.dtype) else None
        copy: Tensor = read_all(value).to("cpu", wanted, copy=True)
        return copy

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_restoring(module))
        for prefix, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                # An offloading library's tables would copy the stand-ins over the weights.
                # Not by setattr, which a compiled module passes on to the one that it wraps.
                vars(part).update(_parameters=dict(part._parameters), _buffers=dict(part._buffers))
            for table, swap in ((part._parameters, parameter), (part._buffers, buffer)):
                for name, value in list(table.items()):
                    if value is not None:
                        if id(value) not in swapped:
                            swapped[id(value)] = swap(f"{prefix}.{name}".lstrip("."), value)
                        stack.callback(table.__setitem__, name, value)
                        table[name] = swapped[id(value)]
            if part.training:
                stack.callback(setattr, part, "training", True)
                part.training = False
        # The fused transformer layer would hide its parts, and has no quick 16-bit kernel.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        stack.enter_context(Arithmetic(hook, module))
        yield


@contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    """Undo what a pass does to attributes: it may cache things in its format, or add hooks."""
    held = (each for part in module.modules() for each in (vars(part), *vars(part).values()))
    tables = [each for each in held if type(each) in (dict, OrderedDict)]
    before = [table.copy() if table else () for table in tables]
    try:
        yield
    finally:
        for table, items in zip(tables, before, strict=True):
            table.clear()
            table.update(items)


@contextmanager
def follow_modules(
    module: nn.Module, enter: Callable[..., None], leave: Callable[..., None], **settings: bool
) -> Iterator[None]:
    """Call `enter(name, part, args)` and `leave(part, args, result)` round each submodule."""
    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(part.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(part.register_forward_hook(leave, **settings))
        yield


def _as_output(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.array(value))
    output: Tensor = read_all(value)
    return output if output.layout == torch.strided else output.to_dense()


def tensors_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    return (pair for pair in _values_in(value, "", set()) if isinstance(pair[1], Tensor))


def _values_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """List the tensors, arrays and floats of a result, however nested, each with its path."""
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    if is_array or isinstance(value, Tensor | float):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _values_in(item, f"{name}.{key}" if name else str(key), seen)
    elif is_dataclass(value):
        yield from _values_in({f.name: getattr(value, f.name) for f in fields(value)}, name, seen)
    elif hasattr(value, "_asdict"):
        yield from _values_in(value._asdict(), name, seen)
    elif isinstance(value, list | tuple):
        yield from _values_in(dict(enumerate(value)), name or "output", seen)
    elif not (is_no_output(value) or id(value) in seen):  # such as a distribution
        seen.add(id(value))
        held = _values_in(getattr(value, "__dict__", {}), name, seen)
        yield from (pair for pair in held if not isinstance(pair[1], float))  # those are settings


def is_no_output(value: Any) -> bool:
    """Say whether this is code, or a cache, which only its own model reads."""
    is_code = isinstance(value, nn.Module | type | ModuleType)
    return is_code or type(value).__name__.endswith("Cache")
