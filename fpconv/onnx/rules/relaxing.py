"""Precautions that measurement shows to be needless. Each would cost a float32 island.

- A norm is the same for any scale of its input, so a power of two can give its squares the
  headroom that they lack. Its epsilon shrinks alike, but no further than still guards. If one
  norm has huge inputs, other inputs may make any do so, and all are kept.
- A mask becomes a power of two that is far below any score, even one with its headroom, yet small
  enough for all the masks that are added together. It then masks just as well.
- A large constant needs no headroom of its own, as what is made of it is measured. Tiny
  values in a bias do not matter beside what they are added to.
- A product that only picks rows, by ones and zeros, does not grow with their number.
- A count need not be exact if it only switches a mask, or if only its root is taken.
"""

from collections.abc import Collection, Mapping
from math import ceil, inf, log2
from typing import NamedTuple

from fpconv.containers.onnx import Weight
from fpconv.graph.flow import INPUT, LINK, Flow, Unit, outputs_of
from fpconv.graph.store import Extent
from fpconv.graph.types import Port
from fpconv.onnx.rules.norms import scale_of
from fpconv.onnx.rules.operators import ATTENTION, HEAVY, MOVING, SENSITIVE_TO_ZERO, is_moving
from fpconv.onnx.rules.ranges import HEADROOM, Limits, carries_mask, is_mask
from fpconv.onnx.summary import StandIn
from fpconv.shifts.tensors import KEY

_LEAST_MASK = 4096.0
_MOST_HALVINGS = 5  # of a norm's input; more would leave its small squares no digits
_LEAST_BESIDE_BIAS = 2.0**-6
_SUMS = ("Add", "Sum")
_LEAST_EPSILON = 2.0**-23


class Prescale(NamedTuple):
    """A norm's input is multiplied by a power of two at the places where the norm reads it."""

    ports: list[Port]
    exponent: int


