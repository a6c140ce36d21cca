"""The data of a model's weights: converting it, measuring it, and joining it to its skeleton."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from math import fsum, inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper

from fpconv.containers.base import Checkpoint, DType, Tensor, Write
from fpconv.containers.onnx import Weight, listed_weights, tensor_for
from fpconv.containers.onnx_model import FORMATS, Skeleton, tensors_in
from fpconv.containers.onnx_wire import (
    Hole,
    forget_place,
    location_of,
    refer,
    size_of_piece,
    with_holes,
)
from fpconv.containers.registry import ONNX
from fpconv.core.formats import FLOAT32
from fpconv.core.stats import Stats
from fpconv.graph.edit import copied
from fpconv.kernels.conversion import Conversion, Words
from fpconv.options import Options, ProgressCallback
from fpconv.shifts.tensors import Shift, apply_shifts
from fpconv.storage.positional import OutputFile, pack
from fpconv.stream.runner import Job, Runner, Tally

PROTOBUF_LIMIT = (1 << 31) - 1

# Runtimes map external data into memory, for which Windows wants multiples of 64 KiB.
_MAPPED_FROM, _MAPPED_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64


class Extent(NamedTuple):
    """The span of a weight's finite values."""

    lowest: float = 0.0
    highest: float = 0.0
    least: float = inf  # the smallest magnitude but zero; not looked for in a matrix

    @property
    def peak(self) -> float:
        return max(-self.lowest, self.highest)


class Payload(NamedTuple):
    """A tensor of the source, and the type to give it on the way out."""

    tensor: Tensor
    dtype: DType


class WeightStore:
    """The data behind a skeleton and the models that are made from it.

    Converting a large weight only notes what to do. The work is done when it is written.
    """

    def __init__(self, skeleton: Skeleton, options: Options) -> None:
        self.skeleton, self._rounding = skeleton, options.rounding
        self._runner = Runner(options.backend, options.threads, options.seed)
        self._stats: dict[Payload, Stats] = {}
        self.listed: dict[str, Tensor] = {}
        self._payloads: dict[str, Payload] = {}  # by location
        for name, weight in listed_weights(skeleton.model).items():
            self.listed[name] = tensor = tensor_for(skeleton, name, weight)
            if location := location_of(weight.tensor):
                self._payloads[location] = Payload(tensor, tensor.dtype)

    def size_of(self, location: str) -> int:
        tensor, dtype = self._payloads[location]
        return dtype.size_of(tensor.count)

    def convert(self, weights: Sequence[Weight], target: int) -> None:
        """Change the type of weights, in the model that they were found in."""
        payloads = [self.payload(weight, target) for weight in weights]
        self._runner.prepare([self._job(p, None) for p in payloads])  # by the size of them all
        small = [p for w, p in zip(weights, payloads, strict=True) if not location_of(w.tensor)]
        data = iter(self._read_all(small))
        for weight, payload in zip(weights, payloads, strict=True):
            weight.tensor.data_type = target
            if location := location_of(weight.tensor):
                refer(weight.tensor, f"{location}>{target}")
                self._payloads[location_of(weight.tensor)] = payload
            else:
                weight.fill_with(next(data))

    def shift(
        self, model: ModelProto, weights: Mapping[Weight, str], exponents: Mapping[str, int]
    ) -> None:
        """Multiply float32 weights, each given with its listed name, by powers of two."""
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        before = Checkpoint(Path(self.skeleton.label), ONNX, [*self.listed.values()], metadata)
        after = apply_shifts(before, {name: Shift((k,)) for name, k in exponents.items()})
        self.listed = {tensor.name: tensor for tensor in after.tensors}
        helper.set_model_props(model, after.metadata)
        for weight, name in weights.items():
            payload = Payload(self.listed[name], DType.of(FLOAT32))
            if location := location_of(weight.tensor):
                refer(weight.tensor, f"{location}*")
                self._payloads[location_of(weight.tensor)] = payload
            else:
                weight.fill_with(self._read_all([payload])[0])

    def payload(self, weight: Weight, target: int | None = None) -> Payload:
        if location := location_of(weight.tensor):
            tensor = self._payloads[location].tensor
        else:
            tensor = tensor_for(self.skeleton, weight.name, weight)
        return Payload(tensor, DType.of(FORMATS[target]) if target else tensor.dtype)

    def read(self, location: str) -> bytes:
        return self._read_all([self._payloads[location]])[0]

    def array(self, weight: Weight) -> NDArray[Any]:
        element = weight.tensor.data_type
        (data,) = self._read_all([self.payload(weight, element if element in FORMATS else None)])
        return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(element))

    def write(self, places: Sequence[tuple[str, int]], file: OutputFile) -> None:
        """Write the data of each location at its offset."""
        payloads = [self._payloads[location] for location, _ in places]
        pairs = zip(places, payloads, strict=True)
        self._run(payloads, [file.values_at(at, payload.dtype) for (_, at), payload in pairs])

    def start_output(self, profile: bool, progress: ProgressCallback | None) -> None:
        """Begin the one pass that the report describes."""
        self._stats.clear()
        self._runner.profile = profile
        self._runner.advance = Tally(progress, sum(t.size for t in self.listed.values()))

    def exponents(self) -> dict[int, int]:
        return dict(self._runner.take_exponents())

    def stats(self, payloads: Sequence[Payload]) -> list[Stats]:
        """Measure each payload. What was written is not read again."""
        new = [payload for payload in payloads if payload not in self._stats]
        self._run(new, [None] * len(new))
        return [self._stats[payload] for payload in payloads]

    def extents(self, weights: Sequence[Weight]) -> list[Extent]:
        parts = self._scan(weights, lambda weight, values: _extent_of(values, weight.is_matrix))
        columns = (tuple(zip(Extent(), *found, strict=True)) for found in parts)
        return [Extent(min(low), max(high), min(least)) for low, high, least in columns]

    def mean_sizes(self, weights: Sequence[Weight]) -> list[float]:
        parts = self._scan(weights, lambda _, values: float(np.abs(values).sum()))
        return [fsum(sums) / (w.count or 1) for w, sums in zip(weights, parts, strict=True)]

    def _scan(self, weights: Sequence[Weight], of: Callable[[Weight, Any], Any]) -> list[list[Any]]:
        """Compute a figure for each chunk of each weight, in any order."""
        parts: dict[Weight, list[Any]] = {weight: [] for weight in weights}

        def scan(weight: Weight, dtype: np.dtype[Any], start: int, words: Words) -> None:
            parts[weight].append(of(weight, words.view(dtype)))

        tensors = {weight: self.payload(weight).tensor for weight in weights}
        self._runner.run(
            [Job(t, (), partial(scan, w, np.dtype(t.dtype.name))) for w, t in tensors.items()]
        )
        return list(parts.values())

    def _read_all(self, payloads: Sequence[Payload]) -> list[bytes]:
        def put(array: Words, start: int, words: Words) -> None:
            array[start : start + words.size] = words

        arrays = [np.empty(tensor.count, dtype.word) for tensor, dtype in payloads]
        self._run(payloads, [partial(put, array) for array in arrays])
        return [
            (array if dtype.bits >= 8 else pack(array, dtype.bits)).tobytes()
            for array, (_, dtype) in zip(arrays, payloads, strict=True)
        ]

    def _run(self, payloads: Sequence[Payload], writes: Sequence[Write | None]) -> None:
        results = self._runner.run(list(map(self._job, payloads, writes)))
        for payload, result in zip(payloads, results, strict=True):
            self._stats[payload] = Stats.total(result.stats)

    def _job(self, payload: Payload, write: Write | None) -> Job:
        source, target = payload.tensor.dtype.format, payload.dtype.format
        if source and target and source != target:
            return Job(payload.tensor, (Conversion(source, target, target, self._rounding),), write)
        scanned = source if source and source.has_zero else FLOAT32  # for NaN and infinity
        scans = (Conversion(source, scanned, scanned),) if source else ()
        return Job(payload.tensor, scans, write, copy=True)


