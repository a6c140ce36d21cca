"""Folders, .npy and .pt beside one safetensors file, all with bart-large-cnn's values, to bf16."""

import subprocess

import numpy as np
import torch
from harness import FPCONV, median_seconds, python, race
from huggingface_hub import save_torch_state_dict
from models import bart, workspace
from safetensors.torch import load_file

import fpconv

TORCH_PT = """
import os, sys, torch
torch.save({k: v.to(torch.bfloat16) for k, v in torch.load(sys.argv[1]).items()}, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
# Mapped pages count toward a process's peak, so this samples the rest (on Linux).
UNMAPPED_PEAK = """
import re, sys, threading, time, fpconv
peak = 0
def sample():
    global peak
    while True:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.005)
threading.Thread(target=sample, daemon=True).start()
fpconv.cast_file(sys.argv[1], sys.argv[2], force=True, backend="numba")
print(f"  peak without mapped pages, {sys.argv[3]}: {peak / 1e3:.0f} MB")
"""

with workspace() as space:
    root, tensors = space.root, load_file(bart())
    (root / "folder").mkdir()
    save_torch_state_dict(tensors, root / "folder", max_shard_size="250MB")
    np.save(root / "m.npy", np.concatenate([tensor.numpy().ravel() for tensor in tensors.values()]))
    torch.save({name: tensor.clone() for name, tensor in tensors.items()}, root / "m.pt")
    torch.save(
        {name: tensor.clone() for name, tensor in list(tensors.items())[-50:]}, root / "part.pt"
    )
    del tensors

    def ours(source, output):
        return [
            FPCONV,
            "cast",
            source,
            "--to",
            "bf16",
            "--backend",
            "numba",
            "-o",
            space.out / output,
        ]

    streamed = {
        "one safetensors file": ours(bart(), "m.safetensors"),
        "a folder of 7 shards": ours(root / "folder", "folder"),
        ".npy": ours(root / "m.npy", "m.npy"),
    }
    race("streamed containers", streamed, 9, space.clear)
    pickled = {
        "torch.load, .to(), torch.save": python(TORCH_PT, root / "m.pt", space.out / "m.pt"),
        "fpconv, to .pt": ours(root / "m.pt", "m.pt"),
        "fpconv, to safetensors": ours(root / "m.pt", "m.safetensors"),
    }
    race("a zip .pt", pickled, 5, space.clear)
    for name in ("part.pt", "m.pt"):
        label = f"{(root / name).stat().st_size / 1e6:.0f} MB to safetensors"
        subprocess.run(
            python(UNMAPPED_PEAK, root / name, space.out / "m.safetensors", label), check=True
        )

    corners = [[0, 999_999], [0, 999_999]]
    graph = torch.sparse_coo_tensor(corners, [0.1, 0.2], (10**6, 10**6), check_invariants=True)
    torch.save(graph, root / "sparse.pt")
    seconds = median_seconds(lambda: fpconv.cast_file(root / "sparse.pt", force=True))
    print(f"\na 10^6 x 10^6 sparse tensor, .pt to .pt, once torch is imported: {seconds:.3f} s")
