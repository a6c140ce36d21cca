"""How each producer names a weight and its scales. A new layout is one entry."""

from typing import NamedTuple

Block = tuple[int | None, int | None]  # the rows and columns under one scale; None is all of them
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)


class Layout(NamedTuple):
    """The first three are endings of names that share a stem."""

    elements: str
    scale: str
    dense: str
    group: int | None = None  # for fp4, two to a byte: how many of a row share a scale
    global_scale: str | None = None
    divides: bool = False  # by the global scale
    methods: tuple[str, ...] = ()  # if given, the names alone prove too little
    grouped_axis: bool = False  # stored as [..., N, groups, bytes], and dense as [..., K, N]
    unstated_blocks: tuple[Block, ...] = (PER_TENSOR, PER_ROW)  # for fp8 with no config


# The first that matches wins.
LAYOUTS = (
    # gpt-oss
    Layout("_blocks", "_scales", "", group=32, grouped_axis=True),
    # compressed-tensors: NVFP4, MXFP4
    Layout("weight_packed", "weight_scale", "weight", 16, "weight_global_scale", divides=True),
    Layout("weight_packed", "weight_scale", "weight", 32),
    # modelopt's NVFP4. ComfyUI uses the same names for another order of bits.
    Layout("weight", "weight_scale", "weight", 16, "weight_scale_2", methods=("modelopt",)),
    # DeepSeek and transformers: fp8 in blocks, and experts in fp4
    Layout("", "_scale_inv", "", unstated_blocks=((128, 128), PER_TENSOR)),
    Layout("", "_scale_inv", "", group=32, methods=("fp8",)),
    Layout(".weight", ".scale", ".weight", methods=("fp8",)),
    Layout(".weight", ".scale", ".weight", group=32, methods=("fp8",)),
    # compressed-tensors, modelopt and new ComfyUI: fp8
    Layout("weight", "weight_scale", "weight"),
    Layout("", "_scale", "", methods=("compressed-tensors",)),
    # old ComfyUI
    Layout("weight", "scale_weight", "weight"),
)

# Tensors beside a weight that mean nothing once it is decoded.
COMPANIONS = (
    "input_scale",
    "input_global_scale",
    "output_scale",
    "activation_scale",
    "scale_input",
    "weight_shape",
    "weight_zero_point",
    "comfy_quant",
)
# And those that belong to the whole model: ComfyUI's marker, and the attention cache's scales.
MARKERS = ("scaled_fp8", "k_scale", "v_scale", "q_scale", "kv_scale")

# Endings of names that give away a scheme which is not ours to decode.
FOREIGN = {
    "GPTQ or AWQ": ("qweight", "qzeros"),
    "bitsandbytes": (".absmax", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
    "pre_quant_scale": ("pre_quant_scale",),
    "reordered groups (weight_g_idx)": ("weight_g_idx",),
}
