"""The steps of every cast: plan, stage, write, replan, settle configs, check, enforce, publish."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import TYPE_CHECKING

from fpconv.casting.destination import OutputSpec, find_destination
from fpconv.casting.passes import plan_cast
from fpconv.casting.passes.configs import plan_side_files
from fpconv.casting.plan import Measurements, Plan
from fpconv.casting.publish import Stage, publish, stage_outputs
from fpconv.casting.report import Report
from fpconv.casting.summary import add_results, check_nothing_is_lost
from fpconv.casting.tips import find_tips
from fpconv.casting.write import FileResult, FileWriter, write_graph, write_side_files
from fpconv.core.errors import GateError, UsageError, counted, needs_extra, some_of
from fpconv.core.gates import Verdict, enforce, within
from fpconv.core.globs import unmatched
from fpconv.core.reasons import Notice
from fpconv.core.stats import Stats
from fpconv.options import Need, Options
from fpconv.source.labels import idle_drops, label_of
from fpconv.source.model import Model
from fpconv.source.reading import read_weights
from fpconv.source.source import STREAM
from fpconv.storage.jsonfile import CONFIG
from fpconv.stream.runner import Tally

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(eq=False)
class SourceCast:
    """One source's cast as it stands. Its plan is made anew whenever a measurement changes it."""

    plan: Plan
    stage: Stage | None = None  # None if it is only measured
    failure: Verdict | None = None  # it would destroy values, and cannot keep them
    measured: Measurements = field(default_factory=Measurements)
    finished: dict[str, list[FileResult]] = field(default_factory=dict)  # by batch's fingerprint

    def replan(self, options: Options, measured: Measurements) -> None:
        """Plan anew, and remove the staged files that the new plan has no place for."""
        earlier, self.measured = self.plan, measured
        self.plan = plan_cast(earlier.model, earlier.destination, options, measured)
        if self.stage and earlier.destination.is_folder:
            planned = {file.path for file in self.plan.files}
            for path in (p for f in earlier.files if f.path not in planned for p in f.paths):
                (self.stage.path / path).unlink(missing_ok=True)


def cast_models(models: Sequence[Model], options: Options, spec: OutputSpec) -> Report:
    """Cast open sources, and publish their outputs if every gate passes."""
    start = perf_counter()
    casts = [SourceCast(_plan(model, options, spec, alone=len(models) == 1)) for model in models]
    report = Report(label_of(models), None, options.to.name, dry_run=options.dry_run)

    def finish() -> None:
        plans = [cast.plan for cast in casts]
        report.warnings = list(dict.fromkeys((*report.warnings, *_idle(report, plans, options))))
        report.seconds = perf_counter() - start
        report.tips = list(find_tips(report, plans, options))

    try:
        _run(casts, options, report)
    except GateError:
        moot = {said for cast in casts for file in cast.plan.files for said in file.writer.warnings}
        report.warnings = [warning for warning in report.warnings if warning not in moot]
        finish()
        raise
    finish()
    return report


def _plan(model: Model, options: Options, spec: OutputSpec, *, alone: bool) -> Plan:
    destination = find_destination(model, options, spec, alone=alone)
    is_gathered = model.folder and not destination.is_folder
    trees = (shard.container for shard in model.shards if shard.container.holds_trees)
    is_flat = any(is_gathered or destination.container not in (None, tree) for tree in trees)
    if is_flat and not model.options.flat:
        read_weights(model, flat=True)  # the output has no place for a tree
    plan = plan_cast(model, destination, options, Measurements())
    check_nothing_is_lost(plan)
    _check_agreement(plan, Measurements(), None)
    return plan


def _check_agreement(plan: Plan, measured: Measurements, stage: Stage | None) -> None:
    path, is_folder = plan.destination.path, plan.destination.is_folder
    is_data = all(file.container.is_data for file in plan.files)  # no config describes that
    # Few single files land beside a config, and the rest need not import the check.
    if path and not is_data and (is_folder or path.with_name(CONFIG).exists()):
        from fpconv.casting.agreement import check_agreement

        check_agreement(plan, measured, stage.path if stage else None)


