"""`fpconv stats` on bart-large-cnn, beside a torch script for the same figures, and our cast."""

from harness import FPCONV, python, race
from models import bart, workspace

TORCH_STATS = """
import sys, torch
from safetensors.torch import load_file
exponents = torch.zeros(256, dtype=torch.int64)
for name, x in load_file(sys.argv[1]).items():
    x = x.flatten()
    nan, inf, zeros = x.isnan().sum(), x.isinf().sum(), (x == 0).sum()
    if nan or inf:
        x = x[x.isfinite()]
    (low, high), (std, mean), norm = x.aminmax(), torch.std_mean(x), x.norm()
    exponents += torch.bincount(x.view(torch.int32) >> 23 & 255, minlength=256)
    for dtype in (torch.float16, torch.bfloat16):
        y = x.to(dtype).float()
        overflow, vanished = y.isinf(), (y == 0).sum()
        error = (y - x).masked_fill_(overflow, 0).abs_()
        subnormal = (y.abs() < torch.finfo(dtype).tiny).sum() - vanished
        figures = overflow.sum(), vanished - zeros, subnormal, (y != x).sum(), error.max()
        size = error.norm()
        print(name, low, high, mean, std, *figures, size / norm, size / x.numel() ** 0.5 / std)
"""

with workspace() as space:
    rounded, numba = space.cast(bart(), "bf16.safetensors", "bf16"), ("--backend", "numba")
    commands = {
        "torch script": python(TORCH_STATS, bart()),
        "fpconv stats, numba": [FPCONV, "stats", bart(), *numba],
        "fpconv stats, numpy": [FPCONV, "stats", bart(), "--backend", "numpy"],
        "fpconv cast, numba": [
            FPCONV,
            "cast",
            bart(),
            "--to",
            "bf16",
            *numba,
            "-o",
            space.out / "m.safetensors",
        ],
        "fpconv diff, numba": [FPCONV, "diff", bart(), rounded, *numba],
    }
    times = race("stats for fp16 and bf16", commands, 3, space.clear)
    print(
        "  stats over cast: "
        f"{times['fpconv stats, numba'].seconds / times['fpconv cast, numba'].seconds:.2f}"
    )
