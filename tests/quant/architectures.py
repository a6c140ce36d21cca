"""Tiny random models of transformers' architectures, in the least sizes that all schemes fit."""

import torch
import transformers
from transformers.models.auto import modeling_auto

MODEL_TYPES = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 axk2 aya_vision bamba bart beam beit bert
bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom camembert
clip clip_text_model clip_vision_model codegen cohere cohere2 cohere2_moe ctrl cwm data2vec-text
deberta deberta-v2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deit diffllama dinov2
dinov2_with_registers dinov3_vit distilbert doge dory dots1 electra ernie ernie4_5 ernie4_5_moe esm
eurobert exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint fuyu gemma gemma2
gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text git glm glm4
glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox
gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
granitemoeshared gte helium hrm_text hubert hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax
idefics3 ijepa inkling_text internlm3 internvl iquestcoder jais2 jamba jetmoe jina_embeddings_v3
kimi_linear kolibri1 laguna lara_mini layoutlm lfm2 lfm2_moe lfm2_vl lfm3 llama llama4 llama4_text
llava llava_next llava_onevision longcat_flash longformer longt5 m2m_100 mamba mamba2 marian mbart
megatron-bert mellum minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral
ministral3 mistral mistral3 mixtral mllama modernbert modernbert-decoder moshi mpnet mpt mt5 mvp
nanochat nemotron nemotron_h nllb-moe nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe opt paligemma
param2moe pegasus persimmon phi phi3 phimoe plbart qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5
qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4 qwen4_moe
qwen4_moe_text qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roformer rwkv
sarvam_mla sarvam_moe seed_oss siglip siglip_vision_model smollm3 smolvlm solar_open stablelm
starcoder2 swin swinv2 switch_transformers t5 t5gemma trocr umt5 vaultgemma vit wav2vec2 wavlm
whisper xglm xlm xlm-roberta xlm-roberta-xl xlstm youtu
""".split()  # noqa: SIM905

# The first of these that has a class for an architecture gives its usual one.
_TASKS = (
    *("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    "IMAGE_CLASSIFICATION",
)
_WIDTH, _WIDER = 128, 256  # two blocks of 128 show a misread scale
_SIZES = {
    _WIDTH: (
        "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim lru_width "
        "projection_dim q_lora_rank kv_lora_rank out_hidden_size pooler_hidden_size emb_dim "
        "projector_hidden_size output_embedding_size "
        "attention_hidden_size block_dim conv_dim decoder_hidden_size hidden_size_per_layer_input"
    ),
    _WIDER: (
        "intermediate_size d_ff ffn_dim n_inner hidden_dim ffn_hidden_size encoder_ffn_dim dff "
        "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size block_ff_dim "
        "shared_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size "
        "dense_intermediate_size mamba_d_ssm expert_ffn_hidden_size decoder_intermediate_size"
    ),
    2: (
        "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
        "num_decoder_layers num_encoder_layers decoder_num_hidden_layers "
        "num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads "
        "decoder_attention_heads num_kv_heads linear_num_key_heads linear_num_value_heads "
        "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok "
        "moe_k moe_topk indexer_n_heads"
    ),
    64: (
        "head_dim d_kv v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim "
        "linear_value_head_dim kv_channels vocab_size vocab_size_per_layer_input"
    ),
    32: "image_size rotary_dim mamba_chunk_size",
    16: "mamba_d_state state_size ssm_state_size hc_lowrank num_position_embeddings",
    8: "patch_size",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups spatial_merge_size",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_REQUIRED = ("head_dim", "num_key_value_heads", "vocab_size", "num_experts_per_tok")
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_PROJECTOR = ("vision_output_dim", "projector_input_dim", "projector_output_dim")
_AUDIO = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 4}
_SWIN = {"depths": [1], "num_heads": [2], "window_size": 2}
# What the sizes above leave inconsistent.
_CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "olmo_hybrid": _HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 64,
    },
    "codegen": {"n_head": 4},
    "whisper": {"max_source_positions": 8},
    "swin": _SWIN,
    "swinv2": _SWIN,
    "dots1": {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [4, 6, 6]}},
    "llama4_vision_model": dict.fromkeys(_PROJECTOR, _WIDTH) | {"num_hidden_layers": 1},
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm"), _AUDIO),
    "kimi_linear": {"num_experts_per_token": 2},
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2},
    "gemma3n_text": {"vocab_size_per_layer_input": 64, "intermediate_size": [_WIDER] * 2},
    "internvl_vision": {"image_size": [32, 32], "patch_size": [8, 8]},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
}


def model_class(model_type):
    for mapping in (*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS), "MODEL_MAPPING_NAMES"):
        if names := getattr(modeling_auto, mapping).get(model_type):
            name = names if isinstance(names, str) else names[0]
            if model_type not in ("clip", "siglip") or mapping == "MODEL_MAPPING_NAMES":
                return getattr(transformers, name)
    raise KeyError(model_type)


def _shrink(config):
    """The settings that make a config small, and those of its parts."""
    stated, changes = config.to_dict(), {}
    layers = stated.get("num_hidden_layers")
    for key, value in stated.items():
        part = getattr(config, key, None) if isinstance(value, dict) else None
        if isinstance(part, transformers.PreTrainedConfig):
            changes[key] = {"model_type": part.model_type, **_shrink(part)}
        elif key in _SIZE_OF and (type(value) is int or (value is None and key in _REQUIRED)):
            changes[key] = _SIZE_OF[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            changes[key] = 1 if "pad" in key else 63 if "eos" in key else 2
        elif isinstance(value, list) and len(value) == layers and key != "architectures":
            changes[key] = [
                value[0],
                next((each for each in value[::-1] if each != value[0]), value[0]),
            ]
        elif key == "rope_parameters" and "mrope_section" in (value or {}):
            changes[key] = value | {"mrope_section": [8, 12, 12]}
    if config.is_encoder_decoder:
        changes["decoder_start_token_id"] = 2
    return changes | _CHANGES.get(config.model_type, {})


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrink(config_class()) | changes)


def build(model_type, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    return (
        model_class(model_type)._from_config(tiny_config(model_type, **changes), dtype=dtype).eval()
    )


def sample_inputs(model):
    """Arguments for `forward`, and for `generate` too if the decoder's are left out."""
    config, random = model.config, torch.Generator().manual_seed(0)
    tokens = torch.arange(3, 15)[None]
    shapes = {
        "pixel_values": (1, 3, 32, 32),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 16),
        "input_values": (1, 2000),
    }
    names = [model.main_input_name]
    if config.model_type in ("clip", "siglip"):
        names = ["input_ids", "pixel_values"]
    inputs = {
        name: torch.randn(shapes[name], generator=random).to(model.dtype)
        if name in shapes
        else tokens
        for name in names
    }
    return inputs | ({"decoder_input_ids": tokens[:, :4]} if config.is_encoder_decoder else {})
