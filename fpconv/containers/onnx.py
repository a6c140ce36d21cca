"""The weights of an ONNX model, to read: its initializers in every scope, and its large Constants.

Converting a model is more than converting its weights, and is the work of `fpconv.onnx`.
"""

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from onnx import ModelProto, SparseTensorProto, TensorProto

from fpconv.containers.base import Checkpoint, DType, ReadOptions, Tensor
from fpconv.containers.onnx_model import (
    Skeleton,
    bits_per_value,
    coordinates_of,
    open_model,
    scopes_in,
    type_name,
)
from fpconv.containers.onnx_wire import LARGE
from fpconv.formats import BY_NAME
from fpconv.kernels.conversion import Words


def read(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    skeleton = open_model(path)
    tensors, seen = [], Counter[str]()
    for name, weight in _weights(skeleton.model):
        seen[name] += 1  # scopes may reuse a name
        unique = name if seen[name] == 1 else f"{name}#{seen[name]}"
        tensors.append(_listed(skeleton, unique, weight))
    metadata = {str(entry.key): str(entry.value) for entry in skeleton.model.metadata_props}
    return Checkpoint(path, "onnx", tensors, metadata)


def _weights(model: ModelProto) -> Iterator[tuple[str, TensorProto | SparseTensorProto]]:
    for prefix, root in [("", model.graph), *((f"{f.name}/", f) for f in model.functions)]:
        for scope in scopes_in(root):
            for tensor in getattr(scope, "initializer", ()):
                yield f"{prefix}{tensor.name}", tensor
            for sparse in getattr(scope, "sparse_initializer", ()):
                yield f"{prefix}{sparse.values.name}", sparse
            for node in scope.node:
                for value in node.attribute if node.op_type == "Constant" and node.output else ():
                    if value.HasField("sparse_tensor"):
                        yield f"{prefix}{node.output[0]}", value.sparse_tensor
                    elif value.HasField("t") and _is_sizeable(value.t):
                        yield f"{prefix}{node.output[0]}", value.t


def _is_sizeable(tensor: TensorProto) -> bool:
    return prod(tensor.dims) * bits_per_value(tensor.data_type) >= 8 * LARGE


def _listed(skeleton: Skeleton, name: str, weight: TensorProto | SparseTensorProto) -> Tensor:
    if isinstance(weight, TensorProto):
        is_text = weight.data_type == TensorProto.STRING
        return _strings(name, weight) if is_text else _numbers(skeleton, name, weight)
    tensor = _listed(skeleton, name, weight.values)
    tensor.shape, tensor.layout = tuple(weight.dims), "sparse_coo"
    tensor.positions = (_in_memory(name, DType("int64", 64), coordinates_of(weight)),)
    return tensor


def _in_memory(name: str, dtype: DType, array: Words) -> Tensor:
    words = array.ravel().view(dtype.word)
    return Tensor(
        name, array.shape, dtype, lambda start, buffer: words[start : start + buffer.size]
    )


def _strings(name: str, tensor: TensorProto) -> Tensor:
    array = np.array(list(tensor.string_data), np.bytes_).reshape(tuple(tensor.dims))
    return _in_memory(name, DType("string", 8 * array.itemsize, numpy=array.dtype), array)


def _numbers(skeleton: Skeleton, name: str, tensor: TensorProto) -> Tensor:
    span, bits = skeleton.span_of(tensor), bits_per_value(tensor.data_type)
    spelled = type_name(tensor.data_type)
    dtype = DType.of(BY_NAME[spelled]) if spelled in BY_NAME else DType(spelled, bits)

    def read_words(start: int, buffer: Words) -> Words:
        span.read_into(buffer.view(np.uint8), start * buffer.itemsize)
        return buffer

    def read_packed(start: int, buffer: Words) -> Words:
        """Values of under a byte are packed from the lowest bit up."""
        first, skipped = divmod(start * bits, 8)
        packed = np.empty((skipped + buffer.size * bits + 7) // 8, np.uint8)
        span.read_into(packed, first)
        stream = np.unpackbits(packed, bitorder="little")[skipped : skipped + buffer.size * bits]
        buffer[:] = np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little")[:, 0]
        return buffer

    return Tensor(name, tuple(tensor.dims), dtype, read_packed if bits < 8 else read_words)
