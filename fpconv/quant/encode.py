"""Writing one weight as its elements and scales, a run of rows at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from fpconv.containers.base import DType, Tensor, Write
from fpconv.core.errors import UnscalableWeightError
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.schemes import E8M0, PER_TENSOR, Scheme, extents, grid
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.scaled_rules import FloatScale, PowerOfTwoScale, ScaleRule, TwoLevelScale
from fpconv.kernels.scaled_write import TILE, ScalingKernel, UnscalableError, find_amax
from fpconv.kernels.threads import scratch
from fpconv.quant.layouts import Layout
from fpconv.quant.write_config import comfy_note

_BYTES = DType("uint8", 8)


@contextmanager
def _naming(where: object, tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except UnscalableError as error:
        raise UnscalableWeightError(
            f"{where}: {tensor.name} holds {error}, for which there is no scale; "
            "mend the weight, or leave it dense with --keep"
        ) from None


class Peak:
    """A weight's largest magnitude. It is read when first needed, just before the weight is."""

    def __init__(self, where: object, tensor: Tensor) -> None:
        self.where, self.tensor = where, tensor
        self.value: float | None = None
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock, _naming(self.where, self.tensor):
            if self.value is None:
                self.value = max(map(self._of_chunk, range(0, self.tensor.count, CHUNK)))
            return self.value

    def _of_chunk(self, start: int) -> float:
        tensor = self.tensor
        assert tensor.dtype.format
        buffer = scratch("peak", tensor.dtype.word, min(CHUNK, tensor.count - start))
        return find_amax(tensor.read(start, buffer), tensor.dtype.format)


class WeightEncoder:
    """`working` is the type of a float scale. `peaks` are those under the weight's global scale."""

    def __init__(
        self,
        where: object,
        tensor: Tensor,
        scheme: Scheme,
        layout: Layout,
        working: Format,
        kernel: Callable[[], ScalingKernel],
        peaks: Sequence[Peak],
        search: bool,
    ) -> None:
        self.where, self.tensor, self.scheme, self.layout = where, tensor, scheme, layout
        self.working, self._kernel, self._peaks = working, kernel, peaks
        self._whole = scheme.block == PER_TENSOR
        self._search = search and not self._whole  # over so many values, no scale is luckier
        self._columns = tensor.shape[1]
        self._block = (1, self._columns) if self._whole else extents(scheme.block, *tensor.shape)
        self._band = self._block[0] * self._columns  # the values under one row of scales
        self.granule = max(TILE // self._band, 1) * self._band

    def parts(self, weight: Tensor) -> list[Tensor]:
        """What is written, named after `weight`, which is our tensor or that one renamed."""
        stem, local = (n.removesuffix(self.layout.dense) for n in (weight.name, weight.local_name))
        return [
            Tensor(stem + ending, shape, dtype, weight.read, local_name=local + ending)
            for ending, shape, dtype in self._parts()
        ]

    def _parts(self) -> Iterator[tuple[str, tuple[int, ...], DType]]:
        scheme, layout, (rows, columns) = self.scheme, self.layout, self.tensor.shape
        element = DType.of(scheme.element) if scheme.per_byte == 1 else _BYTES
        yield layout.elements, (rows, columns // scheme.per_byte), element
        comfy = layout.producer == "comfyui"
        shape = () if comfy else (1,) if self._whole else grid(scheme.block, rows, columns)
        scale = self.working if scheme.scale == FLOAT32 else scheme.scale
        yield layout.scale, shape, _BYTES if scale == E8M0 else DType.of(scale)
        if layout.global_scale:
            yield layout.global_scale, (1,), DType.of(FLOAT32)
        if comfy:
            yield "comfy_quant", (len(comfy_note(scheme)),), _BYTES

    def _peak(self) -> float:
        return max(peak() for peak in self._peaks)

    @cached_property
    def _rule(self) -> ScaleRule:
        scheme = self.scheme
        if scheme.has_global_scale:
            return TwoLevelScale(
                scheme.element, scheme.scale, self.working, self._peak(), self._search
            )
        if scheme.scale == E8M0:
            return PowerOfTwoScale(scheme.element)
        return FloatScale(scheme.element, self.working)

    def encode(self, start: int, words: Words, writes: Sequence[Write] = ()) -> Stats:
        """`writes` has one for each part, or none if this only measures."""
        if any(peak.value is None for peak in self._peaks):
            words = words.copy()  # it may lie in a buffer that the next read fills
            self._peak()  # not inside `_rule`, which Python 3.11 locks for all encoders at once
        peak, rule = self._peak() if self._whole else None, self._rule
        with _naming(self.where, self.tensor):
            elements, scales, stats = self._kernel().scale(
                words.reshape(-1, self._columns), self._block, rule, search=self._search, amax=peak
            )
        if writes:
            writes[0](start // self.scheme.per_byte, elements)
            if not self._whole:
                writes[1](start // self._band * (self._columns // self._block[1]), scales)
            if start == 0:
                self._write_constants(scales, writes)
        return stats

    def _write_constants(self, scales: Words, writes: Sequence[Write]) -> None:
        if self._whole:
            writes[1](0, scales[:1])
        if isinstance(self._rule, TwoLevelScale):
            writes[2](0, self._rule.global_scale.view(np.uint32))
        if self.layout.producer == "comfyui":
            writes[-1](0, np.frombuffer(comfy_note(self.scheme), np.uint8))
