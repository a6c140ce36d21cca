"""`fpconv check`: its time beside two plain forward passes, and its memory beside its weights.

Give `time` or `memory` to run only that half.
"""

import json
import sys

import torch
import transformers
from harness import FPCONV, measure, python, race
from huggingface_hub import snapshot_download
from models import workspace
from safetensors.torch import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a user would write by hand, on the same sample.
TWO_PASSES = """
import sys, torch, transformers
from fpconv.inference.torch.samples.texts import TEXTS
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="right")
inputs = tokenizer([" ".join(pair) for pair in TEXTS[0]], padding=True, return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    wanted, found = model(**inputs).logits, model.half()(**inputs).logits
print((found - wanted).norm() / wanted.norm())
"""
LARGE = {
    "a Gemma 2, with a tied vocabulary of 256k": transformers.Gemma2Config(num_hidden_layers=4),
    "a mixture of 16 experts": transformers.MixtralConfig(
        vocab_size=49_152,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=5,
        num_local_experts=16,
    ),
}


def save_random(config, folder):
    """In bfloat16, a tensor at a time: building the model would take longer than checking it."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures, config.dtype = [type(model).__name__], "bfloat16"
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    untied = dict(model.named_parameters())
    stored = transformers.core_model_loading.revert_weight_conversion(model, untied)
    pool = (0.02 * torch.randn(1_000_003)).bfloat16()
    weight_map = {}
    for number, (name, like) in enumerate(stored.items()):
        values = pool.roll(7919 * number).repeat(like.numel() // len(pool) + 1)[: like.numel()]
        weight_map[name] = f"part{number}.safetensors"
        values = values.view(like.shape) + (like.ndim == 1)
        save_file({name: values}, folder / weight_map[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def time():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download(SMOL, allow_patterns=patterns)
    commands = {
        "float32 and float16, by hand": python(TWO_PASSES, folder),
        "fpconv check --to fp16": [FPCONV, "check", folder, "--to", "fp16"],
    }
    race("SmolLM2-135M-Instruct", commands, runs=3)


def memory():
    print("\nPeak memory of fpconv check --to fp16 (the bound is the weights and 1,000 MB)")
    for name, config in LARGE.items():
        with workspace() as space:
            save_random(config, space.out)
            size = sum(file.stat().st_size for file in space.out.glob("*.safetensors")) / 1e6
            peak = measure([FPCONV, "check", space.out, "--to", "fp16"]).peak_mb
        print(f"  {name:<42}{size:6.0f} MB of weights{peak:7.0f} MB{peak - size:+7.0f} MB")


if __name__ == "__main__":
    for half in sys.argv[1:] or ("time", "memory"):
        {"time": time, "memory": memory}[half]()
