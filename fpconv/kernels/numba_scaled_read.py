"""The builder of the compiled loop that decodes scaled weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.kernels import formulas
from fpconv.kernels.numba_ir import Function


def scaling_loop(element: Format | int) -> tuple[str, str]:
    """Rows of codes, one to a byte, times their blocks' scales. An int is an integer's bits.

    Each row has `length` codes, in blocks of `width`. `scale_starts` gives its first scale.
    """
    function = Function(np.uint8, np.float64, np.int64, np.float64, int, int, int)
    codes, scales, scale_starts, out, rows, length, width = function.arguments
    vector = function.target.vector_bytes // 4

    def value_of(code: Any) -> Any:
        if isinstance(element, int):
            return code.astype(np.float64) - float(1 << element - 1)
        bits = formulas.widen(code, element, FLOAT32)
        return formulas.as_float(bits).astype(np.float64)

    def scale_range(start: Any, stop: Any, scale_at: Callable[[Any, int], Any]) -> None:
        whole = start + (stop - start & -vector)
        for first, last, lanes in ((start, whole, vector), (whole, stop, 1)):
            with function.when(first < last), function.loop(first, last, lanes) as loop:
                at = loop.index
                out[at] = value_of(codes.load(at, lanes)) * scale_at(at, lanes)

    with function.loop(0, rows, 1) as row:
        start, first = row.index * length, scale_starts[row.index]
        end = start + length
        with function.when(width == 1):
            scale_range(start, end, lambda at, lanes: scales.load(first + at - start, lanes))
        with function.when(width > 1), function.loop(start, end, width) as block:
            scale = scales[block.carry(first, first, lambda index: index + 1) - 1]
            scale_range(block.index, np.minimum(block.index + width, end), lambda *_: scale)
    return function.finished()
