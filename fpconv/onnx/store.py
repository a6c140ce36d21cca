"""The data of a model's weights, converted and measured by the pipeline's runner."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import fsum, inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper

from fpconv.containers.base import Checkpoint, DType, Tensor, Write
from fpconv.containers.onnx_model import FORMATS, Skeleton
from fpconv.containers.onnx_weights import Weight, listed_weights, tensor_for
from fpconv.containers.onnx_wire import location_of, refer
from fpconv.core.formats import FLOAT32
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion, Words
from fpconv.options import Options, Progress
from fpconv.shifts.checkpoints import with_shifts
from fpconv.shifts.tensors import Shift
from fpconv.storage.positional import OutputFile, pack
from fpconv.stream.runner import Job, Runner, Tally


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


class Store:
    """Converting a large weight only notes what to do. The work is done when it is written."""

    def __init__(self, skeleton: Skeleton, options: Options) -> None:
        self._skeleton, self._rounding = skeleton, options.rounding
        self._runner = Runner(options.backend, options.threads, options.seed)
        self._stats: dict[Payload, Stats] = {}
        self.listed: dict[str, Tensor] = {}
        self._payloads: dict[str, Payload] = {}  # by location
        for name, weight in listed_weights(skeleton.model).items():
            self.listed[name] = tensor = tensor_for(skeleton, name, weight)
            if location := location_of(weight.tensor):
                self._payloads[location] = Payload(tensor, tensor.dtype)

    @property
    def size(self) -> int:
        return self._skeleton.size

    def place_in_source(self, location: str) -> tuple[Path, int] | None:
        """The file and offset of data that is to stay as it is there."""
        span = self._skeleton.spans.get(location)
        return (span.home, span.offset) if span and isinstance(span.home, Path) else None

    def size_of(self, location: str) -> int:
        tensor, dtype = self._payloads[location]
        return dtype.size_of(tensor.count)

    def convert(self, weights: Sequence[Weight], target: int) -> None:
        """Change their type, in the model that they were found in."""
        payloads = [self.payload(weight, target) for weight in weights]
        self._runner.prepare([self._job(p, None) for p in payloads])  # by the size of them all
        small = [p for w, p in zip(weights, payloads, strict=True) if not location_of(w.tensor)]
        data = iter(self._bytes(small))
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
        """Multiply float32 weights, each with its listed name, by powers of two, and note that
        in their model."""
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        before = Checkpoint(Path(self._skeleton.label), "onnx", [*self.listed.values()], metadata)
        after = with_shifts(before, {name: Shift((k,)) for name, k in exponents.items()})
        self.listed = {tensor.name: tensor for tensor in after.tensors}
        helper.set_model_props(model, after.metadata)
        for weight, name in weights.items():
            payload = Payload(self.listed[name], DType.of(FLOAT32))
            if location := location_of(weight.tensor):
                refer(weight.tensor, f"{location}*")
                self._payloads[location_of(weight.tensor)] = payload
            else:
                weight.fill_with(self._bytes([payload])[0])

    def payload(self, weight: Weight, target: int | None = None) -> Payload:
        if location := location_of(weight.tensor):
            tensor = self._payloads[location].tensor
        else:
            tensor = tensor_for(self._skeleton, weight.name, weight)
        return Payload(tensor, DType.of(FORMATS[target]) if target else tensor.dtype)

    def read(self, location: str) -> bytes:
        return self._bytes([self._payloads[location]])[0]

    def array(self, weight: Weight) -> NDArray[Any]:
        element = weight.tensor.data_type
        (data,) = self._bytes([self.payload(weight, element if element in FORMATS else None)])
        return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(element))

    def write(self, places: Sequence[tuple[str, int]], file: OutputFile) -> None:
        """The data of each location goes at its offset."""
        payloads = [self._payloads[location] for location, _ in places]
        pairs = zip(places, payloads, strict=True)
        self._run(payloads, [file.values_at(at, payload.dtype) for (_, at), payload in pairs])

    def start_output(self, profile: bool, progress: Progress | None) -> None:
        """What is written or measured from here on is the one pass that the report describes."""
        self._stats.clear()
        self._runner.profile = profile
        self._runner.advance = Tally(progress, sum(t.size for t in self.listed.values()))

    def exponents(self) -> dict[int, int]:
        return dict(self._runner.take_exponents())

    def stats(self, payloads: Sequence[Payload]) -> list[Stats]:
        """What was written is not read again."""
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
        """A figure for each chunk of each weight, in any order."""
        parts: dict[Weight, list[Any]] = {weight: [] for weight in weights}

        def scan(weight: Weight, dtype: np.dtype[Any], start: int, words: Words) -> None:
            parts[weight].append(of(weight, words.view(dtype)))

        tensors = {weight: self.payload(weight).tensor for weight in weights}
        self._runner.run(
            [Job(t, (), partial(scan, w, np.dtype(t.dtype.name))) for w, t in tensors.items()]
        )
        return list(parts.values())

    def _bytes(self, payloads: Sequence[Payload]) -> list[bytes]:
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
