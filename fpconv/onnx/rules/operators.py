"""Operators by what they do to the size of a value. Which types they take is for schemas to say."""

from fpconv.graph.flow import LINK, Unit


def _set(names: str, of_onnxruntime: str = "") -> frozenset[str]:
    return frozenset(
        [*names.split(), *(f"com.microsoft.{name}" for name in of_onnxruntime.split())]
    )


# Values come out as they went in.
MOVING = {LINK} | _set(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Pad "
    "Gather GatherElements GatherND Compress Where Trilu DepthToSpace SpaceToDepth "
    "ScatterND ScatterElements ReverseSequence Optional OptionalGetElement SequenceConstruct "
    "SequenceEmpty SequenceInsert SequenceErase SequenceAt SplitToSequence ConcatFromSequence"
)

ARITHMETIC = _set(
    "Add Sub Mul Div Mod Neg Abs Pow Sqrt Reciprocal Log Exp Floor Ceil Round Min Max Clip Sum "
    "Range ConstantOfShape CumSum ReduceSum ReduceProd ReduceMin ReduceMax"
)

# Scaling all the operands scales the result alike.
SCALING = _set(
    "Add Sub Sum Mean Max Min Neg Abs Relu LeakyRelu CumSum ReduceSum ReduceMean ReduceMax "
    "ReduceMin ReduceL1 ReduceL2 MaxPool AveragePool GlobalAveragePool GlobalMaxPool"
)

# Scaling the operand scales the result by this power of that.
POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}

SENSITIVE_TO_ZERO = _set("Div Log Sqrt Reciprocal Pow BatchNormalization")

# The position of the input that is added to the scores.
ATTENTION = {
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.MultiHeadAttention": 5,
    "com.microsoft.GroupQueryAttention": 10,
}

# These do the work of a network, and have the most to gain.
HEAVY = ATTENTION.keys() | _set(
    "MatMul Gemm Einsum Conv ConvTranspose DeformConv LSTM GRU RNN",
    "FusedMatMul FusedConv FusedGemm MatMulNBits NhwcConv",
)

# These have an epsilon, a gain and perhaps a bias.
NORMS = _set(
    "LayerNormalization RMSNormalization GroupNormalization InstanceNormalization "
    "SimplifiedLayerNormalization"
)

# The result is of modest size, whatever the operand.
BOUNDING = {*ATTENTION, *NORMS} | _set(
    "Softmax Hardmax Sigmoid HardSigmoid Tanh Softsign Erf Sign Sin Cos Atan Log "
    "LpNormalization MeanVarianceNormalization",
    "GroupNorm BiasSoftmax",
)


def is_moving(unit: Unit) -> bool:
    return unit.op in MOVING or unit.op == "Dropout"


def is_unbounded(unit: Unit) -> bool:
    return unit.op not in BOUNDING
