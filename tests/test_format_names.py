import ml_dtypes
import numpy as np
import pytest
import torch

import fpconv


@pytest.mark.parametrize(
    ("given", "name"),
    [
        *[
            (name, "bfloat16")
            for name in ("BF16", "torch.bfloat16", torch.bfloat16, ml_dtypes.bfloat16, "e8m7")
        ],
        *[
            (name, "float16")
            for name in ("half", "np.float16", np.float16, np.dtype(">f2"), "e5m10")
        ],
        *[(name, "float8_e4m3fn") for name in ("fp8", "e4m3", torch.float8_e4m3fn)],
        ("float", "float32"),
        (float, "float64"),
        ("E6M9", "e6m9"),
    ],
)
def test_names(given, name):
    assert fpconv.get_format(given).name == name


@pytest.mark.parametrize(
    ("given", "hint"), [("bfloat61", "bfloat16"), ("e1m2", "2 to 15"), (np.int8, "int8")]
)
def test_unknown_names(given, hint):
    with pytest.raises(fpconv.UsageError, match=hint):
        fpconv.get_format(given)


def test_every_public_name_resolves():
    assert all(getattr(fpconv, name) for name in fpconv.__all__)
    assert fpconv.bfloat16 is ml_dtypes.bfloat16
