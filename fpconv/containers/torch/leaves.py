"""Telling tensors among a pickle's objects, by the calls that torch would rebuild them with."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fpconv.arrays.strided import Strided
from fpconv.containers.base import DType, Read
from fpconv.containers.torch.archive import Storage
from fpconv.containers.torch.dtypes import DTYPES, dtype_named, element_of, holds_floats
from fpconv.containers.torch.limits import MAX_DIMENSIONS, LimitError
from fpconv.containers.torch.pickles import (
    Global,
    Node,
    by_name,
    is_dict,
    sequence,
)
from fpconv.containers.torch.views import View

Item = tuple[tuple[Any, ...], int]  # a tuple of the pickle, and an index into it


class Call(NamedTuple):
    """What makes a dense tensor in the pickle."""

    node: Node
    is_wrapped: bool  # the function and its arguments are the node's first and third arguments
    requires_grad: bool


@dataclass(slots=True, eq=False)
class Leaf:
    """A tensor or a NumPy array. Its values are in `view`, or come from `read`, or are nowhere."""

    shape: tuple[int, ...]
    dtype: DType
    view: View | None = None
    read: Read | None = None
    layout: str = "dense"
    indices: "tuple[Leaf, ...]" = ()
    call: Call | None = None
    dtype_mentions: tuple[Item, ...] = ()  # where else the pickle names its type
    attached: tuple[tuple[str, Any], ...] = ()  # its attributes, or what it is made of
    fixed: str | None = None  # why its type cannot change within this pickle
    is_array: bool = False
    is_local_shard: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Opaque:
    """Something that may hold floats, and that we can only copy."""

    reason: str
    record: object = None


_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_DENSE = "torch._utils._rebuild_tensor"
_TYPED_TENSOR = re.compile(r"torch(\.cuda)?\.\w*Tensor")


def may_hold_floats(storage: Storage) -> bool:
    element = element_of(storage.cls)
    return not element or holds_floats(element) or "Untyped" in storage.cls.name


def as_tensor(value: Any) -> Leaf | Opaque | None:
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
    return _rebuilt(value, value.maker, value.args)


def _leaf(value: Any) -> Leaf | None:
    return leaf if isinstance(leaf := as_tensor(value), Leaf) else None


def _rebuilt(node: Node, function: Global, args: Any) -> Leaf | None:
    is_wrapped = args is not node.args
    match function.name.removeprefix("_rebuild_"), args:
        case ("tensor" | "tensor_v2", (_, _, _, _, *rest)) if len(rest) <= 3:
            call = Call(node, is_wrapped, bool(rest and rest[0]))
            return _dense(args, call, flags=rest[2] if len(rest) > 2 else None)
        case "tensor_v3", (_, _, _, _, requires_grad, _, named, *rest):
            dtype, call = dtype_named(named), Call(node, is_wrapped, bool(requires_grad))
            return _dense(args, call, dtype, rest[0] if rest else None) if dtype else None
        case "parameter" | "parameter_with_state", (data, _, _, *state):
            return _with_state(_leaf(data), state[0] if state else None)
        case "from_type" | "from_type_v2", (Global() as inner, _, tuple() as inner_args, state):
            if is_wrapped:
                return None
            if inner.name == "_rebuild_wrapper_subclass":
                return _wrapper(inner_args, state)
            return _with_state(_rebuilt(node, inner, inner_args), state)
        case "sparse_tensor" | "sparse_csr_tensor", (Node(args=(str(layout),)), tuple() as data):
            return _sparse(layout.removeprefix("torch."), data)
        case "device_tensor_from_cpu_tensor", (data, _, _, _):
            return (leaf := _leaf(data)) and replace(leaf, dtype_mentions=((args, 1),))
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
    args: Any, call: Call | None, dtype: DType | None = None, flags: Any = None
) -> Leaf | None:
    storage, offset, size, stride = args[:4]
    if not isinstance(storage, Storage) or not (dtype := dtype or element_of(storage.cls)):
        return None
    shape, strides, noted = sizes(size), sizes(stride), by_name(flags)
    signs = bool(noted.get("neg")), bool(noted.get("conj"))
    place = Strided(sizes((offset,))[0], shape, strides)
    if place.count and dtype.size_of(place.end) > storage.record.size:
        raise ValueError("a tensor lies outside its storage")
    return Leaf(shape, dtype, View(storage.record, dtype, place, *signs), call=call)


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
    """A subclass whose values are in its attributes. Of those, only DTensor is understood."""
    cls, named, size = args[:3]
    parts = dict(_attributes(state))
    name = cls.name if isinstance(cls, Global) else "tensor subclass"
    if name == "DTensor" and (local := _leaf(parts.get("_local_tensor"))):
        spec = parts.get("_spec")
        meta = spec.attributes().get("tensor_meta") if isinstance(spec, Node) else None
        has_meta = isinstance(meta, Node) and len(meta.args) == 3
        mentions = ((args, 1), (meta.args, 2)) if meta and has_meta else ((args, 1),)
        return replace(local, dtype_mentions=mentions, is_local_shard=True)
    leaf = _without_values(f"a {name}", size, dtype_named(named))
    return replace(leaf, attached=tuple(parts.items()), fixed=f"{leaf.layout}, which is copied")
