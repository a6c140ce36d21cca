"""What the user, or the model itself, asks to keep.

A pattern matches the names of nodes, of function calls and of tensors. A kept tensor is never
rounded, so its writer and its readers are kept with it. The first rule that matches a name wins
over `keep`, as it does in a checkpoint.
"""

from collections.abc import Iterable, Iterator

from fpconv.containers.onnx_model import FORMATS
from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import FLOAT32
from fpconv.core.globs import Glob
from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.graph.edit import nodes_in, note_on, operator_of
from fpconv.graph.flatten import FlatModel
from fpconv.graph.flow import Findings, Flow
from fpconv.options import Options

KEPT_NOTE = "fpconv.kept"


class Requests:
    """The reason to keep each of `nodes` and `tensors`, and the `converted_io`, all by name."""

    def __init__(
        self, flat: FlatModel, values: Iterable[str], options: Options, prefix: str
    ) -> None:
        self._options, self._prefix = options, prefix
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
        self.nodes: dict[str, Reason] = {}
        for node in nodes_in(flat.model.graph):
            calls = [(call.name, call.node) for call in flat.calls_around(node)]
            for name, written in (*calls, (node.name, node)):
                spellings = {written.op_type, operator_of(written)}
                self._operators |= spellings
                by_operator = None if spellings.isdisjoint(options.keep_op) else reasons.KEEP_OP
                if why := self._by_name(name) or by_operator:
                    self.nodes[node.name] = why
            target, _, detail = (note_on(node, KEPT_NOTE) or "").partition(": ")
            if target == options.target.name:
                self.nodes.setdefault(node.name, reasons.parse_reason(detail))
        for info in flat.model.training_info:
            bound = [pair.key for pair in (*info.initialization_binding, *info.update_binding)]
            read = [name for node in nodes_in(info.algorithm) for name in node.input]
            self.tensors |= dict.fromkeys([*bound, *read], reasons.TRAINING)

    def _by_name(self, name: str, listed: str | None = None) -> Reason | None:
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

    def warnings(self) -> Iterator[str]:
        """Name each pattern that matched nothing."""
        yield from self._idle_io
        rules = [glob for glob, _ in self._rules]
        for flag, globs in ("--rule", rules), ("--keep", self._keep):
            idle = (glob.pattern for glob in globs if glob.pattern not in self._matched)
            yield from (f"{flag} {pattern!r} matches no node or tensor" for pattern in idle)
        for op in self._options.keep_op:
            if op not in self._operators:
                yield f"--keep-op {op!r} matches no node{did_you_mean(op, self._operators)}"

    def find(self, flow: Flow) -> Findings:
        # A rule that asks for float32 is met by widening, where `keep` leaves things as they are.
        idle = reasons.RULE if FORMATS[flow.target] == FLOAT32 else None
        for unit in flow.units:
            if unit.node and (why := self.nodes.get(unit.name)) and why != idle:
                yield [unit], why
        for name, why in self.tensors.items():
            if why != idle:
                yield flow.around([flow.origin(name)]), why
