"""Small random models of each kind, saved as their libraries save them."""

import json
from functools import cache

import torch

from fpconv.inference.torch.evaluator import TorchEvaluator
from fpconv.inference.torch.samples.texts import CAPTIONS, TEXTS

TEXT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = {key: TEXT[key] for key in TEXT if key != "vocab_size"} | {
    "image_size": 32,
    "patch_size": 8,
}
SPEECH = {"d_model": 16, "vocab_size": 300, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 1, "ffn_dim": 16}.items()
}
TRANSFORMERS = {
    "LlamaForCausalLM": TEXT,
    "MixtralForCausalLM": TEXT
    | {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2},
    "GPT2LMHeadModel": TEXT,
    "GPT2ForSequenceClassification": TEXT,
    "PhiForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {
        "vocab_size": 300,
        "d_model": 32,
        "d_ff": 48,
        "d_kv": 8,
        "num_layers": 2,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": VISION,
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION},
    "CLIPTextModel": TEXT,
    "WhisperForConditionalGeneration": SPEECH | {"bos_token_id": 1, "eos_token_id": 2},
    "Wav2Vec2ForCTC": TEXT | {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 16},
}
BLOCKS = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
UNET = BLOCKS | {
    "sample_size": 8,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 32,
    "attention_head_dim": 2,
}
DIT = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
DIFFUSERS = {
    "AutoencoderKL": BLOCKS
    | {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    },
    "UNet2DConditionModel": UNET,
    "DiTTransformer2DModel": DIT | {"sample_size": 8},
    "SD3Transformer2DModel": DIT
    | {
        "sample_size": 8,
        "joint_attention_dim": 8,
        "caption_projection_dim": 16,
        "pooled_projection_dim": 8,
    },
    "FluxTransformer2DModel": DIT
    | {
        "in_channels": 4,
        "num_single_layers": 1,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
        "axes_dims_rope": (2, 2, 4),
        "guidance_embeds": True,
    },
}


def build(name, **changes):
    torch.manual_seed(0)
    if name in DIFFUSERS:
        import diffusers

        return getattr(diffusers, name)(**DIFFUSERS[name] | changes).eval()
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**TRANSFORMERS[name] | changes)).eval()


# Whichever of these a family's config has, it gets.
SMALL = TEXT | {
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 8},
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"), 48),
    **{"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **{"attn_layer_period": 2, "attn_layer_offset": 1, "word_embed_proj_dim": 16},
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"), 8),
    **{"qk_rope_head_dim": 8, "intermediate_size_mlp": 48, "use_mamba_kernels": False},
    **{"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
}
SPECIAL = {
    "deepseek_v3": {"num_key_value_heads": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "qwen3_next": {"num_hidden_layers": 4},
    "lfm2": {"full_attn_idxs": [1]},
    "gemma3n_text": {
        **{"num_hidden_layers": 10, "num_kv_shared_layers": 5, "laurel_rank": 4},
        **{"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
    },
}


def language_model(family, **changes):
    import transformers

    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[family]
    known = vars(kind()).keys() | kind.attribute_map.keys()
    sizes = {key: value for key, value in SMALL.items() if key in known}
    config = kind(**sizes | SPECIAL.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@cache
def tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    texts = [*CAPTIONS, *(text for pairs in TEXTS for pair in pairs for text in pair)]
    trained.train_from_iterator(texts, vocab_size=290, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)


def save(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    if hasattr(model.config, "vocab_size") or hasattr(model.config, "text_config"):
        tokenizer().save_pretrained(folder)
    return folder


def overflowing_t5():
    """Its weights fit float16, and the output of one feed-forward layer does not."""
    model = build("T5ForConditionalGeneration")
    layer = model.encoder.block[1].layer[1].DenseReluDense
    layer.wi.weight.data *= 500
    layer.wo.weight.data *= 500
    return model


def overflowing_vae():
    model = build("AutoencoderKL")
    model.decoder.conv_in.weight.data *= 500
    model.post_quant_conv.weight.data *= 5000
    return model


def save_pipeline(folder, vae):
    parts = {
        "text_encoder": build("CLIPTextModel"),
        "unet": build("UNet2DConditionModel"),
        "vae": vae,
    }
    index = {"_class_name": "StableDiffusionPipeline", "safety_checker": [None, None]}
    for name, model in parts.items():
        model.save_pretrained(folder / name)
        index[name] = [type(model).__module__.partition(".")[0], type(model).__name__]
    tokenizer().save_pretrained(folder / "tokenizer")
    index["tokenizer"] = ["transformers", "PreTrainedTokenizerFast"]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def run(module, sample, dtype):
    return TorchEvaluator(module, dtype).run([sample])[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
