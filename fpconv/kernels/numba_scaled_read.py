"""Builders of the compiled loops that decode scaled weights."""

from typing import Any

import numpy as np

from fpconv.formats import FLOAT32, Format
from fpconv.kernels import formulas
from fpconv.kernels.conversion import word_type
from fpconv.kernels.numba_dialect import SCALARS, as_float, c_function


def scaling_loop(fmt: Format) -> Any:
    """Rows of 8-bit elements times their blocks' scales, as float64.

    The figures are the rows' length, the blocks' width, and then a scale for each block.
    """
    widen = formulas.widen_bits(fmt, FLOAT32, SCALARS)

    def loop(words: Any, out: Any, count: int, figures: Any) -> None:
        length, width = int(figures[0]), int(figures[1])
        start, row_end, block = 0, length, 2
        while start < count:
            stop, scale = min(start + width, row_end), figures[block]
            for i in range(start, stop):
                out[i] = np.float64(as_float(widen(np.uint32(words[i])))) * scale
            start, block = stop, block + 1
            if start == row_end:
                row_end += length

    return c_function(loop, word_type(fmt), np.float64, int, np.float64)