def _run(casts: Sequence[SourceCast], options: Options, report: Report) -> None:
    plans, first = [cast.plan for cast in casts], casts[0]
    # An ONNX model is verified as it is converted, so only torch weights are run here.
    if runs_torch := options.runs_model and any(plan.sets for plan in plans):
        from fpconv.casting import check

        check.require_runnable(plans, options)
    elif options.max_kl is not None:
        raise UsageError(f"{report.source}: --max-kl is not for ONNX models; give --tolerance")
    if options.calibrates:
        with needs_extra("calibrate", "calibration"):
            from fpconv.casting.calibrate import Calibrating

        calibrating = Calibrating(plans, options)
    with stage_outputs(plans, options) as stages:
        for cast, stage in zip(casts, stages, strict=True):
            cast.stage = stage
        options = _choose_seed(options, first.stage)
        report.note_seed(options)
        if runs_torch and options.rescale:
            rescaled = check.find_shifts(first.plan, options, report)
            first.replan(options, Measurements(rescaled=rescaled))
            _check_agreement(first.plan, first.measured, None)
        if options.calibrates:
            assert first.stage
            first.replan(options, calibrating.run(first.stage, report))
        _write(casts, options, report)
        report.gates = list(_judge(report, casts, options))
        enforce(report.gates, report, report.source, writes=True)
        for cast in casts:
            _check_agreement(cast.plan, cast.measured, cast.stage)
        if runs_torch and first.stage:
            check.check_output(first.plan, first.stage.path, options, report)
        if not options.dry_run:
            publish([(cast.plan, cast.stage) for cast in casts if cast.stage])
            report.outputs = [str(plan.destination.path or STREAM) for plan in plans]
            report.output = (options.output if casts[1:] else None) or report.outputs[0]


def _choose_seed(options: Options, stage: Stage | None) -> Options:
    """Draw a seed if one is needed, and leave it at the stage for a cast that resumes this one."""
    seeded = options.seeded()
    if stage and seeded is not options:
        with suppress(OSError, ValueError):
            return replace(options, seed=int((stage.root / "seed").read_text()))
        (stage.root / "seed").write_text(str(seeded.seed))
    return seeded


def _write(casts: Sequence[SourceCast], options: Options, report: Report) -> None:
    """Write every source's weights, graphs and other files at its stage, and report on them."""
    tally = Tally(options.progress, sum(f.bytes_read for cast in casts for f in cast.plan.files))
    with ExitStack() as stack:
        executor = options.executor
        if options.scheduler and any(cast.plan.destination.is_folder for cast in casts):
            from fpconv.casting.workers import connect

            executor = stack.enter_context(connect(options.scheduler))
        for cast in casts:
            results = _write_weights(cast, options, executor, tally, report)
            add_results(report, cast.plan, results, options)
            for graph in cast.plan.graphs:
                converted = write_graph(cast.plan, graph, cast.stage, options)
                report.add_graph(converted, f"{graph.path}: " if cast.plan.model.folder else "")
                enforce(converted.verdicts, report, writes=True)
            if cast.stage and cast.plan.destination.is_folder:
                write_side_files(cast.plan, cast.stage.path)


