"""One read of the sources, through each format's kernel and each scheme's encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from fpconv.casting.passes import plan_tensors
from fpconv.casting.plan import Keep, Plan, Quantize, Step
from fpconv.containers.base import Tensor
from fpconv.core.errors import UnscalableWeightError
from fpconv.core.formats import FLOAT64, Format
from fpconv.core.globs import Glob
from fpconv.core.schemes import ALL_SCHEMES, Target
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion, Words
from fpconv.kernels.profile import Profile
from fpconv.options import Options
from fpconv.source.labels import label_of
from fpconv.source.model import Model, WeightSet
from fpconv.stream.other_floats import scan
from fpconv.stream.runner import Job, Measured, Runner, Tally
from fpconv.survey.report import TensorStats

if TYPE_CHECKING:
    from fpconv.quant.encode import WeightEncoder


def plan_sources(models: Sequence[Model], target: Target) -> Plan:
    """Plan what a default cast would do with each tensor. It raises what that cast refuses."""
    sets = [weights for model in models for weights in model.sets]
    return plan_tensors(replace(models[0], label=label_of(models), sets=sets), Options(to=target))


def measure_tensors(
    sets: Sequence[WeightSet], plans: Mapping[Target, Plan], options: Options
) -> tuple[list[TensorStats], dict[int, int]]:
    """Describe each selected tensor, with its cost in each target, and count the exponents.

    A format is tried on every float tensor, and a scheme on the weights that its plan scales.
    """
    formats = [target for target in plans if isinstance(target, Format)]
    steps = {to.name: {step.tensor: step for step in plan.steps} for to, plan in plans.items()}
    globs = list(map(Glob, options.select))

    @cache
    def conversions(source: Format | None) -> tuple[Conversion, ...]:
        targets = formats or [FLOAT64]  # a profile comes only with a conversion
        return tuple(Conversion(source, target, target) for target in targets) if source else ()

    def is_selected(tensor: Tensor) -> bool:
        return not tensor.marker and (not globs or any(g.matches(*tensor.names) for g in globs))

    files = {s: list(filter(is_selected, s.tensors)) for weights in sets for s in weights.shards}
    floats = [tensor for tensors in files.values() for tensor in tensors if tensor.dtype.format]
    passes = (1 + sum(bool(_encoder(of.get(t))) for of in steps.values()) for t in floats)
    tally = Tally(options.progress, sum(t.size * n for t, n in zip(floats, passes, strict=True)))
    runner = Runner(options.backend, options.threads, profile=True, advance=tally)
    encoding = Runner(options.backend, options.threads, advance=tally)
    runner.prepare([Job(tensor, conversions(tensor.dtype.format)) for tensor in floats])
    described: list[TensorStats] = []
    for shard, tensors in files.items():
        jobs = [Job(t, conversions(t.dtype.format)) for t in tensors if t.dtype.format]
        with shard.reading():
            results = iter(runner.run(jobs, in_order=shard.in_order))
            rows = {}
            for tensor in tensors:
                found = next(results) if tensor.dtype.format else Measured((), scan(tensor))
                costs = {fmt.name: cost for fmt, cost in zip(formats, found.stats, strict=False)}
                rows[tensor] = _describe(tensor, found.profile, costs, steps)
            for to in (to for to in steps if to in ALL_SCHEMES):
                jobs = [
                    Job(tensor, (), encode=partial(_encode, encoder), granule=encoder.granule)
                    for tensor in tensors
                    if (encoder := _encoder(steps[to].get(tensor)))
                ]
                for job, found in zip(
                    jobs, encoding.run(jobs, in_order=shard.in_order), strict=True
                ):
                    rows[job.tensor].costs[to] = found.stats[0]
        described += rows.values()
    return described, dict(runner.take_exponents())


def _describe(
    tensor: Tensor,
    profile: Profile | None,
    costs: dict[str, Stats],
    steps: Mapping[str, Mapping[Tensor, Step]],
) -> TensorStats:
    kept_in, sizes = {}, {}
    for to, planned in steps.items():
        step = planned.get(tensor)  # a file beside the weights has none
        if not step:
            kept_in[to] = "its file is copied"
        elif isinstance(step.action, Keep):
            kept_in[to] = step.action.reason.detail
        if to in ALL_SCHEMES:
            sizes[to] = step.size if step else tensor.size
            if tensor.dtype.format and not _encoder(step):
                costs[to] = Stats(tensor.count)
                kept_in.setdefault(to, "it stays dense")
    return TensorStats(
        tensor.name,
        tensor.shape,
        tensor.type_name,
        tensor.count,
        tensor.size,
        profile or Profile(),
        costs,
        sparse=tensor.layout != "dense",
        kept_in=kept_in,
        sizes=sizes,
    )


def _encoder(step: Step | None) -> "WeightEncoder | None":
    return step.action.encoder if step and isinstance(step.action, Quantize) else None


def _encode(encoder: "WeightEncoder", start: int, words: Words) -> Stats:
    try:
        return encoder.encode(start, words)
    except UnscalableWeightError:  # the tensor's profile shows why
        return Stats(words.size)
