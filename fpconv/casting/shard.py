"""Casting the tensors of one file into another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from fpconv.casting.passes.files import PlannedFile
from fpconv.casting.plan import Step
from fpconv.containers.base import DType, Entry, Write, Writer
from fpconv.core.errors import InputError, some_of
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.rounding import Mode, Rounding
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion, carrier_of, nan_refusal
from fpconv.kernels.formulas import as_float
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import widen_words
from fpconv.stream.other_floats import scan
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Job, Runner


@dataclass
class ShardResult:
    tensors: list[TensorReport]
    colliding: dict[str, int]  # tensors of whole numbers, and how far their target can count
    size: int
    exponents: Counter[int] = field(default_factory=Counter)


def lay_out(file: PlannedFile, output: type[Writer], rounding: Rounding) -> Writer:
    """The file's writer. Whatever its container cannot hold is refused here."""
    steps, source = file.steps, file.source
    for step in steps:
        if not output.stores(step.stored):
            _refuse(step, step.stored.name)
    entries = [
        Entry(tensor, dtype, _changes(step, rounding))
        for step in steps
        for tensor, dtype in step.outputs
    ]
    ties = [(step, step.tensor.tied_to) for step in steps if step.tensor.tied_to]
    once = {step.tensor.local_name: first.local_name for step, first in ties if not step.written}
    writer = output(entries, replace(source, metadata=source.metadata | once) if once else source)
    for step in steps:
        if step.tensor.layout != "dense" and not writer.holds_sparse:
            _refuse(step, step.tensor.layout)
    if not writer.holds_metadata and (lost := [key for key in source.metadata if key != "format"]):
        writer.warnings.append(
            f"only safetensors has metadata, so this is left out: {some_of(lost)}"
        )
    for written, how in ((True, "under each of their names"), (False, "once, as loaders expect")):
        pairs = [
            f"{step.tensor.name} = {first.name}" for step, first in ties if step.written == written
        ]
        if pairs and not writer.keeps_ties:
            writer.warnings.append(f"tied tensors are written {how}: {some_of(pairs)}")
    return writer


def _refuse(step: Step, kind: str) -> None:
    raise InputError(
        f"{step.shard.path}: {step.tensor.name} is {kind}, which the output's container cannot "
        "hold; write a file of the source's own kind"
    )


def _changes(step: Step, rounding: Rounding) -> bool:
    if step.target is None:
        return False
    same = step.target == step.stored.format == step.tensor.dtype.format
    return not same or rounding.flush_subnormals or bool(step.tensor.parts)


@cache
def _conversions(
    source: Format | None,
    target: Format | None,
    stored: DType,
    loaded_as: Format | None,
    rounding: Rounding,
) -> tuple[Conversion, ...]:
    """The loader's, if it narrows the tensor, and then ours."""
    if source is None or stored.format is None:
        return ()
    on_load = (Conversion(source, loaded_as, loaded_as),) if loaded_as else ()
    if target is None:  # kept, but still scanned for NaN and infinity
        scanned_as = source if source.has_zero else FLOAT32
        return (*on_load, Conversion(source, scanned_as, scanned_as))
    return (*on_load, Conversion(source, target, stored.format, rounding))


def jobs_for(
    steps: Sequence[Step], rounding: Rounding, writes: Iterator[Write] | None
) -> list[Job]:
    jobs = []
    for step in steps:
        own = list(islice(writes, len(step.outputs))) if writes else []
        if step.encoder:
            encode = partial(step.encoder.encode, writes=own)
            jobs.append(Job(step.tensor, (), encode=encode, granule=step.encoder.granule))
            continue
        source = step.tensor.dtype.format
        conversions = _conversions(source, step.target, step.stored, step.loaded_as, rounding)
        jobs.append(Job(step.tensor, conversions, own[0] if own else None, step.target is None))
    return jobs


def cast_shard(
    writer: Writer, steps: Sequence[Step], rounding: Rounding, runner: Runner, path: Path | None
) -> ShardResult:
    """With no `path`, only measure."""
    result = ShardResult([], {}, writer.size)
    # Stochastic rounding draws its noise by each value's index in C order.
    reads = {} if rounding.mode is Mode.STOCHASTIC else writer.reorder()
    try:
        with ExitStack() as writer.resources:
            writes = iter(writer.open(path)) if path else None
            # A source at a time, as there may be more of them than files that we can hold open.
            for shard, members in groupby(steps, lambda step: step.shard):
                own = list(members)
                in_order = shard.in_order or (writer.in_order and path is not None)
                jobs = [
                    job._replace(tensor=replace(job.tensor, read=reads[job.tensor]))
                    if job.tensor in reads
                    else job
                    for job in jobs_for(own, rounding, writes)
                ]
                with shard.reading():
                    measured = runner.run(jobs, in_order=in_order)
                    for step, found in zip(own, measured, strict=True):
                        result.tensors.append(report_of(step, found.stats))
                        if step.target and _collides(step, result.tensors[-1].stats):
                            result.colliding[step.tensor.name] = 2 << step.target.mantissa_bits
            if path:
                writer.finish()
    finally:
        writer.source.release()
        del writer.resources  # a data set has a writer for each file
    result.size = path.stat().st_size if path else writer.size
    result.exponents = runner.take_exponents()
    return result


def check_nan(where: object, steps: Sequence[Step], reports: Sequence[TensorReport]) -> None:
    for step, report in zip(steps, reports, strict=True):
        if report.stats.nan and step.target and not step.target.has_nan:
            raise nan_refusal(f"{where}: {report.name}", step.target)


def report_of(step: Step, measured: Sequence[Stats]) -> TensorReport:
    tensor, stats = step.tensor, measured[-1] if measured else Stats()
    if step.target is None:
        stats.subnormal = 0  # nothing became one
    if not measured and (found := scan(tensor)):
        stats.elements, stats.nan, stats.inf = found.elements, found.nan, found.inf
    target = (step.encoder.scheme if step.encoder else step.target or tensor.dtype).name
    report = TensorReport(
        tensor.name, tensor.shape, tensor.type_name, target, step.kept, stats, bool(tensor.parts)
    )
    if step.loaded_as:
        report.loaded_as, report.on_load = step.loaded_as.name, measured[0]
    return report


def _collides(step: Step, stats: Stats) -> bool:
    """Whether these are counts or positions that have lost digits. The figures rule out most."""
    tensor, source = step.tensor, not step.encoder and step.tensor.dtype.format
    if not (
        source and step.target and stats.max_abs_error >= 1 and stats.max_abs_error.is_integer()
    ):
        return False
    exact_up_to = 2 ** (step.target.mantissa_bits + 1)
    seen: set[float] = set()
    for start in range(0, tensor.count, CHUNK):
        words = tensor.read(start, np.empty(min(CHUNK, tensor.count - start), tensor.dtype.word))
        values = np.abs(as_float(widen_words(words, source, carrier_of(source))))
        with np.errstate(invalid="ignore"):
            if not np.array_equal(values, np.rint(values)):
                return False
        # Any float is whole from 2^mantissa_bits on, and one large value is a mask.
        large = values[(values > exact_up_to) & (values < 2**source.mantissa_bits)]
        seen.update((large.min(), large.max()) if large.size else ())
    return len(seen) > 1
