"""The page's two charts, as SVG."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from html import escape
from itertools import groupby
from math import ceil, floor, log10

from fpconv.formats import Format
from fpconv.kernels.stats import Stats
from fpconv.render.ranges import ZONES, columns, zone
from fpconv.render.text import figure, printable, shortened

_WIDTH, _HEIGHT, _LEFT, _TOP = 960, 180, 90, 10
_PLOT = _WIDTH - _LEFT - 10
_MOST_POINTS = 240


def text(value: object) -> str:
    return escape(printable(str(value)))


def _svg(label: str, height: float, parts: Iterable[str]) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{label}">{"".join(parts)}</svg>'
    )


def _label(x: float, y: float, content: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(content)}</text>'


def _box(kind: str, x: float, y: float, width: float, height: float, title: str) -> str:
    size = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {size}><title>{text(title)}</title></rect>'


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span><i class="{kind}"></i>{text(name)}</span>' for kind, name in entries)
    return f'<p class="legend">{"".join(keys)}</p>'


def _decades(low: int, high: int) -> list[str]:
    """Grid lines of a logarithmic axis."""
    parts = []
    for power in range(low, high + 1, ceil((high - low) / 9)):
        y = _height_of(power, low, high)
        parts += [
            f'<path class="grid" d="M{_LEFT} {y:.1f}h{_PLOT}"/>',
            _label(_LEFT - 8, y + 4, f"{float(f'1e{power}'):,g}", "end"),
        ]
    return parts


def _height_of(power: float, low: int, high: int) -> float:
    return _TOP + _HEIGHT * (high - power) / (high - low)


def histogram(exponents: Mapping[int, int], formats: Sequence[Format]) -> str:
    if not exponents:
        return "<p>There are no finite values other than zero.</p>"
    counts = columns(exponents, formats, min(max(max(exponents) - min(exponents) + 48, 72), 288))
    step, bottom = _PLOT / len(counts), _TOP + _HEIGHT
    left = {exponent: _LEFT + column * step for column, exponent in enumerate(counts)}
    top = floor(log10(max(counts.values()))) + 1
    parts = _decades(0, top)
    for exponent, count in counts.items():
        if count:
            y = min(_height_of(log10(count), 0, top), bottom - 2)
            title = f"{count:,} from 2^{exponent} to 2^{exponent + 1}"
            parts.append(_box("bar", left[exponent], y, step * 0.85, bottom - y, title))
        if exponent % (4 * ceil(len(counts) / 56)) == 0:
            parts.append(_label(left[exponent], bottom + 16, f"2^{exponent}"))
    for row, fmt in enumerate(formats):
        y = bottom + 26 + 20 * row
        parts.append(_label(_LEFT - 8, y + 11, fmt.short_name, "end"))
        for kind, run in groupby(counts, partial(zone, fmt=fmt)):
            span = list(run)
            parts.append(_box(kind, left[span[0]], y, len(span) * step, 14, f"{fmt}: {kind}"))
    chart = _svg("Histogram of exponents", bottom + 30 + 20 * len(formats), parts)
    return chart + _legend(zip(ZONES, ZONES, strict=True))


def _layer_of(name: str) -> str:
    """Up to the first number, as in encoder.layers.3, or else the tensor's module."""
    numbered = re.match(r"(.*?[./])?\d+(?=[./])", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def error_by_layer(series: Mapping[str, Iterable[tuple[str, Stats]]]) -> str:
    """`series` has each tensor's name and statistics, by format."""
    errors: dict[str, dict[str, float]] = {}
    for target, tensors in series.items():
        layers = defaultdict(list)
        for name, stats in tensors:
            layers[_layer_of(name)].append(stats)
        errors[target] = {
            layer: Stats.total(parts).relative_error for layer, parts in layers.items()
        }
    powers = [log10(error) for by_layer in errors.values() for error in by_layer.values() if error]
    if not powers:
        return "<p>No value that stays in range has any error.</p>"
    low, high = floor(min(powers)), floor(max(powers)) + 1
    names = sorted({layer for by_layer in errors.values() for layer in by_layer}, key=_natural)
    per_point = ceil(len(names) / _MOST_POINTS)
    groups = [names[first : first + per_point] for first in range(0, len(names), per_point)]
    step, parts = _PLOT / len(groups), _decades(low, high)
    for index, group in enumerate(groups):
        x = _LEFT + (index + 0.5) * step
        for number, (target, by_layer) in enumerate(errors.items()):
            error, layer = max((by_layer.get(layer, 0), layer) for layer in group)
            if error:
                place = f'cx="{x:.1f}" cy="{_height_of(log10(error), low, high):.1f}" r="3.5"'
                title = text(f"{layer}: {figure(error)} in {target}")
                parts.append(
                    f'<circle class="series{number % 5}" {place}><title>{title}</title></circle>'
                )
        if index % ceil(len(groups) / 32) == 0:
            y = _TOP + _HEIGHT + 12
            parts.append(
                f'<g transform="rotate(-40 {x:.1f} '
                f'{y})">{_label(x, y, shortened(group[0], 22), "end")}</g>'
            )
    note = f"<p>Each point is the worst of {per_point:,} layers.</p>" if per_point > 1 else ""
    legend = _legend((f"series{number % 5}", target) for number, target in enumerate(errors))
    return _svg("Relative error by layer", _TOP + _HEIGHT + 110, parts) + legend + note
