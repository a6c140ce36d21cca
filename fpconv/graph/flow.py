"""The flow of one float type through a model, as units that can each change type or not.

A unit is a node, a link of a control-flow node, or an input or output of the model. Its schema
says which values change with it. Casts that are already there are no units to decide on: the
rewrite keeps, drops or redirects them to suit their readers.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from fpconv.containers.onnx_model import FORMATS, can_cast, subgraphs_of
from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.graph.edit import TYPE_ATTRIBUTES, domain_of, nodes_in, operator_of
from fpconv.graph.types import Port, Signature, TypedModel, is_control_flow, links_of, tensor_of

INPUT, OUTPUT, LINK = "<input>", "<output>", "<link>"
SHAPE_READERS = ("Shape", "Size")

# The schema would let these change type, but they are positions rather than data.
_POSITIONS = {("Resize", "roi"), ("OneHot", "depth")}
_RUNTIME_DOMAINS = ("", "com.microsoft")  # where onnxruntime's own schemas are followed
_MAKERS = ("ConstantOfShape", "Optional")  # whose output's type is that of an attribute


@dataclass(eq=False)
class Unit:
    """A part of a graph that changes type as a whole, with the values that it reads and writes."""

    name: str
    op: str
    node: NodeProto | None = None
    reads: dict[Port, str] = field(default_factory=dict)  # these change type with the unit,
    writes: list[str] = field(default_factory=list)
    fixed_reads: dict[Port, str] = field(default_factory=dict)  # and these never do
    fixed_writes: list[str] = field(default_factory=list)
    barred: Reason | None = None  # why it cannot change type

    @property
    def inputs(self) -> list[str]:
        return [*self.reads.values(), *self.fixed_reads.values()]

    @property
    def outputs(self) -> list[str]:
        return self.writes + self.fixed_writes

    @property
    def computes(self) -> bool:
        return self.op not in (INPUT, OUTPUT, "Cast")

    def operand(self, position: int) -> str | None:
        port = Port(self.name, "", position)
        return self.reads.get(port) or self.fixed_reads.get(port)

    def bar(self, reason: Reason) -> None:
        self.barred = reason
        self.fixed_reads, self.reads = self.reads | self.fixed_reads, {}
        self.fixed_writes, self.writes = self.outputs, []


Test = Callable[[Unit], bool]
Kept = dict[Unit, Reason]
Findings = Iterator[tuple[Iterable[Unit], Reason]]  # what a rule keeps, and why


class Measurement(NamedTuple):
    """What runs of the source showed."""

    peaks: dict[str, float]  # each float32 activation's largest magnitude
    branches: dict[str, bool]  # whether each body of a control-flow node ran
    unit_lengths: Collection[str] = ()  # the free lengths that were never over 1

    def join(self, other: "Measurement") -> "Measurement":
        return Measurement(
            {name: max(peak, other.peaks[name]) for name, peak in self.peaks.items()},
            {name: ran or other.branches[name] for name, ran in self.branches.items()},
        )


class Flow:
    """The units of a model that touch values of type `source`, and how they are connected.

    `private` names the inputs that count as weights.
    """

    def __init__(
        self, typed: TypedModel, source: int, target: int, private: Collection[str] = ()
    ) -> None:
        self.typed, self.types, self.source, self.target = typed, typed.types, source, target
        self.source_type, self.target_type = tensor_of(source), tensor_of(target)
        self.units: list[Unit] = []
        self.aliases: dict[str, str] = {}  # outputs of casts from the source type to itself
        self.cast_from: dict[str, str] = {}  # outputs of other casts to it, with their inputs
        self.can_cast = can_cast(typed.model, source) and can_cast(typed.model, target)
        self.no_schema = reasons.no_schema(FORMATS[target].name, typed.opsets.get("", 0))

        graph = typed.model.graph
        self.maker = {name: node for node in nodes_in(graph) for name in node.output}
        for name in (label.name for label in graph.input):
            if self.holds(name) and name not in private:
                self._add(Unit(name, INPUT, writes=[name]))
        self._visit(graph, barred=None)
        for position, name in enumerate(label.name for label in graph.output):
            if self.holds(name):
                self._add(Unit(name, OUTPUT, reads={Port("", "", position): self.origin(name)}))

        self.position = {unit: index for index, unit in enumerate(self.units)}
        self.writer = {name: unit for unit in self.units for name in unit.outputs}
        self.readers: dict[str, list[Unit]] = defaultdict(list)
        for unit in self.units:
            for name in dict.fromkeys(unit.inputs):
                self.readers[name].append(unit)

    def holds(self, name: str) -> bool:
        """Whether a value is of the source type, or a sequence or an optional of it."""
        return self.source_type in self.types.get(name, "")

    def origin(self, name: str) -> str:
        return self.aliases.get(name, name)

    def after(self, values: Iterable[str], through: Test = lambda unit: False) -> list[Unit]:
        """Find the units that read the values, and go on from each that passes `through`."""
        return _walk(values, self.readers.__getitem__, through, lambda unit: unit.outputs)

    def before(self, values: Iterable[str], through: Test = lambda unit: False) -> list[Unit]:
        """Find the units that write the values, and go back from each that passes `through`."""

        def writers(name: str) -> list[Unit]:
            return [self.writer[name]] if name in self.writer else []

        return _walk(values, writers, through, lambda unit: unit.inputs)

    def around(self, values: Collection[str]) -> list[Unit]:
        """Find the units to keep if the values are never to be rounded."""
        return self.before(values) + self.after(values)

    def _add(self, unit: Unit, barred: Reason | None = None) -> None:
        if unit.inputs or unit.outputs:
            if reason := barred or unit.barred or (None if self.can_cast else self.no_schema):
                unit.bar(reason)
            self.units.append(unit)

    def _visit(self, graph: GraphProto, barred: Reason | None) -> None:
        for node in graph.node:
            signature = self.typed.signature(node)
            known = signature is not None and (
                signature.is_standard or domain_of(node) in _RUNTIME_DOMAINS
            )
            for _, body in subgraphs_of(node):
                self._visit(body, barred if known and is_control_flow(node) else reasons.UNKNOWN)
            if signature is None or not known:
                self._add(self._opaque(node), reasons.UNKNOWN)
            elif is_control_flow(node):
                self._add_links(node, signature, barred)
            elif any(subgraphs_of(node)):
                self._add(self._opaque(node), reasons.UNKNOWN)
            elif node.op_type in ("Cast", "CastLike"):
                self._add_cast(node)
            elif node.op_type not in ("Constant", *SHAPE_READERS):
                self._add(self._typed_unit(node, signature), barred)

    def _opaque(self, node: NodeProto) -> Unit:
        """Make a unit with all of a node's values, whatever its schema."""
        unit = Unit(node.name, operator_of(node), node)
        for position, value in enumerate(node.input):
            if self.holds(value):
                unit.reads[Port(node.name, "", position)] = self.origin(value)
        unit.writes = [value for value in node.output if self.holds(value)]
        return unit

    def _accepts(self, name: str, allowed: frozenset[str]) -> bool:
        return self.types[name].replace(self.source_type, self.target_type) in allowed

    def _typed_unit(self, node: NodeProto, signature: Signature) -> Unit:
        unit = self._opaque(node)
        if any(name and name not in self.types for name in (*node.input, *node.output)):
            unit.barred = reasons.UNTYPED
        elif node.op_type == "BitCast":
            unit.barred = reasons.BITS
        if unit.barred:
            return unit
        for port, name in list(unit.reads.items()):
            parameter = signature.input(port.position)
            is_position = (unit.op, parameter.name) in _POSITIONS
            if is_position or not self._accepts(name, parameter.allowed):
                unit.fixed_reads[port] = unit.reads.pop(port)
        variables = {parameter.variable for parameter in signature.inputs}
        for position, name in enumerate(node.output):
            parameter = signature.output(position)
            if name not in unit.writes:
                continue
            has_own_types = "stash_type" in signature.attributes or not signature.is_standard
            if has_own_types and parameter.variable not in variables:
                unit.writes.remove(name)  # LayerNormalization's mean and deviation
                unit.fixed_writes.append(name)
            elif not self._accepts(name, parameter.allowed):
                unit.barred = self.no_schema
        makes = unit.op in _MAKERS or not signature.attributes.isdisjoint(TYPE_ATTRIBUTES)
        if not (unit.reads or (unit.writes and makes)):
            unit.barred = self.no_schema
        return unit

    def _add_links(self, node: NodeProto, signature: Signature, barred: Reason | None) -> None:
        allowed = signature.output(0).allowed
        for link in links_of(node):
            names = [*link.reads.values(), *link.writes]
            unit = Unit(node.name, LINK, node, writes=list(filter(self.holds, link.writes)))
            unit.reads = {
                p: self.origin(name) for p, name in link.reads.items() if self.holds(name)
            }
            if not all(map(self.holds, names)):
                unit.barred = reasons.UNTYPED
            elif not any(self._accepts(name, allowed) for name in names):
                unit.barred = self.no_schema
            self._add(unit, barred)

    def _add_cast(self, node: NodeProto) -> None:
        unit = self._opaque(node)
        value, result = node.input[:1], node.output[:1]
        if not (value and result) or result[0] not in self.types:
            self._add(unit, reasons.UNTYPED)
            return
        unit.op = "Cast"
        unit.reads.pop(Port(unit.name, "", 1), None)  # CastLike reads only the type there
        maker = self.maker.get(value[0])
        if unit.writes and maker is not None and self.typed.signature(maker) is None:
            unit.reads = {}  # after an unknown operator, even an idle cast tells others the type
        if unit.reads and unit.writes:
            self.aliases[result[0]] = self.origin(value[0])
        elif unit.writes:
            self.cast_from[result[0]] = value[0]
            self._add(unit, reasons.CAST)
        else:
            self._add(unit, None if self.types[result[0]] == self.target_type else reasons.CAST)


def outputs_of(units: Iterable[Unit]) -> list[str]:
    return [name for unit in units for name in unit.outputs]


def inputs_of(units: Iterable[Unit]) -> list[str]:
    return [name for unit in units for name in unit.inputs]


def _walk(
    values: Iterable[str],
    units_at: Callable[[str], list[Unit]],
    through: Test,
    beyond: Callable[[Unit], list[str]],
) -> list[Unit]:
    found: dict[Unit, None] = {}
    pending = list(values)
    while pending:
        for unit in units_at(pending.pop()):
            if unit not in found:
                found[unit] = None
                if through(unit):
                    pending += beyond(unit)
    return list(found)
