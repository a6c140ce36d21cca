"""The rounding twin: a float32 model that rounds wherever a 16-bit model would.

onnxruntime on a CPU computes most float16 nodes in float32, which hides overflow, and has few
bfloat16 kernels. In the twin every value is float32, and each that was 16-bit goes through a cast
down and a cast back up. What a kernel accumulates inside itself is not modelled.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any
from zlib import crc32

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from fpconv.containers.onnx import weights_in
from fpconv.graph.edit import (
    Names,
    cast_node,
    change_type,
    copied,
    domain_of,
    initializers_of,
    innermost_first,
    labels_of,
    opsets_of,
    relabel,
    replace,
    spell_out_cast,
    tensor_type_in,
)
from fpconv.graph.store import WeightStore
from fpconv.graph.types import signature_of, tensor_of
from fpconv.inference.onnxruntime.samples import Feed

NARROW: dict[str, int] = {
    tensor_of(element): element for element in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
}
_WIDE = TensorProto.FLOAT


def make_twin(
    flat: ModelProto, types: Mapping[str, str], store: WeightStore, fed: Collection[str]
) -> ModelProto:
    """Make a model's twin. An input with a 16-bit default becomes a weight, unless it is `fed`."""
    model = copied(flat)
    names, opsets = Names.beside(model), opsets_of(model)
    narrow = {name: NARROW[type_] for name, type_ in types.items() if type_ in NARROW}
    # Most weights stay narrow and are cast as the model runs, which saves writing them twice.
    weights = {n: w for n, w in weights_in(model).items() if w.tensor.data_type in NARROW.values()}
    store.convert([w for name, w in weights.items() if w.is_fill or name in fed], _WIDE)
    replace(
        model.graph.input, (v for v in model.graph.input if v.name in fed or v.name not in weights)
    )
    model.ir_version = max(model.ir_version, 4)  # before, each initializer had to be an input
    for graph in innermost_first(model.graph):
        nodes = []
        for tensor in initializers_of(graph):
            if tensor.data_type in NARROW.values():
                name, tensor.name = tensor.name, names.fresh(tensor.name)
                nodes.append(cast_node(tensor.name, name, _WIDE))
        for node in graph.node:
            _seed(node, opsets)
            if _only_widens(node, types):
                node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
            nodes += [node, *_round_outputs(node, narrow, names)]
        replace(graph.node, nodes)
        for label in labels_of(graph):
            for element in NARROW.values():
                relabel(label.type, element, _WIDE)
    return model


def is_random(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    if node.op_type == "Dropout" and len(node.input) < 3:  # it is not told to train
        return False
    signature = signature_of(domain_of(node), node.op_type, opsets.get(domain_of(node), 1))
    return signature is not None and signature.is_standard and "seed" in signature.attributes


def _seed(node: NodeProto, opsets: Mapping[str, int]) -> None:
    """Seed a random node by its name, so that every run draws the same numbers."""
    if is_random(node, opsets) and all(attribute.name != "seed" for attribute in node.attribute):
        seed = crc32(node.name.encode()) % (1 << 24)
        value = seed if node.op_type == "Dropout" else float(seed)
        node.attribute.append(helper.make_attribute("seed", value))


def _only_widens(node: NodeProto, types: Mapping[str, str]) -> bool:
    """Whether a cast is idle in the twin. onnxruntime would drop it even if a subgraph read it."""
    if node.op_type not in ("Cast", "CastLike") or not (node.input and node.output):
        return False
    wide = tensor_of(_WIDE)
    return types.get(node.output[0]) == wide and types.get(node.input[0]) in (wide, *NARROW)


def _round_outputs(node: NodeProto, narrow: dict[str, int], names: Names) -> list[NodeProto]:
    if node.op_type == "CastLike" and node.output[0] in narrow:
        spell_out_cast(node, narrow[node.output[0]])
    is_rounded = node.op_type in ("Cast", "Constant")
    if not is_rounded:
        for element in NARROW.values():
            change_type(node, element, _WIDE)
    casts = []
    for position, name in enumerate(node.output):
        if name in narrow:
            node.output[position] = rounded = names.fresh(name)
            if not is_rounded:
                rounded = names.fresh(name)
                casts.append(cast_node(node.output[position], rounded, narrow[name]))
            casts.append(cast_node(rounded, name, _WIDE))
    return casts


def twin_feed(model: ModelProto, feed: Feed) -> Feed:
    """Cast a model's inputs to the types that its twin takes."""
    return _cast_feed(model, feed, lambda array: array.astype(np.float32))


def typed_feed(model: ModelProto, feed: Feed) -> Feed | None:
    """Cast a model's inputs to its own types, or give None: onnxruntime trades no bfloat16."""
    public = (tensor_type_in(v.type) for v in (*model.graph.input, *model.graph.output))
    if any(tensor and tensor.elem_type == TensorProto.BFLOAT16 for tensor in public):
        return None
    return _cast_feed(model, feed, lambda array: array)


def _cast_feed(model: ModelProto, feed: Feed, then: Callable[[Any], Any]) -> Feed:
    def typed(value: Any, element: int) -> Any:
        if not isinstance(value, np.ndarray):
            return value and [typed(item, element) for item in value]
        with np.errstate(over="ignore"):
            return then(value.astype(helper.tensor_dtype_to_np_dtype(element)))

    elements = {v.name: getattr(tensor_type_in(v.type), "elem_type", 0) for v in model.graph.input}
    return {
        name: typed(value, elements[name]) if elements[name] in (*NARROW.values(), _WIDE) else value
        for name, value in feed.items()
    }
