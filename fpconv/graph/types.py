"""The type of each value of a flat model, and the types that each operator accepts.

Types are spelled as schemas spell them, such as "seq(tensor(float))". See
https://onnx.ai/onnx/operators/ for the schemas.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    defs,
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
from fpconv.graph.runtime import read_runtime_schemas

_WRAPPERS = {"sequence_type": "seq", "optional_type": "optional"}
_ELEMENTS = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}


class Parameter(NamedTuple):
    name: str
    variable: str  # parameters with the same variable have the same type; "" binds nothing
    allowed: frozenset[str]


class Signature(NamedTuple):
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: frozenset[str]
    is_standard: bool

    def input(self, index: int) -> Parameter:
        return _parameter(self.inputs, index)

    def output(self, index: int) -> Parameter:
        return _parameter(self.outputs, index)


def _parameter(parameters: tuple[Parameter, ...], index: int) -> Parameter:
    """Pick a parameter by position. The last one may be variadic."""
    if not parameters:
        return Parameter("", "", frozenset())
    return parameters[min(index, len(parameters) - 1)]


def tensor_of(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


@cache
def signature_of(domain: str, operator: str, opset: int) -> Signature | None:
    """Look up an operator in the standard, or else among onnxruntime's own."""
    try:
        schema = defs.get_schema(operator, min(opset, 1 << 30), domain)
    except (defs.SchemaError, TypeError):
        versions = read_runtime_schemas().get((domain, operator), {})
        if not (version := max((v for v in versions if v <= opset), default=0)):
            return None
        inputs, outputs, attributes = versions[version]
        return Signature(_parameters(inputs), _parameters(outputs), frozenset(attributes), False)
    inputs, outputs = (
        _parameters((f.name, f.type_str * f.is_homogeneous, f.types) for f in formals)
        for formals in (schema.inputs, schema.outputs)
    )
    return Signature(inputs, outputs, frozenset(schema.attributes), True)


def _parameters(formals: Iterable[tuple[str, str, Iterable[str]]]) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, variable, frozenset(types)) for name, variable, types in formals)


class Port(NamedTuple):
    """A place where a value is read: a node's input, or the output of a graph."""

    node: str  # "" for the main graph
    body: str  # the attribute that holds the graph, or "" for the node's own input
    position: int


@dataclass
class Link:
    """Values that If, Loop, Scan or SequenceMap hands on, which must all have one type.

    A loop's initial value is linked with the body's input, the body's output and the result. The
    schemas say only that each has some type.
    """

    reads: dict[Port, str] = field(default_factory=dict)
    writes: list[str] = field(default_factory=list)


def is_control_flow(node: NodeProto) -> bool:
    return node.op_type in ("If", "Loop", "Scan", "SequenceMap") and not domain_of(node)


def body_name(node: NodeProto, attribute: str) -> str:
    return f"{node.name}/{attribute}"


def links_of(node: NodeProto) -> list[Link]:
    if not is_control_flow(node):
        return []
    name, inputs, outputs = node.name, node.input, node.output
    links: dict[tuple[str, int], Link] = {}
    for attribute, body in subgraphs_of(node):
        first = int(node.op_type == "Loop")  # a loop's body starts with its count and condition
        carried = len(body.input) - 2 * first
        if node.op_type == "Scan":
            carried -= int_attribute(node, "num_scan_inputs")
        elif node.op_type != "Loop":
            carried = 0

        # Scan once had an input of its own ahead of those for the body.
        skipped = len(inputs) - len(body.input) if node.op_type == "Scan" else 0
        for index, label in enumerate(body.input[2 * first :]):
            link = links.setdefault(("out" if index < carried else "in", index), Link())
            link.writes.append(label.name)
            if 0 <= (position := index + 2 * first + skipped) < len(inputs):
                link.reads[Port(name, "", position)] = inputs[position]
        for index, label in enumerate(body.output[first:]):
            link = links.setdefault(("out", index), Link())
            link.reads[Port(name, attribute, index + first)] = label.name
            link.writes += [n for n in outputs[index : index + 1] if n and n not in link.writes]
    return list(links.values())


@dataclass
class TypedModel:
    """A flat model with the types of its values."""

    model: ModelProto
    opsets: dict[str, int]
    types: dict[str, str]
    labels: dict[str, ValueInfoProto]  # as inferred

    def has(self, element: int) -> bool:
        return any(tensor_of(element) in type_ for type_ in set(self.types.values()))

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """Give a value's shape, with None for a free length, or None if its rank is unknown."""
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


def infer_types(flat: ModelProto, label: str) -> TypedModel:
    """Find the type of each value, by onnx's inference.

    That stops at an operator from outside the standard, so the rest is filled in from the type
    variables of each schema. A label in the model counts only where nothing else tells, since
    labels are often stale.
    """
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
    typed = TypedModel(flat, opsets_of(flat), types, inferred)
    _fill_in(typed, flat.graph, labels)
    return typed


def _spell_type(type_: TypeProto) -> str | None:
    kind: str | None = type_.WhichOneof("value")
    if kind == "tensor_type":
        element = type_.tensor_type.elem_type
        return tensor_of(element) if element in _ELEMENTS else None
    if kind and kind in _WRAPPERS:
        inner = _spell_type(getattr(type_, kind).elem_type)
        return inner and f"{_WRAPPERS[kind]}({inner})"
    return kind


def _types_in(labels: Iterable[ValueInfoProto]) -> dict[str, str]:
    return {v.name: text for v in labels if (text := _spell_type(v.type))}


def _densify(graph: GraphProto) -> None:
    """Declare sparse initializers dense, as a runtime takes them to be."""
    for sparse in graph.sparse_initializer:
        dense = graph.initializer.add(name=sparse.values.name, dims=sparse.dims)
        dense.data_type = sparse.values.data_type
    graph.ClearField("sparse_initializer")


def _fill_in(typed: TypedModel, graph: GraphProto, labels: dict[str, str]) -> None:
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
