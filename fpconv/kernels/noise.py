"""Where in its random stream a chunk of a stochastically rounded tensor begins."""

from hashlib import blake2b
from typing import NamedTuple


class Noise(NamedTuple):
    first: int = 0
    low_key: int = 0
    high_key: int = 0

    @staticmethod
    def at(seed: int, name: str, index: int) -> "Noise":
        """Kernels count in 32 bits. Chunks are aligned powers of two, so none spans two laps."""
        lap, first = divmod(index, 1 << 32)
        key = blake2b(f"{seed}:{lap}:{name!a}".encode(), digest_size=8).digest()
        return Noise(first, int.from_bytes(key[:4], "little"), int.from_bytes(key[4:], "little"))

    def after(self, count: int) -> "Noise":
        """The same stream, so many values on within a chunk."""
        return Noise(self.first + count, self.low_key, self.high_key)
