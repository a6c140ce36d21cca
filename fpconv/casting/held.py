"""Finding the tensors that a cast must keep after all, now that it has seen their values."""

from collections.abc import Sequence
from typing import NamedTuple

from fpconv.casting.plan import Convert, Plan, Quantize, Step
from fpconv.casting.write import FileResult
from fpconv.core.errors import counted, some_of
from fpconv.core.formats import BFLOAT16
from fpconv.core.gates import Verdict, keep_reason
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import FP8_CHANNEL, MXFP4, NVFP4, Scheme
from fpconv.core.stats import Stats
from fpconv.options import Options

_NEARLY_ALL = 0.9  # in fp4, about a tenth of a healthy weight's values become zero
_MXFP4_ERROR = 0.12  # its relative error on bell-shaped weights, rounded up


class Held(NamedTuple):
    """The tensors to keep, by name."""

    held: dict[str, Reason]
    averted: dict[str, Stats]  # what casting them would have cost, if nobody asked to keep them
    failure: Verdict | None  # if the output has no way to keep them


def find_held(plan: Plan, results: Sequence[FileResult], options: Options) -> Held:
    """Find the tensors that meet --keep-on, and those whose values the cast has destroyed."""
    held: dict[str, Reason] = {}
    averted, ruined, merged = {}, [], []
    for file, result in zip(plan.files, results, strict=True):
        for step, tensor in zip(file.steps, result.tensors, strict=True):
            name, stats, limit = tensor.name, tensor.stats, result.colliding.get(tensor.name)
            is_lone = file.container.one_array or step.shard.container.one_array
            if not tensor.kept and (reason := keep_reason(options.keep_on, stats)):
                held |= dict.fromkeys(_source_names(step), reason)
            elif isinstance(step.action, Convert) and options.ruins(stats):
                what = "overflow" if stats.overflow and not options.saturate else "vanish"
                held[name] = Reason(Kind.RANGE, f"values would {what} in {step.target}")
                averted[name] = stats
                ruined.append((step, is_lone))
            elif name in result.blurred and not options.all:
                held[name] = Reason(Kind.FRAGILE, f"its values would merge in {step.target}")
                merged += [name] * is_lone
            elif _is_flattened(step, stats) and not options.all:
                reason = Reason(Kind.RANGE, "beside its largest value, the rest would vanish")
                held |= dict.fromkeys(_source_names(step), reason)
                averted[name] = stats
            # In a model these are positions or counts. In a data set they are only data.
            elif limit and not (
                options.all or step.shard.container.is_data or file.container.one_array
            ):
                held[name] = Reason(Kind.FRAGILE, f"whole numbers above {limit:,} would collide")
    folder = plan.model.folder
    why = (
        "a data set's arrays are kept only on request" if folder else "a lone array cannot be kept"
    )
    if steps := [step for step, is_lone in ruined if is_lone]:
        return Held(held, averted, _refuse(steps, averted, why, options))
    if merged:
        cause = f"values that differ would merge in {some_of(merged)}, and {why}"
        way_out = "name it in --keep, subtract its mean first, or use --all to cast regardless"
        return Held(held, averted, Verdict(f"--to {options.to.short_name}", merged, cause, way_out))
    # With so few bits, keeping is no exception for a tensor or two: the format is the wrong one.
    steps = [step for step, _ in ruined if step.target and step.target.bits < 16]
    if 2 * sum(s.tensor.count for s in steps) > sum(s.tensor.count for s in plan.steps if s.target):
        return Held(held, averted, _refuse(steps, averted, "little else is left to cast", options))
    return Held(held, averted, None)


def _is_flattened(step: Step, stats: Stats) -> bool:
    """Whether a scale that fits an outlier leaves nothing of a model's weight but that outlier."""
    is_scaled = isinstance(step.action, Quantize) and not step.shard.container.is_data
    return is_scaled and stats.underflow_share > _NEARLY_ALL


def find_unscalable(plan: Plan, results: Sequence[FileResult]) -> dict[str, Scheme | Reason]:
    """Find the nvfp4 weights that have suffered for lack of a global scale, and choose for them.

    mxfp4 is no larger, and its scales have any range. So it takes each that it would round better.
    """
    chosen: dict[str, Scheme | Reason] = {}
    tensors = (tensor for result in results for tensor in result.tensors)
    for step, tensor in zip(plan.steps, tensors, strict=True):
        packer = step.action.encoder.packer if isinstance(step.action, Quantize) else None
        if not packer or packer.scheme != NVFP4 or packer.has_global_scale:
            continue
        is_clipped = tensor.stats.max_abs > NVFP4.scale.max * NVFP4.element.max
        if is_clipped or tensor.stats.relative_error > _MXFP4_ERROR:
            fits = packer.shape[-1] % (MXFP4.block[1] or 1) == 0
            choice = MXFP4 if fits else Reason(Kind.RANGE, "it needs a global scale in nvfp4")
            chosen |= dict.fromkeys(_source_names(step), choice)
    return chosen


def _source_names(step: Step) -> list[str]:
    """Name the source's tensors that a step writes: several, if it stacks experts."""
    if isinstance(step.action, Quantize):
        return [tensor.name for tensor in step.action.encoder.sources]
    return [step.tensor.name]


def _refuse(steps: list[Step], costs: dict[str, Stats], why: str, options: Options) -> Verdict:
    names, target = [step.tensor.name for step in steps], steps[0].target
    assert target
    total = Stats.total(costs[name] for name in names)
    overflows = total.overflow and not options.saturate
    ways_out = []
    if target.bits < 16 and all(len(step.tensor.shape) == 2 for step in steps):
        fits = target.bits < 8 and not any(step.tensor.shape[1] % 16 for step in steps)
        ways_out.append(f"--to {NVFP4 if fits else FP8_CHANNEL}, whose scales hold them")
    elif target.max_exponent < 32 and BFLOAT16.smallest_normal < total.max_abs < BFLOAT16.max:
        ways_out.append("--to bf16, which holds them")
    ways_out += ["--saturate to clamp"] if overflows else []
    way_out = "use " + ", or ".join([*ways_out, "--all to cast regardless"])
    what = "the values would mostly vanish"
    if overflows:
        what = f"{counted(total.overflow, 'value')} would overflow"
    return Verdict(
        f"--to {options.to.short_name}", names, f"{what} in {some_of(names)}, and {why}", way_out
    )
