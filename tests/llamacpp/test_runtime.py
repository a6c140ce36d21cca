"""Our GGUF files in llama.cpp itself, whose programs must be on the PATH."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fpconv
from fpconv.llamacpp.tensors import read_hyperparameters, view_like
from fpconv.source.source import open_source
from tests.llamacpp.models import (
    AWKWARD,
    MODELS,
    PROSE,
    TOKENIZERS,
    llama_logits,
    llama_tokens,
    run_llama,
    save_tokenizer,
)

pytestmark = pytest.mark.runtimes
NUMPY = {"bfloat16": ml_dtypes.bfloat16} | {
    name: name for name in ("float16", "float32", "float64")
}


def transformers_logits(folder, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(tokens).long()[None]).logits[0].numpy()


def decode_like(source, path, folder):
    """Make a transformers folder of the values in a GGUF file."""
    with open_source(source) as like, open_source(path) as file:
        viewed, _ = view_like(file.tensors, like.tensors, read_hyperparameters(like))
        values = {t.name: t.read_all().view(NUMPY[t.dtype.name]).reshape(t.shape) for t in viewed}
    folder.mkdir()
    fpconv.save(values, folder / "model.safetensors", "fp32", metadata={"format": "pt"})
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    return folder


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_transformers(saved, here, name):
    fpconv.cast_file(saved(name), "model.gguf", "fp32")
    tokens, logits = llama_logits(Path("model.gguf"), PROSE)
    assert len(tokens) > 64  # past the original length of the scaled RoPEs
    assert distance(logits, transformers_logits(saved(name), tokens)[-1]) < 1e-4


@pytest.mark.parametrize("to", ["bf16", "fp16", "q8_0", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", [name for name in MODELS if " " not in name or "bias" in name])
def test_llama_cpp_computes_with_the_values_that_we_measured(saved, here, name, to):
    rule = {"*embed*": to, "lm_head*": to} if name in ("llama", "qwen2") else None
    if (name, to) == ("qwen2", "nvfp4"):  # its head is tied
        with pytest.raises(fpconv.UsageError, match="head too"):
            fpconv.cast_file(saved(name), "model.gguf", to, rule=rule)
        rule = {"*embed*": "mxfp4"}
    fpconv.cast_file(saved(name), "model.gguf", to, rule=rule)
    tokens, logits = llama_logits(Path("model.gguf"), PROSE)
    decoded = decode_like(saved(name), "model.gguf", here / "decoded")
    # llama.cpp rounds the activations too: to 16 bits, or beside blocks to 8.
    assert distance(logits, transformers_logits(decoded, tokens)[-1]) < 0.05


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokens_agree_with_each_kind_of_tokenizer(llama, kind):
    tokenizer = save_tokenizer(llama, kind)
    fpconv.cast_file(llama, "model.gguf")
    assert llama_tokens("model.gguf", AWKWARD + PROSE) == tokenizer.encode(AWKWARD + PROSE).ids


def download(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def assert_tokens_agree(folder, path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = "".join(token.content for token in tokenizer.get_added_tokens_decoder().values())
    text = AWKWARD + special + Path(__file__).read_text("utf-8")
    assert llama_tokens(path, text) == tokenizer.encode(text).ids
    return tokenizer


def answer(path):
    question = "What is the capital of France?"
    settings = ("-n", 24, "-c", 256, "--temp", 0, "--jinja", "--single-turn")
    return run_llama("llama-completion", "-m", path, "-p", question, *settings)[0]


@pytest.mark.models
def test_a_real_model_has_its_tokens_and_its_perplexity(here):
    folder, length = download("HuggingFaceTB/SmolLM2-135M-Instruct"), 256
    fpconv.cast_file(folder, "model.gguf", "bf16")
    text = Path(__file__).parents[2].joinpath("README.md").read_text("utf-8")
    tokens = assert_tokens_agree(folder, "model.gguf").encode(text).ids[:length]
    Path("text.txt").write_text(text, "utf-8")
    arguments = ("-m", "model.gguf", "-f", "text.txt", "-c", length, "--chunks", 1, "--no-escape")
    measured = re.search(r"PPL = ([\d.]+)", "".join(run_llama("llama-perplexity", *arguments)))
    logits = transformers_logits(folder, tokens)[length // 2 : -1]  # it scores the second half
    losses = np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), tokens[length // 2 + 1 :]]
    assert float(measured[1]) == pytest.approx(np.exp(losses.mean()), rel=0.01)


@pytest.mark.models
def test_a_real_mixture_of_experts_is_small_and_answers(here):
    folder = download("ibm-granite/granite-3.1-1b-a400m-instruct")
    fpconv.cast_file(folder, "model.gguf", "mxfp4")
    assert Path("model.gguf").stat().st_size < 850e6
    assert_tokens_agree(folder, "model.gguf")
    assert "Paris" in answer("model.gguf")
