"""The CRC-32 of bytes that pass by in pieces, on any thread and in any order."""

from collections.abc import Callable

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine  # twenty times as fast as zlib's

from fpconv.kernels.conversion import Words

BLOCK = 1 << 20  # bytes, wherever they are only copied or checked


class Checksum:
    __slots__ = ("_runs",)

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, int]] = {}  # by their end: the start and the CRC

    def add(self, data: Words, offset: int) -> None:
        # No lock: a thread owns the run that it pops, and a run that is overwritten is read again.
        start, crc = self._runs.pop(offset, (offset, 0))
        self._runs[offset + data.nbytes] = start, crc32(data.view(np.uint8).data, crc)

    def finish(self, size: int, read_into: Callable[[Words, int], object]) -> int:
        """Reads whatever did not pass by, and starts afresh."""
        runs = sorted((start, -end, crc) for end, (start, crc) in self._runs.items())
        self._runs = {}
        total = done = 0
        for start, negative_end, crc in (*runs, (size, -size, 0)):
            if start < done:
                continue
            for offset in range(done, start, BLOCK):
                gap = np.empty(min(BLOCK, start - offset), np.uint8)
                read_into(gap, offset)
                total = crc32(gap.data, total)
            done = -negative_end
            total = crc32_combine(total, crc, done - start)
        return total
