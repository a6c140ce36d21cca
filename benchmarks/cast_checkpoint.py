"""`fpconv cast` on facebook/bart-large-cnn, beside the usual torch script and a bare copy.

Whole processes, statistics on, fsync included. Name parts to run only those.
"""

import sys

import numpy as np
from harness import FPCONV, python, race
from models import TORCH_CAST, bart, workspace
from safetensors.numpy import save_file

# Read it all and write as much as the cast does, with no arithmetic, on as many threads. Like
# fpconv, it reserves the file, starts the disk early and leaves room for a header (writes of whole
# aligned megabytes are erratic on Linux). Without these, fpconv would beat it.
FLOOR = """
import os, sys, threading
source, out = os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT)
step, ratio = 1 << 20, float(sys.argv[3])
size, written, behind, header = os.fstat(source).st_size, int(step * ratio), 2 << 20, 61_000
blocks = iter(range(size // step))
os.posix_fallocate(out, 0, int(size * ratio))
def copy():
    buffer = memoryview(bytearray(2 * step))
    for block in blocks:
        os.preadv(source, [buffer[:step]], block * step)
        os.pwrite(out, buffer[:written], header + block * written)
        if (end := (block + 1) * written) % behind == 0:
            os.posix_fadvise(out, end - behind, behind, os.POSIX_FADV_DONTNEED)
threads = [threading.Thread(target=copy) for _ in range(min(os.cpu_count(), 8))]
for thread in threads: thread.start()
for thread in threads: thread.join()
os.fsync(out)
"""
BITS = {"float32": 32, "bfloat16": 16, "float16": 16}


def compare(space, title, source, origin, target, runs=5):
    out = space.out / "out.safetensors"
    ours = [FPCONV, "cast", source, "--to", target, "-o", out]
    times = race(
        title,
        {
            "torch script": python(TORCH_CAST, source, out, target),
            "fpconv, numba": [*ours, "--backend", "numba"],
            "fpconv, numpy": [*ours, "--backend", "numpy"],
            "fpconv, auto": ours,
            "copy floor": python(FLOOR, source, out, BITS[target] / BITS[origin]),
        },
        runs,
        space.clear,
    )
    print(
        "  numba over the floor: "
        f"{times['fpconv, numba'].seconds / times['copy floor'].seconds:.2f}"
    )


def narrowing(space):
    for target in ("bfloat16", "float16"):
        compare(space, f"float32 to {target}", bart(), "float32", target, runs=7)


def halves(space):
    for origin, other in (("bfloat16", "float16"), ("float16", "bfloat16")):
        source = space.cast(bart(), f"{origin}.safetensors", origin)
        for target in (other, "float32"):
            compare(space, f"{origin} to {target}", source, origin, target)


def tiny(space):
    source, rng = space.root / "tiny.safetensors", np.random.default_rng(0)
    save_file({f"layer.{n}.weight": rng.standard_normal(64, "f4") for n in range(50_000)}, source)
    compare(space, "50,000 tiny tensors", source, "float32", "bfloat16")


def tenfold(space):
    source = space.repeated(bart(), 10)
    ours = [FPCONV, "cast", source, "--to", "bf16", "-o", space.out / "out.safetensors"]
    commands = {f"fpconv, {name}": [*ours, "--backend", name] for name in ("numba", "numpy")}
    race("ten times the file, for its peak memory", commands, 1, space.clear)


if __name__ == "__main__":
    for part in (narrowing, halves, tiny, tenfold):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with workspace() as space:
                part(space)
