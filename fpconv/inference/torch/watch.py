"""A forward pass under watch: each module's peak, a sketch of its output, and overflows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fpconv.inference.evaluator import Outputs, RunError
from fpconv.inference.torch.arithmetic import ATTENTION, HALVES, MASKED, PRODUCTS
from fpconv.inference.torch.evaluator import TorchEvaluator, follow_modules, tensors_in
from fpconv.inference.torch.lazy import LazyWeight, is_wide_float, read_all
from fpconv.inference.torch.samples.sample import Sample

WHOLE_MODEL = "(the model)"
_SCORES = 1 << 20  # attention scores measured at once
_SKETCH = 1024  # values kept of a module's output


@dataclass
class Seen:
    """What a run showed of one module."""

    kind: str  # its class
    peak: float = 0.0  # the largest magnitude in its output
    product_peak: float = 0.0  # and in the matrix products inside it
    has_narrow_product: bool = False  # one of those was in 16 bits
    is_mask: bool = False
    sketch: Tensor | None = None  # its output at some fixed places
    shape: tuple[int, ...] = ()


@dataclass
class Run:
    """What a forward pass showed. It holds nothing of the model, whose memory the next may need."""

    kind: str  # the model's class
    format: torch.dtype
    kept_wide: list[str]  # the parameters that were wider than `format`
    size: int  # the values in all parameters
    outputs: Outputs = field(default_factory=dict)
    modules: dict[str, Seen] = field(default_factory=dict)  # in the order in which they finish
    # By module: its class, and the first operator that made an infinity or a NaN of finite values.
    overflows: dict[str, tuple[str, str]] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)  # the sizes of parameters never read
    scores_peak: float = 0.0  # in fused attention, if that is past the range of `format`
    crash: str | None = None
    crashed_in: str = WHOLE_MODEL


def watch(
    module: nn.Module,
    sample: Sample,
    dtype: torch.dtype | None,
    earlier: Run | None = None,
    *,
    closely: bool = True,
    unfused: bool = False,
) -> Run:
    """Run a module in `dtype`, or as it is if that is None. What it raises is in the result.

    The findings are added to `earlier`, if that is given. Unless `closely`, they are only the
    outputs and the weights that were used. With `unfused`, attention scores that only a fused
    kernel can hold overflow, as they do where there is none.
    """
    evaluator = TorchEvaluator(module, dtype)
    run = earlier or _start_run(evaluator)
    watcher = _Watcher(run, module, unfused)
    with ExitStack() as stack:
        if closely:
            evaluator.hook = watcher.observe
            stack.enter_context(follow_modules(module, watcher.enter, watcher.leave))
        try:
            (run.outputs,) = evaluator.run([sample])
            if watcher.needs_eager_run:
                stack.enter_context(_eager_attention(module))
                (run.outputs,) = evaluator.run([sample])
        except RunError as error:
            run.crash, run.crashed_in = str(error), watcher.open[-1][0]
    run.unused = {name: size for name, size in run.unused.items() if name not in evaluator.used}
    return run


def _start_run(evaluator: TorchEvaluator) -> Run:
    main, named = evaluator.main_dtype, evaluator.module.named_parameters()
    parameters = {name: value for name, value in named if is_wide_float(value.dtype)}
    types = {name: evaluator.dtype or value.dtype for name, value in parameters.items()}
    sizes = {name: value.numel() for name, value in parameters.items()}
    wide = [name for name in parameters if types[name].itemsize > main.itemsize]
    kind = type(evaluator.module).__name__
    return Run(kind, main, wide, sum(sizes.values()), unused=sizes)


@contextmanager
def _eager_attention(module: Any) -> Iterator[None]:
    """Have a transformers model spell its attention out, as it does where none is fused."""
    config = module.config
    parts = {"": config, **{name: getattr(config, name) for name in config.sub_configs}}
    before = {name: part._attn_implementation for name, part in parts.items() if part}
    module.set_attn_implementation("eager")
    try:
        yield
    finally:
        module.set_attn_implementation(before)


class _Watcher:
    def __init__(self, run: Run, module: nn.Module, unfused: bool) -> None:
        self.run, self._unfused = run, unfused
        self._has_eager_attention = hasattr(module, "set_attn_implementation")
        # Anything small that outlives its place in a pass stops the heap from reusing the large
        # activations around it, and memory would then grow with the layers.
        unseen = sum(1 for _ in module.modules()) - len(run.modules)
        self._blanks = list(torch.empty(max(unseen, 0), _SKETCH))
        self.needs_eager_run = False
        self.open = [(WHOLE_MODEL, Seen(run.kind))]

    def enter(self, name: str, module: nn.Module, args: Any) -> None:
        name = name or WHOLE_MODEL
        self.open.append((name, self.run.modules.get(name) or Seen(type(module).__name__)))

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        name, seen = self.open.pop()
        self.run.modules.setdefault(name, seen)
        floats = (x for _, x in tensors_in(result) if _is_measurable(x))
        if (output := next(floats, None)) is None:
            return
        with _disable_current_modes():
            output = read_all(output)
            low, high = _extremes(output)
            seen.is_mask |= output.dtype not in HALVES and low < -MASKED
            seen.peak = max(seen.peak, _peak(low, high))
            if seen.sketch is None:
                taken = output.take(_places(output.numel()))
                fits = taken.shape == (_SKETCH,) and taken.dtype.itemsize <= 4 and self._blanks
                seen.sketch = self._blanks.pop().copy_(taken) if fits else taken
                seen.shape = tuple(output.shape)

    def observe(self, func: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        name, seen = self.open[-1]
        if func.overloadpacket is ATTENTION:
            return self._observe_attention(name, seen, args, compute)
        is_product = func.overloadpacket in PRODUCTS
        is_watched = self.run.format in HALVES and name not in self.run.overflows
        is_in_place = func._schema.is_mutable
        was_sound = is_watched and is_in_place and _are_sound(args)
        result = compute()
        output = result[0] if isinstance(result, tuple) and result else result
        if not _is_measurable(output) or "empty" in func.__name__:
            return result
        is_narrow = output.dtype in HALVES
        if is_product or (is_watched and is_narrow):
            peak = _peak(*_extremes(output))
            if is_product and (peak < MASKED or _are_sound(args)):  # some add a mask as a bias
                seen.product_peak = max(seen.product_peak, peak)
                seen.has_narrow_product |= is_narrow
            is_broken = is_watched and is_narrow and peak == inf
            if is_broken and (was_sound if is_in_place else _are_sound(args)):
                self.run.overflows[name] = seen.kind, func.overloadpacket.__name__.strip("_")
        return result

    def _observe_attention(
        self, name: str, seen: Seen, args: tuple[Any, ...], compute: Callable[[], Any]
    ) -> Any:
        """Measure the scores that a fused kernel holds in float32, and other runtimes do not.

        Unfused, the model's own code decides if they overflow, as it may scale or widen first.
        Where it has none, they overflow here if they do so even when scaled.
        """
        result, (queries, keys) = compute(), read_all(args[:2])
        if self.run.format == torch.bfloat16 or not queries.numel() or not keys.numel():
            return result
        scale = 1 if self._has_eager_attention else queries.shape[-1] ** -0.5
        peak = scale * _peak_of_scores(queries, keys)
        seen.product_peak = max(seen.product_peak, peak)
        seen.has_narrow_product |= queries.dtype in HALVES
        if not torch.finfo(queries.dtype).max < peak < inf:
            return result
        self.run.scores_peak = max(self.run.scores_peak, peak)
        if self._has_eager_attention or not self._unfused:
            self.needs_eager_run = self._unfused
            return result
        self.run.overflows.setdefault(name, (seen.kind, "attention"))
        return torch.full_like(result[0], torch.nan), *result[1:]


def _peak_of_scores(queries: Tensor, keys: Tensor) -> float:
    """Find the largest product of a query and a key. Several heads may share their keys."""
    keys = keys.expand(len(queries), *keys.shape[1:]).flatten(0, 1)
    heads = zip(queries.reshape(len(keys), -1, keys.shape[-1]).float(), keys.float(), strict=True)
    step = max(_SCORES // keys.shape[1], 1)
    return max(_peak(*_extremes(rows @ k.T)) for q, k in heads for rows in q.split(step))


def _is_measurable(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return dense and is_wide_float(value.dtype) and value.numel() > 0


def _extremes(values: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(values)
    return float(low), float(high)


def _peak(low: float, high: float) -> float:
    return max(-low, high) if isfinite(low) and isfinite(high) else inf


def _are_sound(args: tuple[Any, ...]) -> bool:
    """Say whether operands are finite, and no mask. A weight's own overflow is its user's."""
    for value in tree_leaves(args):
        if isinstance(value, float) and not isfinite(value):
            return False
        if _is_measurable(value) and not isinstance(value, LazyWeight):
            low, high = _extremes(value)
            if _peak(low, high) == inf or low <= max(torch.finfo(value.dtype).min, -MASKED):
                return False
    return True


@lru_cache(maxsize=256)
def _places(count: int) -> Tensor:
    if count <= _SKETCH:
        return torch.arange(count)
    return torch.randint(count, (_SKETCH,), generator=torch.Generator().manual_seed(0))
