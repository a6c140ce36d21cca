"""The weights of an ONNX model, in all their forms. `fpconv.onnx` converts its graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from fpconv.containers.base import Checkpoint, DType, ReadOptions, Tensor
from fpconv.containers.onnx_model import (
    FORMATS,
    DataSpan,
    Skeleton,
    bits_per_value,
    can_cast,
    coordinates_of,
    read_skeleton,
    roots_of,
    scopes_in,
    type_name,
)
from fpconv.containers.onnx_wire import LARGE
from fpconv.containers.registry import ONNX
from fpconv.core.formats import BY_NAME

SMALL_CONSTANT = "a constant of the graph"
_FEW = 64  # values: for fewer, a cast takes more room than narrow storage saves
_PLAIN_VALUES = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


@dataclass(eq=False)
class Weight:
    """An initializer, or the value of a Constant or a ConstantOfShape node."""

    name: str
    tensor: TensorProto  # of a sparse weight, the values
    node: NodeProto | None = None
    sparse: SparseTensorProto | None = None
    fixed: str | None = None  # why it is not to be cast apart from its graph

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.sparse or self.tensor).dims)

    @property
    def count(self) -> int:
        return prod(self.tensor.dims)

    @property
    def is_matrix(self) -> bool:
        return sum(length > 1 for length in self.shape) > 1

    @property
    def is_small(self) -> bool:
        return self.count < _FEW and not self.is_matrix

    @property
    def is_fill(self) -> bool:
        return self.node is not None and self.node.op_type == "ConstantOfShape"

    def fill_with(self, data: bytes) -> None:
        """Replace the values of a weight that lies in the model."""
        self.tensor.ClearField("float_data")
        self.tensor.ClearField("int32_data")
        self.tensor.raw_data = data
        node = self.node
        # `tensor` is only a copy if the node spells its value out.
        if node and not self.sparse and not any(a.HasField("t") for a in node.attribute):
            node.ClearField("attribute")
            node.attribute.add(name="value", type=AttributeProto.TENSOR, t=self.tensor)


def weights_in(model: ModelProto) -> dict[str, Weight]:
    """Find the weights in every scope of a flat model, by name."""
    return {weight.name: weight for scope in scopes_in(model.graph) for weight in weights_of(scope)}


def weights_of(scope: Any) -> Iterator[Weight]:
    yield from (Weight(tensor.name, tensor) for tensor in getattr(scope, "initializer", ()))
    for sparse in getattr(scope, "sparse_initializer", ()):
        yield Weight(sparse.values.name, sparse.values, sparse=sparse)
    for node in filter(_is_constant, scope.node):
        values = node.attribute[:1] or [AttributeProto(name="value_floats", floats=[0])]
        yield from _held_in(values[0], node.output[0], node)


def listed_weights(model: ModelProto) -> dict[str, Weight]:
    """List a model's floats and its other sizeable tensors, under the names that commands use.

    Scopes may reuse a name, so a second `w` is `w#2`.
    """
    listed, seen = {}, Counter[str]()
    for prefix, root in roots_of(model):
        for scope in scopes_in(root):
            for weight in (*weights_of(scope), *_attributes_of(scope)):
                element = weight.tensor.data_type
                bits = max(bits_per_value(element), 32)  # so that a cast leaves it listed
                is_minor = weight.count * bits < 8 * LARGE and not weight.sparse
                if is_minor and (weight.node or weight.fixed):
                    if "float" not in type_name(element):
                        continue
                    weight.fixed = weight.fixed or SMALL_CONSTANT
                name = unique = prefix + str(weight.name)
                while unique in listed:
                    seen[name] += 1
                    unique = f"{name}#{seen[name] + 1}"
                listed[unique] = weight
    return listed


def _is_constant(node: NodeProto) -> bool:
    is_standard = node.domain in ("", "ai.onnx")
    return node.op_type in ("Constant", "ConstantOfShape") and is_standard and bool(node.output)


def _attributes_of(scope: Any) -> Iterator[Weight]:
    """List the arrays in attributes, such as a classifier's coefficients."""
    owners = [
        (f"{(n.output or [n.name])[0]}.", n.attribute) for n in scope.node if not _is_constant(n)
    ]
    for owner, attributes in (*owners, ("", getattr(scope, "attribute_proto", ()))):
        for attribute in attributes:
            for weight in _held_in(attribute, f"{owner}{attribute.name}", None):
                weight.fixed = "an attribute of its node"
                yield weight


def _held_in(value: AttributeProto, name: str, node: NodeProto | None) -> Iterator[Weight]:
    for sparse in (
        [value.sparse_tensor] if value.HasField("sparse_tensor") else value.sparse_tensors
    ):
        yield Weight(name, sparse.values, node, sparse)
    for tensor in [value.t] if value.HasField("t") else value.tensors:
        yield Weight(name, tensor, node)
    if (value.name in _PLAIN_VALUES and not value.ref_attr_name) or value.floats:
        field, dtype = _PLAIN_VALUES.get(value.name, _PLAIN_VALUES["value_floats"])
        yield Weight(name, numpy_helper.from_array(np.array(getattr(value, field), dtype)), node)


def tensor_for(skeleton: Skeleton, name: str, weight: Weight) -> Tensor:
    """Wrap a weight as a `Tensor`, which reads its data on demand."""
    element = weight.tensor.data_type
    if element == TensorProto.STRING:
        texts = np.array(list(weight.tensor.string_data), np.bytes_)
        dtype = DType("string", 8 * texts.itemsize, numpy=texts.dtype)
        span = DataSpan(texts.tobytes(), 0, texts.nbytes)
    else:
        spelled, span = type_name(element), skeleton.span_of(weight.tensor)
        known = BY_NAME.get(spelled)
        dtype = DType.of(known) if known else DType(spelled, bits_per_value(element))
    tensor = Tensor(name, weight.shape, dtype, span.values(dtype), weight.count, fixed=weight.fixed)
    if weight.sparse:
        places, index = coordinates_of(weight.sparse), DType("int64", 64)
        read = DataSpan(places.tobytes(), 0, places.nbytes).values(index)
        tensor.layout, tensor.positions = "sparse_coo", (Tensor(name, places.shape, index, read),)
    return tensor


def read(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    """Read a model's weights. `origin` is the set of formats that its opset can cast to.

    A graph's small constants, such as a mask of -3.4e38, would swamp the figures of its weights,
    and no cast lets them overflow. So one is listed only if it holds a NaN or an infinity.
    """
    skeleton = read_skeleton(path)
    model = skeleton.model
    tensors = (tensor_for(skeleton, name, weight) for name, weight in listed_weights(model).items())
    return Checkpoint(
        path,
        ONNX,
        [t for t in tensors if t.fixed != SMALL_CONSTANT or not _is_finite(t)],
        {str(entry.key): str(entry.value) for entry in model.metadata_props},
        origin=frozenset(fmt for element, fmt in FORMATS.items() if can_cast(model, element)),
        data_files=list(dict.fromkeys(skeleton.data_files.values())),
    )


def _is_finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor.read_all().view(tensor.dtype.name)).all())
