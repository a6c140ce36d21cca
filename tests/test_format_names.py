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


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (("float16", 5, 10, 15, "ieee"), "float16"),
        (("float16", 8, 7, 127), "bfloat16"),
        (("half", 6, 9, 31), "e6m9"),
        (("float16", 5, 10, 20), "custom_float16"),
        (("e6m9", 6, 9, 20), "custom_e6m9"),
        (("mine", 5, 10, 20), "mine"),
    ],
)
def test_a_format_counts_by_its_fields(fields, name):
    assert fpconv.get_format(fpconv.Format(*fields)).name == name


@pytest.mark.parametrize("name", ["float16", "int8"])
def test_a_borrowed_name_does_not_choose_the_dtype(name):
    fmt, x = fpconv.Format(name, 4, 3, 7), np.array([1.3, 1000], np.float32)
    for given in (x, torch.from_numpy(x)):
        result = fpconv.cast(given, fmt)
        assert (result.dtype, result.tolist()) == (given.dtype, [1.25, np.inf])


def test_odd_custom_formats():
    low = fpconv.Format("low", 4, 3, 130)  # its normal values are subnormal in float32
    assert fpconv.cast(np.float32([1.3 * 2.0**-128]), low).tolist() == [1.25 * 2.0**-128]
    with pytest.raises(fpconv.UsageError, match="no sign"):
        fpconv.cast(np.float32([-1]), fpconv.Format("unsigned", 4, 3, 7, signed=False))
