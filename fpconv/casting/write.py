"""Writing one file of a plan, and measuring its tensors on the way."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fpconv.casting.plan import Convert, GraphFile, Keep, Plan, Quantize, Step, TensorFile
from fpconv.casting.publish import Stage
from fpconv.containers.base import Checkpoint, DType, Tensor, Write
from fpconv.core.errors import needs_extra
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.rounding import Mode, Rounding
from fpconv.core.stats import BLURRED, Norm, Stats
from fpconv.kernels.conversion import Conversion, Words, carrier_of
from fpconv.kernels.formulas import as_float
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import widen_words
from fpconv.options import Options
from fpconv.storage.jsonfile import write_json
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Advance, Job, Runner

if TYPE_CHECKING:
    from fpconv.onnx.summary import GraphCast

_EVEN = 0.8  # the root mean square of some values, over their largest


@dataclass(eq=False)
class FileResult:
    """What writing one `TensorFile` showed."""

    size: int
    tensors: list[TensorReport] = field(default_factory=list)
    # Tensors of whole numbers that lost digits, each with how far its target can count.
    colliding: dict[str, int] = field(default_factory=dict)
    blurred: list[str] = field(default_factory=list)  # arrays whose error rivals their spread
    exponents: Counter[int] = field(default_factory=Counter)
    was_resumed: bool = False  # an earlier run wrote it


class FileWriter:
    """Writes a plan's tensor files one at a time, with one set of kernels for all of them."""

    def __init__(self, plan: Plan, options: Options, advance: Advance | None = None) -> None:
        self.plan, self._rounding = plan, options.rounding
        profile = options.html is not None
        self._runner = Runner(options.backend, options.threads, options.seed, profile, advance)
        if len(plan.model.shards) > 1:  # a back end is chosen by the size of the whole job
            self._runner.prepare(_jobs_for(plan.steps, options.rounding, None))

    def write(self, file: TensorFile, path: Path | None) -> FileResult:
        """Write a file at `path`, or only measure it if there is none."""
        writer, result = file.writer, FileResult(file.writer.size)
        # Stochastic rounding draws its noise by each value's index in C order.
        reads = {} if self._rounding.mode is Mode.STOCHASTIC else writer.reorder()
        try:
            with ExitStack() as writer.resources:
                writes = iter(writer.open(path)) if path else None
                # A source at a time, as there may be more of them than files that we can hold open.
                for shard, members in groupby(file.steps, lambda step: step.shard):
                    steps = list(members)
                    jobs = [
                        job._replace(tensor=replace(job.tensor, read=reads[job.tensor]))
                        if job.tensor in reads
                        else job
                        for job in _jobs_for(steps, self._rounding, writes)
                    ]
                    in_order = shard.in_order or (writer.in_order and path is not None)
                    with shard.reading():
                        measured = self._runner.run(jobs, in_order=in_order)
                        for step, found in zip(steps, measured, strict=True):
                            result.tensors.append(_report_step(step, found.stats))
                            if limit := _counting_limit(step, result.tensors[-1].stats):
                                result.colliding[step.tensor.name] = limit
                            if _is_blurred(step, result.tensors[-1].stats):
                                result.blurred.append(step.tensor.name)
                if path:
                    writer.finish()
        finally:
            writer.source.release()
            del writer.resources  # a data set has a writer for each file
        result.size = path.stat().st_size if path and not writer.source.bundled else writer.size
        result.exponents = self._runner.take_exponents()
        return result


def scan_kept(steps: Sequence[Step], shard: Checkpoint, runner: Runner) -> list[TensorReport]:
    """Count the NaNs and infinities in tensors of one file that are kept, and write nothing."""
    with shard.reading():
        measured = runner.run(list(_jobs_for(steps, Rounding(), None)), in_order=shard.in_order)
        return [_report_step(s, found.stats) for s, found in zip(steps, measured, strict=True)]


def _jobs_for(
    steps: Sequence[Step], rounding: Rounding, writes: Iterator[Write] | None
) -> Iterator[Job]:
    for (action, dtype, loaded_as), alike in groupby(
        steps, lambda step: (step.action, step.tensor.dtype, step.loaded_as)
    ):
        if isinstance(action, Quantize):
            for step in alike:
                own = list(islice(writes, len(step.outputs))) if writes else []
                encode = partial(action.encoder.encode, writes=own)
                yield Job(step.tensor, (), encode=encode, granule=action.encoder.granule)
            continue
        target, stored = action if isinstance(action, Convert) else (None, dtype)
        conversions = _conversions(dtype.format, target, stored, loaded_as, rounding)
        for step in alike:
            write = next(writes) if writes and step.written else None
            yield Job(step.tensor, conversions, write, target is None)


