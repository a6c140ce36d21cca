"""The many ways in which a sound PyTorch file can be written."""

import io
import math
import os
import pickle
import subprocess
import sys
import types
import zipfile

import dill
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fpconv
from fpconv.containers.torch import writer
from tests.checkpoints import as_dtype, assert_equal, saved, weights

both_kinds = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def loaded(path, **options):
    return torch.load(path, weights_only=False, **options)


def rezipped(source, target, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


class Tagged(torch.Tensor):
    pass


class Outer:
    class Inner:
        def __getnewargs_ex__(self):
            return (), {}


@both_kinds
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_protocol(here, protocol, zipped):
    loop = ([],)
    loop[0].append(loop)
    plain = {
        "join": os.path.join,
        "sets": ({1}, frozenset("a")),
        "bytes": bytearray(b"\xff" * 70000),
    }
    plain |= {"nested class": Outer.Inner, "é": "ü\ud800", "big": -(10**40)}
    tensors = {"w": weights(5, 3), "i": torch.arange(3), "p": torch.nn.Parameter(weights(2))}
    source = {"model": tensors, "loop": loop, "array": np.float32([[1, 2]]), **plain}
    torch.save(source, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    for name, dtype in (("bf16", torch.bfloat16), ("e5m2", torch.float8_e5m2)):
        result = loaded(fpconv.cast_file("m.pt", to=name).output)
        assert_equal(result["model"], as_dtype(tensors, dtype))
        assert {key: result[key] for key in plain} == plain
        assert result["loop"][0][0] is result["loop"]
        assert result["array"].dtype == np.float32 and result["array"].tolist() == [[1, 2]]


def test_dill_with_classes_that_it_pickles_by_value(here):
    namespace = {"__name__": "__main__", "torch": torch}
    code = """
def make(factor):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = torch.nn.Linear(2, 2), lambda x: x * factor
        def forward(self, x):
            return self.act(self.fc(x))
    return Net()
"""
    exec(code, namespace)
    net = namespace["make"](3)
    torch.save(net, "m.pt", pickle_module=dill)
    fpconv.cast_file("m.pt", to="bf16")
    result, x = loaded("m.bf16.pt", pickle_module=dill), weights(2).bfloat16()
    assert torch.equal(result(x), net.bfloat16()(x))
    assert isinstance(
        type(result)(), torch.nn.Module
    )  # super() needs a cell that is set afterwards


def test_a_subclass_and_attributes_of_tensors(here):
    tagged, parameter = weights(3).as_subclass(Tagged), torch.nn.Parameter(weights(2))
    tagged.note, parameter.twin = "x", tagged
    parameter.master = torch.tensor([0.1, torch.nan])
    saved(here / "m.pt", {"t": tagged, "p": parameter})
    fpconv.cast_file("m.pt", to="e4m3")
    result = loaded("m.e4m3.pt")
    assert type(result["t"]) is Tagged and result["t"].note == "x"
    assert_equal(result["t"].as_subclass(torch.Tensor), weights(3).to(torch.float8_e4m3fn))
    assert result["p"].twin is result["t"] and result["p"].master.dtype == torch.float32
    with pytest.raises(fpconv.GateError, match=r"p\.master"):
        fpconv.stats("m.pt", fail_on="nan")


def test_views_that_torch_only_marks_as_negated_or_conjugated(here):
    numbers = torch.view_as_complex(weights(4, 2))
    base = weights(4)
    source = {"conj": numbers.conj(), "plain": numbers, "neg": base._neg_view(), "base": base}
    saved(here / "m.pt", source)
    wanted = {key: value.resolve_conj().resolve_neg() for key, value in source.items()}
    assert_equal({k: torch.from_numpy(v) for k, v in fpconv.load("m.pt").items()}, wanted)
    for keep in ((), "*"):
        result = torch.load(fpconv.cast_file("m.pt", to="fp16", keep=keep, force=True).output)
        result = {key: value.resolve_conj().resolve_neg() for key, value in result.items()}
        assert_equal(result, wanted if keep else as_dtype(wanted, torch.float16))


def test_a_file_from_a_big_endian_machine(here):
    source = {"w": weights(4, 3).T, "i": torch.arange(9, dtype=torch.int32)[2:5]}
    source["c"] = torch.view_as_complex(weights(3, 2))
    saved(here / "little.pt", source)

    def swapped(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "u4").byteswap().tobytes() if "/data/" in name else data

    rezipped("little.pt", "m.pt", swapped, zipfile.ZIP_DEFLATED)
    assert_equal(torch.load("m.pt"), source)
    fpconv.cast_file("m.pt", to="bf16")
    assert_equal(torch.load("m.bf16.pt"), as_dtype(source, torch.bfloat16))


def test_a_file_from_python_2(here):
    """With its strings, its OrderedDict, and the views of storages that torch then had."""

    def tensor(view):
        storage = b"(U\7storagectorch\nFloatStorage\nU\1aU\6cuda:0K\6" + view + b"tQ"
        return b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\0K\2\x85K\1\x85tR"

    items = b"](U\1w" + tensor(b"N") + b"e](U\1v" + tensor(b"U\1bK\3K\3\x87") + b"e"
    tree = b"\x80\2ccollections\nOrderedDict\n](" + items + b"e\x85R."
    start = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = (6).to_bytes(8, "little") + weights(6).numpy().tobytes()
    (here / "m.pt").write_bytes(start + tree + pickle.dumps(["a"], 2) + data)
    source = torch.load("m.pt", "cpu")
    assert_equal(source, {"w": weights(6)[:2], "v": weights(6)[3:5]})
    fpconv.cast_file("m.pt", to="fp16")
    assert_equal(torch.load("m.fp16.pt"), as_dtype(source, torch.float16))


@pytest.mark.parametrize("repeats", [1, 200])
@pytest.mark.parametrize("data", [b"\xc3\xa9 ?", b"\xff\xfe\x80?"], ids=["utf-8", "latin-1"])
def test_python_2_strings_are_utf_8_keys_and_arrays_bytes(here, data, repeats):
    class Python2(pickle._Pickler):
        def save(self, value, **options):
            if type(value) is not bytes:
                return super().save(value, **options)
            head = (
                b"U%c" % len(value) if len(value) < 256 else b"T" + len(value).to_bytes(4, "little")
            )
            return self.write(head + value)

    module = types.SimpleNamespace(__name__="pickle", Pickler=Python2)
    key, array = "größe" * repeats, np.frombuffer(data * repeats, "<f4")
    torch.save({key.encode(): weights(2)}, "w.pt", pickle_module=module)
    assert list(fpconv.load("w.pt")) == list(loaded("w.pt")) == [key]
    fpconv.cast_file("w.pt", to="fp16", keep=[key])
    assert_equal(loaded("w.fp16.pt"), {key: weights(2)})
    torch.save({key.encode(): array}, "a.pt", pickle_module=module)
    assert fpconv.load("a.pt")[key].tobytes() == data * repeats


def test_checksums_may_be_off_and_ours_are_right(here):
    source = {"w": weights(700, 900).T, "part": weights(50)[5:9], "i": torch.arange(50)[::2]}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        saved(here / "m.pt", source)
    fpconv.cast_file("m.pt", to="bf16")
    with zipfile.ZipFile("m.bf16.pt") as archive:
        assert archive.testzip() is None
    result = torch.load("m.bf16.pt", mmap=True)
    assert_equal(result, as_dtype(source, torch.bfloat16))
    assert result["w"].data_ptr() % 64 == 0


def test_zip64_fields(here, monkeypatch):
    monkeypatch.setattr(writer, "_ZIP64_FROM", 500)
    source = {"a": weights(9), "b": weights(999), "c": weights(9)}
    fpconv.cast_file(saved(here / "m.pt", source), to="fp16")
    assert zipfile.ZipFile("m.fp16.pt").testzip() is None
    assert_equal(torch.load("m.fp16.pt"), as_dtype(source, torch.float16))


@pytest.mark.exhaustive
def test_a_storage_of_over_4_gb(here):
    large = torch.zeros((1 << 30) + 99, dtype=torch.bfloat16)
    large[-1] = 3
    fpconv.cast_file(saved(here / "m.pt", {"large": large, "w": weights(3).bfloat16()}), to="fp32")
    result = torch.load("m.fp32.pt", mmap=True)
    assert result["large"][-1] == 3 and torch.equal(result["w"], weights(3).bfloat16().float())
    assert zipfile.ZipFile("m.fp32.pt").testzip() is None
    assert fpconv.diff("m.pt", "m.fp32.pt").is_rounding
    for path in here.iterdir():
        path.unlink()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_are_seen_and_left_as_they_are(run, here, protocol):
    values = weights(2, 3, 4).numpy()
    values[1, 2, 0] = np.nan
    arrays = {
        "c": values,
        "fortran": np.asfortranarray(values),
        "permuted": values.transpose(1, 0, 2),
        "big": values.astype(">f8"),
        "bf16": values.astype(ml_dtypes.bfloat16),
        "empty": values[:0],
    }
    source = {"w": weights(2), "text": np.array(["a"]), **arrays}
    torch.save(source, "m.pt", pickle_protocol=protocol)
    with pytest.warns(UserWarning, match="text"):
        read = fpconv.load("m.pt", key=".")
    for name, array in arrays.items():
        np.testing.assert_array_equal(read[name].astype("f8"), array.astype("f8"))
    run("stats", "m.pt", "--fail-on", "nan").refused("c, fortran, permuted", code=3)
    with pytest.raises(fpconv.GateError, match="fortran"):
        fpconv.cast_file("m.pt", to="fp16", fail_on="nan")
    result = loaded(fpconv.cast_file("m.pt", to="fp16").output)
    assert all(result[name].tobytes() == source[name].tobytes() for name in ("text", "c", "bf16"))
    fpconv.cast_file("m.pt", "w.safetensors", to="fp16")
    assert list(load_file("w.safetensors")) == ["w"]


def test_arrays_are_the_weights_where_there_are_no_tensors(here):
    saved(here / "m.pt", {"model": {"w": weights(3).numpy()}})
    fpconv.cast_file("m.pt", "w.safetensors", to="fp16")
    assert_equal(load_file("w.safetensors"), {"w": weights(3).half()})


class Pickled:
    """Its tensor is pickled by other means than torch.save's."""

    def __reduce__(self):
        inner = io.BytesIO()
        torch.save(weights(2)._typed_storage(), inner, _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (inner.getvalue(),)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden", np.zeros(2, [("x", "f4")])),
        ("hidden", np.zeros(2, np.longdouble)),
        ("hidden", weights(2).untyped_storage()),
        ("hidden", Pickled()),
        ("storage data/1", {weights(2): "a tensor as a key"}),
    ],
)
def test_floats_that_are_not_read_fail_a_gate_and_are_copied(run, here, name, value):
    saved(here / "m.pt", {"w": weights(2), "hidden": value})
    outcome = run("stats", "m.pt", "--fail-on", "nan")
    assert outcome.code == 3 and name in outcome.err
    fpconv.cast_file("m.pt", to="fp16")
    assert type(loaded("m.fp16.pt")["hidden"]) is type(loaded("m.pt")["hidden"])


def test_many_shards_with_few_file_handles(here):
    resource = pytest.importorskip("resource")
    for number in range(60):
        saved(here / "m" / f"model-{number + 1:05}-of-00060.bin", {f"w{number}": weights(2, 2).T})
    subprocess.run(
        [sys.executable, "-m", "fpconv", "cast", "m", "--to", "bf16", "-o", "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
        check=True,
    )
    assert torch.load("out/model-00060-of-00060.bin")["w59"].dtype == torch.bfloat16


class OnADevice:
    """A tensor as torch before 2.5 pickled it on an XLA device."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce_ex__(self, protocol):
        values = self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor
        args = (values.numpy(), self.tensor.dtype, "xla:0", False)
        return torch._utils._rebuild_device_tensor_from_numpy, args


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_that_a_device_saved_through_numpy(here, protocol):
    tensors = {"w": weights(3, 4).T, "b": weights(3).bfloat16(), "ids": torch.arange(3)}
    torch.save({k: OnADevice(v) for k, v in tensors.items()}, "m.pt", pickle_protocol=protocol)
    assert list(fpconv.load("m.pt")) == list(tensors)
    result = torch.load(fpconv.cast_file("m.pt", to="fp16").output, weights_only=protocol == 2)
    assert_equal(result, as_dtype(tensors, torch.float16))


@pytest.mark.parametrize(
    "loss",
    [math.nan, np.float32("nan"), [0.5, math.nan], (math.nan, 1), {"last": math.nan}],
    ids=repr,
)
def test_a_gate_sees_a_nan_that_is_no_tensor(run, here, loss):
    torch.save({"model": {"w": weights(2)}, "loss": loss, "lr": 0.1}, "m.pt")
    run("stats", "m.pt", "--fail-on", "nan").refused("NaN in loss", code=3)
    cast = ("cast", "m.pt", "--to", "bf16", "--fail-on", "nan")
    assert (outcome := run(*cast)).code == 3 and "NaN in loss" in outcome.err
    assert run(*cast, "--drop", "loss", "-o", "small.pt").code == 0
    assert run(*cast, "-o", "m.safetensors").code == 0
    assert list(fpconv.load("m.safetensors")) == ["w"]
    result = torch.load(fpconv.cast_file("m.pt", to="bf16").output, weights_only=False)
    assert repr(result["loss"]) == repr(loss) and result["model"]["w"].dtype == torch.bfloat16


def test_a_gate_sees_a_python_nan_in_memory():
    with pytest.raises(fpconv.GateError, match="NaN in loss"):
        fpconv.stats({"w": weights(2), "loss": math.nan}, fail_on="nan")
