"""The flow of one float type through a model, as steps that can each change type or not.

A step is a node, a link of a control-flow node, or an input or output of the model. Its schema
says which values change with it. Casts that are already there are no steps to decide on: the
rewrite keeps, drops or redirects them to suit their readers.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from fpconv.containers.onnx_model import FORMATS
from fpconv.onnx import reasons
from fpconv.onnx.graphs import TYPE_ATTRIBUTES, standard
from fpconv.onnx.inference import Typed, bodies_of
from fpconv.onnx.links import Port, is_control_flow, links_of, names_of
from fpconv.onnx.schemas import Signature, tensor_of

INPUT, OUTPUT, LINK = "<input>", "<output>", "<link>"
SHAPE_READERS = ("Shape", "Size")

# The schema would let these change type, but they are positions rather than data.
_POSITIONS = {("Resize", "roi"), ("OneHot", "depth")}
_MAKERS = ("ConstantOfShape", "Optional")  # whose output's type is that of an attribute


@dataclass(eq=False)
class Step:
    name: str
    op: str
    node: ir.Node | None = None
    reads: dict[Port, str] = field(default_factory=dict)  # these change type with the step,
    writes: list[str] = field(default_factory=list)
    fixed_reads: dict[Port, str] = field(default_factory=dict)  # and these never do
    fixed_writes: list[str] = field(default_factory=list)
    barred: str | None = None  # why it cannot change type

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

    def bar(self, reason: str) -> None:
        self.barred = reason
        self.fixed_reads, self.reads = self.reads | self.fixed_reads, {}
        self.fixed_writes, self.writes = self.outputs, []


Test = Callable[[Step], bool]


class Flow:
    def __init__(self, typed: Typed, source: int, target: int, ir_version: int) -> None:
        self.typed, self.types, self.source, self.target = typed, typed.types, source, target
        self.source_type, self.target_type = tensor_of(source), tensor_of(target)
        self.steps: list[Step] = []
        self.aliases: dict[str, str] = {}  # outputs of casts from the source type to itself
        self.cast_from: dict[str, str] = {}  # outputs of other casts to it, with their inputs
        self.can_cast = typed.casts(source) and typed.casts(target)
        self.no_schema = reasons.no_schema(FORMATS[target].name, typed.opsets.get("", 0))

        graph = typed.graph
        for name in names_of(graph.inputs):
            # Before IR version 4, every initializer had to be listed as an input.
            if self.holds(name) and not (ir_version < 4 and name in graph.initializers):
                self._add(Step(name, INPUT, writes=[name]))
        self._visit(graph, barred=None)
        for position, name in enumerate(names_of(graph.outputs)):
            if self.holds(name):
                self._add(Step(name, OUTPUT, reads={Port("", "", position): self.origin(name)}))

        self.writer = {name: step for step in self.steps for name in step.outputs}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in dict.fromkeys(step.inputs):
                self.readers[name].append(step)

    def holds(self, name: str) -> bool:
        """Whether a value is of the source type, or a sequence or an optional of it."""
        return self.source_type in self.types.get(name, "")

    def origin(self, name: str) -> str:
        return self.aliases.get(name, name)

    def after(self, values: Iterable[str], through: Test = lambda step: False) -> list[Step]:
        """The steps that read the values, and so on from each step that lets them through."""
        return _walk(values, self.readers.__getitem__, through, lambda step: step.outputs)

    def before(self, values: Iterable[str], through: Test = lambda step: False) -> list[Step]:
        """The steps that write the values, and so on back."""

        def writers(name: str) -> list[Step]:
            return [self.writer[name]] if name in self.writer else []

        return _walk(values, writers, through, lambda step: step.inputs)

    def around(self, values: Collection[str]) -> list[Step]:
        """The steps to keep if the values are never to be rounded."""
        return self.before(values) + self.after(values)

    def _add(self, step: Step, barred: str | None = None) -> None:
        if step.inputs or step.outputs:
            if reason := barred or step.barred or (None if self.can_cast else self.no_schema):
                step.bar(reason)
            self.steps.append(step)

    def _visit(self, graph: ir.Graph, barred: str | None) -> None:
        for node in graph:
            signature = self.typed.signature(node)
            known = signature is not None and signature.is_standard
            for body in bodies_of(node):
                self._visit(body, barred if known and is_control_flow(node) else reasons.UNKNOWN)
            if signature is None or not known:
                self._add(self._opaque(node), reasons.UNKNOWN)
            elif is_control_flow(node):
                self._add_links(node, signature, barred)
            elif any(True for _ in bodies_of(node)):
                self._add(self._opaque(node), reasons.UNKNOWN)
            elif node.op_type in ("Cast", "CastLike"):
                self._add_cast(node)
            elif node.op_type not in ("Constant", *SHAPE_READERS):
                self._add(self._typed_step(node, signature), barred)

    def _opaque(self, node: ir.Node) -> Step:
        """A step with all of a node's values, whatever its schema."""
        name = node.name or ""
        step = Step(name, node.op_type, node)
        if standard(node.domain):
            step.op = f"{node.domain}.{node.op_type}"
        for position, value in enumerate(names_of(node.inputs)):
            if self.holds(value):
                step.reads[Port(name, "", position)] = self.origin(value)
        step.writes = [value for value in names_of(node.outputs) if self.holds(value)]
        return step

    def _accepts(self, name: str, allowed: frozenset[str]) -> bool:
        return self.types[name].replace(self.source_type, self.target_type) in allowed

    def _typed_step(self, node: ir.Node, signature: Signature) -> Step:
        step = self._opaque(node)
        if any(name and name not in self.types for name in names_of((*node.inputs, *node.outputs))):
            step.barred = reasons.UNTYPED
        elif node.op_type == "BitCast":
            step.barred = reasons.BITS
        if step.barred:
            return step
        for port, name in list(step.reads.items()):
            parameter = signature.input(port.position)
            is_position = (step.op, parameter.name) in _POSITIONS
            if is_position or not self._accepts(name, parameter.allowed):
                step.fixed_reads[port] = step.reads.pop(port)
        variables = {parameter.variable for parameter in signature.inputs}
        for position, name in enumerate(names_of(node.outputs)):
            parameter = signature.output(position)
            if name not in step.writes:
                continue
            if "stash_type" in signature.attributes and parameter.variable not in variables:
                step.writes.remove(name)  # LayerNormalization's mean and deviation
                step.fixed_writes.append(name)
            elif not self._accepts(name, parameter.allowed):
                step.barred = self.no_schema
        makes = step.op in _MAKERS or not signature.attributes.isdisjoint(TYPE_ATTRIBUTES)
        if not (step.reads or (step.writes and makes)):
            step.barred = self.no_schema
        return step

    def _add_links(self, node: ir.Node, signature: Signature, barred: str | None) -> None:
        allowed = signature.output(0).allowed
        for link in links_of(node):
            names = [*link.reads.values(), *link.writes]
            step = Step(node.name or "", LINK, node, writes=list(filter(self.holds, link.writes)))
            step.reads = {
                p: self.origin(name) for p, name in link.reads.items() if self.holds(name)
            }
            if not all(map(self.holds, names)):
                step.barred = reasons.UNTYPED
            elif not any(self._accepts(name, allowed) for name in names):
                step.barred = self.no_schema
            self._add(step, barred)

    def _add_cast(self, node: ir.Node) -> None:
        step = self._opaque(node)
        value, result = names_of(node.inputs)[:1], names_of(node.outputs)[:1]
        if not (value and result) or result[0] not in self.types:
            self._add(step, reasons.UNTYPED)
            return
        step.op = "Cast"
        step.reads.pop(Port(step.name, "", 1), None)  # CastLike reads only the type there
        maker = node.inputs[0].producer() if node.inputs[0] is not None else None
        if step.writes and maker is not None and self.typed.signature(maker) is None:
            step.reads = {}  # after an unknown operator, even an idle cast tells others the type
        if step.reads and step.writes:
            self.aliases[result[0]] = self.origin(value[0])
        elif step.writes:
            self.cast_from[result[0]] = value[0]
            self._add(step, reasons.CAST)
        else:
            self._add(step, None if self.types[result[0]] == self.target_type else reasons.CAST)


def _walk(
    values: Iterable[str],
    steps_at: Callable[[str], list[Step]],
    through: Test,
    beyond: Callable[[Step], list[str]],
) -> list[Step]:
    found: dict[Step, None] = {}
    pending = list(values)
    while pending:
        for step in steps_at(pending.pop()):
            if step not in found:
                found[step] = None
                if through(step):
                    pending += beyond(step)
    return list(found)
