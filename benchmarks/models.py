"""The benchmarks' inputs, made in a temporary folder that is removed afterwards."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

import fpconv

TORCH_CAST = """
import sys, torch
from safetensors.torch import load_file, save_file
dtype = getattr(torch, sys.argv[3])
tensors = load_file(sys.argv[1])
save_file({k: v.to(dtype) if v.is_floating_point() else v for k, v in tensors.items()}, sys.argv[2])
"""


def bart():
    return Path(hf_hub_download("facebook/bart-large-cnn", "model.safetensors"))


class Workspace:
    def __init__(self, root):
        self.root, self.out = root, root / "out"
        self.out.mkdir()

    def clear(self):
        shutil.rmtree(self.out)
        self.out.mkdir()

    def cast(self, source, name, to):
        fpconv.cast_file(source, self.root / name, to, all=True, backend="numpy")
        return self.root / name

    def repeated(self, source, times, name="repeated.safetensors", first=0):
        """One safetensors file with the source's tensors several times over."""
        with source.open("rb") as file, (self.root / name).open("wb") as out:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            start = file.tell()
            size = source.stat().st_size - start
            copies = {
                f"copy{first + n}.{key}": entry
                | {"data_offsets": [at + n * size for at in entry["data_offsets"]]}
                for n in range(times)
                for key, entry in header.items()
            }
            text = json.dumps(copies).encode()
            text += b" " * (-len(text) % 8)
            out.write(len(text).to_bytes(8, "little") + text)
            for _ in range(times):
                file.seek(start)
                shutil.copyfileobj(file, out, 1 << 24)
        return self.root / name


@contextmanager
def workspace():
    with tempfile.TemporaryDirectory(prefix="fpconv-benchmark-") as root:
        yield Workspace(Path(root))
