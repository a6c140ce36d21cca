"""One source's cast: its weights, its graphs and its other files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from fpconv.casting.destination import destination_of, folder_place
from fpconv.casting.journal import Journal
from fpconv.casting.leftovers import add_leftovers, check_nothing_is_lost
from fpconv.casting.report import Report
from fpconv.casting.request import Request
from fpconv.casting.shard import ShardResult
from fpconv.casting.side_files import SideFiles
from fpconv.casting.weights import PlannedCast, Recipe
from fpconv.casting.workers import Lot, lots_of, run_lots
from fpconv.core.errors import GateError, InputError, UsageError, counted, needs_extra, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.source.folder_files import LOADER_NAME, is_plain, plain_name
from fpconv.source.model import Model, WeightSet
from fpconv.source.reading import TREES, read_weights
from fpconv.storage.transaction import Place
from fpconv.stream.runner import Advance

if TYPE_CHECKING:
    from concurrent.futures import Executor


class ModelCast:
    """Making one plans the cast, and refuses all that can be refused without reading values."""

    def __init__(self, model: Model, request: Request, *, alone: bool) -> None:
        self.model, self.request = model, request
        self.destination = destination = destination_of(model, request, alone=alone)
        how = destination.arrangement
        gathers = how.one_file and model.folder
        if not model.options.flat and any(
            shard.container in TREES and (gathers or how.container not in (None, shard.container))
            for shard in model.shards
        ):
            read_weights(model, flat=True)  # the output has no place for a tree
        self.left_out: dict[PurePosixPath, str] = {}
        self.graphs: list[WeightSet] = []
        self.rescaled: Any = None  # the report of --rescale
        recipe = Recipe(
            options=replace(request.options, given={}, progress=None, executor=None),
            arrangement=how,
            sets=frozenset(weights.name for weights in self._sort_out()),
            writes_config=destination.is_folder and not destination.adds_variant,
        )
        self.planned = PlannedCast(model, recipe)
        check_nothing_is_lost(self.planned, destination)

    def _sort_out(self) -> Iterator[WeightSet]:
        """The sets to stream. The rest are graphs to convert, or are left out."""
        model, destination, target = self.model, self.destination, self.request.options.target
        how, why_no_graphs = destination.arrangement, None
        if self.request.options.schemes and all(weights.is_graph for weights in model.sets):
            raise UsageError(
                f"{model.label}: ONNX models are not written in scaled schemes; use --to fp16"
            )
        if model.folder and how.one_file:
            why_no_graphs = "they are graphs, and the output is one file"
        elif model.folder and not all(weights.is_graph for weights in model.sets):
            if self.request.options.schemes or target not in (FLOAT16, BFLOAT16, FLOAT32):
                why_no_graphs = f"ONNX models are not converted to {self.request.options.to.name}"
            elif destination.adds_variant:
                why_no_graphs = "ONNX models have no variants"
        for name, error in model.broken_graphs.items():
            if not why_no_graphs:
                raise error
            self.left_out[name] = why_no_graphs
        names = {weights.name for weights in model.sets}
        plain = {plain_name(name) for name in names if is_plain(name)}
        for weights in model.sets:
            named = LOADER_NAME.fullmatch(weights.name.name) if how.variant else None
            if named and named["variant"] and plain_name(weights.name) in plain:
                self.left_out[weights.name] = "--variant casts the plain weights instead"
            elif how.variant and destination.adds_variant and not (named or weights.is_graph):
                self.left_out[weights.name] = "loaders look for no variant of them"
            elif not weights.is_graph or not (model.folder or how.container == "onnx"):
                yield weights
            elif why_no_graphs:
                self.left_out[weights.name] = why_no_graphs
            elif dropped := weights.shards[0].dropped:
                raise UsageError(f"{model.label}: its graph needs {dropped[0]}; do not --drop it")
            else:
                self.graphs.append(weights)
        if self.left_out.keys() >= names:
            raise InputError(
                f"{model.label}: it holds only {some_of(map(str, names))}, for which this output "
                "has no place; name one, or write a new folder"
            )

    def side_files(self) -> SideFiles:
        return SideFiles(self.planned, self.rescaled and self.rescaled.edit_config)

    def place(self) -> Place:
        """As the plan stands. Standard output, which has none, goes through a temporary file."""
        model, path, side = self.model, self.destination.path or Path("stdout"), self.side_files()
        bits = self.request.options.target.bits
        size = side.size + sum(writer.size for writer in self.planned.writers)
        size += sum(
            t.count * bits // 8 if t.dtype.format else t.size
            for g in self.graphs
            for t in g.tensors
        )
        with_data = [g.name for g in self.graphs if g.shards[0].data_files]
        if not self.destination.is_folder:
            files = [path, *(path.with_name(f"{path.name}.data") for _ in with_data)]
            return Place(
                path, False, size, files, source=model if self.destination.in_place else None
            )
        written = [*(file.path for file in self.planned.files), *side.paths]
        written += [
            *(g.name for g in self.graphs),
            *(n.with_name(f"{n.name}.data") for n in with_data),
        ]
        return folder_place(model, self.destination, written, size)

    @property
    def bytes_to_read(self) -> int:
        passes = 2 if self.request.options.keep_on else 1
        return passes * sum(step.tensor.size for step in self.planned.steps)

    def run(
        self,
        staged: Path | None,
        journal: Journal | None,
        executor: Executor | None,
        advance: Advance,
    ) -> Report:
        """Write the output at `staged`, or only measure. A folder has a journal."""
        executor = executor if self.destination.is_folder else None
        if self.request.options.keep_on:
            trial, _ = self._write(None, None, executor, advance)
            self.planned = self.planned.held_back(trial)
        results, resumed = self._write(staged, journal, executor, advance)
        report = self.planned.report(results)
        add_leftovers(report, self.planned, self.destination, self.left_out)
        if resumed:
            report.warnings.append(
                f"resumed with {resumed:,} of {counted(len(results), 'file')} already done"
            )
        for graph in self.graphs:
            self._cast_graph(graph, staged, report)
        if staged and self.destination.is_folder:
            self.side_files().write(staged)
        return report

    def _write(
        self,
        staged: Path | None,
        journal: Journal | None,
        executor: Executor | None,
        advance: Advance,
    ) -> tuple[list[ShardResult], int]:
        """Each file's result, and how many of them an earlier run had finished."""
        planned = self.planned
        if not self.destination.is_folder:
            return [planned.run(file, staged, advance) for file in range(len(planned.files))], 0
        lots, todo = lots_of(planned), {}
        done: dict[int, list[ShardResult]] = {}

        def paths(journal: Journal, lot: int) -> list[Path]:
            return [journal.out / planned.files[file].path for file in lots[lot]]

        for number, files in enumerate(lots):
            if journal and (results := journal.finished(number, paths(journal, number))):
                done[number] = results
                advance(sum(map(planned.bytes_read, files)))
            else:
                todo[number] = Lot(files, journal.out, journal.work) if journal else Lot(files)
        resumed = sum(map(len, done.values()))
        with closing(run_lots(planned, todo, executor, advance)) as finishing:
            for number, done[number] in finishing:
                if journal:
                    journal.record(
                        number, dict(zip(paths(journal, number), done[number], strict=True))
                    )
        return [result for number in range(len(lots)) for result in done[number]], resumed

    def _cast_graph(self, graph: WeightSet, staged: Path | None, report: Report) -> None:
        model, request, source = self.model, self.request, graph.shards[0].path
        with needs_extra("onnx", f"{source}: an ONNX model"):
            from fpconv.onnx.files import cast_onnx_file

        if staged and model.folder:
            staged /= graph.name
            staged.parent.mkdir(parents=True, exist_ok=True)
            for earlier in (staged, staged.with_name(f"{staged.name}.data")):
                earlier.unlink(missing_ok=True)

        def absorb(part: Report) -> None:
            for converted in part.graphs:
                converted.file = graph.prefix.rstrip("/") or model.label
            if model.folder:
                part.warnings = [f"{graph.name}: {warning}" for warning in part.warnings]
            report.absorb(part)

        try:
            absorb(cast_onnx_file(source, staged, request.options, request.progress, graph.prefix))
        except GateError as error:
            absorb(error.report)
            error.report = report
            raise
