"""Recognising tensors and NumPy arrays among a pickle's objects, and reading their values."""

import re
import threading
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpconv.arrays.dtypes import numpy_dtype
from fpconv.arrays.strided import Strided, gather
from fpconv.containers.base import DType, Read
from fpconv.containers.torch.archive import (
    DTYPES,
    ArchiveFile,
    Record,
    Storage,
    dtype_named,
    element_of,
    holds_floats,
    part_size,
)
from fpconv.containers.torch.limits import MAX_DIMENSIONS, LimitError
from fpconv.containers.torch.pickles import Global, Node, Utf8, by_name, is_dict, sequence
from fpconv.kernels.conversion import Words

# A few rows of a transposed matrix lie all over its storage, so many are moved at once.
BAND = 1 << 21  # values
Item = tuple[tuple[Any, ...], int]  # a tuple of the pickle, and an index into it
_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_DENSE = "torch._utils._rebuild_tensor"
_TYPED_TENSOR = re.compile(r"torch(\.cuda)?\.\w*Tensor")


@dataclass(frozen=True, slots=True)
class StorageView:
    """A tensor's values in its storage, which are read in C order."""

    record: Record
    dtype: DType
    place: Strided
    negated: bool = False  # torch only notes these two, and leaves the storage as it is
    conjugated: bool = False

    def reader(self, bands: "Bands | None" = None) -> Read:
        if self.place.in_c_order:
            return self._read_run
        return (lambda start, buffer: bands.read(self, start, buffer)) if bands else self.gather

    def _read_run(self, start: int, buffer: Words) -> Words:
        self.record.read_into(buffer, (self.place.offset + start) * buffer.itemsize)
        return self._resolve(buffer)

    def gather(self, start: int, buffer: Words) -> Words:
        def fetch(run: Words, index: int) -> None:
            self.record.read_into(run, index * run.itemsize, scattered=True)

        return self._resolve(gather(fetch, self.place, start, buffer))

    def _resolve(self, buffer: Words) -> Words:
        if self.record.big_endian or self.negated or self.conjugated:
            parts = buffer.view(f"u{part_size(self.dtype)}")
            if self.record.big_endian:
                parts.byteswap(inplace=True)
            sign = 1 << 8 * parts.itemsize - 1
            if self.negated and "int" in self.dtype.name:
                np.negative(parts, out=parts)
            elif self.negated:
                parts ^= sign
            if self.conjugated:
                parts[1::2] ^= sign
        return buffer


