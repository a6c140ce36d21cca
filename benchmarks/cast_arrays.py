"""`fpconv.cast` on 64M float32 values, beside torch's `.to()`, each with its default threads."""

import numpy as np
import torch
from harness import median_seconds

import fpconv

x = np.random.default_rng(0).standard_normal(64 << 20, np.float32)
tensor = torch.from_numpy(x)
for dtype in (torch.bfloat16, torch.float16):
    calls = {
        "torch .to()": lambda to=dtype: tensor.to(to),
        "cast, numpy": lambda to=dtype: fpconv.cast(x, to, backend="numpy"),
        "cast, numba": lambda to=dtype: fpconv.cast(x, to, backend="numba"),
        "cast of a tensor, numba": lambda to=dtype: fpconv.cast(tensor, to, backend="numba"),
        "cast_with_stats, numba": lambda to=dtype: fpconv.cast_with_stats(x, to, backend="numba"),
    }
    times = {name: median_seconds(call) for name, call in calls.items()}
    print(f"\n64M float32 values to {dtype} (median of 9)")
    for name, seconds in times.items():
        print(f"  {name:<34}{seconds:8.3f} s{times['torch .to()'] / seconds:7.2f}x")
