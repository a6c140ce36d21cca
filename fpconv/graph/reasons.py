"""Why a node or a weight keeps its type. `fpconv.kept` stores these texts, so they must stay."""

from fpconv.core.reasons import Kind, Reason

UNKNOWN = Reason(Kind.FIXED, "unknown operator")
UNTYPED = Reason(Kind.FIXED, "types unknown")
BITS = Reason(Kind.FIXED, "reinterprets bits")
CAST = Reason(Kind.FIXED, "a cast")
PUBLIC = Reason(Kind.FIXED, "input or output of the model")
COUNTING = Reason(Kind.FIXED, "shape or integer arithmetic")
QUANTISATION = Reason(Kind.FIXED, "quantisation")

KEEP = Reason(Kind.ASKED, "--keep")
KEEP_OP = Reason(Kind.ASKED, "--keep-op")
RULE = Reason(Kind.ASKED, "--rule")
EARLIER = Reason(Kind.ASKED, "kept by an earlier conversion")

# Only a run's error gives these, so the weights are narrowed if nothing is run.
BEFORE_QUANTISATION = Reason(Kind.FRAGILE, "quantised later, which amplifies error")
BEFORE_ROUNDING = Reason(Kind.FRAGILE, "rounded to whole numbers later")
BLAMED_WITH_WEIGHTS = Reason(Kind.FRAGILE, "too much error, weights too")

NORM = Reason(Kind.RANGE, "spelled-out norm")
COUNT_READER = Reason(Kind.RANGE, "reads large integers")
MASK = Reason(Kind.RANGE, "attention mask")
SOFTMAX_MASK = Reason(Kind.RANGE, "may mask a softmax")
GROWING = Reason(Kind.RANGE, "grows with a free length")
NOT_RUN = Reason(Kind.RANGE, "in a branch that did not run")
AFTER_NOT_RUN = Reason(Kind.RANGE, "follows a branch that did not run")
BLANK = Reason(Kind.RANGE, "saw only zeros, or follows such a node")
EXTREME = Reason(Kind.RANGE, "constant out of range")
DOWNSTREAM = Reason(Kind.RANGE, "follows a constant out of range")
RANGE = Reason(Kind.RANGE, "activations near the limit")
STREAM = Reason(Kind.RANGE, "residual stream near the limit")
TINY = Reason(Kind.RANGE, "activations too small")

GENERATOR = Reason(Kind.RUNTIME, "generates values")
FUSION = Reason(Kind.RUNTIME, "would crash onnxruntime's optimiser")
RUNTIME = Reason(Kind.RUNTIME, "onnxruntime cannot run it converted")
SEQUENCE = Reason(Kind.RUNTIME, "shares a sequence with a kept node")

BLAMED = Reason(Kind.ARITHMETIC, "too much error")
BETWEEN = Reason(Kind.ARITHMETIC, "between kept nodes")
TRAINING = Reason(Kind.ARITHMETIC, "used in training")
WEIGHTS_ONLY = Reason(Kind.ARITHMETIC, "--weights-only")
ENGINE = Reason(Kind.ARITHMETIC, "left by the engine")

# These are reasons of weights alone.
DEFAULT = Reason(Kind.FIXED, "also an input (see --convert-io)")
SMALL = Reason(Kind.ARITHMETIC, "small, and read by a kept node")
PARAMETER = Reason(Kind.RUNTIME, "read where float32 is needed")
DOUBLE = Reason(Kind.FIXED, "float64 is left as it is")
NOT_CONVERTIBLE = Reason(Kind.NOT_FLOAT, "not a float tensor")

_BY_DETAIL = {value.detail: value for value in dict(globals()).values() if type(value) is Reason}


def no_schema(target: str, opset: int) -> Reason:
    where = f"at opset {opset}" if opset else "in its schema"
    return Reason(Kind.RUNTIME, f"no {target} {where}")


def parse_reason(detail: str) -> Reason:
    """Read back a reason that a conversion stored in a model."""
    return _BY_DETAIL.get(detail, Reason(Kind.ARITHMETIC, detail)) if detail else EARLIER


def is_exact(reason: Reason | None) -> bool:
    """Whether a node kept for this reason reads its weights unrounded, and not through a cast."""
    return reason is not None and reason.kind in (Kind.FIXED, Kind.ASKED, Kind.FRAGILE)