class Bands:
    """What each thread has read ahead, of one view that is not in C order."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[StorageView, int, Words]] = {}

    def clear(self) -> None:
        self._held.clear()

    def read(self, view: StorageView, start: int, buffer: Words) -> Words:
        thread, end = threading.get_ident(), start + buffer.size
        held, first, band = self._held.pop(thread, (None, 0, buffer))
        if held is not view or start < first or end > first + band.size:
            del band
            size = max(min(BAND - start % BAND, view.place.count - start), buffer.size)
            first, band = start, view.gather(start, np.empty(size, buffer.dtype))
        buffer[:] = band[start - first : end - first]
        if end < first + band.size:
            self._held[thread] = view, first, band
        return buffer


class RebuildCall(NamedTuple):
    """What makes a dense tensor in the pickle."""

    node: Node
    is_wrapped: bool  # the function and its arguments are the node's first and third arguments
    requires_grad: bool


@dataclass(slots=True, eq=False)
class Leaf:
    """A tensor or a NumPy array. Its values are in `view`, or come from `read`, or are nowhere."""

    shape: tuple[int, ...]
    dtype: DType
    view: StorageView | None = None
    read: Read | None = None
    layout: str = "dense"
    indices: "tuple[Leaf, ...]" = ()
    call: RebuildCall | None = None
    dtype_mentions: tuple[Item, ...] = ()  # where else the pickle names its type
    attached: tuple[tuple[str, Any], ...] = ()  # its attributes, or what it is made of
    fixed: str | None = None  # why its type cannot change within this pickle
    is_array: bool = False
    is_local_shard: bool = False  # the other ranks have the rest of it
    storage: Storage | None = None  # where the pickle mentions `view.record`, if it does


@dataclass(frozen=True, slots=True, eq=False)
class Opaque:
    """Something that may hold floats, and that we can only copy."""

    reason: str
    record: object = None


def may_hold_floats(storage: Storage) -> bool:
    element = element_of(storage.cls)
    return not element or holds_floats(element) or "Untyped" in storage.cls.name


def as_tensor(value: Any) -> Leaf | Opaque | None:
    """Recognise a tensor by the call that torch would rebuild it with. None if it is no tensor."""
    if isinstance(value, Storage) and may_hold_floats(value):
        return Opaque("it is a storage that is part of no tensor that fpconv knows", value.record)
    if not isinstance(value, Node) or not (name := value.name).startswith("torch."):
        return None
    if name == "torch.storage._load_from_bytes":
        return Opaque("it is a storage that was pickled by itself, inside the file's pickle")
    state = value.state if isinstance(value.state, tuple) else ()
    if name in _PARAMETERS and (given := state or value.args):
        return _leaf(given[0])
    if len(state) == 4 and _TYPED_TENSOR.fullmatch(name):
        leaf = _dense(state, None)
        return leaf and replace(leaf, fixed="a tensor in the layout of torch 0.1")
    return _from_rebuild(value, value.maker, value.args)


def _leaf(value: Any) -> Leaf | None:
    return leaf if isinstance(leaf := as_tensor(value), Leaf) else None


def _from_rebuild(node: Node, function: Global, args: Any) -> Leaf | None:
    is_wrapped = args is not node.args
    match function.name.removeprefix("_rebuild_"), args:
        case ("tensor" | "tensor_v2", (_, _, _, _, *rest)) if len(rest) <= 3:
            call = RebuildCall(node, is_wrapped, bool(rest and rest[0]))
            return _dense(args, call, flags=rest[2] if len(rest) > 2 else None)
        case "tensor_v3", (_, _, _, _, requires_grad, _, named, *rest):
            dtype, call = dtype_named(named), RebuildCall(node, is_wrapped, bool(requires_grad))
            return _dense(args, call, dtype, rest[0] if rest else None) if dtype else None
        case "parameter" | "parameter_with_state", (data, _, _, *state):
            return _with_state(_leaf(data), state[0] if state else None)
        case "from_type" | "from_type_v2", (Global() as inner, _, tuple() as inner_args, state):
            if is_wrapped:
                return None
            if inner.name == "_rebuild_wrapper_subclass":
                return _wrapper(inner_args, state)
            return _with_state(_from_rebuild(node, inner, inner_args), state)
        case "sparse_tensor" | "sparse_csr_tensor", (Node(args=(str(layout),)), tuple() as data):
            return _sparse(layout.removeprefix("torch."), data)
        case "device_tensor_from_cpu_tensor", (data, _, _, _):
            return (leaf := _leaf(data)) and replace(leaf, dtype_mentions=((args, 1),))
        case "device_tensor_from_numpy" | "xla_tensor", (data, named, _, requires_grad):
            # NumPy has no bfloat16, so torch saved those values as float32.
            array, stated = as_array(data), dtype_named(named)
            held = DTYPES["float32"] if stated == DTYPES["bfloat16"] else stated
            if isinstance(array, Leaf) and array.dtype == held:
                call = RebuildCall(node, is_wrapped, bool(requires_grad))
                return replace(array, call=call, fixed=None, is_array=False)
        case "meta_tensor_no_storage", (named, size, _, _):
            return _without_values("meta", size, dtype_named(named))
        case "qtensor", (Storage() as storage, _, size, _, scheme, *_):
            return _without_values("quantised", size, element_of(storage.cls), scheme=scheme)
        case "nested_tensor", (values, *_) if leaf := _leaf(values):
            return _without_values("nested", (), leaf.dtype, values=values)
    return None


def sizes(value: Any) -> tuple[int, ...]:
    numbers = sequence(value)
    if len(numbers) > MAX_DIMENSIONS:
        raise LimitError(MAX_DIMENSIONS, "dimensions")
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("a tensor has an impossible shape")
    return numbers


def _dense(
    args: Any, call: RebuildCall | None, dtype: DType | None = None, flags: Any = None
) -> Leaf | None:
    storage, offset, size, stride = args[:4]
    if not isinstance(storage, Storage) or not (dtype := dtype or element_of(storage.cls)):
        return None
    shape, strides, noted = sizes(size), sizes(stride), by_name(flags)
    signs = bool(noted.get("neg")), bool(noted.get("conj"))
    place = Strided(sizes((offset,))[0], shape, strides)
    if place.count and dtype.size_of(place.end) > storage.record.size:
        raise ValueError("a tensor lies outside its storage")
    return Leaf(
        shape, dtype, StorageView(storage.record, dtype, place, *signs), call=call, storage=storage
    )


def _attributes(state: Any) -> tuple[tuple[str, Any], ...]:
    if state is None or is_dict(state) or isinstance(state, tuple):
        named = Node(None, state=state).attributes()
        if named or not isinstance(state, tuple):
            return tuple(named.items())
    return (("state", state),)


def _with_state(leaf: Leaf | None, state: Any) -> Leaf | None:
    return leaf and replace(leaf, attached=leaf.attached + _attributes(state))


def _sparse(layout: str, data: tuple[Any, ...]) -> Leaf | None:
    count = 1 if layout == "sparse_coo" else 2
    if not all(
        isinstance(part, Node) and part.name.startswith(_DENSE) for part in data[: count + 1]
    ):
        return None
    *indices, values = map(_leaf, data[: count + 1])
    if not (values and all(indices)):
        return None
    shape = sizes(data[count + 1])
    return replace(values, shape=shape, layout=layout, indices=tuple(filter(None, indices)))


def _without_values(layout: str, size: Any, dtype: DType | None, **parts: Any) -> Leaf:
    name = (dtype or DTYPES["uint8"]).name
    return Leaf(sizes(size), DType(name, 8), layout=layout, attached=tuple(parts.items()))


def _wrapper(args: tuple[Any, ...], state: Any) -> Leaf:
    """Describe a subclass whose values are in its attributes. Only DTensor is understood."""
    cls, named, size = args[:3]
    parts = dict(_attributes(state))
    name = cls.name if isinstance(cls, Global) else "tensor subclass"
    if name == "DTensor" and (local := _leaf(parts.get("_local_tensor"))):
        spec = parts.get("_spec")
        meta = spec.attributes().get("tensor_meta") if isinstance(spec, Node) else None
        has_meta = isinstance(meta, Node) and len(meta.args) == 3
        mentions = ((args, 1), (meta.args, 2)) if meta and has_meta else ((args, 1),)
        placements = spec.attributes().get("placements", ()) if isinstance(spec, Node) else ()
        is_summand = any(isinstance(p, Node) and "Partial" in p.name for p in placements)
        is_part = is_summand or local.shape != sizes(size)
        return replace(local, dtype_mentions=mentions, is_local_shard=is_part)
    leaf = _without_values(f"a {name}", size, dtype_named(named))
    return replace(leaf, attached=tuple(parts.items()), fixed=f"{leaf.layout}, which is copied")


_UNKNOWN = Opaque("it is a NumPy array of a type that fpconv does not read")


def as_array(value: Any) -> Leaf | Opaque | None:
    """Recognise a NumPy array. Arrays of text or objects give None, so the walk enters them."""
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
    source = ArchiveFile(_ArrayBytes(content))
    view = StorageView(Record(source, "", 0, len(content), big_endian=order == ">"), dtype, place)
    fixed = "a NumPy array, which is copied as it is"
    return Leaf(place.shape, dtype, view, fixed=fixed, is_array=True)


def _content(data: Any) -> bytes | bytearray | str | None:
    """Return an array's bytes, which are pickled as Latin-1 text before protocol 3."""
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


@dataclass
class _ArrayBytes:
    """The values of a pickled array, as a `ByteSource`."""

    content: bytes | bytearray | str
    path = Path()

    def read_into(self, buffer: Words, offset: int) -> None:
        part = self.content[offset : offset + buffer.nbytes]
        data = part.encode("latin-1", "replace") if isinstance(part, str) else part
        buffer.view(np.uint8)[:] = np.frombuffer(data, np.uint8)

    def close(self) -> None: ...


def non_finite_value(value: Any) -> float | None:
    """Return the value of a Python float or a NumPy scalar, if it is NaN or infinite."""
    if isinstance(value, Node) and value.name.endswith("multiarray.scalar") and value.args[1:]:
        leaf = _array((), value.args[0], False, value.args[1])
        if isinstance(leaf, Leaf) and leaf.view and leaf.dtype.format:
            word = leaf.view.gather(0, np.empty(1, leaf.dtype.word))
            value = float(word.view(numpy_dtype(leaf.dtype.format))[0])
    return value if isinstance(value, float) and not isfinite(value) else None
