"""Casting the tensors of one file into another."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from fpconv.containers.base import Checkpoint, DType, Entry, Tensor, Write, Writer
from fpconv.errors import InputError, some_of
from fpconv.formats import FLOAT32, Format
from fpconv.kernels.conversion import Conversion, carrier_of, nan_refusal
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import ARRAYS, widened
from fpconv.kernels.stats import Stats
from fpconv.models.scaled.scheme import metadata_after
from fpconv.pipeline.plan import Step
from fpconv.pipeline.report import TensorReport
from fpconv.pipeline.run import Job, Runner
from fpconv.rounding import Rounding


@dataclass
class ShardResult:
    tensors: list[TensorReport]
    colliding: dict[str, int]  # tensors of whole numbers, and how far their target can count
    size: int
    exponents: Counter[int] = field(default_factory=Counter)


def lay_out(
    source: Checkpoint, steps: Sequence[Step], output: type[Writer], rounding: Rounding
) -> Writer:
    """The writer for these steps. Whatever the output cannot hold is refused here."""
    for step in steps:
        if not output.stores(step.stored):
            _refuse(source, step.tensor, step.stored.name)
    entries = [Entry(step.tensor, step.stored, _changes(step, rounding)) for step in steps]
    decoded = (step.tensor.local_name for step in steps if step.tensor.parts)
    writer = output(entries, replace(source, metadata=metadata_after(source.metadata, decoded)))
    for step in steps:
        if step.tensor.layout != "dense" and not writer.holds_sparse:
            _refuse(source, step.tensor, step.tensor.layout)
    if not writer.holds_metadata and (lost := [key for key in source.metadata if key != "format"]):
        writer.warnings.append(
            f"only safetensors has metadata, so this is left out: {some_of(lost)}"
        )
    ties = [f"{t.name} = {t.tied_to.name}" for t, _, _ in entries if t.tied_to]
    if ties and not writer.keeps_ties:
        writer.warnings.append(
            f"tied tensors are written under each of their names: {some_of(ties)}"
        )
    return writer


def _refuse(source: Checkpoint, tensor: Tensor, kind: str) -> None:
    raise InputError(
        f"{source.path}: {tensor.name} is {kind}, which the output's container cannot hold; "
        f"write a file of the source's own kind"
    )


def _changes(step: Step, rounding: Rounding) -> bool:
    if step.target is None:
        return False
    same = step.target == step.stored.format == step.tensor.dtype.format
    return not same or rounding.flush_subnormals or bool(step.tensor.parts)


@cache
def _conversions(
    source: Format | None, target: Format | None, stored: DType, rounding: Rounding
) -> tuple[Conversion, ...]:
    if source is None or stored.format is None:
        return ()
    if target is None:  # kept, but still scanned for NaN and infinity
        scanned_as = source if source.has_zero else FLOAT32
        return (Conversion(source, scanned_as, scanned_as),)
    return (Conversion(source, target, stored.format, rounding),)


def jobs_for(
    steps: Sequence[Step], rounding: Rounding, writes: Iterable[Write | None]
) -> list[Job]:
    return [
        Job(
            step.tensor,
            _conversions(step.tensor.dtype.format, step.target, step.stored, rounding),
            write,
            step.target is None,
        )
        for step, write in zip(steps, writes, strict=False)
    ]


def cast_shard(
    writer: Writer, steps: Sequence[Step], rounding: Rounding, runner: Runner, path: Path | None
) -> ShardResult:
    """With no `path`, only measure."""
    source = writer.source
    try:
        with writer.resources:
            writes = writer.open(path) if path else [None] * len(steps)
            in_order = source.in_order or (writer.in_order and path is not None)
            measured = runner.run(jobs_for(steps, rounding, writes), in_order=in_order)
            reports = [
                _report(step, *result.stats) for step, result in zip(steps, measured, strict=True)
            ]
            colliding = {
                step.tensor.name: 2 << step.target.mantissa_bits
                for step, report in zip(steps, reports, strict=True)
                if step.target and _collides(step, report.stats)
            }
            source.verify()
            if path:
                writer.finish()
    finally:
        source.release()
    size = path.stat().st_size if path else writer.size
    return ShardResult(reports, colliding, size, runner.take_exponents())


def check_nan(where: object, steps: Sequence[Step], reports: Sequence[TensorReport]) -> None:
    for step, report in zip(steps, reports, strict=True):
        if report.stats.nan and step.target and not step.target.has_nan:
            raise nan_refusal(f"{where}: {report.name}", step.target)


def _report(step: Step, stats: Stats | None = None) -> TensorReport:
    tensor, stats = step.tensor, stats or Stats()
    if step.target is None:
        stats.subnormal = 0  # nothing became one
    target = step.target.name if step.target else tensor.dtype.name
    return TensorReport(
        tensor.name, tensor.shape, tensor.type_name, target, step.kept, stats, bool(tensor.parts)
    )


def _collides(step: Step, stats: Stats) -> bool:
    """Whether these are counts or positions that have lost digits. The figures rule out most."""
    tensor, source = step.tensor, step.tensor.dtype.format
    if not (
        source and step.target and stats.max_abs_error >= 1 and stats.max_abs_error.is_integer()
    ):
        return False
    exact_up_to = 2 ** (step.target.mantissa_bits + 1)
    seen: set[float] = set()
    for start in range(0, tensor.count, CHUNK):
        words = tensor.read(start, np.empty(min(CHUNK, tensor.count - start), tensor.dtype.word))
        values = np.abs(ARRAYS.as_float(widened(words, source, carrier_of(source))))
        with np.errstate(invalid="ignore"):
            if not np.array_equal(values, np.rint(values)):
                return False
        # Any float is whole from 2^mantissa_bits on, and one large value is a mask.
        large = values[(values > exact_up_to) & (values < 2**source.mantissa_bits)]
        seen.update((large.min(), large.max()) if large.size else ())
    return len(seen) > 1
