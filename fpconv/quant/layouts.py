"""How each producer names a weight and its scales. A new layout is one entry."""

from typing import NamedTuple

from fpconv.core.schemes import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Scheme


class Layout(NamedTuple):
    """`elements`, the scales and `dense` are endings of names that share a stem."""

    producer: str
    schemes: tuple[Scheme, ...]  # those stored under these names
    elements: str
    scale: str
    global_scale: str | None = None
    divides: bool = False  # by the global scale
    dense: str = "weight"
    methods: tuple[str, ...] = ()  # if given, the names prove too little unless a config says so
    grouped: bool = False  # the elements are [..., N, groups, bytes]
    transposed: bool = False  # the dense weight is [..., K, N]
    by_column: bool = False  # the stored weight is [..., K, N], so scales may run down columns
    private: bool = False  # the parts' own names start with an underscore, and the weight's not

    def dense_name(self, elements: str) -> str:
        stem = elements.removesuffix(self.elements)
        module = module_of(stem)
        own = stem[len(module) :]
        return module + (own.removeprefix("_") if self.private else own) + self.dense


def module_of(name: str) -> str:
    """With its last dot, so that a parameter's own name can follow."""
    return "".join(name.rpartition(".")[:2])


_FP8 = (FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, MXFP8)
FP8_WEIGHT_SCALE = Layout("compressed-tensors", _FP8, "weight", "weight_scale")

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
    FP8_WEIGHT_SCALE,
    Layout("deepseek", (FP8_BLOCK,), "weight", "weight_scale_inv"),
    Layout("comfyui", (FP8_TENSOR,), "weight", "weight_scale"),
)
WRITTEN_PRODUCERS = tuple(dict.fromkeys(layout.producer for layout in WRITTEN))


def written_layout(producer: str, scheme: Scheme) -> Layout | None:
    """None if fpconv does not write that scheme in that producer's layout."""
    return next((w for w in WRITTEN if w.producer == producer and scheme in w.schemes), None)


_ALL = (*_FP8, MXFP4)
_DEEPSEEK = (FP8_BLOCK, FP8_TENSOR, MXFP8)
_BY_CONFIG = ("fp8", "mxfp8")
_MODELOPT = Layout("modelopt", (MXFP4,), "weight", "weight_scale", methods=("modelopt",))
_EXPERTS = _MODELOPT._replace(elements="", scale="_weight_scale", dense="", by_column=True)
_TORCHAO = Layout(
    "torchao", (*_ALL, NVFP4), "_qdata", "_scale", dense="", methods=("torchao",), private=True
)

# What is read. The first that matches wins, so one with a global scale precedes its twin without.
LAYOUTS = (
    Layout("gpt-oss", (MXFP4,), "_blocks", "_scales", dense="", grouped=True, transposed=True),
    Layout("gpt-oss", (MXFP4,), ".blocks", ".scales", dense="", grouped=True),
    _TORCHAO._replace(schemes=(NVFP4,), global_scale="_per_tensor_scale"),
    _TORCHAO,
    _MODELOPT._replace(
        schemes=(NVFP4,), global_scale="weight_scale_2", methods=("modelopt", "comfyui")
    ),
    _MODELOPT,
    _EXPERTS._replace(schemes=(NVFP4,), global_scale="_weight_scale_2"),
    _EXPERTS._replace(schemes=_ALL),
    *WRITTEN[:3],
    Layout("deepseek", _DEEPSEEK, "", "_scale_inv", dense=""),
    Layout("deepseek", (MXFP4,), "", "_scale_inv", dense="", methods=_BY_CONFIG),
    Layout(
        "deepseek", (*_DEEPSEEK, MXFP4), ".weight", ".scale", dense=".weight", methods=_BY_CONFIG
    ),
    Layout("mistral", _DEEPSEEK, "weight", "qscale_weight"),
    Layout("compressed-tensors", _FP8, "", "_scale", dense="", methods=("compressed-tensors",)),
    Layout(
        "fbgemm", (FP8_CHANNEL,), "", "_scale", dense="", methods=("fbgemm_fp8",), by_column=True
    ),
    Layout("comfyui", _FP8, "weight", "scale_weight"),
)
# compressed-tensors' integers, in int32 words. They have no Scheme, as nothing writes them.
PACKED_INTEGERS = Layout(
    "compressed-tensors", (), "weight_packed", "weight_scale", methods=("compressed-tensors",)
)

# Tensors beside a weight that mean nothing once it is decoded.
COMPANIONS = (
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "output_scale",
    "activation_scale",
    "act_per_tensor_scale",
    "qscale_act",
    "scale_input",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "comfy_quant",
)
# And those that belong to the whole model: ComfyUI's marker, and the attention cache's scales.
MARKERS = ("scaled_fp8", "k_scale", "v_scale", "q_scale", "kv_scale")

# Endings of names that can only be a weight's scale.
SCALE_ENDINGS = (
    "weight_scale",
    "weight_scale_2",
    "_scale_inv",
    "scale_weight",
    "weight_global_scale",
)

# Endings of names that give away a scheme which is not ours to decode.
FOREIGN = {
    "GPTQ or AWQ": ("qweight", "qzeros"),
    "bitsandbytes": (".absmax", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
    "pre_quant_scale": ("pre_quant_scale",),
}

# Endings of names that only a quantised checkpoint has.
SIGNS = (
    *SCALE_ENDINGS,
    *(ending for endings in FOREIGN.values() for ending in endings),
    "qscale_weight",
    "scaled_fp8",
    "comfy_quant",
)
