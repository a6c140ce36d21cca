"""A block-fp8 folder to bf16, beside a torch script that decodes it shard by shard on the CPU."""

import json

import torch
from harness import FPCONV, python, race
from models import workspace
from safetensors.torch import save_file

TORCH_DECODE = """
import os, pathlib, sys, torch
from safetensors.torch import load_file, save_file
for shard in sorted(pathlib.Path(sys.argv[1]).glob("*.safetensors")):
    tensors, dense = load_file(shard), {}
    for name, q in tensors.items():
        if name.endswith(".weight"):
            scale = tensors[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            dense[name] = (q.float() * scale[: q.shape[0], : q.shape[1]]).to(torch.bfloat16)
    save_file(dense, out := os.path.join(sys.argv[2], shard.name))
    os.fsync(os.open(out, os.O_RDONLY))
"""

with workspace() as space:
    (folder := space.root / "fp8").mkdir()
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    torch.manual_seed(0)
    expert = (torch.randn(2048, 7168) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    for shard in range(4):
        tensors = {}
        for number in range(16):
            tensors[f"layers.{shard}.experts.{number}.weight"] = expert.clone()
            tensors[f"layers.{shard}.experts.{number}.weight_scale_inv"] = torch.rand(16, 56) / 1e3
        save_file(tensors, folder / f"model-{shard + 1:05}-of-00004.safetensors")
    ours = [FPCONV, "cast", folder, "--to", "bf16", "-o", space.out / "bf16", "--backend"]
    commands = {
        "torch script": python(TORCH_DECODE, folder, space.out),
        "fpconv, numba": [*ours, "numba"],
        "fpconv, numpy": [*ours, "numpy"],
    }
    race("940M block-fp8 weights in DeepSeek-V3's expert shape", commands, 3, space.clear)
