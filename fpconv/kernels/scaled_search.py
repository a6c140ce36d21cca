"""The search for a block's scale, as a table.

A value's error under each of eight scales depends only on its quotient by the first of them. So
one look-up by the quotient's leading bits gives all eight squared errors, as whole numbers. Their
sums are exact in any order, and every back end therefore picks the same scale.
"""

from functools import cache

import numpy as np

from fpconv.core.formats import Format
from fpconv.kernels.conversion import Words
from fpconv.kernels.scratch import scratch

STRIP = 16  # kernels take values in runs of this many, each run under one scale
CANDIDATES = 8
QUOTIENTS = 1024  # eight binades with seven mantissa bits; a smaller quotient adds little error
QUOTIENT_SHIFT = 16
_LARGEST_ENTRY = 0xFFFF // STRIP

Ratios = tuple[tuple[float, ...], ...]  # rows of each candidate's size beside the first


def _first_quotient(element: Format) -> int:
    """The table's first quotient, as a float32's leading bits. It ends a binade above the top."""
    return (127 + element.max_exponent + 2 << 7) - QUOTIENTS


def place_offset(element: Format) -> int:
    """Added to a quotient's bits, this leaves its nearest place above QUOTIENT_SHIFT."""
    return (1 << QUOTIENT_SHIFT - 1) - (_first_quotient(element) << QUOTIENT_SHIFT)


@cache
def error_table(element: Format, ratios: Ratios) -> Words:
    """uint16 [rows × QUOTIENTS, CANDIDATES]."""
    bits = np.arange(QUOTIENTS, dtype=np.uint32) + _first_quotient(element) << QUOTIENT_SHIFT
    quotients = bits.view(np.float32)[:, None]
    quotients[0] = 0  # it stands for all below it
    sizes = np.array(ratios, np.float32)[:, None, :]
    scaled = np.minimum(quotients / sizes, element.max)
    exponents = np.maximum(np.frexp(scaled)[1] - 1, element.min_exponent)
    steps = np.ldexp(np.float32(1), exponents - element.mantissa_bits)
    errors = np.rint(scaled / steps) * steps * sizes - quotients
    top_step = 2.0 ** (element.max_exponent - element.mantissa_bits)
    entries = np.rint(np.square(errors / top_step) * _LARGEST_ENTRY)
    table: Words = np.minimum(entries, _LARGEST_ENTRY).astype(np.uint16).reshape(-1, CANDIDATES)
    return table


def best_candidates(errors: Words) -> Words:
    """For each row of errors, the place of the least, and of the first among equals."""
    keys = scratch("keys", np.dtype(np.uint32), errors.size).reshape(CANDIDATES, -1)
    keys[...] = errors.T  # argmin is slow along a short axis
    keys *= CANDIDATES
    keys += np.arange(CANDIDATES, dtype=np.uint32)[:, None]
    best: Words = keys.min(axis=0) & CANDIDATES - 1
    return best
