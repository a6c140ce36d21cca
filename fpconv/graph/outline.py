"""Make functions again of the calls that `flatten` spelled out.

A function has one body, but its calls may differ in precision. Each call gets a body of its own,
with its attributes filled in, and calls whose bodies come out the same share one function. The
first keeps the name.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import groupby

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from fpconv.containers.onnx_model import scopes_in, subgraphs_of
from fpconv.graph.edit import (
    Names,
    copied,
    defined_in,
    domain_of,
    read_by,
    rename_values,
    replace,
    set_note,
)
from fpconv.graph.flatten import CALL_NOTE, Call, Flat


def outline(flat: Flat) -> ModelProto:
    return _Outliner(flat).run() if flat.calls else flat.model


def _uses(nodes: Iterable[NodeProto]) -> Counter[str]:
    return Counter(name for node in nodes for name in read_by(node))


class _Outliner:
    def __init__(self, flat: Flat) -> None:
        self.flat, self.model = flat, copied(flat.model)
        self.names = Names(function.name for function in self.model.functions)
        self.made: dict[bytes, str] = {}

    def run(self) -> ModelProto:
        self._graph(self.model.graph, depth=0)
        return self.model

    def _graph(self, graph: GraphProto, depth: int) -> None:
        uses = _uses(graph.node) + Counter(label.name for label in graph.output)
        replace(graph.node, self._folded(list(graph.node), depth, uses))
        visible = set(defined_in(graph))
        replace(graph.value_info, (label for label in graph.value_info if label.name in visible))

    def _folded(self, nodes: list[NodeProto], depth: int, uses: Counter[str]) -> list[NodeProto]:
        """The nodes of a body that is `depth` calls deep, with each deeper run as one call."""
        folded = []
        for calls, run in groupby(nodes, lambda node: self.flat.calls_around(node)[depth:][:1]):
            if calls:
                folded.append(self._call(calls[0], list(run), depth, uses))
                continue
            for node in run:
                set_note(node, CALL_NOTE, None)
                for _, graph in subgraphs_of(node):
                    self._graph(graph, depth)
                folded.append(node)
        return folded

    def _call(
        self, call: Call, nodes: list[NodeProto], depth: int, uses: Counter[str]
    ) -> NodeProto:
        inside = _uses(nodes)
        defined = dict.fromkeys(name for node in nodes for name in node.output if name)
        inputs = [name for name in inside if name not in defined]
        outputs = [name for name in defined if uses[name] > inside[name]]
        body = self._folded(nodes, depth + 1, uses)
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
        caller.name, caller.op_type = call.name, self._registered(function, call)
        caller.input[:], caller.output[:] = inputs, outputs
        caller.ClearField("attribute")
        return caller

    def _registered(self, function: FunctionProto, call: Call) -> str:
        shape = _with_names(function, {}).SerializeToString()  # alike for bodies that are alike
        if shape not in self.made:
            self.made[shape] = function.name = self.names.fresh(function.name)
            self.model.functions.append(_with_names(function, call.local_names))
        return self.made[shape]


def _with_names(function: FunctionProto, wishes: dict[str, str]) -> FunctionProto:
    """A copy whose values and nodes have the names wished for, or else numbered ones."""
    named = copied(function)
    values, nodes = Names(), Names()
    local = cache(lambda name: values.fresh(wishes.get(name, "value")))
    for names in (named.input, named.output):
        names[:] = list(map(local, names))
    rename_values(named.node, local)
    for node in (node for scope in scopes_in(named) for node in scope.node):
        node.name = nodes.fresh(wishes.get(node.name, node.op_type))
    return named
