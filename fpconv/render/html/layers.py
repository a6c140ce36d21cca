"""The chart of a conversion's error, with tensors gathered into layers."""

import re
from collections.abc import Iterable, Mapping
from math import inf

from fpconv.core.stats import Stats
from fpconv.render.html import frame
from fpconv.render.html.charts import by_layer

_TITLE = "Relative error by layer"


def error_by_layer(series: Mapping[str, Iterable[tuple[str, Stats]]]) -> str:
    """`series` has each tensor's name and statistics, by format."""
    errors = {target: _errors(tensors) for target, tensors in series.items()}
    if not any(error for layers in errors.values() for error in layers.values()):
        return frame.section(_TITLE, frame.note("No value changes."))
    names = sorted({layer for layers in errors.values() for layer in layers}, key=_natural)
    values = {target: list(map(layers.get, names)) for target, layers in errors.items()}
    meaning = "Each layer is shown by its worst tensor. A layer that is exact has no point."
    return frame.section(_TITLE, frame.note(meaning), by_layer(_TITLE, names, values))


def _errors(tensors: Iterable[tuple[str, Stats]]) -> dict[str, float]:
    """A total would hide a ruined tensor, and a relative error leaves out what overflowed."""
    layers: dict[str, float] = {}
    for name, stats in tensors:
        layer = _layer_of(name)
        layers[layer] = max(layers.get(layer, 0), inf if stats.overflow else stats.relative_error)
    return layers


def _layer_of(name: str) -> str:
    """Up to the first number, as in encoder.layers.3, or else the tensor's module."""
    numbered = re.match(r"(.*?[./])?\d+(?=[./])", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
