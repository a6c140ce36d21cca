"""The constants of a model, in whichever of their many forms."""

from dataclasses import dataclass
from math import prod

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, numpy_helper

from fpconv.containers.onnx_model import scopes_in
from fpconv.onnx.graphs import standard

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
    shape: tuple[int, ...]
    node: NodeProto | None = None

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

    def become(self, tensor: TensorProto) -> None:
        """Change the model that this weight was found in."""
        self.tensor.CopyFrom(tensor)
        if self.node is not None and not any(
            a.HasField("sparse_tensor") for a in self.node.attribute
        ):
            self.node.ClearField("attribute")
            self.node.attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)


def weights_in(model: ModelProto) -> dict[str, Weight]:
    """By name, in every scope of a flat model."""
    found = []
    for graph in scopes_in(model.graph):
        found += [Weight(tensor.name, tensor, tuple(tensor.dims)) for tensor in graph.initializer]
        found += [Weight(s.values.name, s.values, tuple(s.dims)) for s in graph.sparse_initializer]
        found += filter(None, map(_weight_of, graph.node))
    return {weight.name: weight for weight in found}


def _weight_of(node: NodeProto) -> Weight | None:
    is_constant = node.op_type in ("Constant", "ConstantOfShape") and not standard(node.domain)
    if not (is_constant and node.output):
        return None
    value = node.attribute[0] if node.attribute else AttributeProto(name="value_floats", floats=[0])
    if value.HasField("sparse_tensor"):
        sparse = value.sparse_tensor
        return Weight(node.output[0], sparse.values, tuple(sparse.dims), node)
    if value.HasField("t"):
        tensor = value.t
    elif value.name in _PLAIN_VALUES:
        field, dtype = _PLAIN_VALUES[value.name]
        tensor = numpy_helper.from_array(np.array(getattr(value, field), dtype))
    else:
        return None
    return Weight(node.output[0], tensor, tuple(tensor.dims), node)
