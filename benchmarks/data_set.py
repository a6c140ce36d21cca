"""A folder of small .npy files, at two sizes, beside the usual NumPy loop."""

import numpy as np
from harness import FPCONV, python, race
from models import workspace

NUMPY_LOOP = """
import sys, pathlib, numpy as np
source, out = map(pathlib.Path, sys.argv[1:])
out.mkdir()
for path in source.glob("*.npy"):
    np.save(out / path.name, np.load(path).astype(np.float16))
"""

with workspace() as space:
    data, seconds = space.root / "data", {}
    data.mkdir()
    array = np.random.default_rng(0).standard_normal((20, 64), np.float32)
    for count in (10_000, 100_000):
        for number in range(max(seconds, default=0), count):
            np.save(data / f"{number}.npy", array)
        commands = {
            "NumPy loop": python(NUMPY_LOOP, data, space.out / "d"),
            "fpconv cast": [FPCONV, "cast", data, "--to", "fp16", "-o", space.out / "d"],
            "fpconv stats": [FPCONV, "stats", data],
        }
        seconds[count] = race(f"{count:,} arrays", commands, 1, space.clear)["fpconv cast"].seconds
    print(f"  ten times the files take {seconds[100_000] / seconds[10_000]:.1f} times as long")
