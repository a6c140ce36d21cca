"""The plan: for each tensor, a target format or the reason why it is kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from fpconv.arrays.dtypes import is_other_float
from fpconv.casting.fragile import fragility
from fpconv.containers.base import Checkpoint, DType, Tensor
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.globs import Glob, no_match
from fpconv.core.schemes import Scheme, Target
from fpconv.kernels.conversion import carrier_of
from fpconv.options import Options
from fpconv.source.loaders import Loader

if TYPE_CHECKING:
    from fpconv.quant.encode import WeightEncoder
    from fpconv.quant.plan import ScaledPlan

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
    encoder: "WeightEncoder | None" = None  # if it is written as elements and scales

    @property
    def outputs(self) -> list[tuple[Tensor, DType]]:
        """What the output holds for it."""
        if self.encoder:
            return [(part, part.dtype) for part in self.encoder.parts(self.tensor)]
        return [(self.tensor, self.stored)] if self.written else []

    @property
    def size(self) -> int:
        return sum(dtype.size_of(tensor.count) for tensor, dtype in self.outputs)


def unmatched(flag: str, patterns: Iterable[str], tensors: Sequence[Tensor]) -> list[str]:
    """A warning for each pattern that matches nothing."""
    idle = [g.pattern for g in map(Glob, patterns) if not any(g.matches(*t.names) for t in tensors)]
    return no_match(flag, idle, [tensor.name for tensor in tensors] if idle else ())


holds = cache(Format.holds)


class Planner:
    """`held` is what `--keep-on` found in a trial: the reason to keep each tensor, by name.

    A scheme needs the whole `model`, as a label and its shards.
    """

    def __init__(
        self,
        options: Options,
        held: Mapping[str, str],
        model: tuple[str, Sequence[Checkpoint]] | None = None,
    ) -> None:
        self.options, self.held = options, held
        self.rules = [(Glob(pattern), fmt) for pattern, fmt in options.rules]
        self.keep = [Glob(pattern) for pattern in options.keep]
        self.scaled: ScaledPlan | None = None
        if options.schemes:
            from fpconv.quant import plan as scaled

            if not (model and model[1]):
                raise UsageError(
                    f"{options.schemes[0]} is for a checkpoint's weights, not for arrays in "
                    "memory or ONNX models; cast a safetensors or PyTorch file or folder"
                )
            self.scaled = scaled.ScaledPlan(*model, options, self._asked_of_scheme)

    def _asked(self, tensor: Tensor) -> Target | str | None:
        """A rule's target, or why --keep keeps it."""
        rules = (target for glob, target in self.rules if glob.matches(*tensor.names))
        keeps = (f"--keep {glob.pattern}" for glob in self.keep if glob.matches(*tensor.names))
        return next(rules, None) or next(keeps, None)

    def _asked_of_scheme(self, tensor: Tensor) -> Scheme | str | None:
        asked = self.held.get(tensor.name) or self._asked(tensor)
        return f"--rule makes it {asked}" if isinstance(asked, Format) else asked

    def plan(
        self, shard: Checkpoint, loader: Loader, stores: Callable[[DType], bool]
    ) -> list[Step]:
        """`stores` says which types the output has."""
        steps = []
        for tensor in shard.tensors:
            if encoder := self.scaled and self.scaled.encoder(tensor):
                element, stored = encoder.scheme.element, encoder.parts(tensor)[0].dtype
                steps.append(Step(tensor, shard, element, stored, encoder=encoder))
                continue
            target = self.decide(tensor, loader)
            if isinstance(target, str) and self.scaled and tensor.parts:
                target = self.scaled.dense_format(tensor)
            if isinstance(target, str):
                steps.append(Step(tensor, shard, None, tensor.dtype, target))
                continue
            if tensor.parts and target.bits < 16:
                raise UsageError(
                    f"{tensor.name} is a scaled weight, and would be ruined in {target} without "
                    "its scales; cast it to bf16, fp16, fp32 or a scheme such as fp8-block, "
                    "or --keep it"
                )
            stored = DType.of(target)
            if not stores(stored) or tensor.count * target.bits % 8:
                stored = DType.of(carrier_of(target))
            steps.append(Step(tensor, shard, target, stored))
        return steps

    def decide(self, tensor: Tensor, loader: Loader) -> Format | str:
        """For a tensor that no scheme takes."""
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
        target = self._asked(tensor)
        if isinstance(target, str):
            return target
        if not isinstance(target, Format):
            if self.scaled and self.options.scheme:
                return self.scaled.why_dense(tensor)
            target = self.options.target
            narrows = not (self.options.narrows_fragile or tensor.parts or holds(target, source))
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
