"""Sample inputs from the user, read and checked against what the model wants."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from fpconv.core.errors import InputError, did_you_mean, first_line, some_of
from fpconv.graph.edit import initializers_of, tensor_type_in
from fpconv.onnx.verify.runtime import Feed
from fpconv.options import Sample

_LISTED = 8  # inputs in a message


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any] | None  # None if it is no tensor, or of no known type
    shape: tuple[int | str, ...] | None  # with a name, or "?", for a free length
    is_sequence: bool
    has_default: bool

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{','.join(map(str, self.shape))}]"
        kind = "string" if self.dtype == object else self.dtype or "any"
        return f"{self.name} {'list of ' * self.is_sequence}{kind}{shape}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def inputs_of(model: ModelProto) -> list[Input]:
    defaults = {tensor.name for tensor in initializers_of(model.graph)}
    return [_described(label, label.name in defaults) for label in model.graph.input]


def _described(label: ValueInfoProto, has_default: bool) -> Input:
    tensor, dtype, shape = tensor_type_in(label.type), None, None
    if tensor is not None and tensor.elem_type in helper.get_all_tensor_dtypes():
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if tensor is not None and tensor.HasField("shape"):
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else str(dim.dim_param or "?")
            for dim in tensor.shape.dim
        )
    is_sequence = any(
        t.HasField("sequence_type") for t in (label.type, label.type.optional_type.elem_type)
    )
    return Input(label.name, dtype, shape, is_sequence, has_default)


def name_of(sample: Sample) -> str:
    return "the sample input" if isinstance(sample, Mapping) else os.fspath(sample)


def read_sample(sample: Sample, model: ModelProto) -> Feed:
    inputs = {wanted.name: wanted for wanted in inputs_of(model)}
    required = [wanted for wanted in inputs.values() if not wanted.has_default]
    optional = {label.name for label in model.graph.input if label.type.HasField("optional_type")}

    def refuse(cause: str) -> InputError:
        wants = some_of(map(str, required), _LISTED) or "no inputs"
        return InputError(f"{name_of(sample)}: {cause}; the model wants {wants}")

    given = dict(sample) if isinstance(sample, Mapping) else _arrays_in(os.fspath(sample))
    for name in given:
        if name not in inputs:
            raise refuse(f"there is no input {name!r}{did_you_mean(str(name), inputs)}")
    if missing := [w.name for w in required if w.name not in given and w.name not in optional]:
        raise refuse(f"it lacks {some_of(missing)}")

    def checked(value: Any, wanted: Input) -> NDArray[Any]:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise refuse(f"{wanted.name} is not an array ({first_line(error)})") from error
        if not (_has_type(array, wanted) and wanted.fits(array.shape)):
            raise refuse(f"{wanted.name} is {array.dtype.name}[{','.join(map(str, array.shape))}]")
        return (
            array.astype(str)
            if wanted.dtype == object
            else array.astype(array.dtype.newbyteorder("="), copy=False)
        )

    feed: dict[str, Any] = {}
    for name, value in given.items():
        wanted = inputs[name]
        if wanted.dtype is None or (value is None and name in optional):
            feed[name] = value
        elif wanted.is_sequence and (isinstance(value, list | tuple) or np.ndim(value)):
            feed[name] = [checked(item, wanted) for item in value]
        elif wanted.is_sequence:
            raise refuse(f"{name} is not a list")
        else:
            feed[name] = checked(value, wanted)
    return feed


def _has_type(array: NDArray[Any], wanted: Input) -> bool:
    if wanted.dtype == object:
        return array.dtype.kind in "USO"
    # A .npz file cannot hold bfloat16.
    stands_in = array.dtype == np.float32 and wanted.dtype == helper.tensor_dtype_to_np_dtype(
        TensorProto.BFLOAT16
    )
    return stands_in or array.dtype.name == getattr(wanted.dtype, "name", None)


def _arrays_in(path: str) -> dict[str, Any]:
    way_out = "save one array for each input with numpy.savez(file, name=array)"
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # noqa: PTH123
            return dict(archive)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path}: not a sound .npz file; {way_out}") from error
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zlib.error) as error:
        raise InputError(f"{path}: {first_line(error)}; {way_out}") from error
