"""A whole model's cast, planned and checked, whose shards can then be run one by one."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path

from fpconv.containers.registry import CONTAINERS
from fpconv.errors import UsageError, some_of
from fpconv.models.model import Model
from fpconv.pipeline.options import CastOptions
from fpconv.pipeline.plan import Planner, Step, settle_scales, unmatched
from fpconv.pipeline.report import Report
from fpconv.pipeline.run import Advance, Runner
from fpconv.pipeline.shard import ShardResult, cast_shard, check_nan, jobs_for, lay_out


class PlannedCast:
    """Each shard keeps its container, unless `container` names another.

    `held` is what `held_back` found in a trial, and has the reason for each tensor to keep.
    """

    def __init__(
        self, model: Model, options: CastOptions, container: str | None, held: Mapping[str, str]
    ) -> None:
        self.model, self.options, self.container, self.held = model, options, container, held
        outputs = [
            CONTAINERS[container or shard.container].writer(shard.path) for shard in model.shards
        ]
        try:
            self.steps = settle_scales(
                [
                    Planner(options, output.stores, held).plan(shard.tensors)
                    for shard, output in zip(model.shards, outputs, strict=True)
                ]
            )
        except UsageError as error:
            raise UsageError(f"{model.path}: {error}") from None
        self.writers = list(
            map(lay_out, model.shards, self.steps, outputs, repeat(options.rounding))
        )
        self._runner: Runner | None = None

    @property
    def all_steps(self) -> list[Step]:
        return [step for steps in self.steps for step in steps]

    def bytes_read(self, shard: int) -> int:
        return sum(step.tensor.size for step in self.steps[shard])

    def run(self, shard: int, path: Path | None, advance: Advance | None = None) -> ShardResult:
        options = self.options
        if self._runner is None:
            self._runner = Runner(options.backend, options.threads, options.seed, options.profile)
            if len(self.steps) > 1:
                self._runner.prepare(jobs_for(self.all_steps, options.rounding, repeat(None)))
        self._runner.advance = advance
        try:
            return cast_shard(
                self.writers[shard], self.steps[shard], options.rounding, self._runner, path
            )
        finally:
            self.model.release()

    def held_back(self, trial: Iterable[ShardResult]) -> "PlannedCast":
        """The plan that keeps each tensor in which a trial met one of the `keep_on` events."""
        held = {
            tensor.name: f"--keep-on {event}"
            for result in trial
            for tensor in result.tensors
            for event in reversed(self.options.keep_on)
            if getattr(tensor.stats, event) and not tensor.kept
        }
        return PlannedCast(self.model, self.options, self.container, held) if held else self

    def report(self, label: str, results: Sequence[ShardResult]) -> Report:
        report = Report(label, None, self.options.target.name)
        report.tensors = [tensor for result in results for tensor in result.tensors]
        check_nan(label, self.all_steps, report.tensors)
        report.bytes_in, report.bytes_out = self.model.size, sum(result.size for result in results)
        report.exponents = dict(sum((result.exponents for result in results), Counter()))
        report.warnings = list(dict.fromkeys(self._warnings(results)))
        return report

    def _warnings(self, results: Sequence[ShardResult]) -> Iterable[str]:
        tensors, steps = self.model.tensors, self.all_steps
        yield from self.model.warnings
        yield from unmatched("--rule", (pattern for pattern, _ in self.options.rules), tensors)
        yield from unmatched("--keep", self.options.keep, tensors)
        for writer in self.writers:
            yield from writer.warnings
        for target, stored in dict.fromkeys((s.target, s.stored) for s in steps if s.target):
            if target != stored.format:
                yield (
                    f"values were rounded to {target}, but some or all are stored as {stored.name}"
                )
        colliding = {name: limit for result in results for name, limit in result.colliding.items()}
        for limit in dict.fromkeys(colliding.values()):
            names = some_of(name for name in colliding if colliding[name] == limit)
            yield f"whole numbers above {limit:,} collide in {names}; --keep leaves them exact"
        if not self.keeps_scales and (markers := [t.name for t in tensors if t.marker]):
            yield f"dropped along with the weights' scales: {some_of(markers)}"
        if any(step.tensor.parts for step in steps) and self.keeps_scales:
            yield "some weights keep their scales, so loading still needs quantisation support"

    @property
    def keeps_scales(self) -> bool:
        decoded = sum(bool(step.tensor.parts) for step in self.all_steps)
        return decoded < sum(bool(tensor.parts) for tensor in self.model.tensors)
