"""A folder in, a complete folder out."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath

from fpconv.errors import OutputError, counted, needs_extra, some_of
from fpconv.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.jobs.folder.companions import Companions
from fpconv.jobs.folder.journal import Journal, journalled, stamp_of
from fpconv.jobs.folder.workers import Delivery, connected, run_shards
from fpconv.jobs.graph import cast_graph
from fpconv.jobs.request import Request, folder_destination
from fpconv.models.folder import Folder
from fpconv.models.folder_files import left_out_warnings, may_hold_numbers
from fpconv.models.model import open_model
from fpconv.models.source import Source
from fpconv.pipeline.cast import PlannedCast
from fpconv.pipeline.publish import check_space, check_vacant, publish
from fpconv.pipeline.report import Report
from fpconv.pipeline.run import Tally
from fpconv.pipeline.shard import ShardResult

_LARGE_FILE = 50_000_000  # more than any tokenizer, so probably weights of some kind


def cast_folder(source: Source, request: Request) -> Report:
    destination = folder_destination(request, source)
    if not request.dry_run:
        check_vacant(destination, request.force, folder=True)
    job = _FolderCast(source, request)
    if request.dry_run:
        return job.run(None, destination)
    _check_replaceable(destination, job.folder)
    with journalled(destination, stamp_of(job.folder, request.options), request.resume) as journal:
        report = job.run(journal, destination)
        publish({journal.out: destination}, request.force)
    return replace(report, output=str(destination))


class _FolderCast:
    def __init__(self, source: Source, request: Request) -> None:
        self.source, self.request = source, request
        self.reading = replace(source.options, flat=False)
        model = open_model(source.path, self.reading)
        assert model.folder
        self.folder = model.folder
        self._sort_out_graphs()
        self.planned = PlannedCast(model, request.options, None, {})
        self.companions = Companions(self.folder, self.planned)

    def _sort_out_graphs(self) -> None:
        """An ONNX model's data files go with it."""
        files, root, target = self.folder.files, self.folder.root, self.request.options.target
        if files.weights and target not in (FLOAT16, BFLOAT16, FLOAT32):
            files.left_out |= dict.fromkeys(
                files.onnx, f"ONNX models are not converted to {target}"
            )
            files.onnx = []
        for graph in files.onnx:
            with needs_extra("onnx", f"{root / graph}: an ONNX model"):
                from fpconv.onnx.files import external_files

            data = {path.resolve() for path in external_files(root / graph)}
            files.copied = [path for path in files.copied if (root / path).resolve() not in data]
            files.left_out = {
                p: why for p, why in files.left_out.items() if (root / p).resolve() not in data
            }

    def run(self, journal: Journal | None, destination: Path) -> Report:
        options, files = self.request.options, self.folder.files
        shards = range(len(files.weights))
        passes = 2 if options.keep_on else 1
        tally = Tally(self.request.progress, passes * sum(map(self.planned.bytes_read, shards)))
        with connected(self.request.scheduler) as executor:
            if options.keep_on:
                trial = run_shards(
                    self.planned, self.reading, dict.fromkeys(shards), executor, tally
                )
                self.planned = self.planned.held_back(result for _, result in trial)
                self.companions = Companions(self.folder, self.planned)
            results, todo = self._outstanding(journal, destination)
            resumed = len(results)
            tally(sum(map(self.planned.bytes_read, results)))
            with closing(
                run_shards(self.planned, self.reading, todo, executor, tally)
            ) as finishing:
                for shard, result in finishing:
                    results[shard] = result
                    if journal:
                        journal.record(shard, result)

        report = self.planned.report(self.source.label, [results[shard] for shard in shards])
        report.warnings += left_out_warnings(files.left_out)
        report.warnings += self._misleading_files()
        if resumed:
            report.warnings.append(
                f"resumed with {resumed:,} of {counted(len(shards), 'shard')} already done"
            )
        report.enforce(options.fail_on)
        for graph in files.onnx:
            self._cast_graph(graph, journal, report)
        report.enforce(options.fail_on)
        if journal:
            self.companions.write(journal.out)
        return report

    def _misleading_files(self) -> Iterator[str]:
        target = self.request.options.target
        unconverted = [
            str(path)
            for path in self.companions.copied
            if may_hold_numbers(path) or (self.folder.root / path).stat().st_size > _LARGE_FILE
        ]
        if unconverted:
            yield f"copied as they are, not converted: {some_of(unconverted, 6)}"
        variants = [
            str(path)
            for path in self.folder.files.weights
            if (named := re.search(r"\.(fp16|bf16|fp32)[.-]", path.name))
            and named[1] != target.short_name
        ]
        if variants:
            yield f"cast to {target}, whatever their names say: {some_of(variants)}"

    def _outstanding(
        self, journal: Journal | None, destination: Path
    ) -> tuple[dict[int, ShardResult], dict[int, Delivery | None]]:
        """The shards that an earlier run finished, and those still to do."""
        files = self.folder.files
        if journal is None:
            return {}, dict.fromkeys(range(len(files.weights)))
        done: dict[int, ShardResult] = {}
        todo: dict[int, Delivery | None] = {}
        for shard, relative in enumerate(files.weights):
            path = journal.out / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            if result := journal.finished(shard, path):
                done[shard] = result
            else:
                todo[shard] = Delivery(path, journal.work)
        check_space(
            destination,
            self.companions.size + sum(self.planned.writers[shard].size for shard in todo),
        )
        return done, todo

    def _cast_graph(self, relative: PurePosixPath, journal: Journal | None, report: Report) -> None:
        path = journal.out / relative if journal else None
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            for stale in (path, path.with_name(f"{path.name}.data")):
                stale.unlink(missing_ok=True)
        part = cast_graph(self.folder.root / relative, path, self.request)
        report.exponents = dict(Counter(report.exponents) + Counter(part.exponents))
        for graph in part.graphs:
            graph.file = str(relative)
        report.graphs += part.graphs
        report.tensors += (
            replace(tensor, name=f"{relative}/{tensor.name}") for tensor in part.tensors
        )
        report.warnings += (f"{relative}: {warning}" for warning in part.warnings)
        report.bytes_in += part.bytes_in
        report.bytes_out += part.bytes_out


def _check_replaceable(destination: Path, folder: Folder) -> None:
    """--force replaces an earlier output. It must not be a way to delete anything else."""
    source, target = folder.root.resolve(), destination.parent.resolve() / destination.name
    if source in target.parents:
        raise OutputError(f"{destination}: it lies inside the source; choose a place outside it")
    if target in source.parents or (
        target != source and target in (Path.cwd(), *Path.cwd().parents)
    ):
        raise OutputError(
            f"{destination}: it holds the source or the working folder; choose a new name"
        )
    if target == source:
        lost = [*map(str, folder.files.left_out), *(p.name for p in source.glob(".git"))]
        if lost:
            raise OutputError(
                f"{destination}: casting in place would lose {some_of(lost)}; choose a new name"
            )
    elif target.is_dir() and not target.is_symlink():
        for child in target.iterdir():
            if child.is_dir() and not (folder.root / child.name).is_dir() and any(child.iterdir()):
                raise OutputError(
                    f"{destination}: replacing it would delete {child.name}/, which is no part of "
                    "this model; name the new folder itself"
                )
        held = list(target.rglob("*"))
        if held and not any(may_hold_numbers(path) for path in held):
            raise OutputError(
                f"{destination}: it holds no weights, so it is not an earlier output; "
                "remove it yourself, or choose a new name"
            )
