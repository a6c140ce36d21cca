"""The part of a cast's report that is about an ONNX graph."""

from math import inf
from textwrap import wrap

from rich.text import Text

from fpconv.errors import counted
from fpconv.onnx.summary import EXACT, NOT_ASKED, NOTHING_CHANGED, GraphReport
from fpconv.render.text import figure, printable, share, shortened

WIDTH = 80
_LABEL = 11
_MOST_REASONS = 6
_MOST_OUTPUTS = 4


def graph_lines(graph: GraphReport) -> list[Text]:
    lines = _section("Converted", _shares(graph)) + _section("Kept", _kept(graph))
    if graph.unverified is None:
        lines += _section(
            "Verified" if graph.verified else "Failed", _errors(graph), graph.verified
        )
    elif graph.unverified == NOT_ASKED:
        lines += _section(
            "Unverified", ["Activations may overflow. To check, leave out --no-verify."], False
        )
    elif graph.unverified not in (EXACT, NOTHING_CHANGED):
        lines += _section(
            "Unverified",
            _wrapped(f"Only the static rules were applied: {graph.unverified}."),
            False,
        )
    if graph.target == "bfloat16" and graph.unverified != NOTHING_CHANGED:
        lines += _section("Runtimes", _wrapped(_runtimes(graph)))
    return lines


def _section(label: str, rows: list[str], is_well: bool = True) -> list[Text]:
    style = "bold" if is_well else "bold yellow"
    return [
        Text.assemble((("" if index else label).ljust(_LABEL), style), row)
        for index, row in enumerate(rows)
    ]


def _wrapped(text: str) -> list[str]:
    return wrap(printable(text), WIDTH - _LABEL, break_on_hyphens=False)


def _shares(graph: GraphReport) -> list[str]:
    nodes = f"{graph.nodes_converted:,} of {counted(graph.nodes, 'node')}"
    if graph.nodes:
        nodes += f" ({share(graph.nodes_converted, graph.nodes)})"
    if graph.weights:
        nodes += f", {share(graph.weights_converted, graph.weights)} of weights"
    engine = "" if graph.engine == "fpconv" else f" by {graph.engine}"
    return _wrapped(f"{nodes}; {counted(graph.casts_added, 'cast')} added{engine}")


def _kept(graph: GraphReport) -> list[str]:
    by_reason = graph.kept_by_reason()
    digits = len(f"{by_reason[0][1].total():,}") if by_reason else 0
    rows = []
    for why, operators in by_reason[:_MOST_REASONS]:
        row = f"{operators.total():>{digits},} {shortened(why, 40)}: "
        only = next(node for node in graph.kept if node.why == why)
        names = [op for op, _ in operators.most_common()]
        if operators.total() == 1 and only.name != only.op:
            names = [only.name]
        rows.append(row + _listed(names, WIDTH - _LABEL - len(row)))
    if rest := sum(operators.total() for _, operators in by_reason[_MOST_REASONS:]):
        rows.append(f"{rest:>{digits},} for other reasons, which --json lists")
    return rows


def _listed(names: list[str], width: int) -> str:
    """As many as fit."""
    for count in range(len(names), 0, -1):
        text = printable(", ".join(names[:count])) + (", …" if count < len(names) else "")
        if len(text) <= width:
            return text
    return shortened(names[0], width)


def _errors(graph: GraphReport) -> list[str]:
    inputs = "made-up" if graph.inputs == "made up" else "your"
    rows = [f"Error in true {graph.target} on {inputs} inputs (tolerance {graph.tolerance:g}):"]
    ranked = sorted(graph.errors.items(), key=lambda item: -(inf if item[1] is None else item[1]))
    for name, error in ranked[:_MOST_OUTPUTS]:
        verdict = "all NaN" if error is None else "broken" if error == inf else figure(error)
        rows.append(f"  {verdict:<9} {shortened(name, 50)}")
    if rest := ranked[_MOST_OUTPUTS:]:
        rows.append(f"  and {counted(len(rest), 'more output')}, none worse")
    rows.append("Rounding inside a node, as of a MatMul's sums, is not modelled.")
    if graph.inputs == "made up":
        rows.append("Real inputs are a better test: give them with --inputs sample.npz.")
    return rows


def _runtimes(graph: GraphReport) -> str:
    if graph.loads_on_cpu:
        return "onnxruntime loads it on a CPU."
    cpu = "cannot load it" if graph.loads_on_cpu is False else "has few bfloat16 kernels"
    if not graph.nodes_converted and graph.loads_on_cpu is None:
        return "Only weights are bfloat16, so any runtime with that Cast runs it."
    return (
        "It needs bfloat16 kernels, such as those of TensorRT or onnxruntime's CUDA provider. "
        f"On a CPU onnxruntime {cpu}: for that, use --weights-only."
    )
