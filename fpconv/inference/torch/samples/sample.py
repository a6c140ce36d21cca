"""The arguments of one forward pass, and reading those that the user gives."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fpconv.arrays.bridge import to_torch
from fpconv.core.errors import InputError, UsageError, did_you_mean, some_of
from fpconv.inference.torch.lazy import is_wide_float
from fpconv.source.load import read_arrays
from fpconv.source.source import is_path, open_source

_KEPT_WIDE = ("timestep", "timesteps")  # schedulers hand these over in float32
# A multimodal model also returns what it fed its language model, which rescaling may move.
_ECHOES = {f"{a}_{b}" for a in ("image", "video", "audio") for b in ("hidden_states", "outputs")}


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = module(*args, **kwargs)
    if isinstance(result, Mapping) and "logits" in result:
        return {name: value for name, value in result.items() if name not in _ECHOES}
    return result


@dataclass
class Sample:
    description: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Called with the module and the arguments, where its users do more than call the module.
    forward: Callable[..., Any] = _call
    casts_inputs: bool = True  # to the model's type, unless they are the model's own work

    def in_format(self, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copy the arguments to the CPU, in `dtype`. A model may write to its inputs."""

        def wanted(x: Tensor) -> bool:
            return self.casts_inputs and is_wide_float(x.dtype)

        def cast(tree: Any, to: torch.dtype | None) -> Any:
            return tree_map_only(
                Tensor,
                lambda x: x.detach().to("cpu", to if wanted(x) else None, copy=True),
                tree,
            )

        named = {k: cast(v, None if k in _KEPT_WIDE else dtype) for k, v in self.kwargs.items()}
        return cast(self.args, dtype), named


def given_sample(inputs: object, module: nn.Module) -> Sample:
    """Make a sample of a file, a tensor, a tuple of arguments, or a dict of named ones."""
    if is_path(inputs):
        return _read_sample(inputs, module)
    if isinstance(inputs, Mapping):
        return Sample("your inputs", kwargs=dict(inputs))
    if isinstance(inputs, Tensor | tuple | list):
        return Sample("your inputs", (inputs,) if isinstance(inputs, Tensor) else tuple(inputs))
    raise UsageError(
        f"inputs must be a tensor, a tuple or a dict, not {type(inputs).__name__}; "
        "give what the module's forward takes"
    )


def _read_sample(path: str | os.PathLike[str], module: nn.Module) -> Sample:
    """Read arrays by argument, where a.b is the entry b of the dict a; or with no names."""
    label = os.fspath(path)
    with open_source(path) as source:
        arrays = read_arrays(source)
    if not arrays or any(array.dtype.kind in "OSUMm" for array in arrays.values()):
        raise InputError(f"{label}: it must hold arrays of numbers; save one for each argument")
    tensors = {name: to_torch(np.array(array)) for name, array in arrays.items()}
    if Path(path).suffix == ".npy" or all(name.startswith("arr_") for name in tensors):
        return Sample(label, tuple(tensors.values()))
    takes = signature(module.forward).parameters
    known = [name for name, p in takes.items() if p.kind is not Parameter.VAR_KEYWORD]
    named: dict[str, Any] = {}
    for name, tensor in tensors.items():
        argument, _, key = name.partition(".")
        # transformers' models take any keyword, and would pass over a misspelt one in silence.
        if argument not in known and any(
            takes[k].kind is not Parameter.VAR_POSITIONAL for k in known
        ):
            raise InputError(
                f"{label}: {type(module).__name__} has no argument {argument!r}"
                f"{did_you_mean(argument, known)}; it takes {some_of(known, 6)}"
            )
        named[argument] = named.get(argument, {}) | {key: tensor} if key else tensor
    if "use_cache" in takes:
        named.setdefault("use_cache", False)
    return Sample(label, kwargs=named)
