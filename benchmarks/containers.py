"""Each container with bart-large-cnn's values, to bf16. PyTorch's are beside torch's own scripts.

Memory is shown at a tenth of the size too. `--large` adds ten times the size, on 45 GB of disk.
"""

import shutil
import subprocess
import sys

import numpy as np
import torch
from harness import FPCONV, measure, python, race
from huggingface_hub import save_torch_state_dict
from models import bart, workspace
from safetensors.torch import load_file

TORCH_PT = """
import os, sys, torch
torch.save({k: v.to(torch.bfloat16) for k, v in torch.load(sys.argv[1]).items()}, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
# It leaves the values in float32, and has no other way out.
TORCH_DCP = """
import os, sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
# Two ranks, as with FSDP and tensor parallelism: some weights are split by rows, some by columns.
SAVE_DCP = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
source, folder, times = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
child = os.fork()
dist.init_process_group("gloo", f"file://{folder}.store", rank=int(not child), world_size=2)
mesh = init_device_mesh("cpu", (2,))
model = {}
for name, tensor in torch.load(source, mmap=True).items():
    axis = int(name.endswith(("fc2.weight", "out_proj.weight")))
    model[name] = distribute_tensor(tensor, mesh, [Shard(axis)], src_data_rank=None)
dcp.save({f"{n}.{k}": v for n in range(int(times)) for k, v in model.items()}, checkpoint_id=folder)
dist.barrier()
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""

with workspace() as space:
    root, out, tensors = space.root, space.out, load_file(bart())

    def ours(source, output):
        return [FPCONV, "cast", source, "--to", "bf16", "--backend", "numba", "-o", out / output]

    def distributed(source, name, times=1):
        subprocess.run(python(SAVE_DCP, root / source, root / name, str(times)), check=True)
        return root / name

    (root / "folder").mkdir()
    save_torch_state_dict(tensors, root / "folder", max_shard_size="250MB")
    np.save(root / "m.npy", np.concatenate([tensor.numpy().ravel() for tensor in tensors.values()]))
    torch.save({name: tensor.clone() for name, tensor in tensors.items()}, root / "m.pt")
    torch.save({name: t.clone() for name, t in list(tensors.items())[-50:]}, root / "tenth.pt")
    del tensors

    streamed = {
        "one safetensors file": ours(bart(), "m.safetensors"),
        "a folder of 7 shards": ours(root / "folder", "folder"),
        ".npy": ours(root / "m.npy", "m.npy"),
    }
    race("streamed containers", streamed, 5, space.clear)
    shutil.rmtree(root / "folder")
    (root / "m.npy").unlink()

    pickled = {
        "torch.load, .to(), torch.save": python(TORCH_PT, root / "m.pt", out / "m.pt"),
        "fpconv, to .pt": ours(root / "m.pt", "m.pt"),
        "fpconv, to safetensors": ours(root / "m.pt", "m.safetensors"),
    }
    race("a zip .pt", pickled, 3, space.clear)
    sharded = {
        "dcp_to_torch_save": python(TORCH_DCP, distributed("m.pt", "dcp"), out / "m.pt"),
        "fpconv, to .pt": ours(root / "dcp", "m.pt"),
        "fpconv, to safetensors": ours(root / "dcp", "m.safetensors"),
    }
    race("a distributed checkpoint of two ranks", sharded, 3, space.clear)

    sizes = [
        (root / "tenth.pt", distributed("tenth.pt", "tenth")),
        (root / "m.pt", root / "dcp"),
    ]
    if "--large" in sys.argv:
        sizes.append((root / "large.pt", distributed("m.pt", "large", 10)))
        measure([FPCONV, "cast", root / "large", "--to", "fp32", "-o", root / "large.pt"])
    print("\n      GB  peak MB, .pt to .pt  distributed to safetensors")
    for file, folder in sizes:
        peaks = []
        for command in (ours(file, "m.pt"), ours(folder, "m.safetensors")):
            peaks.append(measure(command).peak_mb)
            space.clear()
        print(f"{file.stat().st_size / 1e9:8.2f}{peaks[0]:21.0f}{peaks[1]:28.0f}")
