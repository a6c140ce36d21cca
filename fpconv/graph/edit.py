"""Small tools for graphs in protobuf form."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from fpconv.containers.onnx_model import scopes_in, subgraphs_of

Proto = TypeVar("Proto", bound=Message)

# The attributes by which an operator is told the type of its output.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Operators that hand on each value of their first input.
RELAYING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose")


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(taken, 1)  # each with the last suffix that it was given

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._taken[wish] += 1
            name = f"{wish}_{self._taken[wish]}"
        self._taken[name] = 1
        return name

    @staticmethod
    def beside(model: ModelProto) -> "Names":
        """Make names for new values and nodes in a model."""
        values = (name for graph in scopes_in(model.graph) for name in defined_in(graph))
        return Names([*values, *(node.name for node in nodes_in(model.graph))])


def copied(message: Proto) -> Proto:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def replace(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated field. Messages are copied in, so edit inner graphs before outer ones."""
    items = list(items)
    del field[:]
    field.extend(items)


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for scope in scopes_in(graph) for node in scope.node)


def innermost_first(graph: GraphProto) -> list[GraphProto]:
    return list(scopes_in(graph))[::-1]


def initializers_of(graph: GraphProto) -> list[TensorProto]:
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def labels_of(graph: GraphProto) -> list[Any]:
    return [*graph.input, *graph.output, *graph.value_info]


def defined_in(graph: GraphProto) -> Iterator[str]:
    yield from (label.name for label in graph.input)
    yield from (tensor.name for tensor in initializers_of(graph))
    yield from (name for node in graph.node for name in node.output if name)


def read_by(node: NodeProto) -> Iterator[str]:
    """List a node's inputs, and the outer values that its subgraphs capture."""
    yield from filter(None, node.input)
    for _, graph in subgraphs_of(node):
        own = set(defined_in(graph))
        yield from (name for inner in graph.node for name in read_by(inner) if name not in own)
        yield from (label.name for label in graph.output if label.name not in own)


def rename_values(nodes: Iterable[NodeProto], rename: Callable[[str], str]) -> None:
    """Rename the values of the nodes and of their subgraphs."""
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [name and rename(name) for name in names]
        for _, graph in subgraphs_of(node):
            for holder in (*labels_of(graph), *initializers_of(graph)):
                holder.name = rename(holder.name)
            rename_values(graph.node, rename)


def tensor_type_in(type_: TypeProto) -> Any:
    """Find the tensor type at the bottom of any sequences and optionals, or None."""
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return tensor_type_in(getattr(type_, kind).elem_type)
    return getattr(type_, kind) if kind in ("tensor_type", "sparse_tensor_type") else None


def change_type(node: NodeProto, old: int, new: int) -> None:
    """Change the attributes that name the type of a node's output."""
    for attribute in node.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i == old:
            attribute.i = new
        elif attribute.HasField("tp"):
            relabel(attribute.tp, old, new)


def relabel(type_: TypeProto, old: int, new: int) -> None:
    if (tensor := tensor_type_in(type_)) is not None and tensor.elem_type == old:
        tensor.elem_type = new


def cast_node(source: str, result: str, to: int, name: str | None = None) -> NodeProto:
    return helper.make_node("Cast", [source], [result], name, to=to)


def spell_out_cast(node: NodeProto, to: int) -> None:
    """Turn a CastLike into a Cast."""
    node.op_type = "Cast"
    del node.input[1:]
    node.attribute.append(helper.make_attribute("to", to))


def note_on(node: NodeProto | TensorProto, key: str) -> str | None:
    return next((entry.value for entry in node.metadata_props if entry.key == key), None)


def set_note(node: NodeProto | TensorProto, key: str, value: str | None) -> None:
    if node.metadata_props:
        replace(node.metadata_props, (entry for entry in node.metadata_props if entry.key != key))
    if value is not None:
        node.metadata_props.add(key=key, value=value)


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in model.opset_import}


def domain_of(item: Any) -> str:
    """Give the domain of a node or an opset, with "" for both spellings of the standard one."""
    return "" if item.domain == "ai.onnx" else str(item.domain)


def operator_of(node: NodeProto) -> str:
    """Name a node's operator, with its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


def int_attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
