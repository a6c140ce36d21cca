"""Why a node or a weight keeps its type, in the words of the report."""

UNKNOWN = "unknown operator"
UNTYPED = "types unknown"
BITS = "reinterprets bits"
CAST = "a cast"
PUBLIC = "input or output of the model"
DEFAULT = "also an input (see --convert-io)"
TRAINING = "used in training"
EARLIER = "kept by an earlier conversion"

NORM = "spelled-out norm"
COUNTING = "shape or integer arithmetic"
COUNT_READER = "reads large integers"
QUANTISATION = "quantisation"
BEFORE_QUANTISATION = "quantised later, which amplifies error"
GENERATOR = "generates values"
MASK = "attention mask"
SOFTMAX_MASK = "may mask a softmax"
GROWING = "grows with a free length"
FUSION = "would crash onnxruntime's optimiser"
NOT_RUN = "in a branch that did not run"
AFTER_NOT_RUN = "follows a branch that did not run"
BEFORE_ROUNDING = "rounded to whole numbers later"
EXTREME = "constant out of range"
DOWNSTREAM = "follows a constant out of range"
RANGE = "activations near the limit"
STREAM = "residual stream near the limit"
TINY = "activations too small"
BLAMED = "too much error"
BLAMED_WITH_WEIGHTS = "too much error, weights too"
RUNTIME = "onnxruntime cannot run it converted"
SEQUENCE = "shares a sequence with a kept node"
BETWEEN = "between kept nodes"
SMALL = "small, and read by a kept node"
PARAMETER = "read where float32 is needed"
DOUBLE = "float64 is left as it is"
NOT_CONVERTIBLE = "not a float tensor"

KEEP = "--keep"
KEEP_OP = "--keep-op"
KEEP_ON = "--keep-on"
RULE = "--rule"
WEIGHTS_ONLY = "--weights-only"
ENGINE = "left by the engine"

ASKED = (KEEP, RULE)

# A node kept for one of these reads its weights unrounded. Others may read them through a cast.
EXACT = frozenset(
    {
        UNKNOWN,
        UNTYPED,
        BITS,
        CAST,
        PUBLIC,
        EARLIER,
        COUNTING,
        QUANTISATION,
        BEFORE_QUANTISATION,
        BEFORE_ROUNDING,
        BLAMED_WITH_WEIGHTS,
        KEEP,
        KEEP_OP,
        RULE,
    }
)


# Weights that only a run's error keeps, and that are narrowed if nothing is run.
FOR_ACCURACY = frozenset({BEFORE_QUANTISATION, BEFORE_ROUNDING, BLAMED_WITH_WEIGHTS})


def no_schema(target: str, opset: int) -> str:
    return f"no {target} at opset {opset}" if opset else f"no {target} in its schema"
