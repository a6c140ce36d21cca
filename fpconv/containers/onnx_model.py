"""Opening an ONNX model without reading its weights.

The result is a *skeleton*: the model, with each large tensor marked as external data at a made-up
location, and a `DataSpan` for each such location that says where the bytes are. External data
follows https://onnx.ai/onnx/repo-docs/ExternalData.html.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from math import prod
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from fpconv.containers.base import DType, Read
from fpconv.containers.onnx_wire import (
    IN_MODEL_FILE,
    LARGE,
    forget_place,
    location_of,
    parse_without_data,
    refer,
)
from fpconv.core.errors import InputError, first_line
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import Reader, unpack

FORMATS: dict[int, Format] = {
    TensorProto.DOUBLE: FLOAT64,
    TensorProto.FLOAT: FLOAT32,
    TensorProto.FLOAT16: FLOAT16,
    TensorProto.BFLOAT16: BFLOAT16,
}
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
_LARGE_INT64 = 1 << 16  # shapes and split sizes must stay where type inference can read them


@dataclass(frozen=True)
class DataSpan:
    """A run of bytes, in a file or in memory."""

    home: Path | bytes = field(repr=False)
    offset: int
    size: int

    def values(self, dtype: DType) -> Read:
        if isinstance(self.home, Path):
            return partial(self._read_file, self.home, dtype)
        data = np.frombuffer(self.home, np.uint8)
        if dtype.bits < 8:
            return lambda start, buffer: unpack(data[dtype.size_of(start) :], dtype.bits, buffer)
        return lambda start, buffer: data.view(dtype.word)[start : start + buffer.size]

    def _read_file(self, path: Path, dtype: DType, start: int, buffer: Words) -> Words:
        with closing(Reader(path)) as reader:  # a model may have a file for each of its tensors
            return reader.values_at(self.offset, dtype)(start, buffer)

    def read(self) -> bytes:
        return self.values(DType("uint8", 8))(0, np.empty(self.size, np.uint8)).tobytes()


@dataclass
class Skeleton:
    label: str  # what messages call the model
    model: ModelProto
    size: int = 0  # in bytes, external data included
    spans: dict[str, DataSpan] = field(default_factory=dict)
    data_files: dict[str, Path] = field(default_factory=dict)  # by the location in the model

    def span_of(self, tensor: TensorProto) -> DataSpan:
        if location := location_of(tensor):
            return self.spans[location]
        data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return DataSpan(data, 0, len(data))

    def _hold(self, tensor: TensorProto, span: DataSpan) -> None:
        forget_place(tensor)
        if span.size < (_LARGE_INT64 if tensor.data_type == TensorProto.INT64 else LARGE):
            tensor.raw_data = span.read()
        else:
            # onnx's checker takes a location that starts with "#" to be in memory.
            refer(tensor, f"#{len(self.spans)}")
            self.spans[location_of(tensor)] = span

    def _check_sparse(self) -> None:
        for sparse in _held_by(self.model):
            if isinstance(sparse, TensorProto):
                continue
            if location := location_of(sparse.indices):  # onnx's checker reads them in place
                forget_place(sparse.indices)
                sparse.indices.raw_data = self.spans.pop(location).read()
            try:
                coordinates_of(sparse)
            except (ValueError, TypeError) as error:
                raise damaged(self.label, f"{sparse.values.name} has wrong indices") from error


def read_skeleton(path: Path) -> Skeleton:
    try:
        with path.open("rb") as file:
            skeleton = Skeleton(str(path), parse_without_data(file), path.stat().st_size)
    except OSError as error:
        raise InputError(f"{path}: {first_line(error)}; give the path of a model") from error
    except DecodeError as error:
        raise damaged(str(path), first_line(error)) from error
    for tensor in _checked_tensors(skeleton):
        if tensor.data_location == TensorProto.EXTERNAL:
            skeleton._hold(tensor, _external_span(skeleton, path, tensor))
    skeleton._check_sparse()
    skeleton.size += sum(file.stat().st_size for file in set(skeleton.data_files.values()))
    return skeleton


def skeleton_of(model: ModelProto, label: str) -> Skeleton:
    """Make the skeleton of a model in memory, which is left as it is."""
    skeleton = Skeleton(label, ModelProto())
    skeleton.model.CopyFrom(model)
    for tensor in _checked_tensors(skeleton):
        if tensor.data_location == TensorProto.EXTERNAL:
            raise InputError(
                f"{label}: the data of {tensor.name} is in a file that was not loaded; "
                "pass the model's path instead"
            )
        if len(tensor.float_data) * 4 >= LARGE or tensor.HasField("raw_data"):
            skeleton._hold(tensor, skeleton.span_of(tensor))
            tensor.ClearField("float_data")
    skeleton._check_sparse()
    # Protobuf frees the copied weights only with the message that held them.
    wire = skeleton.model.SerializeToString()
    skeleton.model = ModelProto.FromString(wire)
    skeleton.size = len(wire) + sum(span.size for span in skeleton.spans.values())
    return skeleton


def can_cast(model: ModelProto, element: int) -> bool:
    """Whether the model's opset has a Cast for one of `FORMATS`. Before 6, `to` was a string."""
    versions = (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    return max(versions, default=0) >= (13 if element == TensorProto.BFLOAT16 else 6)


def damaged(label: str, cause: str) -> InputError:
    cause = " ".join(cause.split())
    return InputError(f"{label}: not a sound ONNX model ({cause}); download or export it again")


def subgraphs_of(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """List a node's subgraphs, each with the name of the attribute that holds it."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from ((f"{attribute.name}[{i}]", g) for i, g in enumerate(attribute.graphs))


def scopes_in(scope: Any) -> Iterator[Any]:
    """Walk a graph or a function and then the graphs inside it, outer ones first."""
    yield scope
    for node in scope.node:
        for _, graph in subgraphs_of(node):
            yield from scopes_in(graph)


def roots_of(model: ModelProto) -> Iterator[tuple[str, Any]]:
    """List the graphs and functions that lie in no other, each with its weights' prefix."""
    yield "", model.graph
    yield from ((f"{function.name}/", function) for function in model.functions)
    for info in model.training_info:
        yield from (("training/", graph) for graph in (info.initialization, info.algorithm))


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    """List every tensor that a model holds, wherever that is."""
    for held in _held_by(model):
        yield from (held,) if isinstance(held, TensorProto) else (held.values, held.indices)


def _held_by(model: ModelProto) -> Iterator[TensorProto | SparseTensorProto]:
    for _, root in roots_of(model):
        for scope in scopes_in(root):
            yield from getattr(scope, "initializer", ())
            yield from getattr(scope, "sparse_initializer", ())
            attributes = [attribute for node in scope.node for attribute in node.attribute]
            for attribute in (*attributes, *getattr(scope, "attribute_proto", ())):
                if attribute.HasField("t"):
                    yield attribute.t
                if attribute.HasField("sparse_tensor"):
                    yield attribute.sparse_tensor
                yield from (*attribute.tensors, *attribute.sparse_tensors)


def coordinates_of(sparse: SparseTensorProto) -> NDArray[np.int64]:
    """Give a sparse tensor's indices: a row for each axis, and a column for each value."""
    indices, shape = numpy_helper.to_array(sparse.indices), tuple(sparse.dims)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
    return np.array(np.unravel_index(flat.reshape(prod(sparse.values.dims)), shape), np.int64)


@cache
def type_name(data_type: int) -> str:
    if data_type == TensorProto.STRING:
        return "string"
    return helper.tensor_dtype_to_np_dtype(data_type).name


@cache
def bits_per_value(data_type: int) -> int:
    name = TensorProto.DataType.Name(data_type)
    packed = (bits for kind, bits in _PACKED_BITS.items() if kind in name)
    return next(packed, 8 * helper.tensor_dtype_to_np_dtype(data_type).itemsize)


def _byte_size(tensor: TensorProto) -> int:
    return (prod(tensor.dims) * bits_per_value(tensor.data_type) + 7) // 8


def _checked_tensors(skeleton: Skeleton) -> Iterator[TensorProto]:
    model = skeleton.model
    if not (model.ir_version and model.HasField("graph")):
        raise damaged(skeleton.label, "it has no graph")
    known_types = helper.get_all_tensor_dtypes()
    for tensor in tensors_in(model):
        name = tensor.name or "a constant"
        if not isinstance(name, str):
            raise damaged(skeleton.label, "a name is not text")
        if tensor.data_type not in known_types:
            raise InputError(
                f"{skeleton.label}: {name} has the unknown type {tensor.data_type}; "
                "upgrade onnx, or export the model again"
            )
        if min(tensor.dims, default=0) < 0 or not _fills_its_shape(tensor):
            raise damaged(skeleton.label, f"the data of {name} does not fit its shape")
        yield tensor


def _fills_its_shape(tensor: TensorProto) -> bool:
    if tensor.data_location == TensorProto.EXTERNAL:
        return True  # checked against its file
    if tensor.HasField("raw_data"):
        return len(tensor.raw_data) == _byte_size(tensor)
    try:
        numpy_helper.to_array(tensor)
    except UnicodeDecodeError:  # strings need not be text
        return True
    except (ValueError, TypeError):
        return False
    return True


def _external_span(skeleton: Skeleton, path: Path, tensor: TensorProto) -> DataSpan:
    place = {entry.key: entry.value for entry in tensor.external_data}
    location, size = location_of(tensor), _byte_size(tensor)
    try:
        offset, length = int(place.get("offset", 0)), int(place.get("length", 0))
    except ValueError:
        offset = length = -1
    if offset < 0 or length not in (0, size) or not (location and isinstance(location, str)):
        raise damaged(skeleton.label, f"the data of {tensor.name} does not fit its shape")
    if location != IN_MODEL_FILE and location not in skeleton.data_files:
        skeleton.data_files[location] = _data_file(path, location)
    file = skeleton.data_files.get(location, path)
    if offset + size > file.stat().st_size:
        raise InputError(
            f"{path}: {file.name} ends before the data of {tensor.name}; download or copy it again"
        )
    return DataSpan(file, offset, size)


def _data_file(path: Path, location: str) -> Path:
    """Find external data, which must lie in the model's folder.

    A model that is a link has two folders: a hub cache links it and its data to one folder of
    blobs.
    """
    outside = InputError(
        f"{path}: its external data {location!r} is outside the model's folder; "
        "put the data itself beside the model, under a relative name"
    )
    spelled = PureWindowsPath(location)  # which knows both kinds of slash, and drives
    if spelled.anchor or ".." in spelled.parts:
        raise outside
    folders = (path.parent.resolve(), path.resolve().parent)
    for file in (path.parent / location, folders[1] / location):
        if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises if the name is too long)
            if not any(file.resolve().is_relative_to(folder) for folder in folders):
                raise outside
            return file
    raise InputError(
        f"{path}: its external data {location[:200]!r} is missing; put it beside the model"
    )


def find_data_files(path: Path) -> set[Path]:
    """List the files that a model names as its data, whether or not the model is sound."""
    try:
        with path.open("rb") as file:
            locations = set(map(location_of, tensors_in(parse_without_data(file))))
    except (OSError, DecodeError):
        return set()
    named = (name for name in locations - {"", IN_MODEL_FILE} if isinstance(name, str))
    folders = (path.parent, path.resolve().parent)
    return {folder / name for name in named if "\0" not in name for folder in folders}
