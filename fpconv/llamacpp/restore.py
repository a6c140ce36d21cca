"""Working out the config and the tokenizer of a GGUF file, so that transformers can run it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, Keys, TokenType

from fpconv.containers.base import Checkpoint
from fpconv.containers.gguf import find_value
from fpconv.core.errors import InputError, first_line
from fpconv.llamacpp.architectures import ARCHITECTURES, EMBEDDING, HEAD, ROPE_FACTORS, Architecture
from fpconv.llamacpp.vocabulary import (
    MARK_SPACES,
    PRE_TOKENIZERS,
    PREPEND_SPACE,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from fpconv.storage.jsonfile import CONFIG

Json = dict[str, Any]

# GGUF's keys, after the architecture's name, and those of a config.
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_IMPLIED = ("vocab_size", "attention.value_length", "rope.dimension_count", "expert_count")
# Names that llama.cpp's converter gives to the same rules.
_ALIASES = {"refact": "smollm", "starcoder": "smollm", "llama3": "llama-bpe", "smaug-bpe": "dbrx"}
_ALIASES |= {"deepseek-r1-qwen": "qwen2"}


def restore_folder(label: str, file: Checkpoint, folder: Path) -> None:
    """Write all of a transformers folder but its weights. Raise InputError if that cannot be.

    A tokenizer that we have no rules for is left out, as only a check's source needs one.
    """
    if file.unread:
        raise InputError(
            f"{label}: {file.unread[0].name} cannot be run, as {file.unread[0].reason}; "
            "measure it with llama-perplexity --kl-divergence"
        )
    try:
        documents = {CONFIG: _restore_config(file), **_restore_tokenizer(file)}
    except (ValueError, TypeError, LookupError) as error:
        cause = first_line(error) if type(error) is ValueError else "its metadata is incomplete"
        raise InputError(
            f"{label}: fpconv cannot run it, as {cause}; compare its weights with `fpconv diff`"
        ) from error
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document), "utf-8")


def _restore_config(file: Checkpoint) -> Json:
    name, tensors = (
        find_value(file.origin, Keys.General.ARCHITECTURE),
        {t.name: t for t in file.tensors},
    )
    own = (key for key in file.origin if key.startswith(f"{name}."))
    stated = {key.removeprefix(f"{name}."): find_value(file.origin, key) for key in own}
    has_experts, has_shared = (
        f"blk.0.ffn_up_{kind}.weight" in tensors for kind in ("exps", "shexp")
    )

    def fits(record: Architecture) -> bool:
        kind = MODEL_ARCH_NAMES[record.name], bool(record.expert_width), bool(record.shared_width)
        return kind == (name, has_experts, has_shared)

    if not (model_type := next((key for key in ARCHITECTURES if fits(ARCHITECTURES[key])), None)):
        raise ValueError(f"its architecture is {name!s:.40}")
    record = ARCHITECTURES[model_type]
    keys = {**_SETTINGS, **record.multipliers, "expert_feed_forward_length": record.expert_width}
    keys["expert_shared_feed_forward_length"] = record.shared_width
    if unknown := stated.keys() - {*keys, *_ROPE, *_IMPLIED}:
        raise ValueError(f"it has the setting {min(unknown):.60}")
    config = {keys[key]: stated[key] for key in keys if keys[key] and key in stated}
    config.setdefault("head_dim", config["hidden_size"] // max(config["num_attention_heads"], 1))
    if config["num_hidden_layers"] > len(tensors):
        raise ValueError("it lacks most of its layers")
    if stated.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise ValueError("its RoPE turns only part of a head")
    rope = {"rope_theta": 1e4} | {_ROPE[key]: stated[key] for key in _ROPE if key in stated}
    rope["rope_type"] = str(rope.get("rope_type", "none")).replace("none", "default")
    if factors := tensors.get(ROPE_FACTORS):  # only LongRoPE takes a factor for each frequency
        listed = factors.read_all().view(np.float32).tolist()
        rope |= {"rope_type": "longrope", "short_factor": listed, "long_factor": listed}
        rope |= {"factor": 1.0, "attention_factor": 1.0}
    return config | {
        **record.needs,
        **dict.fromkeys(("num_experts", "num_local_experts"), stated.get("expert_count")),
        "dtype": "float32",  # as llama.cpp's activations are
        "model_type": model_type,
        "architectures": [
            model_type.replace("moe", "_moe_").title().replace("_", "") + "ForCausalLM"
        ],
        "vocab_size": tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": HEAD not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": rope,
        "sliding_window": None,
    }


def _restore_tokenizer(file: Checkpoint) -> dict[str, Json]:
    """Make tokenizer.json and its config, by their files' names."""

    def stated(key: str) -> Any:
        return find_value(file.origin, f"tokenizer.ggml.{key}")

    tokens, kinds = stated("tokens") or [], stated("token_type")
    ids = {text: index for index, text in enumerate(tokens)}
    name = _ALIASES.get(stated("pre"), stated("pre"))
    rules = next((rules for rules in PRE_TOKENIZERS if PRE_TOKENIZERS[rules] == name), None)
    model: Json = {"type": "BPE", "vocab": ids}
    if is_sentencepiece := stated("model") == "llama":
        scores = stated("scores")
        pieces = {text: None for text in ids if kinds[ids[text]] == TokenType.NORMAL}
        best_first = sorted(pieces, key=lambda text: -scores[ids[text]])
        cuts = ([text[:at], text[at:]] for text in best_first for at in range(1, len(text)))
        model |= {"merges": [cut for cut in cuts if pieces.keys() >= {*cut}], "byte_fallback": True}
        steps: list[Json] = [PREPEND_SPACE] * (stated("add_space_prefix") is not False) + [
            MARK_SPACES
        ]
        unmark = {"type": "Replace", "pattern": {"String": MARK_SPACES["content"]}, "content": " "}
        stages = {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "decoder": {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}]},
        }
    elif stated("model") == "gpt2" and rules:
        model |= {"merges": stated("merges"), "ignore_merges": rules[1]}
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        to_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        steps = [
            *(split | {"pattern": {"Regex": p}} for p in rules[0]),
            {"type": "ByteLevel", **to_bytes},
        ]
        stages = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
        }
    else:
        return {}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": kind == TokenType.CONTROL, **plain}
        for index, kind in enumerate(kinds)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    ends = ((end, stated(f"{end}_token_id")) for end in ("bos", "eos"))
    adds_bos = stated("add_bos_token")
    settings = {f"{end}_token": tokens[index] for end, index in ends if index is not None} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": find_value(file.origin, Keys.Tokenizer.CHAT_TEMPLATE),
    }
    if (is_sentencepiece or model["ignore_merges"]) if adds_bos is None else adds_bos:
        start, text = settings["bos_token"], {"Sequence": {"id": "A", "type_id": 0}}
        stages["post_processor"] = {
            "type": "TemplateProcessing",
            **dict.fromkeys(
                ("single", "pair"), ({"SpecialToken": {"id": start, "type_id": 0}}, text)
            ),
            "special_tokens": {start: {"id": start, "ids": [ids[start]], "tokens": [start]}},
        }
    document = {"version": "1.0", "added_tokens": added, "model": model, **stages}
    return {TOKENIZER: document, TOKENIZER_CONFIG: settings}
