"""How each producer names a weight and its scales. A new layout is one entry."""

from typing import NamedTuple

from fpconv.models.scaled.schemes import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    Scheme,
)


class Layout(NamedTuple):
    """`elements`, the scales and `dense` are endings of names that share a stem."""

    producer: str
    schemes: tuple[Scheme, ...]  # those stored under these names
    elements: str
    scale: str
    global_scale: str | None = None
    divides: bool = False  # by the global scale
    dense: str = "weight"
    methods: tuple[str, ...] = ()  # if given, the names alone prove too little
    grouped_axis: bool = False  # stored as [..., N, groups, bytes], and dense as [..., K, N]

    @property
    def group(self) -> int | None:
        return self.schemes[0].block[1] if self.schemes[0].per_byte == 2 else None


_FP8 = (FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, MXFP8)

# What --layout writes; the first producer is the default.
WRITTEN = (
    Layout(
        "compressed-tensors",
        (NVFP4,),
        "weight_packed",
        "weight_scale",
        "weight_global_scale",
        divides=True,
    ),
    Layout("compressed-tensors", (MXFP4,), "weight_packed", "weight_scale"),
    Layout("compressed-tensors", _FP8, "weight", "weight_scale"),
    Layout("deepseek", (FP8_BLOCK,), "weight", "weight_scale_inv"),
    Layout("comfyui", (FP8_TENSOR,), "weight", "weight_scale"),
)
WRITTEN_PRODUCERS = tuple(dict.fromkeys(layout.producer for layout in WRITTEN))


def written_layout(producer: str, scheme: Scheme) -> Layout | None:
    """None if fpconv does not write that scheme in that producer's layout."""
    return next((w for w in WRITTEN if w.producer == producer and scheme in w.schemes), None)


_DEEPSEEK = (FP8_BLOCK, FP8_TENSOR)

# The first that matches wins.
LAYOUTS = (
    Layout("gpt-oss", (MXFP4,), "_blocks", "_scales", dense="", grouped_axis=True),
    *WRITTEN[:2],
    Layout("modelopt", (NVFP4,), "weight", "weight_scale", "weight_scale_2", methods=("modelopt",)),
    Layout("deepseek", _DEEPSEEK, "", "_scale_inv", dense=""),
    Layout("deepseek", (MXFP4,), "", "_scale_inv", dense="", methods=("fp8",)),
    Layout("deepseek", _FP8, ".weight", ".scale", dense=".weight", methods=("fp8",)),
    Layout("deepseek", (MXFP4,), ".weight", ".scale", dense=".weight", methods=("fp8",)),
    WRITTEN[2],
    Layout("compressed-tensors", _FP8, "", "_scale", dense="", methods=("compressed-tensors",)),
    Layout("comfyui", _FP8, "weight", "scale_weight"),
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
