"""A forward pass under watch: each module's peak, a sketch of its output, and overflows."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import inf, isfinite, log2
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fpconv.inference.arithmetic import HALVES, PRODUCTS
from fpconv.inference.findings import Layer, Overflow
from fpconv.inference.lazy import LazyWeight, is_wide_float, read_all
from fpconv.inference.outputs import MASKED
from fpconv.inference.running import Outputs, call, in_format, tensors_in
from fpconv.inference.samples.sample import Sample

WHOLE_MODEL = "(the model)"
_SKETCH = 1024  # values kept of a module's output
_HARM = 0.05  # an overflow that leaves its module's output closer than this did none


@dataclass
class _Seen:
    kind: str
    peak: float = 0.0
    product_peak: float = 0.0
    has_narrow_product: bool = False
    is_mask: bool = False
    sketch: Tensor | None = None
    shape: tuple[int, ...] = ()


@dataclass
class Run:
    """It holds nothing of the model, so that the next model can have its memory."""

    format: torch.dtype
    kept_wide: list[str]
    outputs: Outputs = field(default_factory=dict)
    modules: dict[str, _Seen] = field(default_factory=dict)  # in the order in which they finish
    overflows: dict[str, Overflow] = field(default_factory=dict)  # the first in each module
    unused: dict[str, int] = field(default_factory=dict)  # the sizes of parameters never read
    size: int = 0
    crash: Exception | None = None
    crashed_in: str = WHOLE_MODEL


def watch(module: nn.Module, sample: Sample, dtype: torch.dtype | None) -> Run:
    """With no `dtype` the module runs as it is. What it raises is kept in the result."""
    parameters = {n: p for n, p in module.named_parameters() if is_wide_float(p.dtype)}
    sizes: Counter[torch.dtype] = Counter()
    for value in parameters.values():
        sizes[dtype or value.dtype] += value.numel()
    main = max(sizes, key=sizes.__getitem__, default=dtype or torch.float32)
    wide = [name for name, p in parameters.items() if (dtype or p.dtype).itemsize > main.itemsize]
    run = Run(main, wide, size=sizes.total())
    watcher = _Watcher(run, type(module).__name__)
    with in_format(module, dtype, watcher.observe) as unused, ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                enter = partial(watcher.enter, name or WHOLE_MODEL)
                hooks.enter_context(part.register_forward_pre_hook(enter))
                hooks.enter_context(part.register_forward_hook(watcher.leave))
        try:
            run.outputs = call(module, sample, main)
        except MemoryError:
            raise
        except Exception as error:  # a model's code may raise anything
            run.crash, run.crashed_in = error.with_traceback(None), watcher.open[-1][0]
    run.unused = {name: value.numel() for name, value in parameters.items() if name in unused}
    return run


class _Watcher:
    def __init__(self, run: Run, kind: str) -> None:
        self.run = run
        self.open = [(WHOLE_MODEL, _Seen(kind))]

    def enter(self, name: str, module: nn.Module, args: Any) -> None:
        self.open.append((name, self.run.modules.get(name) or _Seen(type(module).__name__)))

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
                operator = func.overloadpacket.__name__.strip("_")
                self.run.overflows[name] = Overflow(name, seen.kind, operator)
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
    """Finite, and no mask. A weight that overflows as it is cast counts against its user."""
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


def layers_of(reference: Run, result: Run, *, same_scale: bool) -> list[Layer]:
    """Unless `same_scale`, a layer may have been rescaled, and a power of two is no error."""
    layers = []
    for name, wanted in reference.modules.items():
        found = result.modules.get(name)
        if wanted.is_mask or wanted.sketch is None:
            continue
        if found is None:
            layers.append(Layer(name, wanted.kind, wanted.peak))
            continue
        peak, target_peak = (
            max(seen.peak, seen.product_peak) if found.has_narrow_product else seen.peak
            for seen in (wanted, found)
        )
        error = None
        if found.sketch is not None and found.shape == wanted.shape:
            error = inf if found.peak == inf else _error(wanted.sketch, found.sketch, same_scale)
        layers.append(Layer(name, wanted.kind, peak, target_peak, error))
    return layers


def _error(wanted: Tensor, found: Tensor, same_scale: bool) -> float:
    wanted, found = wanted.double(), found.double()
    size, found_size = float(wanted.norm()), float(found.norm())
    if not isfinite(size + found_size):
        return inf
    if not (size and found_size):
        return float(size != found_size)
    scale = 1 if same_scale else 2.0 ** round(log2(size / found_size))
    return float((scale * found - wanted).norm()) / size


def overflows_of(result: Run, layers: list[Layer]) -> tuple[Overflow | None, list[Overflow]]:
    """The first overflow that does harm, and those before it that do none.

    The cube inside GELU's tanh is of the second kind: tanh gives 1 for infinity all the same.
    """
    harmless: list[Overflow] = []
    before = {}
    previous = 0.0
    for layer in layers:
        before[layer.name] = (previous, layer.error or 0.0)
        previous = layer.error or 0.0
    for name, overflow in result.overflows.items():
        earlier, error = before.get(name, (0.0, 0.0))
        if error == inf or error > max(_HARM, 4 * earlier):
            return overflow, harmless
        harmless.append(overflow)
    broken = (layer for layer in layers if layer.error == inf and layer.peak != inf)
    return next((Overflow(layer.name, layer.kind, None) for layer in broken), None), harmless
