"""Bring a model into the form that the other passes rely on, and back.

- Nodes come after the nodes that they read from.
- Each node and each value has a name that is unique across all scopes. The main graph's values
  keep theirs, and the weights of its subgraphs get those under which they are listed.
- Calls of local functions are replaced by their bodies, since a body has types only at a call.
  Each such node notes its call, so that `restore_functions` can undo this.
"""

import heapq
from collections import ChainMap, Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from fpconv.containers.onnx import Weight, listed_weights, weights_in, weights_of
from fpconv.containers.onnx_model import damaged, scopes_in, subgraphs_of
from fpconv.core.errors import InputError
from fpconv.graph.edit import (
    Names,
    copied,
    defined_in,
    domain_of,
    initializers_of,
    note_on,
    opsets_of,
    read_by,
    rename_values,
    replace,
    set_note,
)
from fpconv.graph.types import signature_of

CALL_NOTE = "fpconv.call"
_NAME_NOTE = "fpconv.name"
MAX_NODES = 1_000_000
MAX_CALL_DEPTH = 64

FunctionKey = tuple[str, str, str]
Scope = ChainMap[str, str]  # names as written, to names in the flat model


@dataclass(eq=False)
class FunctionCall:
    """One call of a local function."""

    node: NodeProto  # as written
    name: str
    function: FunctionProto
    callers: tuple["FunctionCall", ...]
    local_names: dict[str, str] = field(default_factory=dict)  # of values and nodes


@dataclass
class FlatModel:
    model: ModelProto
    calls: list[FunctionCall]
    listed: dict[str, str]  # for each weight that is listed, its name there

    def calls_around(self, node: NodeProto) -> tuple[FunctionCall, ...]:
        """List the calls that a node came from, outermost first."""
        if not self.calls or (note := note_on(node, CALL_NOTE)) is None:
            return ()
        call = self.calls[int(note)]
        return (*call.callers, call)


@dataclass
class _Frame:
    """The body being copied: the main graph, or a function at one call."""

    calls: tuple[FunctionCall, ...] = ()
    note: str | None = None
    attributes: "_Attributes" = field(default_factory=dict)


# Each with the place where it was written, as a graph among them captures values there.
_Attributes = dict[str, tuple[AttributeProto, Scope, _Frame]]


def _key_of(item: Any) -> FunctionKey:
    """Give the key that matches a node with its function."""
    return item.domain, getattr(item, "op_type", item.name), item.overload


def _listed_as(weight: Weight) -> str:
    return note_on(weight.node or weight.tensor, _NAME_NOTE) or ""


def flatten(model: ModelProto, label: str) -> FlatModel:
    return _Flattener(copied(model), label).run()


