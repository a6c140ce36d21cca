"""Reading, converting and measuring the data of weights, a chunk at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from fpconv.containers.onnx_model import FORMATS, Skeleton, Span, tensors_in
from fpconv.containers.onnx_wire import location_of, refer
from fpconv.kernels.conversion import Conversion, word_type
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.noise import Noise
from fpconv.kernels.stats import Stats
from fpconv.kernels.threads import map_on_threads
from fpconv.onnx.weights import Weight
from fpconv.pipeline.options import CastOptions, Progress

_TASK_BYTES = 1 << 23


class Extent(NamedTuple):
    """The span of a weight's finite values."""

    lowest: float = 0.0
    highest: float = 0.0
    least: float = inf  # the smallest magnitude but zero; not looked for in a matrix

    @property
    def peak(self) -> float:
        return max(-self.lowest, self.highest)


class _Payload(NamedTuple):
    """Data as it is in the source, and the type to give it on the way out."""

    key: str
    name: str
    span: Span
    source: int
    target: int


class Store:
    """Converting a large tensor only notes what to do. The work is done when it is poured."""

    def __init__(self, skeleton: Skeleton, options: CastOptions) -> None:
        self._skeleton, self._options = skeleton, options
        self._payloads = {
            key: _Payload(key, t.name or key, skeleton.spans[key], t.data_type, t.data_type)
            for t in tensors_in(skeleton.model)
            if (key := location_of(t))
        }
        self._stats: dict[tuple[str, int], Stats] = {}
        self._small: dict[tuple[str, int], bytes] = {}
        self._kernel = cache(self._new_kernel)
        self._buffers = threading.local()

    def size_of(self, location: str) -> int:
        payload = self._payloads[location]
        if payload.source == payload.target:
            return payload.span.size
        return payload.span.size * FORMATS[payload.target].bits // FORMATS[payload.source].bits

    def converted(self, weight: Weight, target: int) -> TensorProto:
        payload = self._payload(weight, target)
        tensor = TensorProto()
        tensor.CopyFrom(weight.tensor)
        tensor.data_type = target
        tensor.ClearField("float_data")
        tensor.ClearField("int32_data")
        if location_of(weight.tensor):
            refer(tensor, f"{payload.key}>{target}")
            self._payloads[location_of(tensor)] = payload
        else:
            if (payload.key, target) not in self._small:
                self._small[payload.key, target] = self._bytes(payload)
            tensor.raw_data = self._small[payload.key, target]
        return tensor

    def read(self, location: str) -> bytes:
        return self._bytes(self._payloads[location])

    def array(self, weight: Weight) -> NDArray[Any]:
        dtype = helper.tensor_dtype_to_np_dtype(weight.tensor.data_type)
        return np.frombuffer(self._bytes(self._payload(weight, weight.tensor.data_type)), dtype)

    def pour(
        self, places: Sequence[tuple[str, int]], path: Path, progress: Progress | None = None
    ) -> None:
        """Write the data of each location at its offset in an existing file."""
        self._run([(self._payloads[location], at) for location, at in places], path, progress)

    def stats(
        self, jobs: Sequence[tuple[Weight, int]], progress: Progress | None = None
    ) -> list[Stats]:
        """Of each float weight as the given type. What was poured is not read again."""
        payloads = [self._payload(weight, target) for weight, target in jobs]
        self._run(
            [(p, 0) for p in payloads if (p.key, p.target) not in self._stats], None, progress
        )
        return [self._stats[payload.key, payload.target] for payload in payloads]

    def extents(self, weights: Sequence[Weight]) -> list[Extent]:
        def scan(task: tuple[Weight, _Payload, int]) -> list[Extent]:
            weight, payload, start = task
            dtype = helper.tensor_dtype_to_np_dtype(payload.source)
            chunks = self._chunks(payload.span, start, dtype)
            return [_extent_of(values, weight.is_matrix) for _, values in chunks]

        payloads = [(weight, self._payload(weight, weight.tensor.data_type)) for weight in weights]
        tasks = [(w, p, start) for w, p in payloads for start in _task_starts(p.span)]
        parts = {weight: [Extent()] for weight in weights}
        for task, found in zip(
            tasks, map_on_threads(scan, tasks, self._options.threads), strict=True
        ):
            parts[task[0]] += found
        columns = (tuple(zip(*parts[weight], strict=True)) for weight in weights)
        return [Extent(min(low), max(high), min(least)) for low, high, least in columns]

    def _payload(self, weight: Weight, target: int) -> _Payload:
        if location := location_of(weight.tensor):
            return self._payloads[location]._replace(name=weight.name, target=target)
        span = self._skeleton.span_of(weight.tensor)
        return _Payload(f":{weight.name}", weight.name, span, weight.tensor.data_type, target)

    def _new_kernel(self, source: int, target: int) -> Kernel:
        conversion = Conversion(
            FORMATS[source], FORMATS[target], FORMATS[target], self._options.rounding
        )
        job = sum(p.span.size for p in self._payloads.values() if p.source == source == p.target)
        elements = job * 8 // FORMATS[source].bits if source != target else 0
        return Kernel(conversion, self._options.backend, elements)

    def _buffer(self, role: str, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        if not hasattr(self._buffers, role):
            setattr(self._buffers, role, np.empty(CHUNK, np.uint64))
        buffer: NDArray[Any] = getattr(self._buffers, role).view(dtype)[:count]
        return buffer

    def _chunks(
        self, span: Span, start: int, dtype: np.dtype[Any]
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """One task's values, each chunk with the index of its first."""
        stop, width = min(start + _TASK_BYTES, span.size), dtype.itemsize
        for at in range(start, stop, CHUNK * width):
            values = self._buffer("read", dtype, min(CHUNK, (stop - at) // width))
            span.read_into(values.view(np.uint8), at)
            yield at // width, values

    def _convert(self, payload: _Payload, start: int, write: Callable[[int, Any], object]) -> Stats:
        if payload.source not in FORMATS:
            for index, data in self._chunks(payload.span, start, np.dtype(np.uint8)):
                write(index, data)
            return Stats()
        kernel, parts = self._kernel(payload.source, payload.target), []
        for index, words in self._chunks(payload.span, start, word_type(FORMATS[payload.source])):
            out = self._buffer("write", kernel.out_type, words.size)
            parts.append(
                kernel.convert(words, out, Noise.at(self._options.seed, payload.name, index))
            )
            write(index * out.itemsize, words if payload.source == payload.target else out)
        return Stats.total(parts)

    def _bytes(self, payload: _Payload) -> bytes:
        chunks: list[bytes] = []
        parts = [
            self._convert(payload, start, lambda _, data: chunks.append(data.tobytes()))
            for start in _task_starts(payload.span)
        ]
        self._stats[payload.key, payload.target] = Stats.total(parts)
        return b"".join(chunks)

    def _run(
        self, jobs: Sequence[tuple[_Payload, int]], path: Path | None, progress: Progress | None
    ) -> None:
        total, done, lock = sum(payload.span.size for payload, _ in jobs), 0, threading.Lock()

        def work(task: tuple[int, int]) -> Stats:
            nonlocal done
            (payload, offset), start = jobs[task[0]], task[1]
            if path is None:
                stats = self._convert(payload, start, lambda at, data: None)
            else:
                with path.open("r+b") as file:
                    stats = self._convert(
                        payload, start, lambda at, data: (file.seek(offset + at), file.write(data))
                    )
            with lock:
                done += min(_TASK_BYTES, payload.span.size - start)
                if progress:
                    progress(done, total)
            return stats

        for payload, _ in jobs:  # here, so that threads do not race to compile
            if payload.source in FORMATS:
                self._kernel(payload.source, payload.target)
        tasks = [(job, start) for job, (p, _) in enumerate(jobs) for start in _task_starts(p.span)]
        parts: list[list[Stats]] = [[] for _ in jobs]
        for task, stats in zip(
            tasks, map_on_threads(work, tasks, self._options.threads), strict=True
        ):
            parts[task[0]].append(stats)
        for (payload, _), found in zip(jobs, parts, strict=True):
            self._stats[payload.key, payload.target] = Stats.total(found)


def _task_starts(span: Span) -> Iterable[int]:
    return range(0, span.size, _TASK_BYTES)


def _extent_of(values: NDArray[Any], is_matrix: bool) -> Extent:
    if values.dtype != np.float32:
        values = values.astype(np.float64)
    lowest, highest = float(values.min()), float(values.max())
    if not -inf < lowest <= highest < inf:
        values = np.where(np.isfinite(values), values, 0)
        lowest, highest = float(values.min()), float(values.max())
    least = inf if is_matrix else float(np.abs(values).min(where=values != 0, initial=inf))
    return Extent(lowest, highest, least)
