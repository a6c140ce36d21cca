"""The passes that decide which sets of weights are cast, and to which format each tensor goes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple

from fpconv.casting.plan import Convert, GraphFile, Keep, Measurements, Plan, Step
from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError, UsageError, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.globs import Glob
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import Scheme, Target
from fpconv.options import Options
from fpconv.source.loaders import LOADER_NAME, Loader, is_plain, plain_name
from fpconv.source.model import WeightSet

NOT_FLOAT = Reason(Kind.NOT_FLOAT, "not a float tensor")
UNSCALED = Reason(Kind.LAYER, "the scheme does not take it")  # until `quantize` says why

holds = cache(Format.holds)


def select_sets(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Sort the source's sets of weights into those to stream, graphs, and those left out."""
    model, destination = plan.model, plan.destination
    _refuse_unknown_scales(plan, options)
    why_no_graphs = _why_no_graphs(plan, options)
    left_out: dict[PurePosixPath, str] = {}
    for name, error in model.broken_graphs.items():
        if not why_no_graphs:
            raise error
        left_out[name] = why_no_graphs
    takes_graphs = model.folder or (destination.container and destination.container.holds_graph)
    plain = {plain_name(s.name) for s in model.sets if destination.variant and is_plain(s.name)}
    streamed, graphs = [], []
    for weights in model.sets:
        named = LOADER_NAME.fullmatch(weights.name.name) if destination.variant else None
        if named and named["variant"] and plain_name(weights.name) in plain:
            left_out[weights.name] = "--variant casts the plain weights instead"
        elif destination.adds_variant and not (named or weights.is_graph):
            left_out[weights.name] = "loaders look for no variant of them"
        elif not (weights.is_graph and takes_graphs):
            streamed.append(_apply_shifts(weights, measured))
        elif why_no_graphs:
            left_out[weights.name] = why_no_graphs
        elif dropped := weights.shards[0].dropped:
            raise UsageError(f"{model.label}: its graph needs {dropped[0]}; do not --drop it")
        else:
            graphs.append(GraphFile(weights.name, weights, _size_in(options.target, weights)))
    if not (streamed or graphs):
        raise InputError(
            f"{model.label}: it holds only {some_of(str(s.name) for s in model.sets)}, for which "
            "this output has no place; name one, or write a new folder"
        )
    return plan._replace(sets=tuple(streamed), graphs=tuple(graphs), left_out=left_out)


def _refuse_unknown_scales(plan: Plan, options: Options) -> None:
    for tensor in plan.model.tensors:
        if tensor.may_scale and not Selector(options).asked(tensor):
            raise InputError(
                f"{plan.model.label}: {tensor.name} may be the scale of {tensor.may_scale}, in a "
                "layout that fpconv does not know; if it is no scale, name it in --keep or --drop"
            )


def _why_no_graphs(plan: Plan, options: Options) -> str | None:
    model, only_graphs = plan.model, all(weights.is_graph for weights in plan.model.sets)
    if options.schemes and only_graphs:
        raise UsageError(
            f"{model.label}: ONNX models are not written in scaled schemes; use --to fp16"
        )
    if model.folder and not plan.destination.is_folder:
        return "they are graphs, and the output is one file"
    if not model.folder or only_graphs:
        return None
    if options.schemes or options.target not in (FLOAT16, BFLOAT16, FLOAT32):
        return f"ONNX models are not converted to {options.to.name}"
    return "ONNX models have no variants" if plan.destination.adds_variant else None


