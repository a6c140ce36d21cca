"""What the user, or the model itself, asks to keep.

A pattern matches the names of nodes, of function calls and of tensors. A kept tensor is never
rounded, so its writer and its readers are kept with it. The first rule that matches a name wins
over `keep`, as it does in a checkpoint.
"""

from collections.abc import Iterable

from fpconv.containers.onnx_model import FORMATS
from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import FLOAT32
from fpconv.core.globs import Glob
from fpconv.graph import reasons
from fpconv.graph.edit import domain_of, nodes_in, note_on
from fpconv.graph.flatten import Flat
from fpconv.graph.flow import Flow
from fpconv.onnx.convert.rules import Findings
from fpconv.options import Options

KEPT_NOTE = "fpconv.kept"


class Requests:
    """`nodes` and `tensors` give the reason to keep each, by name.

    `converted_io` are the inputs and outputs that are to change type.
    """

    def __init__(
        self,
        flat: Flat,
        values: Iterable[str],
        options: Options,
        prefix: str,
    ) -> None:
        self._options, self._keep_op, self._prefix = options, options.keep_op, prefix
        self._matched: set[str] = set()
        self._rules = [(Glob(pattern), fmt) for pattern, fmt in options.rules]
        self._keep = list(map(Glob, options.keep))
        public = [label.name for label in (*flat.model.graph.input, *flat.model.graph.output)]
        patterns = ("*",) if options.convert_io is True else options.convert_io or ()
        by_pattern = {p: list(filter(Glob(p).matches, public)) for p in patterns}
        self.converted_io = {name for names in by_pattern.values() for name in names}
        self._idle_io = [
            f"--convert-io {pattern!r} matches no input or output{did_you_mean(pattern, public)}"
            for pattern, names in by_pattern.items()
            if not names
        ]
        self._operators: set[str] = set()
        self.tensors = {
            name: why for name in values if (why := self._by_name(name, flat.listed.get(name)))
        }
        self.nodes: dict[str, str] = {}
        for node in nodes_in(flat.model.graph):
            calls = [(call.name, call.node) for call in flat.calls_around(node)]
            for name, written in (*calls, (node.name, node)):
                spellings = {
                    written.op_type,
                    f"{domain_of(written)}.{written.op_type}".lstrip("."),
                }
                self._operators |= spellings
                by_operator = None if spellings.isdisjoint(self._keep_op) else reasons.KEEP_OP
                if why := self._by_name(name) or by_operator:
                    self.nodes[node.name] = why
            note = (note_on(node, KEPT_NOTE) or "").partition(": ")
            if note[0] == options.target.name:
                self.nodes.setdefault(node.name, note[2] or reasons.EARLIER)
        for info in flat.model.training_info:
            bound = [pair.key for pair in (*info.initialization_binding, *info.update_binding)]
            read = [name for node in nodes_in(info.algorithm) for name in node.input]
            self.tensors |= dict.fromkeys([*bound, *read], reasons.TRAINING)

    def _by_name(self, name: str, listed: str | None = None) -> str | None:
        if not (self._rules or self._keep):
            return None
        names = {start + each for start in ("", self._prefix) for each in (name, listed or name)}
        rules = [(glob.pattern, fmt) for glob, fmt in self._rules if glob.matches(*names)]
        keeps = [glob.pattern for glob in self._keep if glob.matches(*names)]
        self._matched.update(keeps, (pattern for pattern, _ in rules))
        if not rules:
            return reasons.KEEP if keeps else None
        pattern, wanted = rules[0]
        if wanted not in (FLOAT32, self._options.target):
            raise UsageError(
                f"--rule {pattern}={wanted.name} matches {name}, but an ONNX graph mixes "
                f"only float32 and the target; use fp32 or {self._options.target.short_name}"
            )
        return None if wanted == self._options.target else reasons.RULE

    def warnings(self) -> list[str]:
        patterns = [
            *((reasons.RULE, pattern) for pattern, _ in self._options.rules),
            *((reasons.KEEP, pattern) for pattern in self._options.keep),
        ]
        return [
            *self._idle_io,
            *(
                f"{flag} {p!r} matches no node or tensor"
                for flag, p in patterns
                if p not in self._matched
            ),
            *(
                f"--keep-op {op!r} matches no node{did_you_mean(op, self._operators)}"
                for op in self._keep_op
                if op not in self._operators
            ),
        ]

    def find(self, flow: Flow) -> Findings:
        # A rule that asks for float32 is met by widening, where `keep` leaves things as they are.
        idle = reasons.RULE if FORMATS[flow.target] == FLOAT32 else None
        for unit in flow.units:
            if unit.node and (why := self.nodes.get(unit.name)) and why != idle:
                yield [unit], why
        for name, why in self.tensors.items():
            if why != idle:
                yield flow.around([flow.origin(name)]), why
