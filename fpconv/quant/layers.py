"""Telling a Linear layer's weight from other tensors, by names and shapes alone.

The tables hold what transformers, diffusers and ComfyUI call their layers. A name that is in none
of them is unknown, and never taken for a Linear.
"""

import re
from collections.abc import Iterable, Mapping

from fpconv.core.reasons import Kind, Reason

UNKNOWN = Reason(Kind.LAYER, "its name does not say what kind of layer it is")
CONV1D = Reason(Kind.LAYER, "a Conv1D, which is a Linear that is stored transposed")
EMBEDDING = Reason(Kind.VOCABULARY, "an embedding")
HEAD = Reason(Kind.VOCABULARY, "a head")
TIED_HEAD = Reason(Kind.VOCABULARY, "left out, as the loader uses the embedding for the head")
IN_TOWER = Reason(Kind.LAYER, "part of a vision or audio tower")
STACKED = Reason(Kind.LAYER, "stacked experts, in a form that this layout has no scales for")

# These also go into configs, where they match a module's name from its start.
OUTSIDE_LAYERS = r"(?=\w)(?!(.*\.)?\d+\.)"
TOWER = r"(.*[._])?(vision|visual|image|vit|vpm|sam|audio|speech|sound|projector|connector)[._]"
ROUTER = r".*router|(.*\.)?(gate|shared_expert_gate|weights_proj)(\.wg)?$"

_LONGEST_NAME = 500  # the patterns below are slow on far longer ones
_DENSE = (
    (r"(.*\.)?(lm_head|embed_out|output_layer)$|(.*\.)?(\w+_)?(heads?|classifier)(\.|$)", HEAD),
    (
        r".*(embed|codebook|relative_attention_bias|(pos|label)_emb)|(.*\.)?(wte|wpe|shared)$",
        EMBEDDING,
    ),
    (ROUTER, Reason(Kind.LAYER, "a router")),
    (r"(first_stage_model|vae)\.", Reason(Kind.LAYER, "part of the VAE")),
    (OUTSIDE_LAYERS, Reason(Kind.LAYER, "outside the repeated layers")),
    (r".*DenseReluDense\.wo$", Reason(Kind.LAYER, "T5's wo, which its loader keeps in float32")),
    (
        r".*\.(dt_proj|x_proj|wo_a|eh_proj)$|.*\.(compressor|\w+_message_gate)\.",
        Reason(Kind.LAYER, "its loader reads it bare"),
    ),
    (r"(.*[._])?lora[._]", Reason(Kind.LAYER, "a LoRA adapter")),
)
_DENSE_MATCHERS = [(re.compile(pattern).match, reason) for pattern, reason in _DENSE]

_VOCABULARY = ("embed_tokens", "embed_in", "embeddings", "wte", "lm_head", "embed_out")

_LINEAR = re.compile(
    r"""(.*\.)?(
      \w*proj(ection)?(_\w+|\.\d+)? | \w*linear\w* | \w*dense\w* | (\w+_)?lin\d? | fc(\d+|_in|_out)
    | (\w+_)?(query|key|value)(_\w+)? | [qkvo] | qkv | project_[qkv] | [kv]_img
    | [wW](qkv|kv|[qkvoi])(_\w+)? | w_?([0-3]|12|out|qkv) | to_([qkv]|kv|qkv|add_out|out(\.0)?)
    | (attn|attention|ff)_out | (attn|attention)\.out(put)? | ffn(_output)? | layer_?[12]
    | pwconv\d | reduction | receptance | (\w*mlp|ffn?|net|\w*modulation|\w+_mod|emb_layers)\.\d+
    )$""",
    re.VERBOSE,
)

# GPT-2's names, which later models kept for real Linear layers. Only the config tells them apart.
_GPT2_NAMES = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc(_[01])?)$")
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_LINEAR_MODELS = ("gpt_bigcode", "gpt_neo", "starcoder2", "exaone", "qwen")

