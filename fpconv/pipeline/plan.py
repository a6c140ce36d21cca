"""The plan: for each tensor, a target format or the reason why it is kept."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from fpconv.arrays.dtypes import is_other_float
from fpconv.containers.base import DType, Tensor
from fpconv.errors import UsageError
from fpconv.formats import Format
from fpconv.kernels.conversion import carrier_of
from fpconv.pipeline.fragile import fragility
from fpconv.pipeline.options import CastOptions

NOT_FLOAT = "not a float tensor"


@dataclass(slots=True)
class Step:
    tensor: Tensor
    target: Format | None  # None: copied bit for bit
    stored: DType
    kept: str | None = None


class Glob:
    """Matches a tensor's whole name, with or without its subfolder or subtree."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self._match = re.compile(fnmatch.translate(pattern)).match

    def matches(self, tensor: Tensor) -> bool:
        names = {tensor.name, tensor.local_name, *(part.name for part in tensor.parts[:1])}
        return self.pattern in names or any(map(self._match, names))


def unmatched(flag: str, patterns: Iterable[str], tensors: Sequence[Tensor]) -> list[str]:
    """A warning for each pattern that matches nothing."""
    return [
        f"{flag} '{pattern}' matches no tensor"
        + ("" if "*" in pattern else f"; a pattern covers the whole name, so try '*{pattern}*'")
        for pattern in patterns
        if not any(map(Glob(pattern).matches, tensors))
    ]


_holds = cache(Format.holds)


class Planner:
    """`stores` says which types the output has. `held` is what `--keep-on` found, by name."""

    def __init__(
        self, options: CastOptions, stores: Callable[[DType], bool], held: Mapping[str, str]
    ) -> None:
        self.options, self.stores, self.held = options, cache(stores), held
        self.rules = [(Glob(pattern), fmt) for pattern, fmt in options.rules]
        self.keep = [Glob(pattern) for pattern in options.keep]

    def plan(self, tensors: Sequence[Tensor]) -> list[Step]:
        return [self._step(tensor) for tensor in tensors]

    def _step(self, tensor: Tensor) -> Step:
        target = self._decide(tensor)
        if isinstance(target, str):
            return Step(tensor, None, tensor.dtype, target)
        if tensor.parts and target.bits < 16:
            raise UsageError(
                f"{tensor.name} is a scaled weight, and would be ruined in {target} without "
                "its scales; cast it to bf16, fp16 or fp32, or --keep it"
            )
        stored = DType.of(target)
        if not self.stores(stored) or tensor.count * target.bits % 8:
            stored = DType.of(carrier_of(target))
        return Step(tensor, target, stored)

    def _decide(self, tensor: Tensor) -> Format | str:
        source = tensor.dtype.format
        if tensor.marker:
            return "it belongs to scaled weights that were kept"
        if tensor.fixed:
            return tensor.fixed
        if tensor.layout == "meta":
            return "a meta tensor, with no values"
        if source is None:
            other_float = is_other_float(tensor.dtype.name)
            return f"{tensor.dtype.name} is not a format of fpconv's" if other_float else NOT_FLOAT
        target = next((fmt for glob, fmt in self.rules if glob.matches(tensor)), None)
        if target is None:
            if kept_by := next((glob for glob in self.keep if glob.matches(tensor)), None):
                return f"--keep {kept_by.pattern}"
            target = self.options.target
            narrows = not (self.options.narrow_fragile or tensor.parts or _holds(target, source))
            if narrows and not tensor.follows_model and (reason := fragility(tensor.name, target)):
                return f"fragile: {reason}"
        return self.held.get(tensor.name) or target


def settle_scales(shards: list[list[Step]]) -> list[list[Step]]:
    """A kept weight keeps its scales, and the model's markers go once no weight needs them."""
    needed = any(step.kept and step.tensor.parts for steps in shards for step in steps)
    return [
        [part for step in steps if needed or not step.tensor.marker for part in _unfolded(step)]
        for steps in shards
    ]


def _unfolded(step: Step) -> list[Step]:
    if step.kept and step.tensor.parts:
        return [Step(part, None, part.dtype, step.kept) for part in step.tensor.parts]
    return [step]
