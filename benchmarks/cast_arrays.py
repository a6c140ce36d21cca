"""`fpconv.cast` beside torch and NumKong, one thread each, on this CPU and on its AVX2 part alone.

Name parts to run only those: sizes, modes, avx2.
"""

import os
import subprocess
import sys
from functools import partial

import numkong
import numpy as np
import torch
from harness import race_calls

import fpconv

AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma,-avx512f",
}
MODES = [
    ("float16", "nearest-even"),
    ("float16", "stochastic"),
    ("float16", "up"),
    ("float16", "toward-zero"),
    ("bfloat16", "nearest-even"),
    ("bfloat16", "stochastic"),
    ("bfloat16", "down"),
    ("float8_e4m3fn", "nearest-even"),
    ("float8_e5m2", "nearest-even"),
    ("float8_e4m3fnuz", "nearest-even"),
    ("float8_e4m3fn", "stochastic"),
]


def weights(size):
    return np.random.default_rng(0).standard_normal(size, np.float32) * np.float32(0.05)


def cast(x, to, backend, function=fpconv.cast, **how):
    return partial(function, x, to, backend=backend, threads=1, **how)


def sizes():
    """`auto` finds the loop loaded, as it does in a process that has been casting for a while."""
    columns = ("numba", "tensor", "stats", "auto", "numpy")
    print("\nSpeed against torch. `tensor` casts one, and `stats` is cast_with_stats, with Numba.")
    print("The last column is Numba's speed against NumKong's `astype`.")
    print(f"{'values':>12}{'to':>10}{'torch':>13}", *(f"{name:>7}" for name in columns), "NumKong")
    for size in (100, 150_000, 1_000_000, 4_800_000, 64_000_000):
        x = weights(size)
        tensor = torch.from_numpy(x)
        for name in ("float16", "bfloat16"):
            calls = {
                "torch": partial(tensor.to, getattr(torch, name)),
                "numkong": partial(numkong.astype, x, name),
                "numba": cast(x, name, "numba"),
                "tensor": cast(tensor, name, "numba"),
                "stats": cast(x, name, "numba", fpconv.cast_with_stats),
                "auto": cast(x, name, "auto"),
                "numpy": cast(x, name, "numpy"),
            }
            times = race_calls(calls, 2)
            pairs = [*(("torch", column) for column in columns), ("numkong", "numba")]
            ratios = (f"{times[peer] / times[ours]:6.2f}x" for peer, ours in pairs)
            print(f"{size:12,}{name:>10}{times['torch'] * 1e6:10.1f} µs", *ratios, flush=True)


def modes():
    for size in (150_000, 4_800_000):
        x = weights(size)
        calls = {
            (to, mode, backend): cast(x, to, backend, rounding=mode)
            for backend in ("numba", "numpy")
            for to, mode in MODES
        }
        times = race_calls(calls, 2)
        print(f"\n{size:,} values: ns a value, and Numba's time over that of nearest-even")
        print(f"{'numba':>40}{'numpy':>16}")
        for to, mode in MODES:
            ours = times[to, mode, "numba"]
            nearest = times["bfloat16" if to == "bfloat16" else "float16", "nearest-even", "numba"]
            print(
                f"  {to:<17}{mode:<14}{ours / size * 1e9:7.2f}{ours / nearest:7.2f}x"
                f"{times[to, mode, 'numpy'] / size * 1e9:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["sizes", "modes", "avx2"]
    parts = [part for part in (sizes, modes) if part.__name__ in wanted]
    torch.set_num_threads(1)
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX2":
        for family, enabled in numkong.get_capabilities().items():
            if enabled and family not in ("serial", "haswell"):
                numkong.disable_capability(family)
    print(f"\n== {capability} ==")
    for part in parts:
        part()
    if "avx2" in wanted and capability == "AVX512":
        names = [part.__name__ for part in parts or (sizes, modes)]
        sys.stdout.flush()
        subprocess.run([sys.executable, __file__, *names], env=os.environ | AVX2_ONLY, check=True)
