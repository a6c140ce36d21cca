"""The type of each value of a flat model.

Types follow from the nodes, by onnx's inference. That stops at an operator from outside the
standard, so the rest is filled in from the type variables of each schema. A label in the model
counts only where nothing else tells, since labels are often stale.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    shape_inference,
)

from fpconv.containers.onnx_model import damaged, scopes_in, subgraphs_of
from fpconv.core.errors import first_line
from fpconv.graph.edit import (
    TYPE_ATTRIBUTES,
    copied,
    domain_of,
    int_attribute,
    labels_of,
    opsets_of,
)
from fpconv.graph.links import links_of
from fpconv.graph.schemas import Signature, signature_of, tensor_of

_WRAPPERS = {"sequence_type": "seq", "optional_type": "optional"}
_ELEMENTS = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}


@dataclass
class Typed:
    """A flat model with the types of its values."""

    model: ModelProto
    opsets: dict[str, int]
    types: dict[str, str]
    labels: dict[str, ValueInfoProto]  # as inferred

    def has(self, element: int) -> bool:
        return any(tensor_of(element) in type_ for type_ in set(self.types.values()))

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """With None for a length that is free or unknown. None if even the rank is."""
        label = self.labels.get(name)
        if label is None or not label.type.tensor_type.HasField("shape"):
            return None
        dims = label.type.tensor_type.shape.dim
        return tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims
        )

    def signature(self, node: NodeProto) -> Signature | None:
        opset = self.opsets.get(domain_of(node))
        return signature_of(domain_of(node), node.op_type, opset) if opset else None


def infer(flat: ModelProto, label: str) -> Typed:
    model = copied(flat)
    model.ClearField("training_info")
    model.ClearField("functions")
    labels: dict[str, str] = {}
    for graph in scopes_in(model.graph):
        labels |= _types_in(graph.value_info)
        graph.ClearField("value_info")
        _densify(graph)
    try:
        model = shape_inference.infer_shapes(model)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        raise damaged(label, first_line(error)) from error
    types: dict[str, str] = {}
    inferred: dict[str, ValueInfoProto] = {}
    for graph in scopes_in(model.graph):
        inferred |= {label.name: label for label in labels_of(graph)}
        types |= _types_in(labels_of(graph))
        types |= {tensor.name: tensor_of(tensor.data_type) for tensor in graph.initializer}
    typed = Typed(flat, opsets_of(flat), types, inferred)
    _fill_in(typed, flat.graph, labels)
    return typed


def _spelled(type_: TypeProto) -> str | None:
    kind: str | None = type_.WhichOneof("value")
    if kind == "tensor_type":
        element = type_.tensor_type.elem_type
        return tensor_of(element) if element in _ELEMENTS else None
    if kind and kind in _WRAPPERS:
        inner = _spelled(getattr(type_, kind).elem_type)
        return inner and f"{_WRAPPERS[kind]}({inner})"
    return kind


def _types_in(labels: Iterable[ValueInfoProto]) -> dict[str, str]:
    return {v.name: text for v in labels if (text := _spelled(v.type))}


def _densify(graph: GraphProto) -> None:
    """A runtime takes a sparse initializer for a dense tensor."""
    for sparse in graph.sparse_initializer:
        dense = graph.initializer.add(name=sparse.values.name, dims=sparse.dims)
        dense.data_type = sparse.values.data_type
    graph.ClearField("sparse_initializer")


def _fill_in(typed: Typed, graph: GraphProto, labels: dict[str, str]) -> None:
    types = typed.types
    for node in graph.node:
        _fill_links(node, types)
        for _, body in subgraphs_of(node):
            _fill_in(typed, body, labels)
        _fill_links(node, types)
        inputs, outputs = node.input, node.output
        if all(name in types for name in (*inputs, *outputs) if name):
            continue
        if signature := typed.signature(node):
            _bind(node, signature, types)
        types |= {name: labels[name] for name in outputs if name not in types and name in labels}


def _fill_links(node: NodeProto, types: dict[str, str]) -> None:
    if node.op_type != "SequenceMap":  # whose links join sequences to tensors
        for link in links_of(node):
            known = next((types[name] for name in link.reads.values() if name in types), None)
            types |= {name: known for name in link.writes if known and name not in types}


def _bind(node: NodeProto, signature: Signature, types: dict[str, str]) -> None:
    inputs = [(name, signature.input(i)) for i, name in enumerate(node.input) if name]
    outputs = [(name, signature.output(i)) for i, name in enumerate(node.output) if name]
    bound = {p.variable: types[name] for name, p in inputs + outputs if name in types}
    for attribute in TYPE_ATTRIBUTES:
        element = int_attribute(node, attribute)
        if outputs and element in _ELEMENTS and tensor_of(element) in outputs[0][1].allowed:
            bound.setdefault(outputs[0][1].variable, tensor_of(element))
    for name, parameter in inputs + outputs:
        if len(parameter.allowed) == 1:
            types.setdefault(name, *parameter.allowed)
        elif parameter.variable and parameter.variable in bound:
            types.setdefault(name, bound[parameter.variable])
