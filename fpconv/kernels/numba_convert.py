"""The builder of the compiled loop that converts and measures in one pass.

Most blocks hold no NaN, infinity or overflow. A quick pass assumes so and notes the block's
extremes; if they prove it wrong, a careful pass does the block again.
"""

from typing import Any

import numpy as np

from fpconv.core.formats import FLOAT16, FLOAT32
from fpconv.core.rounding import Mode
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, word_type
from fpconv.kernels.formulas import as_float, as_word
from fpconv.kernels.kernel import Figure
from fpconv.kernels.numba_ir import Function, Loop

# Sums run in the carrier's precision for one block, which is short enough to keep them accurate.
_BLOCK = 4096
_LINE = 64  # bytes


def conversion_loop(conversion: Conversion, measure: bool) -> str:
    """Build loop(words, out, count, figures). Only statistics and noise use the figures."""
    return _LoopBuilder(conversion, measure).build()


class _LoopBuilder:
    def __init__(self, conversion: Conversion, measure: bool) -> None:
        self.conversion, self.measure = conversion, measure
        self.word = word_type(conversion.carrier)
        self.function = Function(
            word_type(conversion.source), word_type(conversion.stored), int, np.float64
        )
        self.words, self.out, self.count, self.figures = self.function.arguments
        # With the carrier's own range, tiny values are as rare as huge ones.
        self.tiny_is_rare = conversion.target.bias == conversion.carrier.bias

    def build(self) -> str:
        function, figures = self.function, self.figures
        # A line of the cache at each turn, unless the totals need the registers.
        lanes = (function.cpu.vector_bytes if self.measure else _LINE) // self.word.itemsize
        whole, careful = self.count & -lanes, function.local(np.uint8)
        scaled: Any = False
        if self.measure:
            scaled = (figures[Figure.VALUE_SCALE] != 1) | (figures[Figure.ERROR_SCALE] != 1)
        careful[0] = scaled
        with function.when(whole > 0), function.loop(0, whole, _BLOCK) as blocks:
            start, stop = blocks.index, np.minimum(blocks.index + _BLOCK, whole)
            with function.when(careful[0] == 0):
                careful[0] = self._pass(start, stop, lanes, quick=True)
            with function.when(careful[0] != 0):  # and the next block is likely to be the same
                careful[0] = self._pass(start, stop, lanes, quick=False) | scaled
        with function.when(whole < self.count):
            self._pass(whole, self.count, 1, quick=False)
        return function.finish()

    def _pass(self, start: Any, stop: Any, lanes: int, *, quick: bool) -> Any:
        """Convert a range of values, and return whether they need the careful pass."""
        function, carrier = self.function, self.conversion.carrier
        with function.loop(start, stop, lanes) as loop:
            if lanes > 1 and function.cpu.prefetches:
                self._prefetch(loop, start, lanes)
            words, draws = self.words.load(loop.index, lanes), self._draws(loop, start, lanes)
            if quick:
                result = self._convert_in_range(words, draws)
            else:
                result = formulas.convert(words, draws, self.conversion)
            self.out[loop.index] = result.bits
            watched, limit = result.magnitude, formulas.largest_code(self.conversion)
            if result.bits.itemsize == 2 and not self.measure and function.cpu.vector_bytes < 64:
                # The CPU made these float16s, so they show a NaN or an overflow too, in half as
                # many vectors.
                watched, limit = result.bits & FLOAT16.code_mask, FLOAT16.max_code
            peak = loop.max(watched)
            if self.measure:
                least = loop.min(result.magnitude - 1)  # zero wraps around and drops out
                totals = self._totals(
                    loop, result, peak if quick else loop.max(result.before), quick
                )
        unusual = peak.max() > limit
        if self.measure:
            if self.tiny_is_rare:
                unusual = unusual | (least.min() < carrier.min_normal_code - 1)
            with function.when((unusual & quick) == 0):
                self._record(totals)
        return unusual

    def _prefetch(self, loop: Loop, start: Any, lanes: int) -> None:
        """Fetch the next block's quarters by turns, as memory is quicker with four streams."""
        with loop.outside():
            far = self.count >= self.function.cpu.cached_values
            step: Any = np.where(far, (_BLOCK + lanes) // 4, lanes)
            ahead = start + np.where(far, _BLOCK, _BLOCK // 4)
        self.words.prefetch(ahead + (loop.carry(0, step, lambda at: at + step) & _BLOCK - 1))
        if self.function.cpu.prefetches_output:
            self.out.prefetch(loop.index + _BLOCK // 4)

    def _draws(self, loop: Loop, start: Any, lanes: int) -> Any:
        if self.conversion.rounding.mode is not Mode.STOCHASTIC:
            return None
        with loop.outside():
            noise = (Figure.FIRST, Figure.LOW_KEY, Figure.HIGH_KEY)
            first, *keys = (self.figures[n].astype(np.int64).astype(np.uint32) for n in noise)
            steps = self.function.constant(np.arange(lanes, dtype=np.uint32))
            previous = first + start.astype(np.uint32) + steps - lanes
        indices = loop.carry(previous, previous, lambda indices: indices + lanes)
        return formulas.draw(indices, *keys)

    def _convert_in_range(self, words: Any, draws: Any) -> Any:
        """Convert values that are neither NaN nor overflow, by float16 instructions if any."""
        conversion, rounding = self.conversion, self.conversion.rounding
        if self.function.cpu.converts_float16 and conversion.carrier == FLOAT32:
            if conversion.source == FLOAT16:
                words = as_word(as_float(words).astype(np.float32))
                conversion = conversion._replace(source=FLOAT32)
            plain = rounding.mode is Mode.NEAREST_EVEN and not rounding.flush_subnormals
            if plain and conversion.target == conversion.stored == FLOAT16:
                return _to_float16(formulas.widen(words, conversion.source, FLOAT32))
        return formulas.convert(words, draws, conversion, in_range=True)

    def _totals(self, loop: Loop, result: Any, peak: Any, quick: bool) -> dict[Figure, Any]:
        carrier, word = self.conversion.carrier, self.word
        value = as_float(result.before)
        error = abs(as_float(result.after) - value)
        totals = {
            Figure.CHANGED: loop.count(result.before != result.after, word),
            Figure.MAX_ABS: peak,
            Figure.VALUE_PEAK: peak,
            Figure.ERROR_PEAK: loop.max(as_word(error)),
        }
        if not (quick and self.tiny_is_rare):
            totals[Figure.ZEROS] = loop.count(result.magnitude == 0, word)
            totals[Figure.VANISHED] = loop.count(result.vanished, word)
            totals[Figure.TINY] = loop.count(result.tiny, word)
        if not quick:
            infinity = carrier.max_code + 1
            totals[Figure.NAN] = loop.count(result.magnitude > infinity, word)
            totals[Figure.INF] = loop.count(result.magnitude == infinity, word)
            totals[Figure.BEYOND] = loop.count(result.beyond, word)
            finite: Any = np.where(result.magnitude < infinity, result.magnitude, 0)
            totals[Figure.MAX_ABS] = loop.max(finite)
            with loop.outside():
                value_scale = self.figures[Figure.VALUE_SCALE].astype(value.dtype)
                error_scale = self.figures[Figure.ERROR_SCALE].astype(value.dtype)
            value, error = value * value_scale, error * error_scale
        totals[Figure.VALUE_SQUARES] = loop.sum_of_squares(value)
        totals[Figure.ERROR_SQUARES] = loop.sum_of_squares(error)
        return totals

    def _record(self, totals: dict[Figure, Any]) -> None:
        figures = self.figures
        for figure, total in totals.items():
            if figure in (Figure.MAX_ABS, Figure.VALUE_PEAK, Figure.ERROR_PEAK):
                peak = as_float(total.max()).astype(np.float64)
                figures[figure] = np.maximum(figures[figure], peak)
            else:
                figures[figure] = figures[figure] + total.sum().astype(np.float64)


def _to_float16(wide: Any) -> formulas.Rounded:
    half = as_float(wide).astype(np.float16)
    before, after = wide & FLOAT32.code_mask, as_word(half.astype(np.float32)) & FLOAT32.code_mask
    tiny = after.view(np.int32) < np.float32(FLOAT16.smallest_normal).view(np.int32)
    return formulas.Rounded(as_word(half), before, False, after == 0, tiny, before, after)
