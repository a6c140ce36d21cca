"""Counting a pickle's opcodes far faster than it can be parsed, to refuse a huge one early."""

import pickle
import pickletools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import IO

import numpy as np

from fpconv.containers.torch.limits import MAX_OBJECTS, MAX_OPCODES, MAX_TENSORS, LimitError

_BLOCK = 1 << 14
_CODES = {opcode.name: ord(opcode.code) for opcode in pickletools.opcodes}
_MAKERS = [
    _CODES[name]
    for name in _CODES
    if re.fullmatch(r"TUPLE\d?|(EMPTY_)?(DICT|LIST)|\w+SET|REDUCE|INST|(NEW)?OBJ(_EX)?", name)
]
_PUTS = [_CODES[name] for name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")]
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT1: 1, pickletools.TAKEN_FROM_ARGUMENT4U: 4}


def check_size(stream: IO[bytes]) -> None:
    """From where the stream stands to the pickle's end. It is then put back."""
    start, counts = stream.tell(), np.zeros(256, np.int64)
    for codes in _opcodes(stream):
        counts += np.bincount(np.frombuffer(codes, np.uint8), minlength=256)
        for used, limit, unit in (
            (counts.sum(), MAX_OPCODES, "pickle opcodes"),
            (max(counts[_MAKERS].sum(), counts[_PUTS].sum() // 2), MAX_OBJECTS, "objects"),
            (counts[_CODES["BINPERSID"]], MAX_TENSORS, "tensors"),
        ):
            if used > limit:
                raise LimitError(limit, unit)
    stream.seek(start)


def _opcodes(stream: IO[bytes]) -> Iterator[bytearray]:
    """A byte for each, many at a time."""
    whole, without_arguments = _patterns()
    codes = bytearray()
    while not codes.endswith(pickle.STOP):
        if len(codes) > _BLOCK:
            yield codes
            codes = bytearray()
        at, block = stream.tell(), stream.read(_BLOCK)
        end = found.end() if (found := whole.match(block)) else 0
        codes += b"".join(without_arguments.findall(block, 0, end))
        stream.seek(at + end)
        # The next is the last, or has a long argument, or is cut by the block's end.
        codes.append(ord(next(pickletools.genops(stream))[0].code))
    yield codes


@cache
def _patterns() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """For whole opcodes, and for those up to the first with an argument, which is not captured."""
    arguments = {size: b".{%d}" % size for size in (1, 2, 4, 8)}
    arguments[pickletools.UP_TO_NEWLINE] = rb"[^\n]*\n"
    for kind, width in _LENGTH_BYTES.items():
        lengths = (re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in range(256))
        arguments[kind] = b"(?:%b)" % b"|".join(lengths)
    codes: dict[int, bytes] = defaultdict(bytes)
    for opcode in pickletools.opcodes:
        if opcode.name not in ("STOP", "GLOBAL", "INST"):  # the last two take two lines
            codes[opcode.arg.n if opcode.arg else 0] += re.escape(opcode.code.encode("latin-1"))
    whole = b"|".join(b"[%b]%b" % (codes[kind], rest) for kind, rest in arguments.items())
    argument = b"|".join(b"(?<=[%b])%b" % (codes[kind], rest) for kind, rest in arguments.items())
    return (
        re.compile(b"(?s)(?:[%b]+|%b)+" % (codes[0], whole)),
        re.compile(b"(?s)([%b]*.?)(?:%b|)" % (codes[0], argument)),
    )