class Relaxation:
    """The precautions to drop, and what replaces them. `untouchable` values stay as they are."""

    def __init__(
        self,
        flow: Flow,
        extents: Mapping[Weight, Extent],
        peaks: Mapping[str, float],
        limits: Limits,
        untouchable: set[str],
    ) -> None:
        self._flow, self._limits = flow, limits
        self._sizes = {**peaks, **{weight.name: extent.peak for weight, extent in extents.items()}}
        self._scalars = {
            weight.name: extent.lowest or extent.highest
            for weight, extent in extents.items()
            if weight.count == 1 and not weight.sparse
        }
        self._untouchable = untouchable | {unit.name for unit in flow.units if unit.op == INPUT}
        self.peaks = dict(peaks)  # as they will be
        self.norms: list[list[Unit]] = []  # that are still kept
        self.freed: set[str] = set()  # constants that no longer count as out of range
        self.small: set[str] = set()  # counts that need not be exact, and sums that do not grow
        self.stand_ins: dict[str, StandIn] = {}
        self.prescaled: list[Prescale] = []

    def relax(
        self, extreme: Mapping[str, Extent], norms: list[list[Unit]], unit_lengths: Collection[str]
    ) -> None:
        flow, limits = self._flow, self._limits
        masks = {name: e for name, e in extreme.items() if is_mask(flow, name, e, limits)}
        self._soften(masks)
        is_rescaled = any(entry.key == KEY for entry in flow.typed.model.metadata_props)
        if is_rescaled or not self._free_norms(norms, extreme):
            self.norms = norms
        for name, extent in extreme.items():
            fits = limits.large < extent.peak <= HEADROOM * limits.large
            if fits and extent.least >= limits.tiny and name not in masks and self._is_used(name):
                self.freed.add(name)
            if extent.peak <= limits.large and name not in self._scalars and self._is_bias(name):
                self.freed.add(name)
        # Over a length of 1, a sum of rows looks like a pick of one.
        shows_growth = all("batch" in length.lower() for length in unit_lengths)
        for unit in flow.units if shows_growth else ():
            if unit.op == "MatMul" and 1 in (sizes := list(map(self._size, unit.inputs))):
                self.small |= {name for name in unit.outputs if self._size(name) <= max(sizes)}
        for name in flow.cast_from:
            readers = flow.readers.get(name, ())
            if all(unit.op == "Sqrt" for unit in readers) and self._size(name) <= limits.large:
                self.small.add(name)

    def _size(self, name: str) -> float:
        return self._sizes.get(name, inf)

    def _is_used(self, name: str) -> bool:
        """Whether a constant's size showed on the samples. A Where may never have picked it."""
        readers = self._flow.readers.get(name, ())
        return name not in self.peaks and all(unit.op not in MOVING for unit in readers)

    def _is_bias(self, name: str) -> bool:
        """Whether a constant is only added, to far larger values, and guards nothing."""
        flow = self._flow
        uses = [u for u in flow.after([name], is_moving) if not is_moving(u)]
        sums = outputs_of(uses)
        return (
            all(u.op == "Add" or (u.op in HEAVY and u.operand(2) == name) for u in uses)
            and all(_LEAST_BESIDE_BIAS <= self._size(value) < inf for value in sums)
            and all(unit.op not in SENSITIVE_TO_ZERO for unit in flow.after(sums, is_moving))
        )

    def _soften(self, masks: Mapping[str, Extent]) -> None:
        flow = self._flow
        reached = flow.after(masks, carries_mask)
        inner = sorted(filter(carries_mask, reached), key=flow.position.__getitem__)
        counts = dict.fromkeys(masks, 1)  # how many masks may have been added up in a value
        for unit in inner:
            each = [counts.get(name, 0) for name in unit.inputs]
            counts |= dict.fromkeys(unit.outputs, sum(each) if unit.op in _SUMS else max(each))
        masked, scores = counts.keys(), [0.0]

        def is_plain(unit: Unit) -> bool:
            others = [self._size(name) for name in unit.inputs if name not in masked]
            if unit.op == "Mul":
                return len(others) == 1 and others[0] <= 1
            if unit.op in ATTENTION:
                return masked & unit.inputs == {unit.operand(ATTENTION[unit.op])}
            scores.extend(others)
            is_loop = unit.op == LINK and unit.node is not None and unit.node.op_type != "If"
            return unit.op in (*MOVING, *_SUMS, "Max", "Softmax") and not is_loop

        are_free = masks.keys() <= self._scalars.keys() and self._untouchable.isdisjoint(masked)
        if not (masks and are_free and all(map(is_plain, reached)) and max(scores) < inf):
            return
        size = 2.0 ** ceil(log2(max(_LEAST_MASK, 2 * HEADROOM * max(scores))))
        if size * (max(counts.values()) + 0.5) > HEADROOM * self._limits.large:
            return
        self.stand_ins |= {n: StandIn(n, "mask", e.lowest, -size) for n, e in masks.items()}
        self.freed |= masks.keys()
        self.peaks |= dict.fromkeys(masked & self.peaks.keys(), _LEAST_MASK)  # they do not grow

        def is_switch(unit: Unit) -> bool:
            return all(self._size(name) <= 1 for name in unit.outputs)

        factors = [n for unit in inner if unit.op == "Mul" for n in unit.inputs if n not in masked]
        switches = filter(is_switch, flow.before(factors, is_switch))
        self.small |= {name for unit in switches for name in unit.outputs}

    def _free_norms(self, norms: list[list[Unit]], extreme: Mapping[str, Extent]) -> bool:
        flow, limits = self._flow, self._limits
        if not limits.is_narrow:
            return True
        scales = [scale for norm in norms if (scale := scale_of(flow, norm, self._scalars))]
        inside = {unit for norm in norms for unit in norm}
        epsilons = {name: degree for scale in scales for name, degree in scale.epsilons.items()}
        if len(scales) < len(norms) or not (
            self._untouchable.isdisjoint([*epsilons, *outputs_of(inside)])
            and all(inside.issuperset(flow.readers[name]) for name in epsilons)
            and all(n in epsilons for unit in inside for n in unit.inputs if n in extreme)
            and all(limits.faint <= self._size(n) < inf for s in scales for n in s.degrees)
        ):
            return False

        halvings: dict[object, int] = {}  # norms that share an epsilon are scaled alike
        keys = [next(iter(scale.epsilons), index) for index, scale in enumerate(scales)]
        for key, scale in zip(keys, scales, strict=True):
            needs = (
                log2(self._size(name) / (HEADROOM * limits.large)) / degree + log2(HEADROOM)
                for name, degree in scale.degrees.items()
                if degree > 0
            )
            halvings[key] = max(halvings.get(key, 0), ceil(max(needs, default=0)))
        if max(halvings.values(), default=0) > _MOST_HALVINGS:
            return False

        for key, scale in zip(keys, scales, strict=True):
            if halvings[key]:
                self.prescaled.append(Prescale(scale.ports, -halvings[key]))
            for name in scale.degrees.keys() - {scale.source}:
                self.peaks[name] = self._size(name) * 2 ** (-halvings[key] * scale.degrees[name])
        for name, degree in epsilons.items():
            # Without a root, the reciprocal of a subnormal would overflow.
            least = _LEAST_EPSILON if degree == 2 and limits.tiny < limits.faint else limits.faint
            before = self._scalars[name]
            if (after := max(before * 2 ** (-halvings[name] * degree), least)) != before:
                self.stand_ins[name] = StandIn(name, "epsilon", before, after)
        self.freed |= epsilons.keys()
        return True
