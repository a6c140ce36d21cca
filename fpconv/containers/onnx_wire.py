"""Taking the large tensors out of a serialised ONNX model, and putting them back.

Protobuf parses and writes a message whole, weights included. On the wire, though, a message is
only a run of fields, each a key and a payload, so the data of a tensor can be stepped over on the
way in and spliced in on the way out. See https://protobuf.dev/programming-guides/encoding/.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

LARGE = 1024  # bytes: smaller tensors stay in the model, where type inference can read them
IN_MODEL_FILE = "#model"  # the location given to data that was stepped over

_MAX_DEPTH = 100  # protobuf's own limit
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
# Packed floats and doubles are the same bytes as raw data.
_BULK = {
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
}


class Hole(NamedTuple):
    """Room for the data that a tensor's location names."""

    location: str
    size: int


Piece = bytes | Hole


class _WireField(NamedTuple):
    number: int
    sized: bool
    start: int
    payload: int
    end: int


def parse_without_data(file: BinaryIO) -> ModelProto:
    """Parse a model. Each large tensor refers to its place in the file, as external data."""

    def step_over(start: int, end: int) -> list[Piece]:
        bulk = [f for f in _fields(file, start, end) if f.number in _BULK]
        if len(bulk) != 1 or bulk[0].end - bulk[0].payload < LARGE:
            return [_read(file, start, end)]
        data = bulk[0]
        tensor = TensorProto.FromString(_read(file, start, data.start) + _read(file, data.end, end))
        if tensor.data_location != TensorProto.EXTERNAL:
            refer(tensor, IN_MODEL_FILE, offset=data.payload, length=data.end - data.payload)
        return [tensor.SerializeToString()]

    pieces = _edit_tensors(file, step_over, lambda start, end: end - start >= LARGE)
    return ModelProto.FromString(b"".join(p for p in pieces if isinstance(p, bytes)))


def with_holes(model: ModelProto, size_of: Callable[[str], int]) -> list[Piece]:
    """Serialise a model, with a hole inside each external tensor for its data."""
    wire = model.SerializeToString()

    def make_room(start: int, end: int) -> list[Piece]:
        tensor = TensorProto.FromString(wire[start:end])
        if not (location := location_of(tensor)):
            return [wire[start:end]]
        hole = Hole(location, size_of(location))
        forget_place(tensor)
        header = _header(TensorProto.RAW_DATA_FIELD_NUMBER, hole.size)
        return [tensor.SerializeToString() + header, hole]

    return _edit_tensors(
        io.BytesIO(wire), make_room, lambda *span: wire.find(b"location", *span) >= 0
    )


def size_of_piece(piece: Piece) -> int:
    return piece.size if isinstance(piece, Hole) else len(piece)


def location_of(tensor: TensorProto) -> str:
    if tensor.data_location != TensorProto.EXTERNAL:
        return ""
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def refer(tensor: TensorProto, location: str, **place: int) -> None:
    """Make a tensor's data external."""
    forget_place(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))


def forget_place(tensor: TensorProto) -> None:
    for field in ("data_location", "external_data", "raw_data"):
        tensor.ClearField(field)


def _edit_tensors(
    file: BinaryIO,
    edit_tensor: Callable[[int, int], list[Piece]],
    worth_a_look: Callable[[int, int], bool],
) -> list[Piece]:
    """Copy a model's bytes with its tensors edited, and the lengths around them put right."""

    def edit(message: Any, start: int, end: int, depth: int) -> list[Piece]:
        if message is TensorProto.DESCRIPTOR:
            return edit_tensor(start, end)
        if depth > _MAX_DEPTH:
            raise DecodeError("it is nested too deeply")
        pieces: list[Piece] = []
        for field in _fields(file, start, end):
            inner = getattr(message.fields_by_number.get(field.number), "message_type", None)
            if inner and field.sized and worth_a_look(field.payload, field.end):
                body = edit(inner, field.payload, field.end, depth + 1)
                header = _header(field.number, sum(map(size_of_piece, body)))
                pieces += [_read(file, start, field.start), header, *body]
                start = field.end
        return [*pieces, _read(file, start, end)]

    return edit(ModelProto.DESCRIPTOR, 0, file.seek(0, io.SEEK_END), 0)


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_WireField]:
    while start < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if not number or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError("it is not protobuf")
        value = _read_varint(file) if kind in (_VARINT, _SIZED) else 0
        payload = file.tell()
        stop = payload + {_VARINT: 0, _FIXED64: 8, _SIZED: value, _FIXED32: 4}[kind]
        if stop > end:
            raise DecodeError("it is cut short")
        yield _WireField(number, kind == _SIZED, start, payload, stop)
        start = stop


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise DecodeError("it is cut short")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("it is not protobuf")


def _header(number: int, size: int) -> bytes:
    encoded = bytearray()
    for value in (number * 8 + _SIZED, size):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
