"""The section of a cast's report that is about an ONNX graph."""

from collections.abc import Iterator
from math import inf
from operator import attrgetter

from fpconv.core.errors import counted, some_of
from fpconv.onnx.summary import EXACT, NOT_ASKED, NOTHING_CHANGED, GraphReport
from fpconv.report.document import Banner, Block, Column, Detail, Fact, Section, Table
from fpconv.report.text import figure, share, shortened

_MOST_REASONS = 6
_MOST_OUTPUTS = 3
_NODE_COLUMNS = [
    Column("node", "name", attrgetter("name")),
    Column("operator", "choice", attrgetter("op")),
    Column("kept because", "choice", attrgetter("why")),
]


def graph_section(graph: GraphReport, source: str) -> Section:
    """Describe a graph. It is named unless it is the whole of `source`."""
    narrowed = graph.nodes_converted or graph.weights_converted
    nodes = Table(_NODE_COLUMNS, graph.kept, "node")
    blocks = [
        Fact("Converted", _describe_conversion(graph) if graph.engine else []),
        Fact("Rescaled", _describe_shifts(graph)),
        Fact("Adjusted", _describe_adjustments(graph)),
        Fact("Kept", _describe_kept(graph)),
        *_describe_verification(graph),
        Fact(
            "Runtimes",
            [_describe_runtimes(graph)] if graph.target == "bfloat16" and narrowed else [],
        ),
        Detail(lambda: [Section("Nodes that keep their format", [nodes])]),
    ]
    named = graph.file != source
    return Section(graph.file if named else "The graph", blocks, named=named)


def _describe_verification(graph: GraphReport) -> Iterator[Block]:
    if graph.unverified is None:
        errors = _describe_errors(graph)
        yield Fact("Verified" if graph.verified else "Measured", errors, alarm=not graph.verified)
        yield Fact("Covered", _describe_coverage(graph), alarm=not all(graph.branches.values()))
    elif graph.unverified == NOT_ASKED:
        advice = "Large activations may overflow. To check that, leave out --no-verify."
        yield Banner("Unverified", [advice], "warning")
    elif graph.unverified not in (EXACT, NOTHING_CHANGED):
        yield Banner("Unverified", [graph.unverified], "warning")


def _describe_conversion(graph: GraphReport) -> list[str]:
    text = f"{graph.nodes_converted:,} of {counted(graph.nodes, 'node')}"
    if graph.nodes:
        text += f" ({share(graph.nodes_converted, graph.nodes)})"
    if graph.weights:
        text += f", {share(graph.weights_converted, graph.weights)} of weights"
    engine = "" if graph.engine == "fpconv" else f" by {graph.engine}"
    rows = [f"{text}; {counted(graph.casts_added, 'cast')} added{engine}"]
    if names := [shortened(name, 30) for name in graph.converted_io]:
        rows.append(f"Inputs and outputs that are now {graph.target}: {some_of(names)}")
    return rows


def _describe_shifts(graph: GraphReport) -> list[str]:
    if not graph.shifts:
        return []
    least, most = min(graph.shifts.values()), max(graph.shifts.values())
    powers = f"2^{least}" if least == most else f"2^{least} to 2^{most}"
    return [
        f"{counted(len(graph.shifts), 'weight')} by {powers}. The outputs are the same, but "
        "adapters made for the source are on the old scale."
    ]


def _describe_adjustments(graph: GraphReport) -> list[str]:
    rows = []
    if graph.scaled_norms:
        norms = counted(graph.scaled_norms, "norm")
        rows.append(f"{norms} scaled by a power of two, so that the squares fit")
    for why in dict.fromkeys(constant.why for constant in graph.constants):
        first, *others = (constant for constant in graph.constants if constant.why == why)
        are_alike = all((c.before, c.after) == (first.before, first.after) for c in others)
        change = f"{first.before:.4g} → {first.after:.4g}"
        count = counted(1 + len(others), f"{why} constant")
        rows.append(f"{count} brought into range{':' if are_alike else ', such as'} {change}")
    return rows


