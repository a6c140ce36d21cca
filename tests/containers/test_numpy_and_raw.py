import io
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fpconv
from tests.checkpoints import contents

X = np.random.default_rng(0).standard_normal((700, 500)).astype(np.float32)
FORMS = {
    "c": X,
    "fortran": np.asfortranarray(X),
    "big": X.astype(">f8").T,
    "scalar": X[0, 0],
    "empty": X[:0],
}
OTHERS = {
    "ints": np.array([2049, 70000], ">i8"),
    "words": np.array(["a", "é€"]),
    "records": np.array([(1, 2.5)], [("é", ">i2"), ("b", "f4")]),
    "dates": np.array(["2020-01-01"], "M8[D]"),
    "complex": np.array([1 + 0.1j], ">c16"),
    "long": np.array([0.1], np.longdouble),
}


@pytest.mark.parametrize("form", FORMS)
def test_npy(here, form):
    np.save("x.npy", FORMS[form])
    fpconv.cast_file("x.npy", to="fp16")
    assert_array_equal(np.load("x.fp16.npy"), FORMS[form].astype(np.float16), strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(here, save):
    save("x.npz", **FORMS, **OTHERS)
    fpconv.cast_file("x.npz", to="fp16", keep_on="overflow")
    for result in (np.load("x.fp16.npz"), fpconv.load("x.fp16.npz")):
        assert list(result) == [*FORMS, *OTHERS]
        for name, array in FORMS.items():
            assert_array_equal(result[name], array.astype(np.float16), strict=True)
        for name, array in OTHERS.items():
            assert_array_equal(result[name], array)
    methods = [
        zipfile.ZipFile(name).infolist()[0].compress_type for name in ("x.npz", "x.fp16.npz")
    ]
    assert methods[0] == methods[1]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_types_that_numpy_cannot_name(run, here, name):
    wanted = X.astype(getattr(ml_dtypes, name))
    np.save("x.npy", X)
    assert f".view(ml_dtypes.{name})" in run("cast", "x.npy", "--to", name, "-o", "y.npy").err
    assert np.load("y.npy").tobytes() == wanted.tobytes()

    np.save("theirs.npy", wanted)
    outcome = run("cast", "theirs.npy", "--to", "fp32", "-o", "z.npy")
    if name in ("float8_e4m3fn", "float4_e2m1fn"):
        outcome.refused("V1", "--from", code=2)
        run("cast", "theirs.npy", "--to", "fp32", "-o", "z.npy", "--from", name)
    assert ("read as bfloat16" in outcome.err) == (name == "bfloat16")
    assert_array_equal(np.load("z.npy"), wanted.astype(np.float32), strict=True)


def test_patterns_kept_as_integers(here):
    np.save("x.npy", np.array([0x4049], np.uint16))
    assert fpconv.load("x.npy", from_="bf16")["x"].tolist() == [3.140625]


@pytest.mark.parametrize("middle", ["safetensors", "pt", "npz"])
def test_from_container_to_container(here, middle):
    np.savez("x.npz", w=X, n=np.arange(3))
    fpconv.cast_file("x.npz", f"y.{middle}", "bf16")
    (here / f"y.{middle}").rename("no-extension")
    fpconv.cast_file("no-extension", "z.npz", "fp32")
    assert_array_equal(
        np.load("z.npz")["w"], X.astype(ml_dtypes.bfloat16).astype("f4"), strict=True
    )
    assert_array_equal(np.load("z.npz")["n"], np.arange(3), strict=True)


def test_raw_files(run, here):
    X.tofile("x.bin")
    run("cast", "x.bin", "--from", "fp32", "--to", "fp16")
    assert (here / "x.fp16.bin").read_bytes() == X.astype("<f2").tobytes()
    run("cast", "x.bin", "--to", "fp16").refused("--from")
    (here / "arm.raw").write_bytes(b"\xff\x7f")
    assert fpconv.load("arm.raw", from_="ahp")["arm"].tolist() == [131008]


def test_a_shell_pipeline(here):
    def piped(data, *flags):
        command = [
            sys.executable,
            "-m",
            "fpconv",
            "cast",
            "-",
            "--from",
            "fp32",
            "--to",
            "fp16",
            *flags,
        ]
        return subprocess.run(command, input=data, capture_output=True)

    done = piped(X.tobytes())
    assert done.stdout == X.astype("<f2").tobytes() and b"350,000" in done.stderr
    gated = piped(X.tobytes(), "-o", "-", "--fail-on", "inexact")
    assert (gated.returncode, gated.stdout) == (3, b"")
    cut = piped(b"12345")
    assert (cut.returncode, cut.stdout) == (1, b"")
    assert cut.stderr.startswith(b"fpconv: standard input: 5 bytes")


def test_refusals(run, here):
    np.save("objects.npy", np.array([{}], object))
    np.save("x.npy", X)
    whole = (here / "x.npy").read_bytes()
    (here / "cut.npy").write_bytes(whole[:-3])
    (here / "header.npy").write_bytes(whole.replace(b"'shape': (", b"'shape': ]"))
    np.savez("flipped.npz", w=X)
    damaged = bytearray((here / "flipped.npz").read_bytes())
    damaged[900_000] ^= 1
    (here / "flipped.npz").write_bytes(damaged)
    before = contents(here)
    causes = {
        "objects.npy": "pickled",
        "cut.npy": "truncated",
        "header.npy": "damaged",
        "flipped.npz": "CRC",
    }
    for name, words in causes.items():
        run("cast", name, "--to", "bf16").refused(name, words)
    assert contents(here) == before


def test_a_header_that_names_bfloat16(here):
    np.save("x.npy", X.astype(ml_dtypes.bfloat16))
    whole = (here / "x.npy").read_bytes()
    (here / "x.npy").write_bytes(
        whole.replace(b"'<V2'", b"'bfloat16'").replace(b" " * 5 + b"\n", b"\n", 1)
    )
    assert_array_equal(fpconv.load("x.npy")["x"], X.astype(ml_dtypes.bfloat16), strict=True)


def test_an_array_of_objects_is_copied_unopened(run, here):
    np.savez("x.npz", w=X, meta=np.array({"a": 1}, object))
    outcome = run("cast", "x.npz", "--to", "fp16", "--json")
    assert "meta" in outcome.err and [item["name"] for item in outcome.json["unread"]] == ["meta"]
    result = np.load("x.fp16.npz", allow_pickle=True)
    assert (result["meta"].item(), result["w"].dtype) == ({"a": 1}, np.float16)
    gated = ("cast", "x.npz", "--to", "fp16", "--fail-on", "nan", "--force")
    assert run(*gated).code == 3 and run(*gated, "-o", "x.safetensors").code == 0
    assert run(*gated, "--drop", "meta").code == 0 and list(np.load("x.fp16.npz")) == ["w"]


def test_a_piped_npy(here):
    np.save("x.npy", X)
    command = [sys.executable, "-m", "fpconv", "cast", "-", "--to", "fp16"]
    piped = {"input": (here / "x.npy").read_bytes(), "capture_output": True}
    bare = subprocess.run(command, **piped)
    assert bare.stdout == X.astype("<f2").tobytes() and b"--container npy" in bare.stderr
    whole = subprocess.run([*command, "--container", "npy"], **piped).stdout
    assert_array_equal(np.load(io.BytesIO(whole)), X.astype("f2"), strict=True)
