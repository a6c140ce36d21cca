"""Sample inputs for an ONNX model: the user's, checked, or made up from its signature."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from fpconv.containers.onnx import weights_in
from fpconv.core.errors import InputError, did_you_mean, first_line, some_of
from fpconv.graph.edit import RELAYING, initializers_of, nodes_in, tensor_type_in
from fpconv.options import Sample
from fpconv.source.load import read_arrays
from fpconv.source.source import open_source

Feed = dict[str, Any]  # the inputs of one run, by name

_LISTED = 8  # inputs in a message

MAX_VALUES = 1 << 27

_MOST_FLAGS = 8
_SPECIAL_IDS = (0, 3, -1, 2, -2, 1)
_KEEPS_IDS = {*RELAYING, "Flatten", "Slice"}
_KEEPS_TABLE = ("Cast", "Identity", "DequantizeLinear")


@dataclass(frozen=True)
class InputSpec:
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


def describe_inputs(model: ModelProto) -> list[InputSpec]:
    defaults = {tensor.name for tensor in initializers_of(model.graph)}
    return [_describe(label, label.name in defaults) for label in model.graph.input]


def _describe(label: ValueInfoProto, has_default: bool) -> InputSpec:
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
    return InputSpec(label.name, dtype, shape, is_sequence, has_default)


def name_of(sample: Sample) -> str:
    return "the sample input" if isinstance(sample, Mapping) else os.fspath(sample)


def read_sample(sample: Sample, model: ModelProto) -> Feed:
    """Read a sample, and raise InputError if it does not fit the model's inputs."""
    inputs = {wanted.name: wanted for wanted in describe_inputs(model)}
    required = [wanted for wanted in inputs.values() if not wanted.has_default]
    optional = {label.name for label in model.graph.input if label.type.HasField("optional_type")}

    def refuse(cause: str) -> InputError:
        wants = some_of(map(str, required), _LISTED) or "no inputs"
        return InputError(f"{name_of(sample)}: {cause}; the model wants {wants}")

    given = dict(sample) if isinstance(sample, Mapping) else _read_file(os.fspath(sample))
    for name in given:
        if name not in inputs:
            raise refuse(f"there is no input {name!r}{did_you_mean(str(name), inputs)}")
    if missing := [w.name for w in required if w.name not in given and w.name not in optional]:
        raise refuse(f"it lacks {some_of(missing)}")

    def check(value: Any, wanted: InputSpec) -> NDArray[Any]:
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
            feed[name] = [check(item, wanted) for item in value]
        elif wanted.is_sequence:
            raise refuse(f"{name} is not a list")
        else:
            feed[name] = check(value, wanted)
    return feed


def _has_type(array: NDArray[Any], wanted: InputSpec) -> bool:
    if wanted.dtype == object:
        return array.dtype.kind in "USO"
    # A .npz file cannot hold bfloat16.
    stands_in = array.dtype == np.float32 and wanted.dtype == helper.tensor_dtype_to_np_dtype(
        TensorProto.BFLOAT16
    )
    return stands_in or array.dtype.name == getattr(wanted.dtype, "name", None)


def _read_file(path: str) -> dict[str, Any]:
    with open_source(path) as source:
        return read_arrays(source)


class _Guess(NamedTuple):
    batch: int
    length: int
    side: int  # of an image


_GUESSES = (
    _Guess(2, 32, 64),
    _Guess(1, 32, 224),
    _Guess(1, 3000, 32),
    _Guess(2, 2, 2),
    _Guess(1, 1, 1),
)


def invent_feeds(model: ModelProto) -> Iterator[Feed]:
    """Make up plausible inputs, in several attempts from the most telling to the most modest.

    Names tell what they can: a mask has a padded row, positions count up, a length is that of the
    sequence. Ids come from the table that they index. Floats are standard normal. Free lengths are
    guesses.
    """
    inputs = [wanted for wanted in describe_inputs(model) if not wanted.has_default]
    if any(wanted.dtype is None for wanted in inputs):
        return
    tables, tried = _find_table_sizes(model), []
    for guess in _GUESSES:
        shapes = [_guess_shape(wanted, guess) for wanted in inputs]
        if shapes in tried or sum(map(prod, shapes)) > MAX_VALUES:
            continue
        tried.append(shapes)
        random, feed = np.random.default_rng(0), {}
        length = next((shape[1] for shape in shapes if len(shape) > 1), guess.length)
        for wanted, shape in zip(inputs, shapes, strict=True):
            invent = partial(_invent_values, wanted, shape, length, tables.get(wanted.name), random)
            arrays = [np.asarray(invent(), wanted.dtype) for _ in range(1 + wanted.is_sequence)]
            feed[wanted.name] = arrays if wanted.is_sequence else arrays[0]
        yield feed


