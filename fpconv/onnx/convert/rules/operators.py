"""Operators by what they do to the size of a value. Which types they take is for schemas to say."""

from fpconv.onnx.graph.flow import LINK


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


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

# These do the work of a network, and have the most to gain.
HEAVY = _set("MatMul Gemm Einsum Conv ConvTranspose DeformConv LSTM GRU RNN Attention")

# The result is of modest size, whatever the operand.
BOUNDING = _set(
    "Softmax Hardmax Sigmoid HardSigmoid Tanh Softsign Erf Sign Sin Cos Atan Log Attention "
    "LayerNormalization RMSNormalization GroupNormalization InstanceNormalization "
    "LpNormalization MeanVarianceNormalization"
)
