"""From the shifts of a loaded model's weights to those of the tensors in its files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fpconv.inference.torch.loading import tensor_names
from fpconv.shifts.tensors import Shift

_UNSHIFTED = Shift((0,))


class StoredNames:
    """Maps a model's weights to its files' tensors, which a loader may rename, fuse or split."""

    def __init__(self, module: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._module, self._shapes = module, shapes
        self._state = module.state_dict(keep_vars=True)
        self.sources = tensor_names(module, shapes)
        self._owners: dict[str, dict[int, str]] = {}
        for name, sources in self.sources.items():
            for source in sources:
                self._owners.setdefault(source, {}).setdefault(id(self._state[name]), name)

    def shifts(self, shifts: Mapping[str, Shift]) -> tuple[dict[str, Shift], set[str]]:
        """Give the shifts by stored name, and the weights whose shifts no file can express."""
        found: dict[str, Shift] = {}
        failed = set()
        for name, shift in shifts.items():
            sources = self.sources[name]
            group = {owner for source in sources for owner in self._owners[source].values()}
            if len(group) == 1 and not shift.edges:
                stored: Mapping[str, Shift | None] = dict.fromkeys(sources, shift)
            else:
                stored = self._by_saving(name, {n: shifts.get(n, _UNSHIFTED) for n in group})
            if not stored or None in stored.values():
                failed.add(name)
            found |= {source: s for source, s in stored.items() if s and any(s.exponents)}
        return found, failed

    def _by_saving(self, name: str, group: Mapping[str, Shift]) -> dict[str, Shift | None]:
        """Put each value's exponent where saving the model would put that value."""
        if any(shift.offset for shift in group.values()):
            return {}
        exponents = {}
        for owner, shift in group.items():
            shape = tuple(self._state[owner].shape)
            exponents[owner] = torch.tensor(shift.along_axis(shape), dtype=torch.int8).expand(shape)
        if getattr(self._module, "_weight_conversions", None):
            from transformers.core_model_loading import revert_weight_conversion

            exponents = revert_weight_conversion(self._module, exponents)
        prefix = getattr(self._module, "base_model_prefix", "") + "."
        saved = {key.removeprefix(prefix): values for key, values in exponents.items()}
        return {
            source: _as_shift(saved.get(source.removeprefix(prefix)), self._shapes[source])
            for source in self.sources[name]
        }


def _as_shift(exponents: torch.Tensor | None, shape: tuple[int, ...]) -> Shift | None:
    """Make a shift of a tensor's exponents, if they vary along one axis at most."""
    if exponents is None or tuple(exponents.shape) != shape:
        return None
    for axis, size in enumerate(shape):
        line = exponents[tuple(slice(None) if i == axis else 0 for i in range(len(shape)))]
        shift = Shift(tuple(line.tolist()), tuple(range(1, size)), axis).simplified()
        if np.all(exponents.numpy() == shift.along_axis(shape).astype(np.int8)):
            return shift
    return None
