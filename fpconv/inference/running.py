"""Running a module in a format, and leaving it as it was."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fpconv.inference.arithmetic import Arithmetic, Observer
from fpconv.inference.lazy import is_wide_float, lazy, read_all
from fpconv.inference.samples.sample import Sample

Outputs = dict[str, Tensor]


@contextmanager
def in_format(
    module: nn.Module, dtype: torch.dtype | None, observer: Observer | None = None
) -> Iterator[set[str]]:
    """Within this the module is as after `.to("cpu", dtype).eval()`, with a fixed seed.

    With no `dtype`, each tensor keeps its type. The set that is yielded holds the names of the
    parameters that have not been read yet.
    """
    unused: set[str] = set()
    swapped: dict[int, Tensor] = {}

    def parameter(name: str, value: Tensor) -> Tensor:
        if not is_wide_float(value.dtype):
            return value.detach().cpu()
        unused.add(name)
        return lazy(value, dtype or value.dtype, partial(unused.discard, name))

    def buffer(name: str, value: Tensor) -> Tensor:
        wanted = dtype if is_wide_float(value.dtype) else None
        copy: Tensor = read_all(value).to("cpu", wanted, copy=True)
        return copy

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for prefix, part in module.named_modules():
            # A forward pass may cache things in the format of that pass, or add hooks.
            for held in (vars(part), *vars(part).values()):
                if type(held) in (dict, OrderedDict):
                    stack.callback(_restore, held, held.copy())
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
            stack.callback(setattr, part, "training", part.training)
            part.training = False
        # The fused transformer layer would hide its parts, and has no quick 16-bit kernel.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        stack.enter_context(Arithmetic(observer))
        yield unused


def _restore(held: dict[Any, Any], before: dict[Any, Any]) -> None:
    held.clear()
    held.update(before)


def call(module: nn.Module, sample: Sample, dtype: torch.dtype | None) -> Outputs:
    """One forward pass, inside `in_format`. Float inputs take the model's type."""
    floats = (p.dtype for p in module.parameters() if is_wide_float(p.dtype))
    args, kwargs = sample.in_format(dtype or next(floats, torch.float32))
    result = sample.forward(module, *args, **kwargs)
    return {name: _as_output(value) for name, value in _values_in(result, "", set())}


def _as_output(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.array(value))
    output: Tensor = read_all(value)
    return output if output.layout == torch.strided else output.to_dense()


def run(module: nn.Module, sample: Sample, dtype: torch.dtype | None) -> Outputs:
    with in_format(module, dtype):
        return call(module, sample, dtype)


def tensors_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    return (pair for pair in _values_in(value, "", set()) if isinstance(pair[1], Tensor))


def _values_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and floats of a result, however they are nested, each with its path."""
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
    """Code, or a cache, which only its own model reads."""
    is_code = isinstance(value, nn.Module | type | ModuleType)
    return is_code or type(value).__name__.endswith("Cache")
