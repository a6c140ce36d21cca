"""A conversion, ready to run on chunks."""

import threading
from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap

from fpconv.core.rounding import Mode
from fpconv.core.stats import Stats
from fpconv.kernels import numba_calls, numpy_convert, numpy_tuned
from fpconv.kernels.backends import compiled_loop
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.noise import Noise
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_calls import address_of, convert_and_measure, stats_of
from fpconv.kernels.numba_loader import Loop
from fpconv.kernels.numpy_tuned import BLOCK, CACHED_BLOCK, Tuned
from fpconv.options import check_backend

CHUNK = 1 << 18  # values: a power of two (see Noise) whose buffers fit a core's cache
_CALL_SECONDS = 2e-5  # what NumPy takes for a few values
_FEW = 256  # values: NumPy's share of one call for many is less than a compiled call


class Kernel:
    """`elements` is the size of the whole job, by which `auto` picks the back end.

    Without `measure`, a kernel may return empty statistics, and is quicker.
    """

    def __init__(
        self, conversion: Conversion, backend: str, elements: int, *, measure: bool = True
    ) -> None:
        self.conversion, self.measure = conversion, measure
        self.in_type, self.out_type = word_type(conversion.source), word_type(conversion.stored)
        self.stochastic = conversion.rounding.mode is Mode.STOCHASTIC
        self._backend = check_backend(backend)
        self._tuned = Tuned(conversion) if Tuned.suits(conversion) else None
        self._spec = LoopSpec("numba_convert.conversion_loop", (conversion, measure))
        self.loop: Loop | None = None
        self.expect(elements)

    def expect(self, elements: int) -> None:
        """Pick the back end again, for another job of this size."""
        if not self.loop and self._backend != "numpy":
            saving = _CALL_SECONDS + elements * (1e-9 if self._tuned else 1e-8)
            saving *= 2 if self.measure else 1
            self.loop = compiled_loop(self._spec, self._backend, saving)

    def convert(self, words: Words, out: Words, noise: Noise | None = None) -> Stats:
        """Fill `out`. Both arrays are contiguous, aligned, not empty, and do not overlap."""
        noise = (noise or Noise()) if self.stochastic else None
        if self.loop:
            return self.convert_at(address_of(words), address_of(out), words.size, noise) or Stats()
        # The last digits of the statistics must not depend on the threads.
        block = BLOCK if self.measure or threading.active_count() > 1 else CACHED_BLOCK
        if words.size > block:
            return self.convert_chunks(
                (words[at : at + block], out[at : at + block], noise and noise.after(at))
                for at in range(0, words.size, block)
            )
        if self._tuned and self._tuned.can_run():
            return self._tuned.convert(words, out, noise, self.measure)
        draws = noise and numpy_tuned.draws_from(noise, words.size)
        return numpy_convert.convert_drawn(self.conversion, words, out, draws)

    def convert_at(self, words: int, out: int, count: int, noise: Noise | None) -> Stats | None:
        """The same by addresses, once there is a compiled loop. None without `measure`."""
        assert self.loop
        if self.measure:
            return stats_of(count, convert_and_measure(self.loop, words, out, count, noise))
        numba_calls.convert(self.loop, words, out, count, noise)
        return None

    def convert_chunks(self, chunks: Iterable[tuple[Words, Words, Noise | None]]) -> Stats:
        """`convert` on each in turn, finishing one before it asks for the next."""
        if not (self.loop and self.measure):
            return Stats.total(starmap(self.convert, chunks))
        # A chunk drives the interpreter out of the cache, so Python is far quicker afterwards.
        measured = [
            (w.size, convert_and_measure(self.loop, address_of(w), address_of(out), w.size, noise))
            for w, out, noise in chunks
        ]
        return Stats.total(starmap(stats_of, measured))

    def convert_segments(
        self, words: Words, out: Words, starts: Sequence[int], noises: Sequence[Noise] | None
    ) -> list[Stats]:
        """Several tensors end to end. NumPy does all in one call, far quicker than one each."""
        if len(starts) > 1 and not (self.loop and words.size > _FEW * len(starts)):
            return numpy_convert.convert_segments(self.conversion, words, out, starts, noises)
        return [
            self.convert(words[start:stop], out[start:stop], noises[n] if noises else None)
            for n, (start, stop) in enumerate(pairwise((*starts, words.size)))
        ]
