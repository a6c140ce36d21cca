"""A whole model's cast, planned and checked, whose files can then be written one by one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from fpconv.casting.loading import Part
from fpconv.casting.passes.files import Arrangement, PlannedFile, arranged, gathered
from fpconv.casting.plan import Planner, Step, settle_scales, write_ties_once
from fpconv.casting.report import Report
from fpconv.casting.shard import ShardResult, cast_shard, check_nan, jobs_for, lay_out
from fpconv.containers.registry import CONTAINERS
from fpconv.core.errors import UsageError, some_of
from fpconv.core.gates import keep_reason
from fpconv.options import Options
from fpconv.quant.cleanup import metadata_after
from fpconv.shifts.checkpoints import with_shifts
from fpconv.shifts.tensors import Shift
from fpconv.source.model import Model, WeightSet
from fpconv.storage.jsonfile import CONFIG
from fpconv.stream.runner import Advance, Runner


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides the output's bytes, so that another process arrives at the same plan."""

    options: Options
    arrangement: Arrangement
    sets: frozenset[PurePosixPath]  # the model's sets of weights to write
    writes_config: bool = False
    held: Mapping[str, str] = field(default_factory=dict)  # what --keep-on found in a trial
    shifts: Mapping[str, Shift] = field(default_factory=dict)


class PlannedCast:
    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.model, self.recipe, self.options = model, recipe, recipe.options
        self.sets = [weights for weights in model.sets if weights.name in recipe.sets]
        self.files: list[PlannedFile] = []
        self.indexes: dict[PurePosixPath, dict[str, Any]] = {}
        self.parts: dict[PurePosixPath, Part] = defaultdict(Part)  # by subfolder
        shards = [shard for weights in self.sets for shard in weights.shards]
        self._planner = Planner(self.options, recipe.held, (model.label, shards))
        self.scaled = self._planner.scaled
        if self.scaled:
            self.scaled.check_output(recipe.arrangement.one_file)
        self._writer = cache(lambda container: CONTAINERS[container].writer(model.path))
        self._stores = cache(lambda container: cache(self._writer(container).stores))
        for weights in self.sets:
            self._plan(weights)
        for part in () if self.options.scheme else self.parts.values():
            part.foresee_loading(recipe.writes_config)
        if recipe.arrangement.one_file and model.folder:
            assert recipe.arrangement.container
            self.files = [gathered(model, self.steps, recipe.arrangement.container)]
        paths = Counter(file.path for file in self.files)
        if twice := [path for path, count in paths.items() if count > 1]:
            raise UsageError(
                f"{model.label}: two of its files would both become {twice[0]}; --drop one of them"
            )
        self.writers = [
            lay_out(file, self._writer(file.container), self.options.rounding)
            for file in self.files
        ]
        self._runner: Runner | None = None

    def _plan(self, weights: WeightSet) -> None:
        how = self.recipe.arrangement
        shards = [with_shifts(shard, self.recipe.shifts) for shard in weights.shards]
        try:
            steps = [
                step
                for shard in shards
                for step in self._planner.plan(
                    shard, weights.loader, self._stores(how.container or shard.container)
                )
            ]
        except UsageError as error:
            raise UsageError(f"{self.model.label}: {error}") from None
        decoded = [step.tensor.local_name for step in steps if step.tensor.parts and not step.kept]
        kept = [step.tensor.local_name for step in steps if step.tensor.parts and step.kept]
        steps = settle_scales(steps)
        if how.container == "safetensors" and weights.loader.ties_weights:
            write_ties_once(steps)
        self.parts[weights.name.parent].add(weights.loader, steps, decoded, kept)
        if how.one_file:
            assert how.container
            files = [PlannedFile(weights.name, how.container, steps, shards[0])]
        else:
            files, indexes = arranged(self.model, weights, shards, steps, how)
            self.indexes |= indexes
        for file in files:
            if decoded:
                metadata = metadata_after(file.source.metadata, decoded, kept)
                file = file._replace(source=replace(file.source, metadata=metadata))
            self.files.append(file)

    @property
    def steps(self) -> list[Step]:
        return [step for file in self.files for step in file.steps]

    def bytes_read(self, file: int) -> int:
        return sum(step.tensor.size for step in self.files[file].steps)

    def run(self, file: int, path: Path | None, advance: Advance | None = None) -> ShardResult:
        options = self.options
        if self._runner is None:
            self._runner = Runner(
                options.backend, options.threads, options.seed, options.html is not None
            )
            if len(self.model.shards) > 1:
                self._runner.prepare(jobs_for(self.steps, options.rounding, None))
        self._runner.advance = advance
        steps = self.files[file].steps
        return cast_shard(self.writers[file], steps, options.rounding, self._runner, path)

    def held_back(self, trial: Iterable[ShardResult]) -> "PlannedCast":
        """The plan that keeps each tensor in which a trial met one of the `keep_on` gates."""
        held = {
            tensor.name: reason
            for result in trial
            for tensor in result.tensors
            if not tensor.kept
            and (reason := str(keep_reason(self.options.keep_on, tensor.stats) or ""))
        }
        return PlannedCast(self.model, replace(self.recipe, held=held)) if held else self

    def report(self, results: Sequence[ShardResult]) -> Report:
        model = self.model
        report = Report(model.label, None, self.options.to.name)
        report.tensors = [tensor for result in results for tensor in result.tensors]
        check_nan(model.label, self.steps, report.tensors)
        report.bytes_in = sum(model.size_of(s) for weights in self.sets for s in weights.shards)
        report.bytes_out = sum(result.size for result in results)
        exponents: Counter[int] = Counter()
        for result in results:
            exponents.update(result.exponents)
        report.exponents = dict(exponents)
        report.warnings = list(dict.fromkeys(self._warnings(results)))
        by_name = {tensor.name: tensor for tensor in report.tensors}
        for part in self.parts.values():
            report.warnings += part.settle_loading(by_name)
        return report

    def _warnings(self, results: Sequence[ShardResult]) -> Iterable[str]:
        steps = self.steps
        for writer in self.writers:
            yield from writer.warnings
        if self.scaled:
            copied = self.model.folder.files.copied if self.model.folder else ()
            has_config = any(path.name == CONFIG for path in copied)  # unless it was dropped
            yield from self.scaled.warnings(self.recipe.writes_config and has_config)
        plain = (step for step in steps if step.target and not step.encoder)
        for target, stored in dict.fromkeys((step.target, step.stored) for step in plain):
            if target != stored.format:
                yield (
                    f"values were rounded to {target}, but some or all are stored as {stored.name}"
                )
        colliding = {name: limit for result in results for name, limit in result.colliding.items()}
        for limit in dict.fromkeys(colliding.values()):
            names = some_of(name for name in colliding if colliding[name] == limit)
            yield f"whole numbers above {limit:,} collide in {names}; --keep leaves them exact"
        written = {step.tensor.name for step in steps}
        markers = (t.name for weights in self.sets for t in weights.tensors if t.marker)
        if gone := [name for name in markers if name not in written]:
            yield f"dropped along with the weights' scales: {some_of(gone)}"
        if any(part.decoded and part.kept for part in self.parts.values()):
            yield "some weights keep their scales, so loading still needs quantisation support"
