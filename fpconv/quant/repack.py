"""Writing a weight's existing codes in another layout, without rounding it again.

Only the scales are worked out anew. A block keeps its codes if the output can hold its scale, as it
is or to within the rounding of a normal e4m3, and any other block is rounded again. What is written
is then decoded and compared with the source, so every change is counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import FLOAT32, FLOAT64, Format
from fpconv.core.rounding import Rounding
from fpconv.core.schemes import E8M0, PER_ROW, PER_TENSOR, Block, Scheme, extents, grid
from fpconv.core.stats import Norm, Stats
from fpconv.kernels.conversion import Conversion, Words, join_nibbles, spread_nibbles, word_type
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.numpy_convert import norm_of, widen_words
from fpconv.kernels.scaled_rules import OneLevelScale
from fpconv.kernels.scaled_write import ScalingKernel, find_amax
from fpconv.quant import views
from fpconv.quant.encode import Packer, WeightEncoder
from fpconv.quant.experts import PROJECTIONS, RestackedTensor
from fpconv.quant.weight import (
    LoopChooser,
    QuantizedRows,
    QuantizedWeight,
    ScaledTensor,
    decode,
    loop_chooser,
    to_float64,
)

_SAFE_FACTORS = 2.0**-126, 2.0**126  # a float32 holds these and their reciprocals


def stored_matrices(encoder: WeightEncoder) -> list[QuantizedWeight] | None:
    """List the matrices of an encoder's tensor as its source stores them, upright and in order.

    Return None unless they are scaled, and the encoder's scheme has a place for their codes.
    """
    tensor, stack = encoder.tensor, encoder.stack
    matrices: list[QuantizedWeight | None] = []
    if isinstance(tensor, RestackedTensor):
        if stack and stack.transposed == tensor.transposed:
            matrices = [m.weight if isinstance(m, ScaledTensor) else None for m in tensor.members]
    elif isinstance(tensor, ScaledTensor) and len(tensor.weight.codes.shape) == len(tensor.shape):
        count = len(PROJECTIONS[stack.kind]) if stack and stack.is_split else 1
        for index in range(prod(tensor.shape[:-2])):
            matrix = _matrix_of(tensor.weight, index)
            matrix = matrix.transposed("repack") if stack and stack.transposed else matrix
            height = encoder.packer.shape[-2]
            matrices += [_rows_of(matrix, n * height, height) for n in range(count)]
    fitting = [matrix for matrix in matrices if matrix and _fits(matrix, encoder.packer)]
    return fitting if matrices and len(fitting) == len(matrices) else None


def repack(
    encoder: WeightEncoder,
    matrices: Sequence[QuantizedWeight],
    fused: Sequence[QuantizedWeight] = (),
    loop: LoopChooser | None = None,
) -> WeightEncoder:
    """Copy an encoder so that it writes the codes of `matrices`, and measures them as its own.

    These are its tensor's matrices, upright and in order, such as `stored_matrices` gives.
    `fused` are other weights that must come out with the same global scale.
    """
    packer = encoder.packer
    formats = (matrix.scales.dtype.format for matrix in matrices)
    if packer.scheme.scale == FLOAT32 and not all(
        fmt and packer.float_scale.holds(fmt) for fmt in formats
    ):
        packer = replace(packer, float_scale=FLOAT32)
    per_expert = len(matrices) // prod(encoder.tensor.shape[:-2])
    repacker = Repacker(packer, matrices, per_expert, fused, loop or loop_chooser("numpy", 0))
    return encoder.with_codes(packer, repacker.take)


def _fits(matrix: QuantizedWeight, packer: Packer) -> bool:
    """Whether each of the scheme's blocks lies under one stored scale, of a kind that it has."""
    scheme, stored, shape = packer.scheme, matrix.scales.dtype.format, matrix.codes.shape
    if matrix.element != scheme.element or matrix.zero_points or shape[1] != packer.shape[-1]:
        return False
    if shape[1] % (scheme.block[1] or 1):  # its rows need padding, which only rounding adds
        return False
    sizes = zip(_extents(matrix), extents(scheme.block, *shape), shape, strict=True)
    if any(old % new and old != whole for old, new, whole in sizes):
        return False
    if scheme.has_global_scale:
        return stored in (scheme.scale, E8M0)
    return not matrix.global_scale and bool(stored and scheme.scale.holds(stored))


