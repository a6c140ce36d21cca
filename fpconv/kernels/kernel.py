"""A conversion, ready to run on chunks."""

from collections.abc import Sequence

from fpconv.kernels import numba_calls, numpy_convert
from fpconv.kernels.backends import compiled_loop
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.noise import Noise
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numpy_nearest import NearestEven
from fpconv.kernels.stats import Stats

CHUNK = 1 << 18  # values: a power of two (see Noise) whose buffers fit a core's cache


class Kernel:
    """`elements` is the size of the whole job, by which `auto` picks the back end.

    Without `measure`, a kernel may return empty statistics, and is quicker.
    """

    def __init__(
        self, conversion: Conversion, backend: str, elements: int, *, measure: bool = True
    ) -> None:
        self.conversion, self.measure = conversion, measure
        self.out_type = word_type(conversion.stored)
        self._tuned = NearestEven(conversion) if NearestEven.suits(conversion) else None
        seconds_saved = elements * (2e-9 if self._tuned else 1e-8)
        spec = LoopSpec("numba_loops.conversion_loop", (conversion, measure))
        self._loop = compiled_loop(spec, backend, seconds_saved)

    def convert(self, words: Words, out: Words, noise: Noise | None = None) -> Stats:
        """Fill `out`. Both arrays are contiguous, aligned, not empty, and do not overlap."""
        if self._loop:
            return numba_calls.convert_chunk(self._loop, words, out, noise)
        stats = self._tuned.convert(words, out, self.measure) if self._tuned else None
        return stats or numpy_convert.convert_chunk(self.conversion, words, out, noise)

    def convert_segments(
        self, words: Words, out: Words, starts: Sequence[int], noises: Sequence[Noise] | None
    ) -> list[Stats]:
        """Several tensors end to end: one call for all costs less than a compiled call for each."""
        if len(starts) == 1:
            return [self.convert(words, out, noises[0] if noises else None)]
        return numpy_convert.convert_segments(self.conversion, words, out, starts, noises)
