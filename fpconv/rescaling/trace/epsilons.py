"""The epsilons that a transformers or diffusers config sets, and that can be scaled there."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from typing import Any

import torch
from torch import nn

from fpconv.inference.torch.loading import quietly


@dataclass(eq=False)
class Epsilon:
    key: tuple[str, ...]  # its path in the config
    value: float
    holders: list[tuple[str, str]] = field(default_factory=list)  # (module, attribute)

    @property
    def name(self) -> str:
        return "config: " + ".".join(self.key)

    def set(self, module: Any, value: float) -> None:
        for place, attribute in self.holders:
            setattr(module.get_submodule(place), attribute, value)
        if _library(module) == "diffusers":
            module.register_to_config(**{self.key[0]: value})
        else:
            _set_in(module.config, self.key, value)


def configured_epsilons(module: Any) -> list[Epsilon]:
    """Find the epsilons of a model's config, each with the modules that take it.

    Equal values prove nothing, as some norms have a constant of their own. So the model is built
    again, with no weights and with a marked value for each epsilon, to see where the marks land.
    """
    if (library := _library(module)) not in ("transformers", "diffusers"):
        return []
    config = getattr(module, "config", None)
    found = list(_list_epsilons(config if library == "diffusers" else _settings(config), ()))
    marks = {epsilon.value * (1 + (i + 1) / 1024): epsilon for i, epsilon in enumerate(found)}
    if not marks:
        return []
    with torch.device("meta"), torch.random.fork_rng(devices=[]), quietly(import_module(library)):
        twin = _rebuild(module, marks)
    own = dict(module.named_modules())
    for place, part in twin.named_modules():
        for attribute, value in vars(part).items():
            epsilon = marks.get(value) if isinstance(value, float) else None
            if epsilon and getattr(own.get(place), attribute, None) == epsilon.value:
                epsilon.holders.append((place, attribute))
    return [epsilon for epsilon in found if epsilon.holders]


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _settings(config: Any) -> dict[str, Any]:
    return vars(config) if hasattr(config, "sub_configs") else {}


def _list_epsilons(settings: Any, path: tuple[str, ...]) -> Iterator[Epsilon]:
    for key, value in (settings or {}).items():
        if (
            key.endswith(("eps", "epsilon"))
            and "steps" not in key
            and isinstance(value, float)
            and value > 0
        ):
            yield Epsilon((*path, key), value)
        yield from _list_epsilons(_settings(value), (*path, key))


def _rebuild(module: Any, marks: dict[float, Epsilon]) -> Any:
    if _library(module) == "diffusers":
        marked = {epsilon.key[0]: mark for mark, epsilon in marks.items()}
        return type(module).from_config(module.config, **marked)
    config = deepcopy(module.config)
    for mark, epsilon in marks.items():
        _set_in(config, epsilon.key, mark)
    return type(module)(config)


def _set_in(config: Any, key: tuple[str, ...], value: float) -> None:
    setattr(reduce(getattr, key[:-1], config), key[-1], value)
