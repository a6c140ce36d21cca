"""Shifted reading against NumPy's float64, and the record in the metadata."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fpconv.containers.base import Checkpoint, DType, Tensor
from fpconv.containers.registry import SAFETENSORS
from fpconv.core.errors import InputError
from fpconv.core.formats import get_format
from fpconv.shifts.tensors import (
    KEY,
    Shift,
    apply_shifts,
    read_records,
    shift_tensor,
    shift_tensors,
    shifts_between,
)

VALUES = np.random.default_rng(0).normal(0, 0.02, (3, 6, 5))


def tensor_of(array, name="w", **fields):
    dtype = DType.of(get_format(array.dtype.name))
    words = array.ravel().view(dtype.word)
    words.flags.writeable = False
    return Tensor(name, array.shape, dtype, lambda at, out: words[at : at + out.size], **fields)


def values_of(tensor):
    chunks = [
        tensor.read(start, np.empty(min(7, tensor.count - start), tensor.dtype.word))
        for start in range(0, tensor.count, 7)
    ]
    return np.concatenate(chunks).view(tensor.dtype.name).astype(float).reshape(tensor.shape)


def file_of(metadata=None):
    tensor = tensor_of(VALUES.astype("f4"), "vae/w", local_name="w")
    return Checkpoint(Path("m.safetensors"), SAFETENSORS, [tensor], metadata or {})


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_a_shift_is_exact_from_every_type(dtype):
    array = VALUES.astype(dtype)
    exact = array.astype(float)
    assert (values_of(shift_tensor(tensor_of(array), Shift((-20,)))) == exact / 2**20).all()
    banded = values_of(shift_tensor(tensor_of(array), Shift((0, -3), (2,), axis=1)))
    assert (banded[:, :2] == exact[:, :2]).all()
    assert (banded[:, 2:] == exact[:, 2:] / 8).all()


def test_an_offset_weight_scales_with_its_offset():
    array = VALUES.astype(ml_dtypes.bfloat16)
    result = values_of(shift_tensor(tensor_of(array), Shift((-2,), offset=1.0)))
    assert (result == ((1 + array.astype(float)) / 4 - 1).astype("f4")).all()


def test_tied_tensors_stay_tied_only_if_they_shift_alike():
    first = tensor_of(VALUES, "a")
    tensors = [first, tensor_of(VALUES, "b", tied_to=first), tensor_of(VALUES, "c", tied_to=first)]
    a, b, c = shift_tensors(tensors, {"a": [Shift((1,))], "b": [Shift((1,))]})
    assert b.tied_to is a
    assert c.tied_to is None


def test_the_record_is_versioned_and_uses_the_files_own_names():
    shifts = pickle.loads(pickle.dumps({"vae/w": Shift((-5,))}))
    record = json.loads(apply_shifts(file_of(), shifts).metadata[KEY])
    assert record == {"version": 1, "shifts": {"w": [{"exponents": [-5]}]}}


def test_any_two_generations_can_be_put_on_one_scale():
    original = file_of()
    once = apply_shifts(original, {"vae/w": Shift((-5,))})
    twice = apply_shifts(once, {"vae/w": Shift((1, 2), (1,))})
    for a in (original, once, twice):
        for b in (original, once, twice):
            (moved,) = shift_tensors(
                a.tensors, shifts_between(read_records([a]), read_records([b]))
            )
            assert (values_of(moved) == values_of(b.tensors[0])).all()


@pytest.mark.parametrize(
    "shift",
    [[], {}, {"exponents": []}, {"exponents": [0.5]}, {"exponents": [1, 2], "edges": [0]}],
)
def test_a_damaged_record_is_refused(shift):
    with pytest.raises(InputError, match=r"m\.safetensors: its fpconv\.shifts metadata is damaged"):
        read_records([file_of({KEY: json.dumps({"version": 1, "shifts": {"w": [shift]}})})])


def test_a_newer_record_is_refused():
    with pytest.raises(InputError, match="a newer fpconv"):
        read_records([file_of({KEY: '{"version": 2}'})])


def test_bands_outside_the_tensor_are_refused():
    with pytest.raises(InputError, match="another type or shape"):
        apply_shifts(file_of(), {"vae/w": Shift((1, 2), (9,))})