# What runtimes join into one matrix, where they lie side by side in one module, and their names
# for that matrix.
_FUSED = {
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("q", "k", "v"): ("qkv_proj", "qkv"),
    ("wq", "wk", "wv"): ("qkv_proj", "wqkv"),
    ("to_q", "to_k", "to_v"): ("to_qkv",),
    ("add_q_proj", "add_k_proj", "add_v_proj"): ("to_added_qkv",),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"): (
        "fused_qkv_a_proj",
        "fused_qkv_a_proj_with_mqa",
    ),
    ("wq_a", "wkv_a_with_mqa", "wkv"): ("fused_wqa_wkv", "wqkv_a"),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("gate_up_proj", "w13"),
    ("wi_0", "wi_1"): (),
    ("c_fc_0", "c_fc_1"): ("gate_up_proj",),
}
_GROUP_OF = {name: names for names in _FUSED for name in names}
EXPERT = re.compile(r"(.*\.experts)\.\d+\.")

# ComfyUI renames such a model's weights as it loads them (`comfy/model_detection.py`).
_DIFFUSERS_NAME = re.compile(
    r"((single|joint)_transformer_blocks|down_blocks|pos_embed\.proj|condition_embedder)\."
    r"|noise_refiner\.\d+\.attention\.to_k\."
)
_ORIGINAL_IN_DIFFUSERS = "QwenImageTransformer2DModel"  # which has no other names


def why_not_a_matrix(name: str, shape: tuple[int, ...]) -> Reason | None:
    """Say why no layout has a place for this tensor's scales, if that is so."""
    if len(shape) < 2:
        return Reason(Kind.LAYER, "a norm, bias or other vector")
    if len(shape) > 2:
        other = Reason(Kind.LAYER, "a convolution or other non-matrix")
        return STACKED if len(shape) == 3 and re.search("expert|moe", name) else other
    bare = Reason(Kind.LAYER, "a bare matrix, not a layer's weight")
    return None if name.endswith(".weight") else bare


def why_not_linear(module: str, model_types: frozenset[str]) -> Reason | None:
    """Say why a module is no Linear that is fit to scale. `model_types` are the config's."""
    if len(module) > _LONGEST_NAME:
        return UNKNOWN
    for match, reason in _DENSE_MATCHERS:
        if match(module):
            return reason
    if _GPT2_NAMES.match(module):
        if model_types.intersection(_CONV1D_MODELS):
            return CONV1D
        return None if model_types.intersection(_LINEAR_MODELS) else UNKNOWN
    return None if _LINEAR.match(module) else UNKNOWN


def is_vocabulary(module: str) -> bool:
    """Whether a module is a language model's embedding of tokens, or its head."""
    return module.rpartition(".")[2] in _VOCABULARY


def in_tower(module: str) -> bool:
    return bool(re.match(TOWER, module))


def fused_group(module: str) -> str:
    """Give the key of the layers that a runtime joins into one matrix."""
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _GROUP_OF.get(leaf, (leaf,))[0]


def fused_names(module: str) -> list[str]:
    """Name the matrix that a runtime may join this layer into."""
    parent, dot, leaf = module.rpartition(".")
    return [parent + dot + name for name in _FUSED.get(_GROUP_OF.get(leaf, ()), ())]


def experts_module(name: str, *, is_stack: bool) -> str | None:
    """Name the module of experts that a matrix or a stack belongs to, as runtimes call it."""
    if not is_stack:
        return expert[1] if (expert := EXPERT.match(name)) else None
    parent, found, _ = name.rpartition(".experts.")
    return f"{parent if found else name.removesuffix('.weight').rpartition('.')[0]}.experts"


def is_model(names: Iterable[str], config: Mapping[str, object]) -> bool:
    """Whether tensors of these names are a model's, and not just arrays."""
    weights = (name for name in names if name.endswith(".weight"))
    has_layers = any(not re.match(OUTSIDE_LAYERS, name) for name in weights)
    return has_layers or "model_type" in config or "_class_name" in config


def has_diffusers_names(names: Iterable[str], config: Mapping[str, object]) -> bool:
    """Whether a diffusion model has diffusers' names, and not those of its original release."""
    if "_diffusers_version" in config:
        return config.get("_class_name") != _ORIGINAL_IN_DIFFUSERS
    return any(map(_DIFFUSERS_NAME.match, names))
