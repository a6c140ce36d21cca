"""Checking ONNX models, with the verifier that a cast uses."""

from pathlib import Path

from fpconv.checking.findings import Layer, ModelCheck, OutputCheck, OutputDifference, Tolerance
from fpconv.core.errors import UsageError, some_of
from fpconv.core.formats import Format
from fpconv.onnx.files import check_onnx
from fpconv.onnx.summary import EXACT, NOTHING_CHANGED, GraphReport
from fpconv.options import Options, parse_samples
from fpconv.report.progress import Progress
from fpconv.source.model import Model


def check_graphs(
    source: Model, other: Model | None, target: Format | None, options: Options
) -> list[ModelCheck]:
    if options.prompts:
        raise UsageError(f"{source.label}: an ONNX model has no tokenizer; give --inputs FILE.npz")
    if options.text or options.max_kl is not None:
        raise UsageError(
            f"{source.label}: --text and --max-kl are not for ONNX models; give --tolerance"
        )
    if other and target:
        raise UsageError(f"{other.label}: an ONNX model runs in its own types; leave out --to")
    graphs = _graphs_of(source)
    if other:
        others: dict[str, Path | Format] = dict(_graphs_of(other))
        if others.keys() != graphs.keys():
            raise UsageError(
                f"{other.label}: it holds other graphs than {source.label} "
                f"({some_of(filter(None, others.keys() ^ graphs.keys()))}); compare them one by one"
            )
    else:
        assert target, "without another model there is a format"
        others = dict.fromkeys(graphs, target)
    asked = Options(inputs=parse_samples(options.inputs), tolerance=Tolerance.of(options).error)
    checks = []
    for name, path in graphs.items():
        Progress.of(options.progress).stage(f"verifying {path.name}")
        graph = check_onnx(path, others[name], asked)
        if graph.unverified in (EXACT, NOTHING_CHANGED):
            raise UsageError(
                f"{source.label}: a cast to {graph.target} would round nothing; "
                "compare it with its source by `fpconv check SRC OTHER`"
            )
        checks.append(_as_check(name, graph))
    return checks


def _graphs_of(model: Model) -> dict[str, Path]:
    for error in model.broken_graphs.values():
        raise error
    named = len(model.sets) > 1
    return {str(weights.name) * named: weights.shards[0].path for weights in model.sets}


def _as_check(name: str, graph: GraphReport) -> ModelCheck:
    errors = {output: error for output, error in graph.errors.items() if error is not None}
    check = ModelCheck(
        name,
        "ONNX",
        sample={"given": "your inputs", "made up": "made-up inputs"}.get(graph.inputs or "", ""),
        reference="the source",
        format=graph.target,
        kept_wide=[node.name for node in graph.kept],
        outputs=[
            OutputCheck(n, OutputDifference(e), None, graph.tolerance) for n, e in errors.items()
        ],
        layers=[Layer(tensor, "activation", peak) for tensor, peak in graph.peaks.items()],
        graph=graph.to_dict(),
    )
    if graph.unverified or not errors:
        check.problem = f"not checked: {graph.unverified or 'it has no output to compare'}"
    elif unjudged := some_of(output for output in graph.errors if output not in errors):
        check.warnings.append(f"unchecked, as it is empty or only 0, inf or NaN here: {unjudged}")
    return check
