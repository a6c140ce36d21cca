"""The plan: for each tensor, a target format or the reason why it is kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from fpconv.arrays.dtypes import is_other_float
from fpconv.containers.base import Checkpoint, DType, Tensor
from fpconv.errors import UsageError
from fpconv.formats import Format
from fpconv.globs import Glob, no_match
from fpconv.kernels.conversion import carrier_of
from fpconv.models.loaders import Loader
from fpconv.pipeline.fragile import fragility
from fpconv.pipeline.options import CastOptions

NOT_FLOAT = "not a float tensor"


@dataclass(slots=True)
class Step:
    tensor: Tensor
    shard: Checkpoint  # that it is read from
    target: Format | None  # None: copied bit for bit
    stored: DType
    kept: str | None = None
    loaded_as: Format | None = None  # a narrower type that its loader will cast it to
    written: bool = True  # not if its loader will find it under a tied name

    @property
    def outputs(self) -> list[tuple[Tensor, DType]]:
        """What the output holds for it."""
        return [(self.tensor, self.stored)] if self.written else []

    @property
    def size(self) -> int:
        return sum(dtype.size_of(tensor.count) for tensor, dtype in self.outputs)


def unmatched(flag: str, patterns: Iterable[str], tensors: Sequence[Tensor]) -> list[str]:
    """A warning for each pattern that matches nothing."""
    globs = map(Glob, patterns)
    return no_match(
        flag, (g.pattern for g in globs if not any(g.matches(*t.names) for t in tensors))
    )


holds = cache(Format.holds)


class Planner:
    """`held` is what `--keep-on` found in a trial: the reason to keep each tensor, by name."""

    def __init__(self, options: CastOptions, held: Mapping[str, str]) -> None:
        self.options, self.held = options, held
        self.rules = [(Glob(pattern), fmt) for pattern, fmt in options.rules]
        self.keep = [Glob(pattern) for pattern in options.keep]

    def plan(
        self, shard: Checkpoint, loader: Loader, stores: Callable[[DType], bool]
    ) -> list[Step]:
        """`stores` says which types the output has."""
        steps = []
        for tensor in shard.tensors:
            target = self.decide(tensor, loader)
            if isinstance(target, str):
                steps.append(Step(tensor, shard, None, tensor.dtype, target))
                continue
            if tensor.parts and target.bits < 16:
                raise UsageError(
                    f"{tensor.name} is a scaled weight, and would be ruined in {target} without "
                    "its scales; cast it to bf16, fp16 or fp32, or --keep it"
                )
            stored = DType.of(target)
            if not stores(stored) or tensor.count * target.bits % 8:
                stored = DType.of(carrier_of(target))
            steps.append(Step(tensor, shard, target, stored))
        return steps

    def decide(self, tensor: Tensor, loader: Loader) -> Format | str:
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
        target = next((fmt for glob, fmt in self.rules if glob.matches(*tensor.names)), None)
        if target is None:
            if kept_by := next((glob for glob in self.keep if glob.matches(*tensor.names)), None):
                return f"--keep {kept_by.pattern}"
            target = self.options.target
            narrows = not (self.options.narrow_fragile or tensor.parts or holds(target, source))
            if narrows and (reason := fragility(tensor, target, loader)):
                return f"fragile: {reason}"
        return self.held.get(tensor.name) or target


def settle_scales(steps: list[Step]) -> list[Step]:
    """A kept weight keeps its scales, and a model's markers go once no weight needs them."""
    needed = any(step.kept and step.tensor.parts for step in steps)
    return [part for step in steps if needed or not step.tensor.marker for part in _unfolded(step)]


def _unfolded(step: Step) -> list[Step]:
    if step.kept and step.tensor.parts:
        return [Step(part, step.shard, None, part.dtype, step.kept) for part in step.tensor.parts]
    return [step]


def write_ties_once(steps: list[Step]) -> None:
    """safetensors cannot share bytes, and its own loader refuses a tied tensor under two names."""
    by_tensor = {step.tensor: step for step in steps}
    for step in steps:
        if first := step.tensor.tied_to and by_tensor.get(step.tensor.tied_to):
            step.written = (step.target, step.stored) != (first.target, first.stored)
