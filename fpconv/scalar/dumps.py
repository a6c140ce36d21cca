"""Bits as debuggers and hex editors print them, which can only be read once the format is known."""

import re
from ast import literal_eval
from typing import NamedTuple

from fpconv.core.errors import UsageError, counted
from fpconv.core.formats import Format, get_format
from fpconv.scalar.parse import find_pattern, is_number, normalise

_PACKED_NAMES = {"half2": "fp16x2", "bfloat162": "bf16x2", "float2": "fp32x2", "float4": "fp32x4"}
_SEPARATOR = r"(?:\s*,\s*|\s+|[:-])"
_BYTES = re.compile(
    rf"""[\da-f]{{2}} (?:{_SEPARATOR} [\da-f]{{2}})+
       | 0x[\da-f]{{1,2}} (?:{_SEPARATOR} 0x[\da-f]{{1,2}})+
       | (?:\\x[\da-f]{{2}})+""",
    re.VERBOSE,
)
_REGISTER_DIGITS = 8


class Packing(NamedTuple):
    """How to read bits: their format, how many values share a word, and the byte order."""

    format: Format
    per_word: int = 1  # 2 for half2
    big_endian: bool = False


class DumpedWord(NamedTuple):
    bits: int
    reading: str | None = None  # where it lay, if that is not plain


def get_packing(name: object, big_endian: bool = False) -> Packing:
    """Look up a format, or a packed type such as half2, bf16x2 or e4m3x4."""
    key = re.sub(r"^(__)?(nv_)?", "", name.strip().lower()) if isinstance(name, str) else ""
    if packed := re.fullmatch(r"(.+?)_?x(2|4|8)", _PACKED_NAMES.get(key, key)):
        if not _packs(fmt := get_format(packed[1])):
            raise UsageError(
                f"there is no one way to pack values of {fmt.bits} bits; "
                f"give them one by one, with --from {fmt.short_name}"
            )
        return Packing(fmt, int(packed[2]), big_endian)
    return Packing(get_format(name), 1, big_endian)


def read_words(text: str, source: Packing) -> list[DumpedWord] | None:
    """Read the values whose bits the text spells, in memory order. Return None for other text."""
    fmt, pattern = source.format, find_pattern(text)
    if (data := find_bytes(text)) is not None:
        return _from_bytes(data, source)
    if pattern and pattern.fields:
        return None  # one value, which `parse` checks against the format
    if pattern:
        return _unpack(pattern.bits, pattern.digits * pattern.bits_per_digit, source)
    plain = normalise(text)
    binary = re.sub(r"[ _|]", "", plain)
    if re.fullmatch("[01]+", binary) and len(binary) % fmt.bits == 0:
        return _unpack(int(binary, 2), len(binary), source)

    digits = -(-fmt.bits * source.per_word // 4)
    words = [word.removeprefix("0x") for word in re.split(r"\s*,\s*|\s+", plain)]
    if len(words) > 1 and all(re.fullmatch(rf"[\da-f]{{{digits}}}", word) for word in words):
        return [
            DumpedWord(part.bits, ", ".join(filter(None, (f"word {index}", part.reading))))
            for index, word in enumerate(words)
            for part in _unpack(int(word, 16), 4 * digits, source)
        ]
    if re.fullmatch(r"(?=.*[a-f])[\da-f]{4,}( [\da-f]{4,})+", plain):
        raise UsageError(
            f"these groups are neither bytes nor whole {fmt} values, so their order is unclear; "
            "remove the spaces for one value, or put one after each byte for a dump"
        )
    if not (found := re.fullmatch(r"([\da-f_]*[\da-f])h?", plain)):
        return None
    # 3e800000 is a whole pattern, and so is a register of several. 70000 is a number.
    bare = found[1].replace("_", "")
    whole = len(bare) == digits or (len(bare) % digits == 0 and len(bare) >= _REGISTER_DIGITS)
    if not whole and is_number(plain, fmt):
        return None
    return _unpack(int(bare, 16), 4 * len(bare), source)


def find_bytes(text: str) -> bytes | None:
    """Read a dump such as 00 00 c0 3f, {0x00, 0x3c} or a Python bytes literal, if it is one."""
    if re.fullmatch(r"b(['\"])[ -~]*\1", text) and not re.search(r"\\[^\\xtnr'\"]", text):
        try:
            found = literal_eval(text)
        except (SyntaxError, ValueError):
            return None
        return found if isinstance(found, bytes) else None
    plain = normalise(text).strip("{}, ")
    if not _BYTES.fullmatch(plain) or re.fullmatch(r"[1-9]\d(-[1-9]\d)+", plain):  # 20-10 is ten
        return None
    return bytes(int(byte, 16) for byte in re.findall(r"(?:0x|\\x)?([\da-f]{1,2})", plain))


def _from_bytes(data: bytes, source: Packing) -> list[DumpedWord]:
    fmt = source.format
    size = -(-fmt.bits // 8)
    if not data or len(data) % size:
        raise UsageError(
            f"that is {counted(len(data), 'byte')}, and each {fmt} value takes {size}; "
            "check the bytes and the format"
        )
    order = [f"{'big' if source.big_endian else 'little'}-endian"] * (size > 1)
    words = []
    for start in range(0, len(data), size):
        bits = int.from_bytes(data[start : start + size], "big" if source.big_endian else "little")
        place = f"bytes {start}-{start + size - 1}" if size > 1 else f"byte {start}"
        for part in _unpack(bits, 8 * size, Packing(fmt)):
            reading = filter(None, (place * (len(data) > size), *order, part.reading))
            words.append(DumpedWord(part.bits, ", ".join(reading) or None))
    return words


def _packs(fmt: Format) -> bool:
    """Say whether a format's values fill a word with no padding."""
    return fmt.bits.bit_count() == 1


def _unpack(bits: int, typed_width: int, source: Packing) -> list[DumpedWord]:
    """Split a word into the values that it holds. The first is in its lowest bits."""
    fmt = source.format
    packs = _packs(fmt) and typed_width % fmt.bits == 0
    count = max(source.per_word, typed_width // fmt.bits if packs else 1)
    if bits.bit_length() > count * fmt.bits:
        wanted = f"{counted(count, f'{fmt} value')} of {fmt.bits} bits"
        raise UsageError(
            f"a pattern of {bits.bit_length()} bits is too wide for {wanted}; "
            "check its digits and the format"
        )
    starts = range(0, count * fmt.bits, fmt.bits)
    if count == 1:
        return [DumpedWord(bits)]
    places = (
        ["low half", "high half"]
        if count == 2
        else [f"bits {s}-{s + fmt.bits - 1}" for s in starts]
    )
    return [
        DumpedWord((bits >> s) % (1 << fmt.bits), p) for s, p in zip(starts, places, strict=True)
    ]
