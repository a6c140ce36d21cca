"""NumPy arrays, whose values lie inside the pickle."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fpconv.arrays.strided import Strided
from fpconv.containers.torch.dtypes import DTYPES
from fpconv.containers.torch.leaves import Leaf, Opaque, sizes
from fpconv.containers.torch.pickles import Global, Node, Utf8
from fpconv.containers.torch.records import Record, Source
from fpconv.containers.torch.views import View
from fpconv.kernels.conversion import Words

_UNKNOWN = Opaque("it is a NumPy array of a type that fpconv does not read")


def as_array(value: Any) -> Leaf | Opaque | None:
    """None for arrays of text or objects too: the walk goes on into those."""
    if not isinstance(value, Node) or not value.name.startswith(("numpy.", "dill._dill.")):
        return None
    match value.maker.name, value.args, value.state:
        case "_reconstruct" | "_mareconstruct", _, (_, shape, dtype, fortran, data, *_):
            return _array(shape, dtype, bool(fortran), data)
        case "_create_array", (_, _, (_, shape, dtype, fortran, data, *_), *_), _:
            return _array(shape, dtype, bool(fortran), data)
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order, *_), _:
            return _array(shape, dtype, order == "F", data)
        case "_frombuffer", (data, dtype, shape, "K", axes), _:
            return _array(shape, dtype, False, data, sizes(axes))
        case "_reconstruct" | "_mareconstruct" | "_frombuffer", _, _:
            return _UNKNOWN
    return None


def _array(
    size: Any, described: Any, fortran: bool, data: Any, axes: tuple[int, ...] | None = None
) -> Leaf | Opaque | None:
    match described:
        case Node(args=(str(code), *_)) if re.fullmatch(r"[OSUMm]\d*", code):
            return None
        case Node(args=(str(code), *_), state=(_, order, *_)) if re.fullmatch(
            r"b1|[iu][1248]|f[248]|c8|c16", code
        ):
            dtype = DTYPES[np.dtype(code).name]
        case Node(args=(Global("ml_dtypes", name), *_), state=(_, order, *_)) if name in DTYPES:
            dtype = DTYPES[name]
        case _:
            return _UNKNOWN
    shape, content = sizes(size), _content(data)
    if content is None:
        return _UNKNOWN
    place = Strided.dense(shape[::-1] if fortran else shape)
    axes = axes or tuple(range(len(shape)))[:: -1 if fortran else 1]
    if len(content) != dtype.size_of(place.count) or sorted(axes) != list(range(len(shape))):
        raise ValueError("a NumPy array has the wrong length")
    place = Strided(0, *(tuple(numbers[axis] for axis in axes) for numbers in place[1:]))
    source = Source(Path(), partial(_read_into, content))
    view = View(Record(source, "", 0, len(content), big_endian=order == ">"), dtype, place)
    fixed = "a NumPy array, which is copied as it is"
    return Leaf(place.shape, dtype, view, fixed=fixed, is_array=True)


def _content(data: Any) -> bytes | bytearray | str | None:
    """Before protocol 3, bytes are pickled as Latin-1 text."""
    match data:
        case Utf8():
            return data.encode()
        case bytes() | bytearray() | str():
            return data
        case Node(name="_codecs.encode", args=(str(text), "latin1")):
            return text
        case Node(name="builtins.bytes", args=()):
            return b""
    return None


def _read_into(content: bytes | bytearray | str, buffer: Words, offset: int) -> None:
    part = content[offset : offset + buffer.nbytes]
    data = part.encode("latin-1", "replace") if isinstance(part, str) else part
    buffer.view(np.uint8)[:] = np.frombuffer(data, np.uint8)
