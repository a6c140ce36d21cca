"""Carry out a plan on a flat model.

Each reader asks for a value in the type that it needs, and gets the value itself or the one cast
of it. A cast that was already there is made anew from its own input in the other type, so that no
cast follows a cast, and is dropped once nothing needs it. The model's outputs keep their names.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from fpconv.containers.onnx import weights_in
from fpconv.containers.onnx_model import FORMATS, scopes_in, subgraphs_of
from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.graph.edit import (
    Names,
    cast_node,
    change_type,
    copied,
    defined_in,
    domain_of,
    nodes_in,
    note_on,
    relabel,
    rename_values,
    replace,
    set_note,
    spell_out_cast,
    tensor_type_in,
)
from fpconv.graph.flatten import CALL_NOTE
from fpconv.graph.flow import SHAPE_READERS
from fpconv.graph.store import WeightStore
from fpconv.graph.types import Port, tensor_of
from fpconv.onnx.plan import GraphPlan
from fpconv.onnx.rules.requests import KEPT_NOTE

_ELEMENTS = {tensor_of(element): element for element in TensorProto.DataType.values()}


@dataclass
class Rewritten:
    model: ModelProto
    types: dict[str, str]
    casts_added: int = 0


def rewrite(plan: GraphPlan, store: WeightStore) -> Rewritten:
    flat = plan.flow.typed.model
    if not plan.does_anything:
        return Rewritten(flat, plan.flow.types)
    return _Rewriter(copied(flat), plan, store).run()


class _Rewriter:
    def __init__(self, model: ModelProto, plan: GraphPlan, store: WeightStore) -> None:
        self.model, self.plan, self.flow, self.store = model, plan, plan.flow, store
        self.source, self.target = plan.flow.source, plan.flow.target
        self.graphs = list(scopes_in(model.graph))
        self.nodes = list(nodes_in(model.graph))
        self.names = Names.beside(model)
        self.home = {name: i for i, graph in enumerate(self.graphs) for name in defined_in(graph)}
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.retyped = {name for unit in plan.changed for name in unit.writes}
        self.retyped.update(plan.converted_weights)
        self.types = self.flow.types | {
            name: self.flow.types[name].replace(self.flow.source_type, self.flow.target_type)
            for name in self.retyped
        }
        self.reads_target = {port for unit in plan.changed for port in unit.reads}
        # The model's casts to the target, each with what it casts. They are made again if needed.
        self.folded = {
            unit.node.output[0]: unit.inputs[0]
            for unit in plan.changed
            if unit.op == "Cast" and unit.node
        }
        self.old_cast = {value: self.maker[result] for result, value in self.folded.items()}
        self.casts: dict[tuple[str, int], str] = {}
        self.following: dict[str, list[NodeProto]] = defaultdict(list)  # new nodes, by value
        self.closing: dict[int, list[NodeProto]] = defaultdict(list)  # and at the end of a graph
        self.preceding: dict[str, list[NodeProto]] = defaultdict(list)  # and ahead of a node
        self.exponents = {port: each.exponent for each in plan.prescaled for port in each.ports}
        self.scaled: dict[object, str] = {}
        self.needed: set[str] = set()
        self.added = 0

    def run(self) -> Rewritten:
        self._retype()
        remade = {*self.flow.aliases, *self.flow.cast_from, *self.folded}
        for node in self.nodes:
            if remade.isdisjoint(node.output):
                self._redirect(node)
        bodies = {id(g): (node.name, name) for node in self.nodes for name, g in subgraphs_of(node)}
        for index, graph in enumerate(self.graphs[1:], 1):
            self._return_from(index, *bodies[id(graph)])
        renames = self._return_from_model()
        for index, graph in reversed(list(enumerate(self.graphs))):
            self._rebuild(graph, index, dropped=remade - self.needed)
        if renames:
            rename_values(self.model.graph.node, lambda name: renames.get(name, name))
            for label in self.model.graph.value_info:
                label.name = renames.get(label.name, label.name)
        self._drop_spare_labels()
        types = {renames.get(name, name): type_ for name, type_ in self.types.items()}
        return Rewritten(self.model, types, self.added)

    def _retype(self) -> None:
        weights = weights_in(self.model).values()
        for weight in weights:
            if stand_in := self.plan.stand_ins.get(weight.name):
                weight.fill_with(np.float32(stand_in.after).tobytes())
        self.store.convert([w for w in weights if w.name in self.retyped], self.target)
        notes = {
            unit.name: why
            for unit, why in self.plan.kept.items()
            if unit.node and unit.computes and not unit.barred and why != reasons.WEIGHTS_ONLY
        }
        for node in self.nodes:
            if not self.retyped.isdisjoint(node.output):
                if node.op_type == "SequenceEmpty" and not node.attribute:
                    node.attribute.append(helper.make_attribute("dtype", self.source))
                change_type(node, self.source, self.target)
            self._note(node, notes.get(node.name))
        for graph in self.graphs:
            for label in (*graph.input, *graph.value_info):
                tensor = tensor_type_in(label.type)
                if tensor is not None and label.name in self.retyped:
                    tensor.elem_type = self.target
                elif tensor is not None:  # the label may be stale
                    tensor.elem_type = self._element(label.name) or tensor.elem_type

    def _note(self, node: NodeProto, why: Reason | None) -> None:
        """Note why a node is kept, so that a second conversion leaves it alone."""
        applies = why and self.source == TensorProto.FLOAT
        set_note(node, KEPT_NOTE, f"{FORMATS[self.target]}: {why}" if applies else None)

    def _element(self, name: str) -> int:
        """Give the type of a tensor once the plan is carried out, or 0."""
        return _ELEMENTS.get(self.types.get(name, ""), 0)

    def _name_as(self, name: str, element: int) -> str:
        """Name a value of the source type in one of the two types, and cast it if need be."""
        name = self.flow.origin(name)
        if self.flow.types[name] != self.flow.source_type:
            return name  # a sequence or an optional, on which the plan agrees
        if name in self.flow.cast_from:
            if element == self.source:
                if name not in self.needed:
                    self.needed.add(name)
                    self._redirect(self.maker[name])
                return name
            uncast = self._name_other(self.flow.cast_from[name])
            return uncast if self._element(uncast) == element else self._cast(uncast, element, name)
        return name if self._element(name) == element else self._cast(name, element, name)

    def _name_other(self, name: str) -> str:
        """Name a value that is not of the source type."""
        return self._name_as(self.folded[name], self.target) if name in self.folded else name

    def _cast(self, value: str, element: int, version_of: str) -> str:
        if (version_of, element) not in self.casts:
            old = self.old_cast.get(version_of) if element == self.target else None
            if old is not None:
                result, name = old.output[0], old.name
            else:
                result = self.names.fresh(f"{version_of}_{FORMATS[element].short_name}")
                name = self.names.fresh(f"{result}_cast")
                self.added += 1
            node = cast_node(value, result, element, name)
            if maker := self.maker.get(version_of):
                set_note(node, CALL_NOTE, note_on(maker, CALL_NOTE))
            self.following[version_of].append(node)
            self.home[result], self.types[result] = self.home[version_of], tensor_of(element)
            self.casts[version_of, element] = result
        return self.casts[version_of, element]

    def _read(self, name: str, port: Port) -> str:
        if not self.flow.holds(name):
            return self._name_other(name)
        return self._name_as(name, self.target if port in self.reads_target else self.source)

    def _name_any(self, name: str, only_shape: bool) -> str:
        """Name a value for a reader that takes any type."""
        if not self.flow.holds(name):
            return self._name_other(name)
        name = self.flow.origin(name)
        if name not in self.flow.cast_from:
            return name
        if only_shape:
            return self._name_other(self.flow.cast_from[name])
        return self._name_as(name, TensorProto.FLOAT)

    def _redirect(self, node: NodeProto) -> None:
        op = "" if domain_of(node) else node.op_type
        if op == "CastLike" and (to := self._element(node.output[0])):
            like = node.input[-1]
            if self.flow.holds(like) or like in self.folded:  # and so may change
                spell_out_cast(node, to)
        for position, name in enumerate(node.input):
            if name and position == 0 and op in ("Cast", "CastLike", *SHAPE_READERS):
                node.input[0] = self._name_any(name, only_shape=op in SHAPE_READERS)
            elif name:
                port = Port(node.name, "", position)
                value = self._read(name, port)
                exponent = self.exponents.get(port)
                node.input[position] = self._scale(value, exponent, node) if exponent else value

    def _scale(self, value: str, exponent: int, reader: NodeProto) -> str:
        """Multiply a value by a power of two, ahead of its first reader in that body."""
        call = note_on(reader, CALL_NOTE)
        key = value, exponent, self.home[reader.output[0]], call
        if key not in self.scaled:
            factor, result = (self.names.fresh(f"{value}_{part}") for part in ("factor", "scaled"))
            tensor = helper.make_tensor("", self._element(value), [], [2.0**exponent])
            for node in (
                helper.make_node("Constant", [], [factor], self.names.fresh(factor), value=tensor),
                helper.make_node("Mul", [value, factor], [result], self.names.fresh(result)),
            ):
                set_note(node, CALL_NOTE, call)
                self._note(node, reasons.NORM if self._element(value) == self.source else None)
                self.preceding[reader.name].append(node)
            self.types |= dict.fromkeys([factor, result], self.types[value])
            self.scaled[key] = result
        return self.scaled[key]

    def _add_identity(self, value: str, index: int) -> str:
        result = self.names.fresh(f"{value}_out")
        name = self.names.fresh(f"{result}_identity")
        self.types[result] = self.types.get(value, "")
        node = helper.make_node("Identity", [value], [result], name)
        if self.flow.source_type in self.types[result]:
            self._note(node, reasons.EARLIER)
        self.closing[index].append(node)
        return result

    def _return_from(self, index: int, node: str, body: str) -> None:
        """Redirect a body's outputs. It may return only values of its own, and each once."""
        returned = set()
        for position, label in enumerate(self.graphs[index].output):
            port = Port(node, body, position)
            value = self._read(label.name, port)
            if port in self.reads_target:
                relabel(label.type, self.source, self.target)
            if self.home[value] != index or value in returned:
                value = self._add_identity(value, index)
            returned.add(value)
            label.name = value

    def _return_from_model(self) -> dict[str, str]:
        """Redirect the model's outputs, and give the renames that let them keep their names."""
        graph, renames = self.model.graph, {}
        public = {label.name for label in (*graph.input, *graph.output)}
        made = {*self.maker, *self.casts.values()}
        for position, label in enumerate(graph.output):
            port = Port("", "", position)
            value = self._read(label.name, port)
            made.update(self.casts.values())
            if port in self.reads_target:
                relabel(label.type, self.source, self.target)
            if value == label.name or label.name in renames:
                continue
            if value in public or value in renames or value not in made:
                value = self._add_identity(value, 0)
            other = self.source if port in self.reads_target else self.target
            renames[value] = label.name
            renames[label.name] = self.names.fresh(f"{label.name}_{FORMATS[other].short_name}")
        return renames

    def _rebuild(self, graph: GraphProto, index: int, dropped: set[str]) -> None:
        given = dict.fromkeys(name for name in defined_in(graph) if name not in self.maker)
        nodes = [cast for name in given for cast in self.following.get(name, ())]
        for node in graph.node:
            nodes += self.preceding.get(node.name, ())
            if dropped.isdisjoint(node.output):
                nodes.append(node)
            nodes += [cast for name in node.output for cast in self.following.get(name, ())]
        replace(graph.node, nodes + self.closing[index])

    def _drop_spare_labels(self) -> None:
        for graph in scopes_in(self.model.graph):
            inner = set(defined_in(graph)) - {label.name for label in (*graph.input, *graph.output)}
            replace(graph.value_info, (label for label in graph.value_info if label.name in inner))
