"""A page's charts, as SVG. Places across are shares of the width, and places down are pixels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, product
from math import ceil, floor, inf, isfinite, log10
from typing import NamedTuple

from fpconv.core.errors import counted
from fpconv.report.document import ZONES, Curve, Histogram, LayerChart
from fpconv.report.html import escaped, note
from fpconv.report.text import figure, layer_of, shortened_apart, size

_HEIGHT = 180
_ROW = 20
_MOST_POINTS = 240
_MOST_LABELS = 32  # of which a narrow screen shows every fourth
_COLOURS = 5
_LABEL_WIDTH = 24  # letters


class _LogAxis(NamedTuple):
    low: int
    high: int
    top: int

    @property
    def bottom(self) -> int:
        return self.top + _HEIGHT

    def y(self, power: float) -> float:
        return self.top + _HEIGHT * (self.high - power) / (self.high - self.low)

    def grid(self, spelled: Callable[[int], str] = "1e{:+03}".format) -> list[str]:
        powers = range(self.low, self.high + 1, ceil((self.high - self.low) / 9))
        return [_rule(self.y(p)) + _margin_label(self.y(p), spelled(p)) for p in powers]


def draw_histogram(histogram: Histogram) -> str:
    exponents, formats = histogram.exponents, histogram.formats
    if not exponents:
        return note("There are no finite values other than zero.")
    counts = histogram.bins(min(max(max(exponents) - min(exponents) + 48, 72), 288))
    step = 1 / len(counts)
    left = {exponent: column * step for column, exponent in enumerate(counts)}
    axis = _LogAxis(0, floor(log10(max(counts.values()))) + 1, 10)
    parts, spacing = axis.grid(_round_count), ceil(len(counts) / 16)
    for exponent, count in counts.items():
        if count:
            y = min(axis.y(log10(count)), axis.bottom - 2)
            title = f"{count:,} from 2^{exponent} to 2^{exponent + 1}"
            parts.append(_box("bar", left[exponent], y, step * 0.85, axis.bottom - y, title))
        if exponent % spacing == 0:
            kind = "wide" if exponent % (4 * spacing) else ""
            parts.append(_label(left[exponent], axis.bottom + 16, f"2^{exponent}", kind=kind))
    for row, fmt in enumerate(formats):
        y = axis.bottom + 26 + _ROW * row
        parts.append(_margin_label(y + 7, fmt.short_name))
        for kind, run in groupby(counts, partial(histogram.zone, fmt=fmt)):
            span = list(run)
            parts.append(_box(kind, left[span[0]], y, len(span) * step, 14, f"{fmt}: {kind}"))
    chart = _svg("Histogram of exponents", axis.bottom + 30 + _ROW * len(formats), parts)
    return chart + (_legend(zip(ZONES, ZONES, strict=True)) if formats else "")


def _round_count(power: int) -> str:
    thousands = min(power // 3, 4)
    return f"{10 ** (power - 3 * thousands)}{' kMGT'[thousands]}".strip()


class _Point(NamedTuple):
    value: float  # infinite for an overflow
    harm: tuple[float, ...]  # ranks those that overflow
    layer: int
    series: str


def draw_layers(chart: LayerChart) -> str:
    names, series, limit = chart.layers, chart.series, chart.limit
    per_point = ceil(len(names) / _MOST_POINTS) or 1
    slots = ceil(len(names) / per_point)
    points = list(_points(chart, per_point))
    if not points:
        return note("There is nothing to plot: every value is zero.")
    limits = [limit[1]] if limit else []
    powers = [log10(v) for v in (*(point.value for point in points), *limits) if v < inf] or [0]
    overflows = any(point.value == inf for point in points)
    axis = _LogAxis(floor(min(powers)), floor(max(powers)) + 1, 30 + 26 * overflows)
    parts = axis.grid()
    if overflows:
        parts += [_box("band", 0, 24, 1, _ROW, "overflow")]
        parts += [_margin_label(34, "overflow", "overflow")]
    if limit:
        parts.append(_rule(axis.y(log10(limit[1])), "limit"))

    def place(point: _Point) -> tuple[float, float]:
        y = 34 if point.value == inf else axis.y(log10(point.value))
        return (point.layer // per_point + 0.5) / slots, y

    def spelled(point: _Point) -> str:
        name, what = names[point.layer], "overflow" if point.value == inf else figure(point.value)
        if 1e3 <= point.value < 1e9:  # as its limit is spelled
            what = f"{point.value:,.0f}"
        if found := chart.overflows.get((point.series, name)):
            what = f"{counted(found[0], 'value')}, up to {figure(found[1])}, would overflow"
        return f"{name}: {what} in {point.series}"

    worst = max(points, key=_badness)
    name = names[worst.layer]
    parts.append(_callout(*place(worst), name if len(name) <= _LABEL_WIDTH else "see below"))
    colours = {name: f"series{number % _COLOURS}" for number, name in enumerate(series)}
    highest = limit[1] if limit else inf
    for point in points:
        x, y = place(point)
        # The first series has larger points, so that it shows behind another that agrees with it.
        kind, radius = colours[point.series], 4 if point.series == points[0].series else 2.5
        if point.value == inf:
            kind, radius = "overflow", 5
        elif point.value > highest:
            kind += " over-limit"
        parts.append(
            f'<circle class="{kind}" cx="{x:.2%}" cy="{y:.1f}" r="{radius}">'
            f"<title>{escaped(spelled(point))}</title></circle>"
        )
    parts += _layer_labels(names[::per_point], axis.bottom + 12)
    keys = [(kind, name) for name, kind in colours.items()]
    keys += [("limit", limit[0])] if limit else []
    grouped = f" Each point is the worst of {per_point:,} layers." if per_point > 1 else ""
    is_ranked = worst.value < inf or any(worst.harm)
    which = "worst" if is_ranked else "first to overflow"
    return (
        _svg(
            chart.title,
            axis.bottom + 20 + 6 * min(max(map(len, map(layer_of, names))), _LABEL_WIDTH),
            parts,
        )
        + _legend(keys + [("overflow", "overflow")] * overflows)
        + note(f"The {which} is {spelled(worst)}.{grouped}")
    )


def _points(chart: LayerChart, per_point: int) -> Iterator[_Point]:
    """Yield the worst of each run of `per_point` layers, in each series."""

    def point(series: str, layer: int) -> _Point:
        value = chart.series[series][layer] or 0
        if isfinite(value):
            return _Point(abs(value), (), layer, series)
        # Failing a count, another series may show what the layer would have reached.
        others = (abs(values[layer] or 0) for values in chart.series.values())
        reached = max(filter(isfinite, others), default=0)
        harm = chart.overflows.get((series, chart.layers[layer]), (0, reached))
        return _Point(inf, harm, layer, series)

    layers = range(len(chart.layers))
    for series, first in product(chart.series, layers[::per_point]):
        worst = max((point(series, at) for at in layers[first : first + per_point]), key=_badness)
        if worst.value:
            yield worst


def _badness(point: _Point) -> tuple[object, ...]:
    return point.value, point.harm, -point.layer


def _callout(x: float, y: float, name: str) -> str:
    anchor = "start" if x < 0.3 else "end" if x > 0.7 else "middle"
    line = f'<line class="worst" x1="{x:.2%}" x2="{x:.2%}" y1="16" y2="{y:.1f}"/>'
    return line + _label(x, 11, name, anchor, "worst")


def _layer_labels(names: Sequence[str], y: float) -> list[str]:
    """Label where each layer starts. The names of its modules would be too long to read."""
    layers, spacing = list(map(layer_of, names)), ceil(len(names) / _MOST_LABELS)
    slots: list[int] = []
    for slot, layer in enumerate(layers):
        if not slots or (slot >= slots[-1] + spacing and layer != layers[slot - 1]):
            slots.append(slot)
    labels = shortened_apart((layers[slot] for slot in slots), _LABEL_WIDTH)
    every = ceil(len(slots) / (_MOST_LABELS // 4))
    return [
        f'<svg class="{"wide" if number % every else ""}" x="{(slot + 0.5) / len(names):.2%}" '
        f'y="{y}"><text text-anchor="end" transform="rotate(-62)">{escaped(label)}</text></svg>'
        for number, (slot, label) in enumerate(zip(slots, labels, strict=True))
    ]


def draw_curve(curve: Curve) -> str:
    series = {curve.name: curve.points} | {name: [point] for name, point in curve.marks.items()}
    points = [(x, y, name) for name, own in series.items() for x, y in own if 0 < y < inf]
    if not points:
        return note("There is nothing to plot: every value is zero.")
    sizes, powers = [x for x, _, _ in points], [log10(y) for _, y, _ in points]
    low, span = min(sizes), max(sizes) - min(sizes) or 1
    axis = _LogAxis(floor(min(powers)), floor(max(powers)) + 1, 10)
    parts, kinds = axis.grid(), {name: f"series{n % _COLOURS}" for n, name in enumerate(series)}
    for x, y, name in points:
        place = f'cx="{(x - low) / span:.2%}" cy="{axis.y(log10(y)):.1f}"'
        parts.append(
            f'<circle class="{kinds[name]}" {place} r="{2.5 if name == curve.name else 5}">'
            f"<title>{escaped(f'{size(x)}: {figure(y)}, {name}')}</title></circle>"
        )
    for at, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        parts.append(_label(at / 4, axis.bottom + 16, size(low + span * at / 4), anchor))
    keys = ((kind, name) for name, kind in kinds.items())
    return _svg(curve.title, axis.bottom + 24, parts) + _legend(keys)


def _svg(title: str, height: float, parts: Iterable[str]) -> str:
    start = f'<svg height="{height}" role="img" aria-label="{escaped(title)}">'
    return f'<div class="chart">{start}{"".join(parts)}</svg></div>'


def _label(x: float, y: float, content: str, anchor: str = "middle", kind: str = "") -> str:
    place = f'x="{x:.2%}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text class="{kind}" {place}>{escaped(content)}</text>'


def _margin_label(y: float, content: str, kind: str = "") -> str:
    return (
        f'<text class="{kind}" x="-6" y="{y + 4:.1f}" text-anchor="end">{escaped(content)}</text>'
    )


def _rule(y: float, kind: str = "") -> str:
    return f'<line class="{kind}" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>'


def _box(kind: str, x: float, y: float, width: float, height: float, title: str) -> str:
    size = f'x="{x:.2%}" y="{y:.1f}" width="{width:.2%}" height="{height:.1f}"'
    return f'<rect class="{kind}" {size}><title>{escaped(title)}</title></rect>'


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span><i class="{kind}"></i>{escaped(name)}</span>' for kind, name in entries)
    return f'<p class="legend">{"".join(keys)}</p>'
