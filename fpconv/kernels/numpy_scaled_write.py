"""The NumPy back end's three passes over a tile of a weight that is being scaled."""

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words
from fpconv.kernels.numpy_convert import norm_of, widened
from fpconv.kernels.scaled_search import CANDIDATES, QUOTIENT_SHIFT, QUOTIENTS, STRIP, place_offset
from fpconv.kernels.scratch import scratch

_U1, _U2, _U4, _INDEX = map(np.dtype, (np.uint8, np.uint16, np.uint32, np.intp))
_ENTRY = np.dtype(f"V{2 * CANDIDATES}")


def _floats(words: Words) -> Words:
    return words.view(np.float32)


class NumpyPasses:
    """Scales and results have an item for each strip. It lives within one call on one thread."""

    def __init__(self, words: Words, source: Format, element: Format, quotient: Format) -> None:
        self.words, self.source, self.element, self.quotient = words, source, element, quotient
        self.magnitudes = self._buffer("magnitudes")
        np.bitwise_and(widened(words, source, FLOAT32), FLOAT32.code_mask, out=self.magnitudes)

    def _buffer(self, name: str, dtype: np.dtype[np.generic] = _U4) -> Words:
        return scratch(name, dtype, self.words.size)

    def _spread(self, divisors: Words) -> Words:
        """A divisor for each value."""
        spread = _floats(self._buffer("divisors"))
        spread.reshape(-1, STRIP)[...] = divisors[:, None]
        return spread

    def peaks(self) -> Words:
        peaks = self.magnitudes
        while peaks.size * STRIP > self.words.size:
            peaks = np.maximum(peaks[::2], peaks[1::2])
        return _floats(peaks)

    def errors(self, divisors: Words, table: Words, rows: Words) -> Words:
        places = self._spread(divisors)
        places = np.divide(_floats(self.magnitudes), places, out=places).view(np.int32)
        places += place_offset(self.element)
        places >>= QUOTIENT_SHIFT
        places.clip(np.int32(0), np.int32(QUOTIENTS - 1), places)
        # A strip runs down a column, as sums across long rows are the quick ones.
        indices = self._buffer("indices", _INDEX).reshape(STRIP, -1)
        indices[...] = places.reshape(-1, STRIP).T
        indices += rows.astype(_INDEX) * QUOTIENTS
        found = self._buffer("entries", _ENTRY).reshape(STRIP, -1)
        table.view(_ENTRY).take(indices, out=found, mode="wrap")
        errors: Words = np.add.reduce(found.view(_U2), 0, _U2)
        return errors.reshape(-1, CANDIDATES)

    def round(self, divisors: Words, peak: float, codes: Words) -> Stats:
        """Fill `codes`, one to a byte. `peak` is the largest magnitude of all."""
        element, spread = self.element, self._spread(divisors)
        code, addend, after = map(self._buffer, ("a", "b", "after"))
        np.divide(_floats(self.magnitudes), spread, out=_floats(code))
        if dropped := FLOAT32.mantissa_bits - self.quotient.mantissa_bits:
            np.right_shift(code, dropped, out=addend)
            addend &= 1
            addend += (1 << dropped - 1) - 1
            code += addend
            code &= FLOAT32.code_mask >> dropped << dropped
        code.clip(np.uint32(0), np.float32(element.max).view(_U4), code)

        # Add a power of two whose last place is the element's: the FPU does the rounding.
        dropped = FLOAT32.mantissa_bits - element.mantissa_bits
        lowest, lift = np.float32(element.smallest_normal).view(_U4), dropped << 23
        np.bitwise_and(code, FLOAT32.max_code + 1, out=addend)
        addend.clip(lowest, np.uint32(FLOAT32.code_mask), addend)
        addend += lift
        np.add(_floats(code), _floats(addend), out=_floats(code))
        np.subtract(_floats(code), _floats(addend), out=_floats(after))
        # The sum's low byte counts steps. The binades below it give the rest of the code.
        addend >>= dropped
        code += addend
        codes[:] = code
        codes -= (int(lowest) + lift >> dropped) % 256

        errors = np.multiply(_floats(after), spread, out=_floats(after))
        errors -= _floats(self.magnitudes)
        stats = self._measure(codes, np.abs(errors, out=errors), peak)
        self._sign(codes)
        return stats

    def _measure(self, codes: Words, errors: Words, peak: float) -> Stats:
        flags, source = self._buffer("flags", np.dtype(np.bool_)), self.magnitudes
        left = int(np.count_nonzero(codes))
        normal = np.count_nonzero(np.greater_equal(codes, self.element.min_normal_code, out=flags))
        return Stats(
            source.size,
            underflow=int(np.count_nonzero(np.not_equal(source, 0, out=flags))) - left,
            subnormal=left - int(normal),
            inexact=int(np.count_nonzero(np.not_equal(errors, 0, out=flags))),
            max_abs=peak,
            value_norm=norm_of(_floats(source), peak),
            error_norm=norm_of(errors, float(errors.max())),
        )

    def _sign(self, codes: Words) -> None:
        # As in compressed-tensors, -0 keeps its sign in fp8 and loses it in fp4.
        first_negative = self.source.sign_mask + (self.element.bits < 8)
        flags = self._buffer("flags", np.dtype(np.bool_))
        signs = np.greater_equal(self.words, first_negative, out=flags).view(_U1)
        signs *= self.element.sign_mask
        codes |= signs
