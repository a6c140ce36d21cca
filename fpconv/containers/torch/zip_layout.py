"""A zip archive of stored members whose sizes are known, so that they can be filled in any order.

`zipfile` only writes front to back.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fpconv.containers.torch.archive import LOCAL_HEADER

_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_ALIGNMENT = 64  # as torch has it, for mmap=True
_FULL = 0xFFFFFFFF  # in a 32-bit field: see the zip64 field
_ZIP64_FROM = _FULL
_VERSION, _DATE = 45, 0x21  # zip64; 1 January 1980, so that each run gives the same bytes


class Member(NamedTuple):
    name: bytes
    size: int
    header_at: int
    start: int


class ZipLayout:
    def __init__(self, sizes: dict[str, int]) -> None:
        self.members: list[Member] = []
        end = 0
        for name, size in sizes.items():
            start = end + LOCAL_HEADER.size + len(name) + len(_zip64(size, size)) + 4
            start += -start % _ALIGNMENT
            self.members.append(Member(name.encode("ascii"), size, end, start))
            end = start + size
        self._directory_at = end
        self.size = end + len(self._directory([0] * len(sizes)))

    def framing(self, crcs: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        """All but the members' own bytes, with offsets."""
        for (name, size, header_at, start), crc in zip(self.members, crcs, strict=True):
            extra, room = _zip64(size, size), start - header_at - LOCAL_HEADER.size - len(name)
            padding = room - len(extra) - 4
            extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
            fields = (_VERSION, 0, 0, 0, _DATE, crc, _short(size), _short(size), len(name), room)
            yield LOCAL_HEADER.pack(b"PK\3\4", *fields) + name + extra, header_at
        yield self._directory(crcs), self._directory_at

    def _directory(self, crcs: Sequence[int]) -> bytes:
        out = bytearray()
        for (name, size, header_at, _), crc in zip(self.members, crcs, strict=True):
            extra = _zip64(size, size, header_at)
            fields = (_VERSION, _VERSION, 0, 0, 0, _DATE, crc, _short(size), _short(size))
            places = (len(name), len(extra), 0, 0, 0, 0, _short(header_at))
            out += _DIRECTORY_ENTRY.pack(b"PK\1\2", *fields, *places) + name + extra
        count, size, at = len(self.members), len(out), self._directory_at
        out += struct.pack(
            "<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, at
        )
        out += struct.pack("<4sIQI", b"PK\6\7", 0, at + size, 1)
        count = min(count, 0xFFFF)
        out += struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, _short(size), _short(at), 0)
        return bytes(out)


def _short(number: int) -> int:
    return _FULL if number >= _ZIP64_FROM else number


def _zip64(*numbers: int) -> bytes:
    large = [number for number in numbers if number >= _ZIP64_FROM]
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
