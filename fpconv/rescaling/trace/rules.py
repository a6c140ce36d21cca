"""The degree of each operator's result, and what it demands of its operands' degrees.

An operator that is not listed here pins its operands. A degree of None stands for any: it is that
of zeros and of masks, which no factor changes.
"""

from collections.abc import Callable
from typing import Any, Protocol

from fpconv.inference.torch.arithmetic import MASKED
from fpconv.rescaling.trace.tape import TracedOp, TracedTensor
from fpconv.shifts.constraints import ZERO, Degree

AnyDegree = Degree | None


class Context(Protocol):
    """What a rule may ask and demand. `constrain.TapeReader` is the one that there is."""

    def degree(self, operand: Any) -> AnyDegree:
        """Give the degree of a tensor, or of a number that is added to or compared with one."""

    def tie(self, step: TracedOp, *degrees: AnyDegree) -> AnyDegree: ...

    def pin(self, step: TracedOp) -> Degree: ...

    def norm(self, step: TracedOp, variance: AnyDegree, power: float = 0.5) -> None: ...

    def has_epsilon(self, step: TracedOp) -> bool: ...

    def divides_by(self, step: TracedOp) -> float:
        """The power of the step's result by which something is divided, if that is its only use."""

    def with_offset(self, step: TracedOp, weight: str, offset: float) -> Degree: ...


Rule = Callable[[Context, TracedOp], AnyDegree]
RULES: dict[str, Rule] = {}

# The operands that are multiplied, and the one that is added.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "mul", "_sparse_mm"), (0, 1, None)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "addcmul", "addr"), (1, 2, 0)),
    **dict.fromkeys(("convolution", "_convolution"), (0, 1, 2)),
    "_grouped_mm": (0, 1, 3),
    "transformers::grouped_mm_fallback": (0, 1, None),
}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_scale_free(number: object) -> bool:
    return isinstance(number, int | float) and not 0 < abs(number) < MASKED


def times(*degrees: AnyDegree) -> AnyDegree:
    return None if None in degrees else sum(filter(None, degrees), ZERO)


def _power(degree: AnyDegree, exponent: float) -> AnyDegree:
    return None if degree is None else degree * exponent


def _factor(context: Context, operand: Any) -> AnyDegree:
    return context.degree(operand) if isinstance(operand, TracedTensor) else ZERO


@rule("""
    clone _to_copy _unsafe_view repeat repeat_interleave roll flip tril triu diag_embed unfold_copy
    embedding index index_select gather take masked_select _unsafe_index
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    neg abs relu leaky_relu native_dropout
    sum mean nansum cumsum amax amin median sort topk std trace
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _fft_r2c _fft_c2c _fft_c2r
""")
def _same(context: Context, step: TracedOp) -> AnyDegree:
    return context.degree(step.arg(0))


@rule("zeros zeros_like new_zeros zero empty empty_like empty_strided new_empty new_empty_strided")
def _zeros(context: Context, step: TracedOp) -> AnyDegree:
    return None


@rule("full full_like new_full scalar_tensor fill")
def _filled(context: Context, step: TracedOp) -> AnyDegree:
    return context.degree(
        next(step.args[n] for n in ("fill_value", "value", "s") if n in step.args)
    )


@rule("ones_like new_ones rand_like randn_like")
def _shaped_like(context: Context, step: TracedOp) -> AnyDegree:
    return ZERO


@rule("argmax argmin sign signbit isnan isinf isposinf isneginf any all nonzero count_nonzero")
def _unaffected(context: Context, step: TracedOp) -> AnyDegree:
    context.degree(step.arg(0))  # any one factor will do, but neither bands nor an offset
    return ZERO


@rule("copy")
def _copy(context: Context, step: TracedOp) -> AnyDegree:
    return context.degree(step.args["src"])


@rule("eq ne lt le gt ge")
def _comparison(context: Context, step: TracedOp) -> AnyDegree:
    context.tie(step, context.degree(step.arg(0)), context.degree(step.arg(1)))
    return ZERO