def _size_in(target: Format, weights: WeightSet) -> int:
    return sum(t.count * target.bits // 8 if t.dtype.format else t.size for t in weights.tensors)


def _apply_shifts(weights: WeightSet, measured: Measurements) -> WeightSet:
    if measured.calibration and measured.calibration.folds:
        return replace(weights, shards=list(map(measured.calibration.fold, weights.shards)))
    if not measured.rescaled:
        return weights
    from fpconv.shifts.tensors import apply_shifts

    shifts = measured.rescaled.shifts
    return replace(weights, shards=[apply_shifts(shard, shifts) for shard in weights.shards])


def select_formats(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Give each tensor a plain format, or the reason why it keeps its own."""
    selector = Selector(options, measured.held)
    steps = (
        Step(tensor, shard, weights, selector.choose(tensor, weights.loader))
        for weights in plan.sets
        for shard in weights.shards
        for tensor in shard.tensors
    )
    return plan._replace(steps=tuple(steps))


class Selector:
    """Applies --rule, --keep, the fragile list and --to, in that order, to one tensor at a time.

    `held` names the tensors whose values have shown that they must be kept after all.
    """

    def __init__(self, options: Options, held: Mapping[str, Reason] | None = None) -> None:
        self._options, self._held = options, held or {}
        self._asks: list[tuple[Glob, Target | Reason]] = [
            *((Glob(pattern), target) for pattern, target in options.rules),
            *((Glob(pattern), Reason(Kind.ASKED, f"--keep {pattern}")) for pattern in options.keep),
        ]

    def asked(self, tensor: Tensor) -> Target | Reason | None:
        """Return the target of the first --rule that matches, or the --keep that does."""
        return next((wish for glob, wish in self._asks if glob.matches(*tensor.names)), None)

    def choose(self, tensor: Tensor, loader: Loader) -> Keep | Convert:
        """Decide what becomes of a tensor if no scheme takes it."""
        choice = _why_uncastable(tensor) or (self.asked(tensor) if self._asks else None)
        if choice is None or isinstance(choice, Scheme):
            choice = self._by_default(tensor, loader)
        if isinstance(choice, Reason):
            return Keep(choice)
        return Keep(self._held[tensor.name]) if tensor.name in self._held else _convert_to(choice)

    def _by_default(self, tensor: Tensor, loader: Loader) -> Format | Reason:
        options, source = self._options, tensor.dtype.format
        if isinstance(target := options.to, Scheme):
            return UNSCALED
        is_safe = options.narrows_fragile or tensor.parts or holds(target, source)
        if not is_safe and (why := _why_fragile(tensor, target, loader)):
            return Reason(Kind.FRAGILE, f"fragile: {why}")
        return target


@cache
def _convert_to(target: Format) -> Convert:
    return Convert(target, DType.of(target))


def _why_uncastable(tensor: Tensor) -> Reason | None:
    if tensor.marker:
        return Reason(Kind.FIXED, "it belongs to scaled weights that were kept")
    if tensor.fixed:
        return Reason(Kind.FIXED, tensor.fixed)
    if tensor.layout == "meta":
        return Reason(Kind.NOT_FLOAT, "a meta tensor, with no values")
    if tensor.dtype.format:
        return None
    if "float" in tensor.dtype.name:  # such as float128
        return Reason(Kind.FIXED, f"{tensor.dtype.name} is not a format of fpconv's")
    return NOT_FLOAT


class Fragile(NamedTuple):
    """A kind of tensor that a cast does not narrow, unless `--all` is given."""

    ending: str  # a regular expression for the last dotted parts of a name
    reason: str
    only_range: bool = False  # only formats with a small range, such as float16, do harm
    guess: bool = False  # it guesses what a loader does, if no config names the architecture


FRAGILE = (
    Fragile(r"\w*inv_freq\w*", "RoPE frequencies, whose error grows with the position"),
    Fragile(r"e_score_correction_bias", "close values that decide between experts"),
    Fragile(r"running_(mean|var)", "running statistics, which span too wide a range"),
    Fragile(
        r"\w*alphas_cumprod\w*|alphas|betas|(log_)?sigmas|posterior_(\w*variance\w*|mean_coef\d)",
        "a noise schedule, whose values near 1 would become 1",
    ),
    Fragile(r"\w*ema\w*[._]decay|decay", "an EMA decay, which would become 1"),
    Fragile(
        r"(\w*_)?optim(i[sz]er)?(s|_\w+|\d+)?\..*|(max_)?exp_avg(_sq\w*)?|momentum_buffer|state\.\d+\.\w+",
        "optimizer state, which underflows or stops counting",
    ),
    Fragile(
        r"(global_)?step|epoch|iteration|num_updates|(callbacks|lr_schedulers?)\..*",
        "a trainer's counters and scores",
    ),
    Fragile(
        r"DenseReluDense\.wo\.weight", "T5's wo, whose activations pass 65504", only_range=True
    ),
    Fragile(r"expert_bias", "close values that decide between experts"),
    Fragile(r"gate\.weight", "a router, which loaders hold in float32", guess=True),
    Fragile(
        r"scale_shift_table|time_embedder\.[\w.]+", "diffusers holds it in float32", guess=True
    ),
    Fragile(
        r"(weight|input|output|activation|k|v|kv)_(global_)?scale(_inv|_2)?|scale_(weight|input)|scaled_fp8",
        "a quantisation scale or marker",
    ),
)

# One pass settles the many names that match nothing.
_ANY = re.compile(
    rf"(?:^|[./])(?:{'|'.join(f'(?P<n{i}>{f.ending})' for i, f in enumerate(FRAGILE))})\Z"
)


_MOST_EXPERTS = 1024  # a taller matrix called gate is that of a gated MLP


def _why_fragile(tensor: Tensor, target: Format, loader: Loader) -> str | None:
    """Say why the tensor should not be narrowed to `target`, if there is a reason."""
    if tensor.follows_model:
        return None
    path_ends = tensor.name.removesuffix(tensor.local_name).rfind("/")  # its file's name is no hint
    match = _ANY.search(tensor.name[path_ends + 1 :][-300:])
    if match and match.lastgroup:
        entry = FRAGILE[int(match.lastgroup[1:])]
        is_tall = len(tensor.shape) == 2 and tensor.shape[0] > max(tensor.shape[1], _MOST_EXPERTS)
        unfounded = entry.guess and (
            loader.knows_architecture or (is_tall and "gate" in entry.ending)
        )
        if not (unfounded or (entry.only_range and target.max_exponent >= 32)):
            return entry.reason
    if loader.library and loader.holds_in_float32(tensor.local_name, target):
        return f"{loader.library} holds it in float32"
    return None