def _describe_coverage(graph: GraphReport) -> list[str]:
    made_up = graph.inputs == "made up"
    samples = counted(len(graph.input_shapes), "made-up sample" if made_up else "sample")
    first = graph.input_shapes[0] if graph.input_shapes else {}
    shapes = (f"{shortened(name, 30)}[{','.join(map(str, dims))}]" for name, dims in first.items())
    samples += ", the first" * (len(graph.input_shapes) > 1)
    rows = [f"{samples}: {some_of(shapes) or 'no inputs'}"]
    if empty := [
        shortened(name, 30)
        for name in first
        if all(0 in sample.get(name, ()) for sample in graph.input_shapes)
    ]:
        rows.append(f"Always empty, and so unchecked: {some_of(empty)}")
    if idle := [shortened(name, 40) for name, ran in graph.branches.items() if not ran]:
        ran, total = len(graph.branches) - len(idle), len(graph.branches)
        rows.append(f"{ran:,} of {total:,} branches and loop bodies. Unchecked: {some_of(idle)}")
    elif graph.branches:
        rows.append(f"every branch and loop body ({len(graph.branches):,})")
    if graph.parts > 1:
        rows.append(f"It has so many weights that it was loaded in {graph.parts} parts, not whole.")
    rows.append("Rounding inside a node, as of a MatMul's sums, is not modelled.")
    if made_up:
        rows.append("Real inputs are a better test: give them with --inputs sample.npz.")
    return rows


def _describe_kept(graph: GraphReport) -> list[str]:
    by_reason, rows = graph.kept_by_reason(), []
    for why, operators in by_reason[:_MOST_REASONS]:
        start = f"{counted(operators.total(), 'node')}, {shortened(why, 40)}: "
        names = [op for op, _ in operators.most_common()]
        if operators.total() == 1:
            names = [node.name for node in graph.kept if node.why == why]
        rows.append(start + some_of(shortened(name, 30) for name in names))
    if rest := sum(operators.total() for _, operators in by_reason[_MOST_REASONS:]):
        rows.append(f"{counted(rest, 'node')} for other reasons, which --json lists")
    if weights := graph.kept_weights:
        commonest = sorted(weights, key=weights.__getitem__, reverse=True)
        rows.append(f"{counted(sum(weights.values()), 'weight')}: {some_of(commonest, 2)}")
    if graph.rescale_may_help:
        rows.append("--rescale may convert the nodes that are near the limit.")
    return rows


def _describe_errors(graph: GraphReport) -> list[str]:
    inputs = "made-up" if graph.inputs == "made up" else "your"
    rows = [f"In true {graph.target} on {inputs} inputs, with a tolerance of {graph.tolerance:g}:"]
    ranked = sorted(graph.errors.items(), key=lambda item: -(inf if item[1] is None else item[1]))
    for name, error in ranked[:_MOST_OUTPUTS]:
        verdict = "is unchecked" if error is None else f"has an error of {figure(error)}"
        if name in graph.as_logits:
            verdict += " before its Sigmoid; after that it is near zero on these inputs"
        rows.append(f"{shortened(name, 40)} {'breaks' if error == inf else verdict}")
    if rest := ranked[_MOST_OUTPUTS:]:
        rows.append(f"and {counted(len(rest), 'more output')}, none worse")
    return rows


def _describe_runtimes(graph: GraphReport) -> str:
    if graph.loads_on_cpu:
        return "onnxruntime loads it on a CPU."
    if not graph.nodes_converted and graph.loads_on_cpu is None:
        return "Only weights are bfloat16, so any runtime that can cast them runs it."
    cpu = "cannot load it" if graph.loads_on_cpu is False else "has few"
    return (
        "It needs bfloat16 kernels, such as those of TensorRT or onnxruntime's CUDA provider. "
        f"On a CPU onnxruntime {cpu}: for that, use --weights-only."
    )
