"""Damaged files give one clear error or the right values, and never a traceback."""

import json
import random
import struct
import zipfile
from io import BytesIO

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save

import fpconv
from tests.checkpoints import sharded, weights

X = np.random.default_rng(0).standard_normal((3, 4)).astype("f4")
ARRAYS = {"a": X, "fortran": np.asfortranarray(X), "n": np.arange(2, dtype="i2")}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mutations(data, count, first=0, stop=None):
    rng = random.Random(0)
    for _ in range(count):
        changed, at = bytearray(data), rng.randrange(first, stop or len(data))
        kind = rng.randrange(5)
        if kind < 2:
            changed[at] ^= 1 << rng.randrange(8)
        elif kind == 2:
            changed[at] = rng.choice(b'0189-.e"[]{},:\\\x00\xff')
        elif kind == 3:
            changed[at : at + rng.randrange(1, 9)] = rng.randbytes(rng.randrange(9))
        else:
            del changed[at:]
        yield bytes(changed)


def outcome(path, data):
    """What loads, or None if it is refused."""
    path.write_bytes(data)
    try:
        return fpconv.load(path)
    except fpconv.Error as error:
        assert path.name in str(error)
        return None


def test_safetensors_is_read_as_its_own_library_reads_it(here):
    whole, verdicts = save({"a": X, "n": ARRAYS["n"]}, {"k": "v"}), set()
    for data in mutations(whole, 1500, stop=8 + struct.unpack("<Q", whole[:8])[0]):
        ours = outcome(here / "m.safetensors", data)
        try:
            theirs = {
                name: (entry["shape"], bytes(entry["data"]))
                for name, entry in safetensors.deserialize(data)
            }
        except safetensors.SafetensorError:
            theirs = None
        assert theirs == (
            ours and {name: (list(a.shape), a.tobytes()) for name, a in ours.items()}
        ), data
        verdicts.add(ours is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize("name", ["a", "fortran"])
def test_npy_is_read_as_numpy_reads_it(here, name):
    np.save(buffer := BytesIO(), ARRAYS[name])
    for data in mutations(buffer.getvalue(), 600, stop=128):
        if ours := outcome(here / "m.npy", data):
            assert np.array_equal(ours["m"], np.load(BytesIO(data))), data


def archive(method):
    with zipfile.ZipFile(buffer := BytesIO(), "w", method) as file:
        for name, array in ARRAYS.items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return buffer.getvalue()


def assert_whole_or_refused(here, damaged):
    refused = 0
    for data in damaged:
        arrays = outcome(here / "m.npz", data)
        refused += arrays is None
        if arrays is not None:
            assert arrays.keys() == ARRAYS.keys(), data
            assert all(np.array_equal(arrays[name], ARRAYS[name]) for name in ARRAYS), data
    assert refused


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_an_npz_never_changes_in_silence(here, method):
    assert_whole_or_refused(here, mutations(archive(getattr(zipfile, f"ZIP_{method}")), 400))


def test_no_bit_of_an_npzs_directory_loses_an_array(here):
    data = archive(zipfile.ZIP_STORED)
    bits = range(8 * data.index(b"PK\1\2"), 8 * len(data))
    number = int.from_bytes(data, "little")
    assert_whole_or_refused(
        here, ((number ^ 1 << bit).to_bytes(len(data), "little") for bit in bits)
    )


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_folders_json(here, name):
    config = {"model_type": "t5", "dtype": "float32", "text": {"tie_word_embeddings": False}}
    path = sharded(here / "m", [{"a": weights(2)}, {"b": weights(2)}], config) / name
    whole = json.loads(path.read_text())
    retyped = (
        json.dumps(whole | {key: value}).encode()
        for key in whole
        for value in (None, 1, [[]], {"a": []})
    )
    verdicts = set()
    for data in (*mutations(path.read_bytes(), 200), *retyped):
        path.write_bytes(data)
        try:
            report = fpconv.cast_file("m", dry_run=True)
        except fpconv.InputError as error:
            assert str(error).startswith("m")
            verdicts.add("refused")
        else:
            assert [tensor.name for tensor in report.tensors] == ["a", "b"]
            verdicts.add("read")
    assert verdicts == {"refused", "read"}