def vary_feed(model: ModelProto, feed: Feed) -> Iterator[Feed]:
    """Vary the flags, signs, counts and shapes of a feed, so that it may take other branches."""
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    flags = [name for name, array in arrays.items() if array.dtype == bool and array.size == 1]
    for name in flags[:_MOST_FLAGS]:
        yield feed | {name: np.asarray(~feed[name])}
    if floats := {name: np.abs(a) for name, a in arrays.items() if a.dtype.kind == "f"}:
        for sign in (1, -1):
            yield feed | {name: np.asarray(sign * size) for name, size in floats.items()}
    if counts := {name: a for name, a in arrays.items() if a.dtype.kind == "i" and a.size == 1}:
        for count in (0, 1, 4):
            yield feed | {name: np.full_like(array, count) for name, array in counts.items()}
    for other in invent_feeds(model):  # of other shapes; a cache may take one token at a time
        if any(np.shape(other[name]) != array.shape for name, array in arrays.items()):
            yield other
        if flags:
            yield other | {name: np.asarray(~other[name]) for name in flags}


def make_next_step(feed: Feed, outputs: dict[str, Any]) -> Feed | None:
    """Feed one more token to a decoder whose cache was empty, with the cache that it returned."""
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    step = {
        name: outputs.get(re.sub("past(_key_values)?", "present", name))
        for name, array in arrays.items()
        if "past" in name and not array.size
    }
    if not step or any(cache is None for cache in step.values()):
        return None
    for name, array in arrays.items():
        if array.dtype == bool and "cache" in name:
            step[name] = np.ones_like(array)
        elif name in step or "encoder" in name or array.ndim < 2:
            continue
        elif "mask" in name:
            step[name] = np.concatenate([array, np.ones_like(array[..., :1])], -1)
        elif "position" in name:
            step[name] = array[..., -1:] + 1
        elif "ids" in name or "embeds" in name:
            step[name] = array[:, -1:]
    return feed | step


def _guess_shape(wanted: InputSpec, guess: _Guess) -> tuple[int, ...]:
    declared = ("?", "?") if wanted.shape is None else wanted.shape
    is_cache = "past" in wanted.name
    is_signal = np.dtype(wanted.dtype).kind == "f"

    def length(axis: int, name: str) -> int:
        if "batch" in name or (axis == 0 and name in ("?", "N", "n", "B", "b")):
            return guess.batch
        if name.startswith("past") and "+" not in name:
            return 0
        if "channel" in name:
            return 3
        if len(declared) >= 4 and axis and not is_cache and "mask" not in wanted.name:
            return guess.side
        if axis == 0 and len(declared) > 1 and "seq" not in name:
            return guess.batch
        return guess.length if is_signal else min(guess.length, 32)

    return tuple(length(i, d.lower()) if isinstance(d, str) else d for i, d in enumerate(declared))


def _invent_values(
    wanted: InputSpec,
    shape: tuple[int, ...],
    length: int,
    table: int | None,
    random: np.random.Generator,
) -> NDArray[Any]:
    name, kind = wanted.name.lower(), np.dtype(wanted.dtype).kind
    if kind == "O":
        return np.full(shape, "text", object)
    if "mask" in name:
        mask = np.ones(shape)
        if len(shape) == 2 and shape[0] > 1:
            mask[-1, shape[1] - shape[1] // 4 :] = 0
        return mask
    if kind == "b":
        return (
            random.random(shape) < 0.5 if prod(shape) > 1 else np.full(shape, "cache" not in name)
        )
    if "float" in np.dtype(wanted.dtype).name:
        is_setting = (
            prod(shape) <= 4 and len(shape) <= 1 and re.search("scale|speed|temp|rat|alpha", name)
        )
        return np.ones(shape) if is_setting or not shape else random.standard_normal(shape)
    if re.search("type|segment", name):
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if re.search("len(gth)?s?$", name):
        return np.full(shape, length)
    if table:
        return _invent_ids(shape, table, random)
    return (
        random.integers(0, 256, shape) if wanted.dtype == np.uint8 else random.integers(1, 4, shape)
    )


def _invent_ids(shape: tuple[int, ...], table: int, random: np.random.Generator) -> NDArray[Any]:
    """Draw token ids, of which the low ones are the commonest, as in text.

    Each row also gets the first and last few of the table, where the special tokens are: flan-t5
    overflows on its end token, and on no word.
    """
    ids = np.array(table ** random.random(shape), np.int64) % table
    if shape and ids.size and shape[-1] >= 2 * len(_SPECIAL_IDS):
        for number, row in enumerate(ids.reshape(-1, shape[-1])):
            places = np.linspace(0, row.size - 1, len(_SPECIAL_IDS)).astype(int)
            row[places] = np.roll(_SPECIAL_IDS, 3 * number) % table
    return ids


def _find_table_sizes(model: ModelProto) -> dict[str, int]:
    """For each input that picks rows from weights, find the fewest rows that any of them has."""
    weights = weights_in(model)
    origin = {label.name: label.name for label in model.graph.input}
    sizes: dict[str, int] = {}
    for node in nodes_in(model.graph):
        first, second, *_ = *node.input, "", ""
        if node.op_type in _KEEPS_IDS and first in origin:
            origin |= dict.fromkeys(node.output, origin[first])
        elif node.op_type in _KEEPS_TABLE and first in weights:
            weights |= dict.fromkeys(node.output, weights[first])
        elif node.op_type == "Gather" and first in weights and second in origin:
            rows = min(weights[first].shape[:1], default=0)
            sizes[origin[second]] = min(rows, sizes.get(origin[second], rows))
    return sizes