def _write_weights(
    cast: SourceCast, options: Options, executor: Executor | None, tally: Tally, report: Report
) -> list[FileResult]:
    """Write the tensor files, and write them again where their values show that the plan was wrong.

    Few tensors have to be kept, and in most models none, so this beats measuring first.
    """

    def rewrite(measured: Measurements) -> list[FileResult]:
        cast.replan(options, measured)
        tally.extend(sum(file.bytes_read for file in cast.plan.files))
        return _write_files(cast, options, executor, tally)

    results = _write_files(cast, options, executor, tally)
    if any(result.was_resumed for result in results):
        counts = [len(file.names) for file in cast.plan.files]
        resumed = sum(n for n, result in zip(counts, results, strict=True) if result.was_resumed)
        files = counted(sum(counts), "file")
        report.warnings.append(f"resumed with {resumed:,} of {files} already done")
    if options.schemes:
        from fpconv.casting.held import find_unscalable

        if chosen := find_unscalable(cast.plan, results):
            formats = {**cast.measured.formats, **chosen}
            results = rewrite(cast.measured._replace(formats=formats))
            cause = "which has no global scale here, and so too little range for them"
            lines = f"{counted(len(chosen), 'weight')} did not take nvfp4, {cause}"
            report.notes.append(Notice(f"{lines}: {some_of(chosen, 1)}", "Scales"))
    costs = (tensor.stats for result in results for tensor in result.tensors)
    is_harmed = any(cost.is_ruined or (cost.underflow and cost.much_underflow) for cost in costs)
    if options.keep_on or is_harmed or any(r.colliding or r.blurred for r in results):
        from fpconv.casting.held import find_held

        held, averted, cast.failure = find_held(cast.plan, results, options)
        if held and not cast.failure:
            results = rewrite(cast.measured._replace(held=held))
            for tensor in (tensor for result in results for tensor in result.tensors):
                tensor.stats = averted.get(tensor.name, tensor.stats)
    tensors = (tensor for result in results for tensor in result.tensors)
    if names := frozenset(t.name for t in tensors if t.on_load and t.on_load.is_ruined):
        cast.measured = cast.measured._replace(ruined_on_load=names)
        cast.plan = plan_side_files(cast.plan, options, cast.measured)
    return results


def _write_files(
    cast: SourceCast, options: Options, executor: Executor | None, tally: Tally
) -> list[FileResult]:
    plan, stage = cast.plan, cast.stage
    if plan.destination.is_folder:
        from fpconv.casting.workers import write_folder

        return write_folder(plan, stage, options, cast.measured, cast.finished, executor, tally)
    if stage:
        stage.path.unlink(missing_ok=True)
    writer = FileWriter(plan, options, tally)
    return [writer.write(file, stage.path if stage else None) for file in plan.files]


def _judge(report: Report, casts: Sequence[SourceCast], options: Options) -> Iterator[Verdict]:
    yield from map(report.judge, options.fail_on)
    yield from (cast.failure for cast in casts if cast.failure)
    # Where a model is run, the tolerance is for its outputs.
    if options.tolerance is not None and not options.runs_model:
        streamed = {step.tensor.name for cast in casts for step in cast.plan.steps}
        named = [
            (tensor.name, tensor.on_load or (Stats() if tensor.kept else tensor.stats))
            for tensor in report.tensors
            if tensor.name in streamed
        ]
        yield from [within(options.tolerance, named)] if named else []


def _idle(report: Report, plans: Sequence[Plan], options: Options) -> Iterator[str]:
    """Warn of each pattern, flag and gate that had nothing to do."""
    has_graphs = any(plan.graphs for plan in plans)
    if not has_graphs and (options.rules or options.keep):  # a graph's nodes may match too
        names = [tensor.names for plan in plans for tensor in plan.model.tensors]
        yield from unmatched("--rule", (pattern for pattern, _ in options.rules), names)
        yield from unmatched("--keep", options.keep, names)
    yield from idle_drops([plan.model for plan in plans])
    met = {
        Need.GRAPH: has_graphs,
        Need.RUN: has_graphs or options.runs_model,
        Need.FOLDER: any(plan.destination.is_folder for plan in plans),
    }
    yield from options.idle_flags([need for need in met if not met[need]])
    watched = {gate.event for gate in options.fail_on}
    overflowed = (tensor.stats.overflow for tensor in report.tensors if not tensor.kept)
    if "inf" in watched and "overflow" not in watched and any(overflowed):
        yield (
            "values overflowed, which --fail-on inf does not catch: it is for infinities in the "
            "source; add --fail-on overflow"
        )
