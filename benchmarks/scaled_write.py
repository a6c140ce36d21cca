"""SmolLM2-135M-Instruct to scaled schemes, beside llmcompressor's `model_free_ptq`.

    python benchmarks/scaled_write.py [PEER]

PEER is a folder that `pip install --target` filled with llmcompressor, if it is not installed here.
"""

import os
import shutil
import sys

from harness import FPCONV, python, race
from models import workspace
from scaled_accuracy import smollm

PEER = """
import os, sys
source, out, scheme, *paths = sys.argv[1:]
sys.path[:0] = paths
from llmcompressor import model_free_ptq
model_free_ptq(source, out, scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
os.fsync(os.open(out + "/model.safetensors", os.O_RDONLY))
"""

with workspace() as space:
    source, out = smollm(space.root), space.out / "scaled"
    os.environ["FPCONV_CACHE_DIR"] = str(space.root / "cache")
    first_run = ["env", f"FPCONV_CACHE_DIR={space.out / 'empty'}"]
    for scheme, preset in (("fp8-channel", "FP8_DYNAMIC"), ("nvfp4", "NVFP4A16")):
        ours = [FPCONV, "cast", source, "--to", scheme, "-o", out]
        commands = {
            "llmcompressor": python(PEER, source, out, preset, *sys.argv[1:]),
            "fpconv": ours,
            "fpconv, empty loop cache": [*first_run, *ours],
            "fpconv, numpy": [*ours, "--backend", "numpy"],
        }
        race(f"to {scheme}; only fpconv searches its scales", commands, 2, space.clear)

    (large := space.root / "large").mkdir()
    shutil.copy(source / "config.json", large)
    space.repeated(source / "model.safetensors", 10, "large/model.safetensors")
    commands = {
        name: [FPCONV, "cast", folder, "--to", "nvfp4", "-o", out]
        for name, folder in (("fpconv", source), ("fpconv, ten times the size", large))
    }
    race("memory, to nvfp4", commands, 1, space.clear)
