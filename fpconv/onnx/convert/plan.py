"""Deciding which units change type, and how each weight is stored.

Storage is apart from computation. A weight is narrowed unless it is out of range, is asked for as
it is, or is read where exactness matters. A kept node then reads it through a cast.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx import TensorProto

from fpconv.containers.onnx_model import FORMATS
from fpconv.containers.onnx_weights import Weight
from fpconv.onnx import reasons
from fpconv.onnx.convert.rules import Findings, borders, counting, extremes, measured, norms
from fpconv.onnx.convert.rules.requests import Requests
from fpconv.onnx.graph.flow import INPUT, OUTPUT, Flow, Unit
from fpconv.onnx.graph.store import Extent, Store
from fpconv.onnx.options import OnnxOptions
from fpconv.pipeline.options import CastOptions

_MEASURABLE = (
    *FORMATS,
    TensorProto.INT32,
    TensorProto.INT64,
    TensorProto.UINT32,
    TensorProto.UINT64,
)


@dataclass
class Plan:
    flow: Flow
    kept: dict[Unit, str]  # with the reason; all other units change
    weights: dict[str, str | None]  # the reason to keep each, or None

    @cached_property
    def changed(self) -> list[Unit]:
        return [unit for unit in self.flow.units if unit not in self.kept]

    @cached_property
    def converted_weights(self) -> list[str]:
        return [name for name, why in self.weights.items() if why is None]

    @property
    def does_anything(self) -> bool:
        casts_vanish = self.flow.target == TensorProto.FLOAT and bool(self.changed)
        return (
            casts_vanish
            or bool(self.converted_weights)
            or any(s.op != "Cast" for s in self.changed)
        )


class GraphPlanner:
    def __init__(
        self,
        flow: Flow,
        weights: dict[str, Weight],
        store: Store,
        requests: Requests,
        options: CastOptions,
        onnx: OnnxOptions,
    ) -> None:
        self.flow, self.weights = flow, weights
        self._store, self._requests, self._options, self._onnx = store, requests, options, onnx
        self._narrows = flow.source == TensorProto.FLOAT
        self._limits = extremes.Limits.of(FORMATS[flow.target], options.rounding.flush_subnormals)
        self._own = [w for w in weights.values() if w.tensor.data_type == flow.source]
        self._sizeable = {weight.name for weight in self._own if not weight.is_small}
        self._data = counting.data_values(flow, weights)
        self._extreme = self._out_of_range() if self._narrows else {}
        self._lossy = self._with_events()
        self._settled = self._settle(peaks=None)

    def calibrate(self, peaks: Mapping[str, float]) -> None:
        """Go by the measured sizes of activations from now on."""
        self._settled = self._settle(peaks)

    def plan(self, also: Mapping[Unit, str] | None = None) -> Plan:
        kept = dict(self._settled)
        self._keep(kept, (([unit], why) for unit, why in (also or {}).items()))
        count = -1
        while count != len(kept):
            count = len(kept)
            self._keep(kept, borders.find_containers(self.flow, kept))
            if self._narrows:
                self._keep(kept, borders.find_hops(self.flow, kept, self._data))
            self._keep(kept, self._tied_to_inputs(kept))
        return Plan(
            self.flow, kept, {w.name: self._why_keep(w, kept) for w in self._own if not w.is_fill}
        )

    def _settle(self, peaks: Mapping[str, float] | None) -> dict[Unit, str]:
        flow = self.flow
        kept = {unit: unit.barred for unit in flow.units if unit.barred}
        if not self._onnx.convert_io:
            kept |= {unit: reasons.PUBLIC for unit in flow.units if unit.op in (INPUT, OUTPUT)}
        self._keep(kept, self._static_findings(is_measured=peaks is not None))
        self._keep(kept, measured.find(flow, peaks or {}, self._limits, set(kept)))
        return kept

    def _static_findings(self, is_measured: bool) -> Findings:
        flow = self.flow
        yield from self._requests.find(flow)
        for name, why in self._lossy.items():
            yield flow.around([name]), why
        if not self._narrows:
            return
        if self._onnx.weights_only:
            yield (unit for unit in flow.units if unit.computes), reasons.WEIGHTS_ONLY
        if not self._options.narrow_fragile:
            yield from norms.find(flow, self._data.__contains__)
        yield from extremes.find(flow, self._extreme, self._limits, is_measured)
        yield from counting.find(flow, self.weights, self._data)

    def _out_of_range(self) -> dict[str, Extent]:
        cast = {self.weights[name] for name in self.flow.cast_from.values() if name in self.weights}
        weights = self._own + [w for w in cast if w.tensor.data_type in _MEASURABLE]
        extents = dict(zip(weights, self._store.extents(weights), strict=True))
        return extremes.out_of_range(self.flow, extents, self._limits)

    def _with_events(self) -> dict[str, str]:
        if not self._options.keep_on:
            return {}
        found = {}
        every = self._store.stats([self._store.payload(w, self.flow.target) for w in self._own])
        for weight, stats in zip(self._own, every, strict=True):
            if reason := self._options.keeps(stats):
                found[weight.name] = reason
        return found

    def _tied_to_inputs(self, kept: dict[Unit, str]) -> Findings:
        """An input has the type of its default, and of the output of the same name."""
        for unit in self.flow.units:
            if unit.op == INPUT:
                same = [
                    s
                    for s in self.flow.readers.get(unit.name, ())
                    if s.op == OUTPUT and s.name == unit.name
                ]
                why = next((kept[s] for s in (unit, *same) if s in kept), None)
                if why is None and unit.name in self.weights:
                    why = self._why_keep(self.weights[unit.name], kept)
                if why:
                    yield [unit, *same], why

    def _why_keep(self, weight: Weight, kept: dict[Unit, str]) -> str | None:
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
            if why and (why in reasons.EXACT or not self._narrows):
                return why
            if not unit.barred and name in unit.fixed_reads.values():
                return reasons.PARAMETER
            if why and weight.is_small:
                return reasons.SMALL
        return None

    def _keep(self, kept: dict[Unit, str], findings: Findings) -> None:
        """The first reason stands, unless a later one protects the unit's weights as well."""
        for units, why in findings:
            for unit in units:
                if unit.op == "Cast" and not unit.barred:
                    continue  # the model's own cast to the target
                if unit not in kept or (
                    why in reasons.EXACT
                    and kept[unit] not in reasons.EXACT
                    and not self._sizeable.isdisjoint(unit.inputs)
                ):
                    kept[unit] = why
