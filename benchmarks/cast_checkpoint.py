"""`fpconv cast` on facebook/bart-large-cnn, beside the usual torch script and a bare copy.

Whole processes, with statistics. fpconv and the copy end with an fsync; the torch script, as users
write it, has none. Name parts to run: narrowing and gap (the default), halves, tiny, tenfold.
"""

import sys
from itertools import pairwise

import numpy as np
from harness import FPCONV, median_seconds, python, race
from models import TORCH_CAST, bart, workspace
from safetensors.numpy import save_file

import fpconv
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.threads import thread_count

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
    out, cache = space.out / "out.safetensors", space.root / "cache"
    ours = [FPCONV, "cast", source, "--to", target, "-o", out]
    warm = ["env", f"FPCONV_CACHE_DIR={cache}", *ours]
    times = race(
        title,
        {
            "torch script": python(TORCH_CAST, source, out, target),
            "fpconv, numba": [*warm, "--backend", "numba"],
            "fpconv, auto": warm,
            "fpconv, auto, first run": ["env", f"FPCONV_CACHE_DIR={space.out / 'cache'}", *ours],
            "fpconv, numpy": [*ours, "--backend", "numpy"],
            "copy floor": python(FLOOR, source, out, BITS[target] / BITS[origin]),
        },
        runs,
        space.clear,
    )
    seconds = {name: timing.seconds for name, timing in times.items()}
    first, warmed = seconds["fpconv, auto, first run"], seconds["fpconv, auto"]
    print(
        f"  first run: {seconds['fpconv, numpy'] / first:.2f}x the speed of NumPy's, "
        f"{seconds['torch script'] / first:.2f}x the torch script's\n"
        f"  warm: {warmed / seconds['copy floor']:.2f} times the floor"
    )


def narrowing(space):
    for target in ("bfloat16", "float16"):
        compare(space, f"float32 to {target}", bart(), "float32", target)


def gap(space):
    """What lies between the floor and a warm cast. Each start-up step includes those before it."""
    small, out = space.root / "small.safetensors", space.out / "out.safetensors"
    save_file({"weight": np.ones((64, 64), np.float32)}, small)
    flags = ["--to", "bf16", "-o", out, "--backend"]
    steps = {
        "Python": python("pass"),
        "NumPy": python("import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'; import numpy"),
        "click, and fpconv's own start": [FPCONV, "cast", small, *flags, "numpy", "--quiet"],
        "llvmlite, and loading the loop": [FPCONV, "cast", small, *flags, "numba", "--quiet"],
        "printing the report": [FPCONV, "cast", small, *flags, "numba"],
    }
    whole = {
        "copy floor": python(FLOOR, bart(), out, 0.5),
        "fpconv": [FPCONV, "cast", bart(), *flags, "numba"],
    }
    times = race("Start-up steps, the floor and the cast", steps | whole, 9, space.clear)
    floor, ours = (times[name].seconds for name in whole)
    print(f"\nThe {(ours - floor) * 1e3:.0f} ms between the floor and the cast")
    for before, name in pairwise(steps):
        print(f"  {name:<34}{(times[name].seconds - times[before].seconds) * 1e3:5.0f} ms")
    moving = ours - times["printing the report"].seconds - (floor - times["Python"].seconds)
    loop = loop_seconds() * bart().stat().st_size / 4 / thread_count(None)
    print(f"  {'the loop, on all threads':<34}{loop * 1e3:5.0f} ms")
    print(f"  {'planning, and Python per chunk':<34}{(moving - loop) * 1e3:5.0f} ms")


def loop_seconds():
    """For one value of a chunk that has just been read."""
    x = np.random.default_rng(0).standard_normal(CHUNK, np.float32)
    return median_seconds(lambda: fpconv.cast_with_stats(x, "bf16", backend="numba"), 99) / CHUNK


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
    for part in (narrowing, gap, halves, tiny, tenfold):
        if part.__name__ in (sys.argv[1:] or ("narrowing", "gap")):
            with workspace() as space:
                part(space)