@cache
def _conversions(
    source: Format | None,
    target: Format | None,
    stored: DType,
    loaded_as: Format | None,
    rounding: Rounding,
) -> tuple[Conversion, ...]:
    """List what a tensor goes through: its loader's cast, if that narrows it, and then ours."""
    if source is None or stored.format is None:
        return ()
    on_load = (Conversion(source, loaded_as, loaded_as),) if loaded_as else ()
    if target is None:  # kept, but still scanned for NaN and infinity
        scanned_as = source if source.has_zero else FLOAT32
        return (*on_load, Conversion(source, scanned_as, scanned_as))
    return (*on_load, Conversion(source, target, stored.format, rounding))


def _report_step(step: Step, measured: Sequence[Stats]) -> TensorReport:
    tensor, action, stats = step.tensor, step.action, measured[-1] if measured else Stats()
    if not measured and tensor.dtype.may_hide_floats:
        from fpconv.stream.other_floats import scan

        if found := scan(tensor):
            stats.elements, stats.nan, stats.inf = found.elements, found.nan, found.inf
    if isinstance(action, Keep):
        stats.subnormal = 0  # nothing became one
        target, reason = tensor.dtype.name, action.reason
    else:
        to = action.target if isinstance(action, Convert) else action.encoder.scheme
        target, reason = to.name, None
    report = TensorReport(
        tensor.name, tensor.shape, tensor.type_name, target, reason, stats, bool(tensor.parts)
    )
    if step.loaded_as:
        report.loaded_as, report.on_load = step.loaded_as.name, measured[0]
    return report


def _counting_limit(step: Step, stats: Stats) -> int | None:
    """Return how far the target can count, if these are counts or positions that go further."""
    tensor, source, error = step.tensor, step.tensor.dtype.format, stats.max_abs_error
    # The figures rule out most tensors, which so are not read again.
    if not (source and isinstance(step.action, Convert) and error >= 1 and error.is_integer()):
        return None
    limit = 2 << step.action.target.mantissa_bits
    seen: set[float] = set()
    for words in _chunks(tensor):
        values = np.abs(as_float(widen_words(words, source, carrier_of(source))))
        with np.errstate(invalid="ignore"):
            if not np.array_equal(values, np.rint(values)):
                return None
        # Any float is whole from 2^mantissa_bits on, and one large value is a mask.
        large = values[(values > limit) & (values < 2**source.mantissa_bits)]
        seen.update((large.min(), large.max()) if large.size else ())
    return limit if len(seen) > 1 else None


def _is_blurred(step: Step, stats: Stats) -> bool:
    """Whether an array's values lie so close together, as times do, that rounding merges them."""
    source, norm = step.tensor.dtype.format, stats.value_norm
    if not (source and step.shard.container.is_data and isinstance(step.action, Convert)):
        return False
    # Only values of much the same size can be, so most arrays are not read again.
    finite = stats.elements - stats.nan - stats.inf
    if stats.overflow or not (stats.inexact and norm.squares > _EVEN**2 * finite):
        return False
    from fpconv.kernels.profile import Profile, Profiler

    profiler = Profiler(source, "numpy", 0)
    std = Profile.total(profiler.profile(words, [0])[0] for words in _chunks(step.tensor)).std
    return bool(std) and stats.error_norm.over(Norm(std, finite)) > BLURRED


def _chunks(tensor: Tensor) -> Iterator[Words]:
    for start in range(0, tensor.count, CHUNK):
        yield tensor.read(start, np.empty(min(CHUNK, tensor.count - start), tensor.dtype.word))


def write_graph(plan: Plan, graph: GraphFile, stage: Stage | None, options: Options) -> GraphCast:
    """Convert an ONNX model, and write it at the stage if there is one."""
    source, prefix = graph.weights.shards[0].path, graph.weights.prefix
    with needs_extra("onnx", f"{source}: an ONNX model"):
        from fpconv.onnx.files import convert_file

    path = stage.path if stage else None
    if path and plan.destination.is_folder:
        path /= graph.path
        path.parent.mkdir(parents=True, exist_ok=True)
        for earlier in (path, path.with_name(f"{path.name}.data")):  # a resumed cast redoes graphs
            earlier.unlink(missing_ok=True)
    converted = convert_file(source, path, options, prefix, piped=not plan.destination.path)
    converted.graph.file = prefix.rstrip("/") or plan.model.label
    return converted


def write_side_files(plan: Plan, folder: Path) -> None:
    """Write a folder's indexes and configs, and copy its other files."""
    for file in (*plan.side_files, *plan.indexes):
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.document is not None:
            write_json(path, file.document)
        elif plan.model.folder:
            source = plan.model.folder.root / file.path
            path.unlink(missing_ok=True)
            # With the source's mode under the umask, as `cp` does, but never read-only.
            path.touch(source.stat().st_mode & 0o777 | 0o200)
            shutil.copyfile(source, path)
