import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import fpconv
from tests.checkpoints import as_dtype, assert_equal
from tests.quantised import quantise

pytestmark = pytest.mark.models
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_equal_to_torch_bit_for_bit(here, name, backend):
    source = hf_hub_download(name, "model.safetensors")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        fpconv.cast_file(source, "out.safetensors", dtype, all=True, force=True, backend=backend)
        assert_equal(load_file("out.safetensors"), as_dtype(load_file(source), dtype))


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "prompt"),
    [
        ("distilbert/distilgpt2", AutoModelForCausalLM, torch.bfloat16, "one, two, three, four,"),
        (
            "google/flan-t5-small",
            AutoModelForSeq2SeqLM,
            torch.float16,
            "Translate to German: Thank you.",
        ),
    ],
)
def test_the_folder_generates_the_same_text(here, name, kind, dtype, prompt):
    fpconv.cast_file(f"hf://{name}", "out", dtype)
    converted = kind.from_pretrained("out", dtype="auto")
    assert converted.dtype == dtype
    tokens = AutoTokenizer.from_pretrained("out")(prompt, return_tensors="pt")
    texts = [
        model.generate(**tokens, max_new_tokens=6, do_sample=False)
        for model in (converted, kind.from_pretrained(name))
    ]
    assert torch.equal(*texts)


def test_the_hub_from_a_fresh_process_online_and_off(spawn, monkeypatch):
    command = ("stats", "hf://openai/whisper-tiny", "--json")
    online = spawn(*command).json["totals"]["parameters"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert spawn(*command).json["totals"]["parameters"] == online == 37_760_640


def test_advice_on_models_that_are_secretly_16_bit():
    assert "Choose fp16: it loses nothing" in fpconv.stats("hf://openai/whisper-tiny").advice[0]
    advice = fpconv.stats("hf://google-t5/t5-small@main/model.safetensors").advice
    assert "Choose bf16: it loses nothing" in advice[0] and "--keep-on inexact" in advice[-1]


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"])
@torch.no_grad()
def test_quantised_and_brought_back(here, preset):
    def logits(model):
        return model(
            **AutoTokenizer.from_pretrained(SMOL)("The capital of France is", return_tensors="pt")
        ).logits

    quantised = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    quantise(quantised, preset, "m", max_shard_size="50MB")
    fpconv.cast_file("m", "out", "bf16")
    ours = AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    theirs = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    original = logits(theirs)
    theirs.load_state_dict({name: quantised.state_dict()[name] for name in theirs.state_dict()})
    ours, theirs = logits(ours), logits(theirs)
    if preset == "NVFP4A16":  # the library rounds twice, which matters far less than quantising did
        assert (ours - theirs).norm() < 0.05 * (original - theirs).norm()
    else:
        assert torch.equal(ours, theirs)