@rule("cat stack")
def _joined(context: Context, step: TracedOp) -> AnyDegree:
    filled = [view for view in step.operands if view.node.count] or step.operands
    return context.tie(step, *map(context.degree, filled))


@rule("""
    where masked_fill masked_scatter index_put _index_put_impl index_add index_copy index_fill
    scatter scatter_add slice_scatter select_scatter constant_pad_nd
    max min maximum minimum hardtanh threshold
""")
def _mixed(context: Context, step: TracedOp) -> AnyDegree:
    if step.args.get("reduce") == "multiply":
        return context.pin(step)
    names = "self other value values src source min max min_val max_val threshold"
    operands = (step.args.get(name) for name in names.split())
    return context.tie(step, *(context.degree(x) for x in operands if x is not None))


@rule("add sub rsub clamp clamp_min clamp_max")
def _sum(context: Context, step: TracedOp) -> AnyDegree:
    first, other = step.args["self"], step.args.get("other")
    if context.has_epsilon(step) and (power := context.divides_by(step)):
        context.norm(step, context.degree(first), power)
        return context.degree(first)
    is_offset = isinstance(other, int | float) and not is_scale_free(other)
    if (
        step.operator == "add"
        and is_offset
        and isinstance(first, TracedTensor)
        and first.node.weight
    ):
        return context.with_offset(step, first.node.weight, other * step.args["alpha"])
    return _mixed(context, step)


@rule(" ".join(PRODUCTS))
def _product(context: Context, step: TracedOp) -> AnyDegree:
    left, right, added = PRODUCTS[step.operator]
    degree = times(_factor(context, step.arg(left)), _factor(context, step.arg(right)))
    if added is None or step.arg(added) is None or step.args.get("beta") == 0:
        return degree
    return context.tie(step, degree, context.degree(step.arg(added)))


@rule("div")
def _quotient(context: Context, step: TracedOp) -> AnyDegree:
    if step.args.get("rounding_mode"):
        return context.pin(step)
    return times(_factor(context, step.arg(0)), _power(_factor(context, step.arg(1)), -1))


@rule("pow sqrt rsqrt reciprocal var")
def _raised(context: Context, step: TracedOp) -> AnyDegree:
    exponent = exponent_of(step)
    return _power(context.degree(step.arg(0)), exponent) if exponent else context.pin(step)


def exponent_of(step: TracedOp) -> float:
    """The power to which the step raises its operand, or 0 if it is no such step."""
    fixed = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "var": 2}
    exponent = step.args["exponent"] if step.operator == "pow" else fixed.get(step.operator)
    return exponent if isinstance(exponent, int | float) and exponent * 4 % 1 == 0 else 0


@rule("linalg_vector_norm norm")
def _length(context: Context, step: TracedOp) -> AnyDegree:
    counts = step.args.get("ord", step.args.get("p")) == 0
    return (_unaffected if counts else _same)(context, step)


@rule("_prelu_kernel grid_sampler_2d grid_sampler_3d")
def _same_given_second(context: Context, step: TracedOp) -> AnyDegree:
    context.tie(step, ZERO, context.degree(step.arg(1)))
    return context.degree(step.arg(0))


@rule("_weight_norm_interface")
def _weight_norm(context: Context, step: TracedOp) -> AnyDegree:
    context.degree(step.args["v"])  # it is used, though its scale makes no difference
    return context.degree(step.args["g"])


@rule("""
    native_layer_norm native_group_norm _fused_rms_norm
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
""")
def _norm(context: Context, step: TracedOp) -> AnyDegree:
    args = step.args
    values = context.degree(args["input"])
    if args.get("running_var") is not None:
        values = context.tie(step, values, context.degree(args["running_mean"]))
        context.tie(step, _power(values, 2), context.degree(args["running_var"]))
    context.norm(step, _power(values, 2))
    scale = _factor(context, args["weight"])
    return context.tie(step, scale, context.degree(args.get("bias") or 0))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(context: Context, step: TracedOp) -> AnyDegree:
    query, key, value = (context.degree(step.args[name]) for name in ("query", "key", "value"))
    context.tie(step, ZERO, times(query, key), context.degree(step.args["attn_mask"] or 0))
    return value