def _extents(weight: QuantizedWeight) -> tuple[int, int]:
    block = PER_TENSOR if weight.scales.count == 1 else weight.block
    return extents(block, *weight.codes.shape[-2:])


def _matrix_of(stack: QuantizedWeight, index: int) -> QuantizedWeight:
    shape, overall = stack.codes.shape[-2:], stack.global_scale
    scales = grid(_extents(stack), *shape)
    return replace(
        stack,
        codes=views.sliced(stack.codes, index * prod(shape), shape),
        scales=views.sliced(stack.scales, index * prod(scales) % stack.scales.count, scales),
        global_scale=overall and views.sliced(overall, index % overall.count, (1,)),
    )


def _rows_of(matrix: QuantizedWeight, top: int, height: int) -> QuantizedWeight | None:
    """View some of a matrix's rows, unless they start within one of several blocks."""
    (rows, columns), block = matrix.codes.shape, _extents(matrix)
    if top % block[0] and block[0] < rows:
        return None
    shape = grid(block, height, columns)
    return replace(
        matrix,
        codes=views.sliced(matrix.codes, top * columns, (height, columns)),
        scales=views.sliced(matrix.scales, top // block[0] * shape[1], shape),
    )


class Repacker:
    """Gives runs of rows of `matrices` in a packer's scheme.

    Each `per_expert` of them in turn share a global scale, with each other and with `fused`.
    """

    def __init__(
        self,
        packer: Packer,
        matrices: Sequence[QuantizedWeight],
        per_expert: int,
        fused: Sequence[QuantizedWeight],
        loop: LoopChooser,
    ) -> None:
        self._packer, self._scheme, self._loop = packer, packer.scheme, loop
        self._matrices, self._per_expert, self._fused = matrices, per_expert, fused
        self._height = matrices[0].codes.shape[0]
        block: Block = PER_ROW if packer.scheme.block == PER_TENSOR else packer.scheme.block
        self._block = extents(block, *matrices[0].codes.shape)
        self._global_scale = cache(self._choose_global_scale)

    def take(self, words: Words, source: Format, first: int) -> tuple[QuantizedRows, Stats]:
        """Repack the rows from `first` on, counted through every matrix, whose values are `words`.

        They are those of one expert, from the top of a block. Raises UnscalableError.
        """
        find_amax(words.reshape(-1), source)
        values = widen_words(words.reshape(-1), source, FLOAT64).view(np.float64).copy()
        spans = views.by_matrix(first, first + len(words), self._height)
        parts = [self._read(self._matrices[index], rows) for index, rows, _ in spans]
        codes, wanted = (np.concatenate(each) for each in zip(*parts, strict=True))
        scheme, overall, divides = self._scheme, None, not self._packer.multiplies
        if scheme.has_global_scale:
            overall = self._global_scale(first // self._height // self._per_expert)
            factor = 1 / float(overall[0]) if divides else float(overall[0])
            scales = self._fit_scales(codes, wanted / factor, lambda: values / factor)
        else:
            scales = _round_scales(wanted, self._packer.scale_format)
        written = QuantizedWeight(
            _as_tensor(codes, views.BYTE),
            scheme.element,
            _as_tensor(scales, DType.of(self._packer.scale_format)),
            self._block,
            None if overall is None else _as_tensor(overall, DType.of(FLOAT32)),
            divides,
        )
        after = decode(written, self._loop).read_all().view(np.float64)
        stats = measure(values, after, codes, scheme.element)
        packed = codes if scheme.per_byte == 1 else join_nibbles(codes)
        global_scale = None if overall is None else overall.view(np.uint32)
        return QuantizedRows(packed.reshape(-1), scales.reshape(-1), global_scale, divides), stats

    def _read(self, matrix: QuantizedWeight, rows: slice) -> tuple[Words, Words]:
        """Read some rows' codes, and the whole scale of each of the output's blocks among them."""
        (height, width), (_, columns) = _extents(matrix), matrix.codes.shape
        down = np.arange(rows.start, rows.stop, self._block[0]) // height
        across = np.arange(0, columns, self._block[1]) // width
        stored = views.reshaped(matrix.scales, *grid((height, width), *matrix.codes.shape))
        scales = to_float64(views.rows_of(stored, int(down[0]), int(down[-1]) + 1), stored.dtype)
        scales = scales[down - down[0]][:, across] * _factor_of(matrix)
        return views.rows_of(matrix.codes, rows.start, rows.stop).copy(), scales

    def _choose_global_scale(self, expert: int) -> Words:
        """Take the global scale of the member that needs most range, as the packer stores it."""
        own = self._matrices[expert * self._per_expert :][: self._per_expert]
        factor = 1.0
        if self._packer.has_global_scale:
            factor = max(_factor_for(matrix, self._scheme) for matrix in (*own, *self._fused))
            factor = float(np.clip(factor, *_SAFE_FACTORS))
        return np.array([factor if self._packer.multiplies else 1 / factor], np.float32)

    def _fit_scales(self, codes: Words, wanted: Words, values: Callable[[], Words]) -> Words:
        """Round block scales, and round again in `codes` each block whose scale does not fit."""
        scheme, width = self._scheme, self._block[1]
        scales = _round_scales(wanted, scheme.scale)
        missed = np.abs(to_float64(scales, DType.of(scheme.scale)) - wanted)
        misfits = np.flatnonzero(missed > wanted * (scheme.scale.eps / 2))
        if misfits.size:
            blocks = (
                values().reshape(-1, width)[misfits].clip(-FLOAT32.max / 512, FLOAT32.max / 512)
            )
            kernel, rule = _rounder(scheme)
            packed, scales.reshape(-1)[misfits], _ = kernel.scale(
                blocks.view(np.uint64), self._block, rule, search=True
            )
            codes.reshape(-1, width)[misfits] = spread_nibbles(packed).reshape(-1, width)
        return scales


def _factor_of(matrix: QuantizedWeight) -> float:
    """Give what a matrix's global scale multiplies by."""
    if not (overall := matrix.global_scale):
        return 1.0
    value = to_float64(overall.read_all(), overall.dtype)
    with np.errstate(divide="ignore"):
        return float((1 / value if matrix.divides else value)[0])


def _factor_for(matrix: QuantizedWeight, scheme: Scheme) -> float:
    """Choose the global factor under which a scheme would hold a matrix's scales best."""
    if matrix.scales.dtype.format != E8M0:
        return _factor_of(matrix)
    largest = to_float64(matrix.scales.read_all().max(keepdims=True), matrix.scales.dtype)
    return float(largest[0]) * _factor_of(matrix) / 2.0**scheme.scale.max_exponent


def _round_scales(values: Words, fmt: Format) -> Words:
    if fmt == E8M0:  # then they were e8m0 before
        exponents: Words = (np.frexp(values)[1] + 126).astype(np.uint8)
        return exponents
    codes = np.empty(values.shape, word_type(fmt))
    _converter(fmt).convert(np.ravel(values).view(np.uint64), codes.reshape(-1))
    return codes


@cache
def _converter(fmt: Format) -> Kernel:
    return Kernel(Conversion(FLOAT64, fmt, fmt, Rounding(saturate=True)), "numpy", 0, measure=False)


@cache
def _rounder(scheme: Scheme) -> tuple[ScalingKernel, OneLevelScale]:
    kernel = ScalingKernel(FLOAT64, scheme.element, FLOAT32, "numpy", 0)
    return kernel, OneLevelScale(scheme.element, scheme.scale)


def _as_tensor(array: Words, dtype: DType) -> Tensor:
    flat = array.reshape(-1).view(dtype.word)
    return Tensor("", array.shape, dtype, lambda start, buffer: flat[start : start + buffer.size])


def measure(before: Words, after: Words, codes: Words, element: Format) -> Stats:
    """Count what it cost to write the flat values `before` as codes that stand for `after`."""
    amax, magnitudes = float(max(before.max(), -before.min())), codes & element.code_mask
    nonzero = before != 0
    stats = Stats(
        before.size,
        zeros=before.size - int(np.count_nonzero(nonzero)),
        subnormal=int(np.count_nonzero((magnitudes > 0) & (magnitudes < element.min_normal_code))),
        inexact=int(np.count_nonzero(before != after)),
        max_abs=amax,
        value_norm=norm_of(before, amax),
        error_norm=Norm(),
    )
    if stats.inexact:
        stats.underflow = int(np.count_nonzero(nonzero & (after == 0)))
        errors = np.abs(after - before)
        stats.error_norm = norm_of(errors, float(errors.max()))
    return stats