class _Flattener:
    def __init__(self, model: ModelProto, label: str) -> None:
        self.model, self.label = model, label
        self.calls: list[FunctionCall] = []
        self.values, self.nodes = Names(defined_in(model.graph)), Names()
        self.spare: set[str] = set()  # names set aside for weights
        opsets = opsets_of(model)
        self.functions = {  # a runtime prefers its own kernel to a function of the same name
            _key_of(function): function
            for function in model.functions
            if not signature_of(domain_of(function), function.name, opsets.get(function.domain, 1))
        }

    def run(self) -> FlatModel:
        self._check_size()
        graph = self.model.graph
        idle = [copied(function) for function in self._idle_functions()]
        main = {name: name for name in defined_in(graph)}
        for name, weight in listed_weights(self.model).items():
            if weight.node or not weight.fixed:  # the note follows it through copies and renames
                set_note(weight.node or weight.tensor, _NAME_NOTE, name)
                self.spare |= {self.values.fresh(name)} if name not in main else set()
        self._visit_graph(graph, ChainMap(), _Frame(), main)
        replace(self.model.functions, idle)
        listed = {n: name for n, w in weights_in(self.model).items() if (name := _listed_as(w))}
        for weight in listed_weights(self.model).values():
            set_note(weight.node or weight.tensor, _NAME_NOTE, None)
        return FlatModel(self.model, self.calls, listed)

    def _callees(self, body: Any) -> list[FunctionKey]:
        keys = (_key_of(node) for scope in scopes_in(body) for node in scope.node)
        return [key for key in keys if key in self.functions] if self.functions else []

    def _check_size(self) -> None:
        callees = {key: self._callees(function) for key, function in self.functions.items()}
        size: dict[FunctionKey, int] = {}
        depth: dict[FunctionKey, int] = {}
        try:
            for key in TopologicalSorter(callees).static_order():
                size[key] = len(self.functions[key].node) + sum(size[k] for k in callees[key])
                depth[key] = 1 + max((depth[k] for k in callees[key]), default=0)
        except CycleError as error:
            raise damaged(self.label, "a function calls itself") from error
        total = sum(size[key] for key in self._callees(self.model.graph))
        if total > MAX_NODES or max(depth.values(), default=0) > MAX_CALL_DEPTH:
            raise InputError(
                f"{self.label}: its functions expand to over {MAX_NODES:,} nodes or "
                f"{MAX_CALL_DEPTH} levels; export a smaller model"
            )

    def _idle_functions(self) -> list[FunctionProto]:
        """List the functions that the graph does not call, and all that they call in turn."""

        def reached(keys: list[FunctionKey]) -> set[FunctionKey]:
            found = set(keys)
            while keys:
                if function := self.functions.get(keys.pop()):
                    keys += (new := set(self._callees(function)) - found)
                    found |= new
            return found

        called = reached(self._callees(self.model.graph))
        idle = reached([_key_of(f) for f in self.model.functions if _key_of(f) not in called])
        return [function for function in self.model.functions if _key_of(function) in idle]

    def _fresh(self, names: Names, name: str, frame: _Frame) -> str:
        if not frame.calls:
            return names.fresh(name)
        call = frame.calls[-1]
        unique = names.fresh(f"{call.name}/{name.lstrip('/')}")
        call.local_names[unique] = name
        return unique

    def _check_names(self, node: NodeProto) -> None:
        attributes = [attribute.name for attribute in node.attribute]
        # Protobuf gives bytes for what is not UTF-8.
        if not all(isinstance(n, str) for n in (node.name, node.op_type, node.domain, *attributes)):
            raise damaged(self.label, "a name is not text")
        if len(set(attributes)) < len(attributes):
            raise damaged(self.label, f"a {node.op_type} node has an attribute twice")

    def _define(self, name: str, scope: Scope, frame: _Frame, given: dict[str, str]) -> str:
        if not isinstance(name, str):
            raise damaged(self.label, "a name is not text")
        if name in scope.maps[0]:
            raise damaged(self.label, f"{name} is defined twice")
        scope[name] = given.get(name) or self._fresh(self.values, name, frame)
        return scope[name]

    def _look_up(self, name: str, scope: Scope) -> str:
        if name not in scope:
            raise damaged(self.label, f"{name or 'an unnamed value'} is used but never defined")
        return scope[name]

    def _visit_graph(
        self, graph: GraphProto, outer: Scope, frame: _Frame, given: dict[str, str]
    ) -> None:
        scope = outer.new_child()
        if graph is not self.model.graph and not frame.calls:
            given = {
                w.name: name for w in weights_of(graph) if (name := _listed_as(w)) in self.spare
            }
        defaults = {label.name for label in graph.input}
        for label in graph.input:
            label.name = self._define(label.name, scope, frame, given)
        for tensor in initializers_of(graph):
            name = tensor.name
            tensor.name = (
                scope[name] if name in defaults else self._define(name, scope, frame, given)
            )
        replace(graph.node, self._visit_nodes(graph.node, scope, frame, given))
        for label in graph.output:
            label.name = self._look_up(label.name, scope)
        replace(graph.value_info, (v for v in graph.value_info if v.name in scope.maps[0]))
        for label in graph.value_info:
            label.name = scope[label.name]

    def _visit_nodes(
        self, nodes: Sequence[NodeProto], scope: Scope, frame: _Frame, given: dict[str, str]
    ) -> list[NodeProto]:
        flat = []
        for written in self._sort(nodes):
            node = copied(written)
            self._check_names(node)
            node.name = self._fresh(self.nodes, node.name or node.op_type, frame)
            node.input[:] = [name and self._look_up(name, scope) for name in node.input]
            attributes = self._resolve_attributes(node, scope, frame)
            if function := self.functions.get(_key_of(node)):
                node.output[:] = [n and self._define(n, scope, frame, given) for n in node.output]
                call = FunctionCall(written, node.name, function, frame.calls)
                flat += self._inline(call, node, attributes)
                continue
            for attribute, home, home_frame in attributes.values():
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self._visit_graph(graph, home, home_frame, {})
            if frame.calls:
                replace(node.attribute, (attribute for attribute, _, _ in attributes.values()))
                set_note(node, CALL_NOTE, frame.note)
            node.output[:] = [n and self._define(n, scope, frame, given) for n in node.output]
            flat.append(node)
        return flat

    def _resolve_attributes(self, node: NodeProto, scope: Scope, frame: _Frame) -> _Attributes:
        """Replace each reference to a function's attribute by its value at this call."""
        resolved = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                resolved[attribute.name] = attribute, scope, frame
            elif not frame.calls:
                raise damaged(self.label, f"{node.name} refers to an attribute of no function")
            elif bound := frame.attributes.get(attribute.ref_attr_name):
                value = copied(bound[0])
                value.name = attribute.name
                resolved[attribute.name] = value, bound[1], bound[2]
        return resolved

    def _inline(self, call: FunctionCall, node: NodeProto, bound: _Attributes) -> list[NodeProto]:
        function = call.function
        if len(node.input) > len(function.input) or len(node.output) > len(function.output):
            raise damaged(self.label, f"{call.name} does not fit the function that it calls")
        frame = _Frame((*call.callers, call), str(len(self.calls)))
        self.calls.append(call)
        frame.attributes = {
            a.name: (a, ChainMap(), frame) for a in function.attribute_proto
        } | bound
        imported = opsets_of(self.model)
        self.model.opset_import.extend(
            opset for opset in function.opset_import if domain_of(opset) not in imported
        )
        actual = [*node.input, *[""] * len(function.input)]
        scope = ChainMap(dict(zip(function.input, actual, strict=False)))
        results = [pair for pair in zip(function.output, node.output, strict=False) if pair[1]]
        call.local_names |= {name: formal for formal, name in (*scope.items(), *results)}
        nodes = self._visit_nodes(function.node, scope, frame, given=dict(results))
        for formal, name in results:
            if (value := self._look_up(formal, scope)) != name:  # an input, or returned twice
                identity = self._fresh(self.nodes, "Identity", frame)
                nodes.append(helper.make_node("Identity", [value], [name], identity))
                set_note(nodes[-1], CALL_NOTE, frame.note)
        return nodes

    def _sort(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        """Sort nodes topologically, and move none that need not be moved."""
        maker = {name: index for index, node in enumerate(nodes) for name in node.output}
        sorter = TopologicalSorter(
            {i: {maker[n] for n in read_by(node) if n in maker} for i, node in enumerate(nodes)}
        )
        try:
            sorter.prepare()
        except CycleError as error:
            raise damaged(self.label, "its graph has a cycle") from error
        ready: list[int] = []
        ordered = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            sorter.done(first := heapq.heappop(ready))
            ordered.append(nodes[first])
        return ordered


def restore_functions(flat: FlatModel) -> ModelProto:
    """Make functions again of the calls that `flatten` spelled out.

    A function has one body, but its calls may differ in precision. Each call gets a body of its
    own, with its attributes filled in, and calls whose bodies come out the same share one function.
    The first keeps the name.
    """
    return _Outliner(flat).run() if flat.calls else flat.model


def _count_reads(nodes: Iterable[NodeProto]) -> Counter[str]:
    return Counter(name for node in nodes for name in read_by(node))


class _Outliner:
    def __init__(self, flat: FlatModel) -> None:
        self.flat, self.model = flat, copied(flat.model)
        self.names = Names(function.name for function in self.model.functions)
        self.made: dict[bytes, str] = {}

    def run(self) -> ModelProto:
        self._visit_graph(self.model.graph, depth=0)
        return self.model

    def _visit_graph(self, graph: GraphProto, depth: int) -> None:
        uses = _count_reads(graph.node) + Counter(label.name for label in graph.output)
        replace(graph.node, self._fold(list(graph.node), depth, uses))
        visible = set(defined_in(graph))
        replace(graph.value_info, (label for label in graph.value_info if label.name in visible))

    def _fold(self, nodes: list[NodeProto], depth: int, uses: Counter[str]) -> list[NodeProto]:
        """Fold the nodes of a body that is `depth` calls deep: each deeper run becomes a call."""
        folded = []
        for calls, run in groupby(nodes, lambda node: self.flat.calls_around(node)[depth:][:1]):
            if calls:
                folded.append(self._make_call(calls[0], list(run), depth, uses))
                continue
            for node in run:
                set_note(node, CALL_NOTE, None)
                for _, graph in subgraphs_of(node):
                    self._visit_graph(graph, depth)
                folded.append(node)
        return folded

    def _make_call(
        self, call: FunctionCall, nodes: list[NodeProto], depth: int, uses: Counter[str]
    ) -> NodeProto:
        inside = _count_reads(nodes)
        defined = dict.fromkeys(name for node in nodes for name in node.output if name)
        inputs = [name for name in inside if name not in defined]
        outputs = [name for name in defined if uses[name] > inside[name]]
        body = self._fold(nodes, depth + 1, uses)
        outputs = outputs or [name for name in body[-1].output if name]

        function = FunctionProto(
            domain=call.function.domain,
            name=call.function.name,
            overload=call.function.overload or None,
            doc_string=call.function.doc_string or None,
            metadata_props=call.function.metadata_props,
            input=inputs,
            output=outputs,
            node=body,
        )
        domains = {domain_of(node) for scope in scopes_in(function) for node in scope.node}
        function.opset_import.extend(
            opset for opset in self.model.opset_import if domain_of(opset) in domains
        )

        caller = copied(call.node)
        caller.name, caller.op_type = call.name, self._register(function, call)
        caller.input[:], caller.output[:] = inputs, outputs
        caller.ClearField("attribute")
        return caller

    def _register(self, function: FunctionProto, call: FunctionCall) -> str:
        shape = _rename(function, {}).SerializeToString()  # alike for bodies that are alike
        if shape not in self.made:
            self.made[shape] = function.name = self.names.fresh(function.name)
            self.model.functions.append(_rename(function, call.local_names))
        return self.made[shape]


def _rename(function: FunctionProto, wishes: dict[str, str]) -> FunctionProto:
    """Copy a function, with the names wished for, or else numbered ones."""
    named = copied(function)
    values, nodes = Names(), Names()
    local = cache(lambda name: values.fresh(wishes.get(name, "value")))
    for names in (named.input, named.output):
        names[:] = list(map(local, names))
    rename_values(named.node, local)
    for node in (node for scope in scopes_in(named) for node in scope.node):
        node.name = nodes.fresh(wishes.get(node.name, node.op_type))
    return named