def _extent_of(values: NDArray[Any], is_matrix: bool) -> Extent:
    if values.dtype != np.float32:
        values = values.astype(np.float64)
    lowest, highest = float(values.min()), float(values.max())
    if not -inf < lowest <= highest < inf:
        values = np.where(np.isfinite(values), values, 0)
        lowest, highest = float(values.min()), float(values.max())
    least = inf if is_matrix else float(np.abs(values).min(where=values != 0, initial=inf))
    return Extent(lowest, highest, least)


class DataFile:
    """External data, which holds each tensor once for any number of models."""

    def __init__(self, store: WeightStore) -> None:
        self.store, self.size = store, 0
        self._places: dict[str, tuple[str, int]] = {}
        self._unwritten: list[tuple[str, int]] = []

    def refer_to_data(self, skeleton: ModelProto, name: str) -> ModelProto:
        """Copy a model, with its large tensors in files. New ones go in the file `name`."""
        model, self.size = copied(skeleton), 0
        for tensor in tensors_in(model):
            if location := location_of(tensor):
                size = self.store.size_of(location)
                if location not in self._places:
                    alignment = _MAPPED_ALIGNMENT if size >= _MAPPED_FROM else _ALIGNMENT
                    self.size += -self.size % alignment
                    self._places[location] = name, self.size
                    self._unwritten.append((location, self.size))
                    self.size += size
                file, offset = self._places[location]
                refer(tensor, file, offset=offset, length=size)
        return model

    def write(self, path: Path) -> None:
        """Write the tensors that were new to the last model."""
        if self._unwritten:
            with closing(OutputFile(path, self.size)) as file:
                self.store.write(self._unwritten, file)
            self._unwritten = []


def refer_to_source(skeleton: ModelProto, store: WeightStore) -> tuple[ModelProto, Path] | None:
    """Copy a model, with its large tensors left in the source's file, and give that file's folder.

    Return None if a tensor was converted, or if they lie in several files.
    """
    model, home, file = copied(skeleton), None, None
    for tensor in tensors_in(model):
        if location := location_of(tensor):
            span = store.skeleton.spans.get(location)  # a converted tensor has none
            if not (span and isinstance(span.home, Path)) or span.home != (home or span.home):
                return None
            home, file = span.home, file or span.home.resolve()
            refer(tensor, file.name, offset=span.offset, length=span.size)
    return (model, file.parent) if file else None


def load_weights(skeleton: ModelProto, store: WeightStore) -> ModelProto:
    """Copy a skeleton, with all its weights in memory."""
    model = copied(skeleton)
    for tensor in tensors_in(model):
        if location := location_of(tensor):
            forget_place(tensor)
            tensor.raw_data = store.read(location)
    return model


def size_in_one_file(skeleton: ModelProto, store: WeightStore) -> int:
    return sum(map(size_of_piece, with_holes(skeleton, store.size_of)))


def write_one_file(skeleton: ModelProto, store: WeightStore, path: Path, size: int) -> None:
    holes, offset = [], 0
    with closing(OutputFile(path, size)) as file:
        for piece in with_holes(skeleton, store.size_of):
            if isinstance(piece, Hole):
                holes.append((piece.location, offset))
            else:
                file.write(piece, offset)
            offset += size_of_piece(piece)
        store.write(holes, file)
