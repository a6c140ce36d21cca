"""Tiny models of each architecture with tokenizers of each kind, and llama.cpp's own programs."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

PROSE = (
    "It's the 21st century, and we've counted 1234567 sheep; THEY'RE asleep.\n\n"
    "def mean(values):\n    return sum(values) / len(values)  # never empty\n"
    "The naïve café on the straße sells 日本語 books and привет cards.\n"
)
AWKWARD = (
    "It's  I'LL we'Ve 12345678 3.14159 1,000,000 ½ ² x1y22z333\r\n\r\n\t\ttabs   and   spaces  \n"
    "naïve café Ünïcödé 日本語のテキスト 한국어 привет مرحبا 🦙👨‍👩‍👧 \u00a0nbsp https://a.b/c?d=e&f\n"
    "<|end|>after a special token, camelCaseWord __init__ !!!??? ''' \n\n\n end "
)
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "default")
VOCABULARY_SIZE = 640
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"

_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 64}
_GRANITE = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_SHORT = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT}
# Each name starts with the model's type.
MODELS = {
    "llama": {},
    "llama biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama 3": {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "llama yarn": {"rope_parameters": {"rope_type": "yarn", **_SHORT}},
    "mistral": {"head_dim": 64, "sliding_window": 200},
    "mixtral": _EXPERTS,
    "qwen2": {"tie_word_embeddings": True},
    "qwen2 yarn": {"rope_parameters": {"rope_type": "yarn", **_SHORT}},
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 256},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": {**_QWEN_EXPERTS, "norm_topk_prob": True},
    "qwen3_moe stacked": {**_QWEN_EXPERTS, "norm_topk_prob": True},
    "granite": _GRANITE,
    "granite biased": {**_GRANITE, "attention_bias": True, "mlp_bias": True},
    "granite 3": {**_GRANITE, "rope_parameters": _LLAMA3_ROPE},
    "granitemoe": _GRANITE | _EXPERTS,
    "granitemoeshared": {**_GRANITE, **_EXPERTS, "shared_intermediate_size": 64},
}


@cache
def train_tokenizer(kind):
    """Train a tokenizer that splits text as those which llama.cpp calls `kind` do."""
    from tokenizers import (
        Regex,
        Tokenizer,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    if kind == "default":
        return _train_sentencepiece()
    regex = {"llama-bpe": _LLAMA3, "dbrx": _LLAMA3, "qwen2": PRETOKENIZE_REGEX, "tekken": _TEKKEN}
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    if kind in regex:
        how = ("removed", True) if kind == "dbrx" else ("isolated", False)
        steps = [pre_tokenizers.Split(Regex(regex[kind]), *how)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in regex)
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    # Trained across the splits, it has merges that only the right splitting keeps from use.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        initial_alphabet=to_bytes.alphabet(),
        max_token_length=5,
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE, AWKWARD], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.normalizer = normalizers.NFC() if kind == "qwen2" else None
    tokenizer.add_special_tokens(["<s>", "</s>", "<|end|>"])
    tokenizer.add_tokens(["camelCase"])
    if kind == "llama-bpe":
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return tokenizer


def _train_sentencepiece():
    """Train with SentencePiece, and convert as transformers did for Llama 2 and Mistral."""
    import io

    import sentencepiece
    from tokenizers import AddedToken, Tokenizer, models, normalizers, processors
    from transformers.convert_slow_tokenizer import generate_merges

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((PROSE + AWKWARD[:90]).split("\n")),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=520,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    scores = {trained.id_to_piece(n): trained.get_score(n) for n in range(len(trained))}
    ids = {piece: n for n, piece in enumerate(scores)}
    merges = generate_merges(ids, scores)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    special = [AddedToken(text, normalized=False) for text in ("<unk>", "<s>", "</s>", "<|end|>")]
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save_tokenizer(folder, kind="smollm"):
    tokenizer = train_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    stops = [tokenizer.token_to_id(text) for text in ("</s>", "<|end|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return tokenizer


def save_model(folder, name, **changes):
    """Save a random bfloat16 model, in which every tensor moves the logits."""
    import torch
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    settings = {**sizes, "vocab_size": VOCABULARY_SIZE, **MODELS[name], **changes}
    config = transformers.AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(*(1, 0.2) if "norm" in key else (0, 0.3 if "bias" in key else 0.08))
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format="stacked" not in name)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_gguf(path):
    """Read the metadata, and each tensor's type and values, with llama.cpp's Python package."""
    reader = gguf.GGUFReader(path)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    for name in [name for name in values if name.endswith(".scale")]:
        weight = name.replace(".scale", ".weight")
        values[weight] = (values[weight].T * values.pop(name).astype(np.float64)).T
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, types, values


def run_llama(program, *arguments):
    if not shutil.which(program):
        pytest.fail(f"{program} is not on the PATH; docs/development.md says how to get it")
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def llama_tokens(path, text):
    prompt = Path(f"{path}.txt")
    prompt.write_bytes(text.encode())
    arguments = ("-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable")
    return json.loads(run_llama("llama-tokenize", *arguments)[0])


def llama_logits(path, text):
    """Return the tokens of a text, and the logits that follow the last."""
    out = Path(f"{path}.logits")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup")
    run_llama(
        "llama-debug", "-m", path, "-p", text, *exact, "--save-logits", "--logits-output-dir", out
    )
    stem = out / f"llamacpp-{path.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
