"""What scaled schemes would cost, by the plan and the encoders of a real cast."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fpconv.casting.passes import plan_tensors
from fpconv.casting.plan import Quantize, Step
from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, UnscalableWeightError
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words
from fpconv.options import Options
from fpconv.source.model import Model
from fpconv.stream.runner import Job, Runner
from fpconv.survey.report import TensorStats

if TYPE_CHECKING:
    from fpconv.quant.encode import WeightEncoder


class SchemeCosts:
    def __init__(self, model: Model, casts: Sequence[Options]) -> None:
        self._steps: dict[str, dict[Tensor, Step]] = {}
        self.refused: dict[str, InputError] = {}
        self.limits: dict[str, list[str]] = {}
        for cast in casts:
            try:
                plan = plan_tensors(model, cast)
            except InputError as error:
                self.refused[cast.to.name] = error
                continue
            if limits := plan.scaling and plan.scaling.limits():
                self.limits[cast.to.name] = limits
            self._steps[cast.to.name] = {step.tensor: step for step in plan.steps}

    @property
    def warnings(self) -> list[str]:
        limits = (limit for found in self.limits.values() for limit in found)
        return list(dict.fromkeys((*map(str, self.refused.values()), *limits)))

    def passes(self, tensor: Tensor) -> int:
        return sum(
            tensor in steps and isinstance(steps[tensor].action, Quantize)
            for steps in self._steps.values()
        )

    def add_to(self, lot: Mapping[Tensor, TensorStats], runner: Runner, in_order: bool) -> None:
        """A scheme's error is that of the weights that it scales, as in a cast's report."""
        measuring = Runner(runner.backend, runner.threads, advance=runner.advance)
        for name, steps in self._steps.items():
            jobs = []
            for tensor, row in lot.items():
                step = steps.get(tensor)
                row.sizes[name] = step.size if step else row.size
                if step and isinstance(step.action, Quantize):
                    encode = partial(_measured, step.action.encoder)
                    jobs.append(Job(tensor, (), encode=encode, granule=step.action.encoder.granule))
                elif tensor.dtype.format:
                    row.costs[name], row.kept_in = Stats(tensor.count), (*row.kept_in, name)
            for job, found in zip(jobs, measuring.run(jobs, in_order=in_order), strict=True):
                lot[job.tensor].costs[name] = found.stats[0]


def _measured(encoder: "WeightEncoder", start: int, words: Words) -> Stats:
    try:
        return encoder.encode(start, words)
    except UnscalableWeightError:  # the tensor's profile shows why
        return Stats(words.size)
