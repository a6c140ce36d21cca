"""Flat memory and linear time, on a generated folder of up to 20 GB. It needs 31 GB of disk.

Each run starts with nothing of the source in the page cache, as the largest would not fit there.
"""

import os

from harness import FPCONV, measure
from models import bart, workspace

with workspace() as space:
    (folder := space.root / "model").mkdir()
    measure([FPCONV, "cast", bart(), "--to", "bf16", "--backend", "numba", "--dry-run"])  # compile
    print("shards      GB  seconds  s per GB  peak MB")
    for count in range(1, 13):
        space.repeated(bart(), 1, f"model/part{count}.safetensors", first=count)
        if count not in (3, 6, 12):
            continue
        os.sync()
        for shard in folder.iterdir():
            with shard.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = sum(shard.stat().st_size for shard in folder.iterdir()) / 1e9
        run = measure(
            [FPCONV, "cast", folder, "--to", "bf16", "--backend", "numba", "-o", space.out / "m"]
        )
        print(f"{count:6}{size:8.1f}{run.seconds:9.1f}{run.seconds / size:10.2f}{run.peak_mb:9.0f}")
        space.clear()
