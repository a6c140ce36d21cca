"""`fpconv check`: its KL beside whole models', its time, its memory, and the default limits.

Name the parts to run: agreement, time, memory or limits. After `limits`, name models to run only
those. All of `limits` takes about 30 minutes of one core, and gives each real model's memory too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from harness import FPCONV, measure, python, race
from huggingface_hub import snapshot_download
from models import workspace
from safetensors.torch import save_file

import fpconv

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
MODELS = (
    *("EleutherAI/pythia-70m", "EleutherAI/pythia-160m"),
    *("distilbert/distilgpt2", "openai-community/gpt2"),
    *("HuggingFaceTB/SmolLM2-135M", SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", *LARGE),
)
SCHEMES = ("fp8-channel", "nvfp4", "mxfp4")
CORPUS = Path(fpconv.__file__).with_name("inference") / "torch/samples/corpus.txt"
# What a user would write by hand, on the same tokens: two models, each loaded whole.
TWO_PASSES = """
import sys, torch, transformers
corpus, source, other = sys.argv[1:]
texts = open(corpus, encoding="utf-8").read().split("\\n=====\\n")
rows = transformers.AutoTokenizer.from_pretrained(source)(texts).input_ids
ids = torch.tensor([row[:384] for row in rows])
load = transformers.AutoModelForCausalLM.from_pretrained
with torch.no_grad():
    model = load(source, dtype="float32")
    p = model(ids).logits.log_softmax(-1)
    model = model.to(getattr(torch, other)) if other.endswith("float16") else load(other)
    q = model(ids).logits.float().log_softmax(-1)
    print(sum(float((a.exp() * (a - b)).sum()) for a, b in zip(p, q)) / ids.numel())
"""


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
    )


def cast(source, space, to):
    try:
        fpconv.cast_file(source, space.out / to, to)
    except fpconv.Error:  # transformers does not load these experts, but a check reads them
        fpconv.cast_file(source, space.out / to, to, for_="vllm")
    return space.out / to


def run(command):
    """Return what a command prints, and the resources that it used."""
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE)
    return json.load(child.stdout), os.wait4(child.pid, 0)[2]


def cases(space):
    """Yield a title, the peer's command and ours."""
    source = download(SMOL)
    for to, dtype in (("fp16", "float16"), ("bf16", "bfloat16")):
        peer = python(TWO_PASSES, CORPUS, source, dtype)
        yield to, peer, [FPCONV, "check", source, "--to", to]
    scaled = cast(source, space, "nvfp4")
    yield (
        "nvfp4",
        python(TWO_PASSES, CORPUS, source, scaled),
        [FPCONV, "check", source, scaled],
    )


def agreement():
    print(f"\nMean KL of {SMOL}: whole models in transformers, and fpconv check")
    with workspace() as space:
        for title, peer, ours in cases(space):
            (wanted, _), (report, _) = run(peer), run([*ours, "--json"])
            found = report["models"][0]["outputs"][0]["kl_divergence"]
            figures = f"{wanted:12.4g}{found:12.4g}{found / wanted - 1:+8.1%}"
            print(f"  {title:<8}{figures}", flush=True)


def time():
    with workspace() as space:
        for title, peer, ours in cases(space):
            race(f"{SMOL} in {title}", {"two passes by hand": peer, "fpconv check": ours}, runs=3)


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


def memory():
    print("\nPeak memory of fpconv check --to fp16")
    for layers in (3, 30):
        with workspace() as space:
            sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16}
            config = transformers.LlamaConfig(vocab_size=49_152, num_hidden_layers=layers, **sizes)
            save_random(config, space.out)
            size = sum(file.stat().st_size for file in space.out.glob("*.safetensors")) / 1e6
            peak = measure([FPCONV, "check", space.out, "--max-kl", 100]).peak_mb
            print(f"  a Llama of {layers:2} layers{size:6.0f} MB of weights{peak:7.0f} MB")


def limits(*names):
    print("\nMean KL from float32, with the change in perplexity and the logits' relative error")
    for name in names or MODELS:
        with workspace() as space:
            source, targets = download(name), ("fp16", *SCHEMES)
            others = [cast(source, space, to) for to in targets]
            report, used = run([FPCONV, "check", source, *others, "--json"])
        outputs = {to: m["outputs"][0] for to, m in zip(targets, report["models"], strict=True)}
        perplexity = outputs["fp16"]["reference_perplexity"]
        print(f"{name}: perplexity {perplexity:.2f}, checked in {used.ru_maxrss / 1e3:.0f} MB")
        for to, found in {"bf16": outputs["fp16"]["bfloat16"], **outputs}.items():
            kl, change = found["kl_divergence"], found["perplexity"] / perplexity - 1
            verdict = "" if found.get("ok", True) else "  fails"
            print(f"  {to:<12}{kl:10.2g}{change:+9.1%}{found['relative_error']:10.2g}{verdict}")
        sys.stdout.flush()


if __name__ == "__main__":
    if sys.argv[1:2] == ["limits"]:
        limits(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ("agreement", "time", "memory"):
            {"agreement": agreement, "time": time, "memory": memory}[part]()
