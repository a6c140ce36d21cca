"""Arrays and tensors in memory, as a source like any other."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.casting import as_arrays
from fpconv.arrays.dtypes import format_of
from fpconv.arrays.strided import as_words, read_range
from fpconv.arrays.trees import MAX_DEPTH, identity, is_array
from fpconv.containers.base import Checkpoint, DType, ReadOptions, Tensor
from fpconv.containers.registry import MEMORY, RAW
from fpconv.core.errors import UsageError
from fpconv.core.formats import BY_NAME
from fpconv.core.gates import Unread
from fpconv.kernels.conversion import Words
from fpconv.source.loaders import Loader
from fpconv.source.model import Model, WeightSet
from fpconv.source.reading import apply_drop

LABEL = "the tensors in memory"
PATH = Path(LABEL)


@dataclass(frozen=True, eq=False)
class ScaledArray:
    """An array as the codes and scales of a scheme. `np.asarray` decodes it to float32."""

    scheme: str
    shape: tuple[int, ...]
    parts: Mapping[str, NDArray[Any]] = field(repr=False)  # by the endings of their names in a file
    is_scaled: ClassVar = True  # by which casts in memory know to decode it

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        from fpconv.source.load import read_arrays

        (values,) = read_arrays(model_in_memory(self, ReadOptions())).values()
        return np.asarray(values, dtype)


def model_in_memory(data: Any, options: ReadOptions) -> Model:
    """Describe arrays or a state dict. The checkpoint's `origin` names whatever is no array."""
    if options.source_format or options.key is not None:
        raise UsageError(f"{LABEL} state their own formats and structure; leave out from_ and key")
    data = as_arrays(data) if isinstance(data, list | tuple) else _unwrap_module(data)
    if not (is_array(data) or isinstance(data, Mapping | list | tuple | ScaledArray)):
        raise UsageError(
            f"cannot read a {type(data).__name__}; pass a path, an array, a tensor or a state dict"
        )
    shard = Checkpoint(PATH, RAW if is_array(data) else MEMORY, [], origin=[])
    first_names: dict[object, Tensor] = {}
    # All at once: a mapping may make its values on demand, and a freed one's id is used again.
    leaves = list(_leaves(data, ()))
    for name, leaf in leaves:
        if isinstance(leaf, ScaledArray):
            shard.tensors += (described(f"{name or 'array'}.{k}", v) for k, v in leaf.parts.items())
            continue
        if not is_array(leaf):
            shard.origin += [] if options.drops(name) else [name]
            if isinstance(leaf, float) and not isfinite(leaf):  # no gate may pass over it
                shard.tensors.append(described(name, np.float64(leaf)))
            elif hasattr(leaf, "__dict__") or hasattr(leaf, "__array__"):
                shard.unread.append(Unread(name, f"it is a {type(leaf).__name__}, not an array"))
            continue
        tensor = described(name or "array", leaf)
        if isinstance(leaf, np.ma.MaskedArray):
            shard.warnings.append(f"{tensor.name} is a masked array; only its data was read")
            shard.origin += [f"the mask of {tensor.name}"] if np.ma.is_masked(leaf) else []
        if (first := first_names.setdefault(identity(leaf), tensor)) is not tensor:
            tensor.tied_to = first
        shard.tensors.append(tensor)
        if not isinstance(leaf, np.ndarray | np.generic):
            shard.metadata["format"] = "pt"
    if len({tensor.name for tensor in shard.tensors}) < len(shard.tensors):
        raise UsageError(f"two of {LABEL} have one dotted name; rename one")
    if any(isinstance(leaf, ScaledArray) for _, leaf in leaves):
        from fpconv.quant.reading import pair_scales

        pair_scales([shard], PATH, options.backend, config={})
    apply_drop(shard, options)
    loader = Loader(ties_weights="format" in shard.metadata)  # only torch's loaders know of ties
    weights = WeightSet(PurePosixPath("model.safetensors"), [shard], loader=loader)
    return Model(LABEL, shard.path, options, sets=[weights])


def _unwrap_module(node: Any) -> Any:
    torch = sys.modules.get("torch")
    return node.state_dict() if torch and isinstance(node, torch.nn.Module) else node


def _leaves(node: Any, path: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, Mapping | list | tuple):
        yield ".".join(map(str, path)), node
    elif len(path) >= MAX_DEPTH:
        raise UsageError(f"the data is nested over {MAX_DEPTH} deep, or holds itself; flatten it")
    else:
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(_unwrap_module(child), (*path, key))


def described(name: str, leaf: Any) -> Tensor:
    return (
        _describe_array(name, np.asarray(leaf))
        if isinstance(leaf, np.ndarray | np.generic)
        else _describe_tensor(name, leaf)
    )


def _describe_array(name: str, array: Any) -> Tensor:
    if array.dtype.hasobject:
        raise UsageError(f"{name} is an array of Python objects; make it plain numbers")
    if fmt := format_of(array.dtype):
        return Tensor(name, array.shape, DType.of(fmt), partial(read_range, as_words(array)))
    plain = array.dtype.kind in "biuc" and array.dtype.isnative
    dtype = DType(
        array.dtype.name if plain else str(array.dtype),
        8 * array.itemsize,
        numpy=None if plain else array.dtype,
    )
    return Tensor(name, array.shape, dtype, partial(read_range, array.view(dtype.word)))


def _describe_tensor(name: str, tensor: Any) -> Tensor:
    import torch

    from fpconv.arrays.tensors import sparse_indices, stored_values, type_name, words_of

    kind = type_name(tensor.dtype)
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise UsageError(f"{name} is a meta, quantised or nested tensor; make it a plain one")
    values = stored_values(tensor).detach()

    def read(start: int, buffer: Words) -> Words:
        if values.is_cpu:
            return read_range(words_of(values), start, buffer)
        return words_of(values.reshape(-1)[start : start + buffer.size].cpu())  # a part at a time

    dtype = DType.of(BY_NAME[kind]) if kind in BY_NAME else DType(kind, 8 * tensor.itemsize)
    result = Tensor(name, tuple(tensor.shape), dtype, read, values.numel())
    if tensor.layout != torch.strided:
        result.layout = str(tensor.layout).removeprefix("torch.")
        result.positions = tuple(_describe_tensor(name, index) for index in sparse_indices(tensor))
    return result
