"""The arguments of one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fpconv.core.errors import UsageError
from fpconv.inference.lazy import is_wide_float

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

    @staticmethod
    def of(inputs: object, description: str = "your inputs") -> "Sample":
        """From a tensor, a tuple of positional arguments, or a dict of named ones."""
        if isinstance(inputs, Mapping):
            return Sample(description, kwargs=dict(inputs))
        if isinstance(inputs, Tensor | tuple | list):
            return Sample(description, (inputs,) if isinstance(inputs, Tensor) else tuple(inputs))
        raise UsageError(
            f"inputs must be a tensor, a tuple or a dict, not {type(inputs).__name__}; "
            "give what the module's forward takes"
        )

    def in_format(self, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies on the CPU, as a model may write to its inputs."""

        def cast(tree: Any, to: torch.dtype | None) -> Any:
            return tree_map_only(
                Tensor,
                lambda x: x.detach().to("cpu", to if is_wide_float(x.dtype) else None, copy=True),
                tree,
            )

        named = {k: cast(v, None if k in _KEPT_WIDE else dtype) for k, v in self.kwargs.items()}
        return cast(self.args, dtype), named
