"""Many small .npy files, beside the usual NumPy loop: in one folder, and each in its own.

Name the numbers of files in the one folder. The default is 20000 200000.
"""

import sys

import numpy as np
from harness import FPCONV, python, race
from models import workspace

# It ends with one sync, so that its output is as durable as fpconv's.
NUMPY_LOOP = """
import os, sys, pathlib, numpy as np
source, out = map(pathlib.Path, sys.argv[1:])
out.mkdir()
for path in source.glob("*.npy"):
    np.save(out / path.name, np.load(path).astype(np.float16))
os.sync()
"""
ARRAY = np.random.default_rng(0).standard_normal((20, 64), np.float32)


def report_growth(seconds):
    few, many = min(seconds), max(seconds)
    print(f"  {many / few:g} times as many take {seconds[many] / seconds[few]:.1f} times as long")


def one_folder(space, counts):
    data, out, seconds = space.root / "data", space.out / "d", {}
    data.mkdir()
    for count in counts:
        for number in range(max(seconds, default=0), count):
            np.save(data / f"{number}.npy", ARRAY)
        commands = {
            "NumPy loop": python(NUMPY_LOOP, data, out),
            "fpconv cast": [FPCONV, "cast", data, "--to", "fp16", "-o", out],
            "into a folder that exists": [FPCONV, "cast", data, "--to", "fp16", "-o", space.out],
        }
        runs = 3 if count < 100_000 else 1
        seconds[count] = race(f"{count:,} arrays", commands, runs, space.clear)[
            "fpconv cast"
        ].seconds
    report_growth(seconds)


def many_folders(space):
    sources, seconds = [space.root / f"{number}/x.npy" for number in range(1000)], {}
    for source in sources:
        source.parent.mkdir()
        np.save(source, ARRAY)
    for count in (100, 1000):
        command = [FPCONV, "cast", *sources[:count], "--to", "fp16", "--force"]
        seconds[count] = race(f"{count:,} sources", {"fpconv cast": command}, 3)[
            "fpconv cast"
        ].seconds
    report_growth(seconds)


with workspace() as space:
    many_folders(space)
    one_folder(space, [int(count) for count in sys.argv[1:]] or (20_000, 200_000))
