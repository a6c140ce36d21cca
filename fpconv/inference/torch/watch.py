"""A forward pass under watch: each module's peak, a sketch of its output, and overflows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf, isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fpconv.inference.evaluator import Outputs, RunError
from fpconv.inference.torch.arithmetic import HALVES, MASKED, PRODUCTS
from fpconv.inference.torch.evaluator import TorchEvaluator, follow_modules, tensors_in
from fpconv.inference.torch.lazy import LazyWeight, is_wide_float, read_all
from fpconv.inference.torch.samples.sample import Sample

WHOLE_MODEL = "(the model)"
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

    format: torch.dtype
    kept_wide: list[str]  # the parameters that were wider than `format`
    size: int  # the values in all parameters
    outputs: Outputs = field(default_factory=dict)
    modules: dict[str, Seen] = field(default_factory=dict)  # in the order in which they finish
    # By module: its class, and the first operator that made an infinity or a NaN of finite values.
    overflows: dict[str, tuple[str, str]] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)  # the sizes of parameters never read
    crash: str | None = None
    crashed_in: str = WHOLE_MODEL


def watch(module: nn.Module, sample: Sample, dtype: torch.dtype | None) -> Run:
    """Run a module in `dtype`, or as it is if that is None. What it raises is in the result."""
    evaluator = TorchEvaluator(module, dtype)
    main = evaluator.main_dtype
    parameters = {n: p for n, p in module.named_parameters() if is_wide_float(p.dtype)}
    wide = [name for name, p in parameters.items() if (dtype or p.dtype).itemsize > main.itemsize]
    run = Run(main, wide, sum(value.numel() for value in parameters.values()))
    watcher = _Watcher(run, type(module).__name__)
    evaluator.hook = watcher.observe
    with follow_modules(module, watcher.enter, watcher.leave):
        try:
            (run.outputs,) = evaluator.run([sample])
        except RunError as error:
            run.crash, run.crashed_in = str(error), watcher.open[-1][0]
    run.unused = {name: p.numel() for name, p in parameters.items() if name not in evaluator.used}
    return run


class _Watcher:
    def __init__(self, run: Run, kind: str) -> None:
        self.run = run
        self.open = [(WHOLE_MODEL, Seen(kind))]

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
                seen.sketch, seen.shape = output.take(_places(output.numel())), tuple(output.shape)

    def observe(self, func: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        name, seen = self.open[-1]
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
