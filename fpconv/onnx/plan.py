"""Deciding which units change type, and how each weight is stored.

Storage is apart from computation. A weight is narrowed unless it is out of range, is asked for as
it is, or is read where exactness matters. A kept node then reads it through a cast.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

from onnx import TensorProto

from fpconv.containers.onnx import Weight
from fpconv.containers.onnx_model import FORMATS
from fpconv.core.gates import keep_reason
from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.graph.flow import INPUT, OUTPUT, Findings, Flow, Kept, Measurement, Unit
from fpconv.graph.store import Extent, WeightStore
from fpconv.onnx.rules import borders, counting, norms, ranges, relaxing, sums
from fpconv.onnx.rules.relaxing import Prescale
from fpconv.onnx.rules.requests import Requests
from fpconv.onnx.summary import StandIn
from fpconv.options import Options

_INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)


@dataclass(eq=False)
class GraphPlan:
    """What one conversion does to a flow."""

    flow: Flow
    kept: Kept  # with the reason; all other units change
    weights: dict[str, Reason | None]  # the reason to keep each, or None
    stand_ins: dict[str, StandIn]  # for constants, by name
    prescaled: list[Prescale]

    @cached_property
    def changed(self) -> list[Unit]:
        return [unit for unit in self.flow.units if unit not in self.kept]

    @cached_property
    def converted_weights(self) -> list[str]:
        return [name for name, why in self.weights.items() if why is None]

    def is_like(self, other: "GraphPlan") -> bool:
        own = self.kept, self.weights, self.stand_ins
        return own == (other.kept, other.weights, other.stand_ins)

    @property
    def does_anything(self) -> bool:
        casts_vanish = self.flow.target == TensorProto.FLOAT and bool(self.changed)
        computes = any(unit.op != "Cast" for unit in self.changed)
        return casts_vanish or computes or bool(self.converted_weights)


class GraphPlanner:
    """Applies the rules to a flow, and makes plans."""

    def __init__(
        self,
        flow: Flow,
        weights: dict[str, Weight],
        store: WeightStore,
        requests: Requests,
        options: Options,
    ) -> None:
        self.flow, self.weights = flow, weights
        self._store, self._requests, self._options = store, requests, options
        self._narrows = flow.source == TensorProto.FLOAT
        self._limits = ranges.Limits.of(FORMATS[flow.target], options.rounding.flush_subnormals)
        self._own = [w for w in weights.values() if w.tensor.data_type == flow.source]
        self._sizeable = {weight.name for weight in self._own if not weight.is_small}
        self.data = counting.find_data(flow, weights)
        self.extents = self._scan_weights() if self._narrows else {}
        self._extreme = ranges.find_out_of_range(flow, self.extents, self._limits)
        # --rescale implies --all for a checkpoint's weights, but a graph's squares still overflow.
        by_rule = self._narrows and (options.rescale or not options.all)
        self._norms = list(norms.find(flow, self.data.__contains__)) if by_rule else []
        self._lossy = self._find_lossy()
        self._measured: Measurement | None = None
        self._small: set[str] = set()
        self._stand_ins: dict[str, StandIn] = {}
        self._prescaled: list[Prescale] = []

    def calibrate(self, measured: Measurement) -> "GraphPlanner":
        """Make a planner that also goes by the measured sizes of activations."""
        other = copy(self)
        other.__dict__.pop("_settled", None)
        other._measured = measured
        return other

    @property
    def has_choices(self) -> bool:
        """Whether a run could let any node change type."""
        free = (unit for unit in self.flow.units if unit.computes and not unit.barred)
        return any(unit.name not in self._requests.nodes for unit in free)

    def relax(self) -> "GraphPlanner":
        """Make a planner without the precautions that the measurements show to be needless."""
        if self._measured is None:
            return self
        asked = [unit for units, _ in self._requests.find(self.flow) for unit in units]
        untouchable = {name for unit in asked for name in unit.inputs + unit.outputs}
        untouchable |= {w.name for w in self._own if w.node and w.node.name in self._requests.nodes}
        untouchable |= self._lossy.keys()
        found = relaxing.Relaxation(
            self.flow, self.extents, self._measured.peaks, self._limits, untouchable
        )
        found.relax(self._extreme, self._norms, self._measured.unit_lengths)
        other = self.calibrate(self._measured._replace(peaks=found.peaks))
        other._extreme = {n: extent for n, extent in self._extreme.items() if n not in found.freed}
        other._norms, other._small = found.norms, found.small
        other._stand_ins, other._prescaled = found.stand_ins, found.prescaled
        return other

    def plan(self, also: Kept | None = None) -> GraphPlan:
        """Make a plan that keeps what the rules find, and the units in `also`."""
        kept = dict(self._settled)
        self._keep(kept, (([unit], why) for unit, why in (also or {}).items()))
        count = -1
        while count != len(kept):
            count = len(kept)
            self._keep(kept, borders.find_containers(self.flow, kept))
            if self._narrows:
                self._keep(kept, borders.find_hops(self.flow, kept, self.data))
            self._keep(kept, self._find_tied_to_inputs(kept))
        weights = {w.name: self._why_keep(w, kept) for w in self._own if not w.is_fill}
        return GraphPlan(self.flow, kept, weights, self._stand_ins, self._prescaled)

    @cached_property
    def _settled(self) -> Kept:
        flow, converted = self.flow, self._requests.converted_io
        kept = {unit: unit.barred for unit in flow.units if unit.barred}
        public = (unit for unit in flow.units if unit.op in (INPUT, OUTPUT))
        kept |= {unit: reasons.PUBLIC for unit in public if unit.name not in converted}
        self._keep(kept, self._find_by_rule())
        if self._measured:
            self._keep(
                kept, ranges.find_activations(flow, self._measured.peaks, self._limits, set(kept))
            )
            if self._limits.is_narrow:
                self._keep(kept, ranges.find_unmeasured(flow, self._measured.branches))
                self._keep(kept, ranges.find_blank(flow, self._measured.peaks, self.data))
        return kept

    def _find_by_rule(self) -> Findings:
        flow = self.flow
        yield from self._requests.find(flow)
        for name, why in self._lossy.items():
            yield flow.around([name]), why
        if not self._narrows:
            return
        if self._options.weights_only:
            yield (unit for unit in flow.units if unit.computes), reasons.WEIGHTS_ONLY
        yield from ((units, reasons.NORM) for units in self._norms)
        yield from ranges.find_constants(
            flow, self._extreme, self._limits, self._measured is not None
        )
        yield from counting.find(flow, self.weights, self.data, self._small)
        yield from sums.find(flow, self.weights, self.data, self._store, self._limits, self._small)
        yield from borders.find_fusions(flow, self.weights)
        yield from borders.find_scatters(flow)

    def _scan_weights(self) -> dict[Weight, Extent]:
        cast = {self.weights[name] for name in self.flow.cast_from.values() if name in self.weights}
        weights = self._own + [w for w in cast if w.tensor.data_type in (*FORMATS, *_INTEGERS)]
        return dict(zip(weights, self._store.extents(weights), strict=True))

    def _find_lossy(self) -> dict[str, Reason]:
        if not self._options.keep_on:
            return {}
        every = self._store.stats([self._store.payload(w, self.flow.target) for w in self._own])
        whys = (keep_reason(self._options.keep_on, stats) for stats in every)
        return {weight.name: why for weight, why in zip(self._own, whys, strict=True) if why}

    def _find_tied_to_inputs(self, kept: Kept) -> Findings:
        """Give an input the type of its default, and of the output of the same name."""
        for unit in self.flow.units:
            if unit.op == INPUT:
                readers = self.flow.readers.get(unit.name, ())
                same = [each for each in readers if each.op == OUTPUT and each.name == unit.name]
                why = next((kept[each] for each in (unit, *same) if each in kept), None)
                if why is None and unit.name in self.weights:
                    why = self._why_keep(self.weights[unit.name], kept)
                if why:
                    yield [unit, *same], why

    def _why_keep(self, weight: Weight, kept: Kept) -> Reason | None:
        flow, name = self.flow, weight.name
        asked = self._requests.tensors.get(name) or self._lossy.get(name)
        if weight.node is not None:
            asked = asked or self._requests.nodes.get(weight.node.name)
        if asked and (self._narrows or asked != reasons.RULE):
            return asked
        if not flow.can_cast:
            return flow.no_schema
        if name in self._extreme:
            return reasons.EXTREME
        if (public := flow.writer.get(name)) in kept:
            return reasons.DEFAULT if kept[public] == reasons.PUBLIC else kept[public]
        for unit in flow.readers.get(name, ()):
            why = kept.get(unit)
            if why and (reasons.is_exact(why) or not self._narrows):
                return why
            if not unit.barred and name in unit.fixed_reads.values():
                return reasons.PARAMETER
            if why and weight.is_small:
                return reasons.SMALL
        return None

    def _keep(self, kept: Kept, findings: Findings) -> None:
        """Add findings. The first reason stands, unless a later one protects the weights too."""
        for units, why in findings:
            for unit in units:
                if unit.op == "Cast" and not unit.barred:
                    continue  # the model's own cast to the target
                if unit not in kept or (
                    reasons.is_exact(why)
                    and not reasons.is_exact(kept[unit])
                    and not self._sizeable.isdisjoint(unit.inputs)
                ):
                    kept[unit] = why
