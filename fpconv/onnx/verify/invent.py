"""Plausible inputs, made up from a model's signature.

Names tell what they can: a mask has a padded row, positions count up, a length is that of the
sequence. Ids come from the table that they index. Floats are standard normal. Free lengths are
guesses, so there are several attempts, from the most telling to the most modest.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from fpconv.containers.onnx_weights import weights_in
from fpconv.graph.edit import nodes_in
from fpconv.onnx.verify.runtime import Feed
from fpconv.onnx.verify.samples import Input, inputs_of

MAX_VALUES = 1 << 27

_MOST_FLAGS = 8
_SPECIAL_IDS = (0, 3, -1, 2, -2, 1)
_KEEPS_IDS = (
    "Cast",
    "Reshape",
    "Identity",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Transpose",
    "Slice",
)
_KEEPS_TABLE = ("Cast", "Identity", "DequantizeLinear")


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


def invented_feeds(model: ModelProto) -> Iterator[Feed]:
    inputs = [wanted for wanted in inputs_of(model) if not wanted.has_default]
    if any(wanted.dtype is None for wanted in inputs):
        return
    tables, tried = _table_sizes(model), []
    for guess in _GUESSES:
        shapes = [_shape(wanted, guess) for wanted in inputs]
        if shapes in tried or sum(map(prod, shapes)) > MAX_VALUES:
            continue
        tried.append(shapes)
        random, feed = np.random.default_rng(0), {}
        length = next((shape[1] for shape in shapes if len(shape) > 1), guess.length)
        for wanted, shape in zip(inputs, shapes, strict=True):
            arrays = [
                np.asarray(
                    _values(wanted, shape, length, tables.get(wanted.name), random), wanted.dtype
                )
                for _ in range(1 + wanted.is_sequence)
            ]
            feed[wanted.name] = arrays if wanted.is_sequence else arrays[0]
        yield feed


def variations(model: ModelProto, feed: Feed) -> Iterator[Feed]:
    """Other inputs, which may take other branches: with other flags, signs, counts, shapes."""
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
    for other in invented_feeds(model):  # of other shapes; a cache may take one token at a time
        if any(np.shape(other[name]) != array.shape for name, array in arrays.items()):
            yield other
        if flags:
            yield other | {name: np.asarray(~other[name]) for name in flags}


def next_step(feed: Feed, outputs: dict[str, Any]) -> Feed | None:
    """One more token for a decoder whose cache was empty, with the cache that it returned."""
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


def _shape(wanted: Input, guess: _Guess) -> tuple[int, ...]:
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


def _values(
    wanted: Input,
    shape: tuple[int, ...],
    length: int,
    table: int | None,
    random: np.random.Generator,
) -> NDArray[Any]:
    name, kind = wanted.name.lower(), np.dtype(wanted.dtype).kind
    if kind == "O":
        return np.full(shape, "text", object)
    is_float = "float" in np.dtype(wanted.dtype).name
    if "mask" in name:
        mask = np.ones(shape)
        if len(shape) == 2 and shape[0] > 1:
            mask[-1, shape[1] - shape[1] // 4 :] = 0
        return mask
    if kind == "b":
        return (
            random.random(shape) < 0.5 if prod(shape) > 1 else np.full(shape, "cache" not in name)
        )
    if is_float:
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
        return _ids(shape, table, random)
    return (
        random.integers(0, 256, shape) if wanted.dtype == np.uint8 else random.integers(1, 4, shape)
    )


def _ids(shape: tuple[int, ...], table: int, random: np.random.Generator) -> NDArray[Any]:
    """Low ids are the common ones, as in text. Each row also gets the first and last few of the
    table, where the special tokens are: flan-t5 overflows on its end token, and on no word."""
    ids = np.array(table ** random.random(shape), np.int64) % table
    if shape and ids.size and shape[-1] >= 2 * len(_SPECIAL_IDS):
        for number, row in enumerate(ids.reshape(-1, shape[-1])):
            places = np.linspace(0, row.size - 1, len(_SPECIAL_IDS)).astype(int)
            row[places] = np.roll(_SPECIAL_IDS, 3 * number) % table
    return ids


def _table_sizes(model: ModelProto) -> dict[str, int]:
    """For each input that picks rows from weights, the fewest rows that any of them has."""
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
