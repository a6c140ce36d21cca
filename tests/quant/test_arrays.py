"""A bare matrix takes any scheme, from a file or in memory, and comes back under its own name."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fpconv
from fpconv.core.schemes import SCHEMES

ERRORS = {"mxfp4": 0.125, "nvfp4": 0.09}  # and 0.03 in fp8


def unit_vectors(*shape):
    values = np.random.default_rng(0).normal(size=shape)
    return (values / np.linalg.norm(values, axis=-1, keepdims=True)).astype(np.float32)


def distance(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(1500, 384), (131, 300), (3, 50, 100)], ids=str)
def test_a_file_comes_back_and_memory_gives_the_same(run, here, scheme, shape):
    np.save("emb.npy", values := unit_vectors(*shape))
    result = run("cast", "emb.npy", "--to", scheme, "--json")
    assert (result.code, result.json["warnings"]) == (0, [])
    written = Path(f"emb.{scheme}.safetensors")
    assert written.stat().st_size < values.size * SCHEMES[scheme].bits / 8 * 1.3 + 500
    ((name, decoded),) = fpconv.load(written).items()
    error = distance(decoded, values)
    assert name == "emb" and 0.02 < error < ERRORS.get(scheme, 0.03)
    assert result.json["totals"]["relative_error"] == pytest.approx(error, rel=1e-3)
    assert result.json["totals"]["elements"] == values.size

    scaled, stats = fpconv.cast_with_stats(values, scheme)
    assert (scaled.scheme, scaled.shape) == (scheme, shape)
    assert np.array_equal(np.asarray(scaled), decoded)
    assert stats.relative_error == pytest.approx(error, rel=1e-3)
    assert scaled.nbytes == sum(part.nbytes for part in load_file(written).values())


def test_the_parts_decode_with_no_fpconv(here):
    fpconv.save({"x": (values := unit_vectors(40, 300))}, "x.safetensors", "nvfp4")
    parts = load_file("x.safetensors")
    packed = parts["x.nvfp4"].numpy()
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(40, -1, 16)
    scales = (parts["x.nvfp4_scale"].float() / parts["x.nvfp4_global_scale"]).numpy()
    decoded = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales[..., None]
    assert parts["x.nvfp4_shape"].tolist() == [40, 300]
    assert distance(decoded.reshape(40, -1)[:, :300], values) < ERRORS["nvfp4"]


def test_cast_diff_and_stats_see_the_matrix(run, here):
    np.savez("store.npz", vectors=(values := unit_vectors(64, 64)), ids=np.arange(64))
    assert run("cast", "store.npz", "--to", "mxfp4", "-o", "small.safetensors").code == 0
    assert run("diff", "store.npz", "small.safetensors", "--tolerance", "0.13").code == 0
    assert run("diff", "store.npz", "small.safetensors", "--tolerance", "0.1").code == 3
    assert run("cast", "small.safetensors", "--to", "fp32", "-o", "back.npz").code == 0
    back = np.load("back.npz")
    assert sorted(back) == ["ids", "vectors"] and np.array_equal(back["ids"], np.arange(64))
    foretold = fpconv.stats(values, "mxfp4").to_dict()["totals"]["as"]["mxfp4"]
    assert foretold["relative_error"] == pytest.approx(distance(back["vectors"], values), rel=1e-3)


def test_a_folder_of_arrays_is_scaled_file_by_file(here):
    Path("in").mkdir()
    for name in "ab":
        np.save(f"in/{name}.npy", unit_vectors(8, 64))
    fpconv.cast_file("in", "out", "nvfp4")
    assert distance(fpconv.load("out/b.safetensors")["b"], unit_vectors(8, 64)) < 0.1
    assert sorted(fpconv.load("out")) == ["a", "b"]


def test_a_scaled_array_is_saved_as_it_is_and_cast_as_its_values(here):
    data = {"table": torch.from_numpy(unit_vectors(16, 64)), "bias": np.ones(4), "step": 3}
    result = fpconv.cast(data, "nvfp4")
    assert result["bias"] is data["bias"] and result["step"] == 3
    scaled = pickle.loads(pickle.dumps(result["table"]))
    decoded = np.asarray(scaled)
    assert np.array_equal(fpconv.cast(scaled, "fp16"), decoded.astype(np.float16))
    assert np.array_equal(fpconv.cast({"t": scaled}, "fp32")["t"], decoded)
    assert not fpconv.diff({"table": decoded}, {"table": scaled}, tolerance=1e-6).warnings
    for path in ("one.safetensors", "one.pt"):
        fpconv.save(scaled, path)
        assert np.array_equal(fpconv.load(path)["array"], decoded)
    assert (
        load_file("one.safetensors")["array.nvfp4"].numpy().tobytes()
        == scaled.parts["nvfp4"].tobytes()
    )


def test_a_rule_scales_only_what_it_names():
    result = fpconv.cast(
        {"a": unit_vectors(4, 64), "b": unit_vectors(4, 64)}, "fp16", rule="a=mxfp8"
    )
    assert (result["a"].scheme, result["b"].dtype) == ("mxfp8", np.float16)


@pytest.mark.parametrize(
    ("values", "words"),
    [(np.ones(64), "vector"), (np.ones((64, 2)), "too short"), (np.full((2, 64), np.nan), "NaN")],
)
def test_what_no_scheme_suits_is_refused(run, here, values, words):
    with pytest.raises(fpconv.InputError, match=words):
        fpconv.cast(values, "nvfp4")
    np.save("x.npy", values)
    run("cast", "x.npy", "--to", "nvfp4").refused(words)


@pytest.mark.parametrize("shape", [None, [4, 640], [-4, -64], [64]])
def test_parts_that_do_not_fit_their_shape_are_refused(run, here, shape):
    fpconv.save({"x": unit_vectors(4, 64)}, "x.safetensors", "mxfp4")
    parts = {name: part.clone() for name, part in load_file("x.safetensors").items()}
    del parts["x.mxfp4_shape"]
    save_file(parts | ({"x.mxfp4_shape": torch.tensor(shape)} if shape else {}), "bad.safetensors")
    run("stats", "bad.safetensors").refused("x.mxfp4")


@pytest.mark.parametrize("width", [64, 100])
@pytest.mark.parametrize(
    ("first", "second"), [("nvfp4", "nvfp4"), ("mxfp4", "nvfp4"), ("mxfp8", "mxfp4")]
)
def test_a_scaled_matrix_goes_on_to_another_scheme(here, first, second, width):
    fpconv.save(
        {"x": unit_vectors(2, 8, width), "y": unit_vectors(8, width)}, "a.safetensors", first
    )
    fpconv.cast_file("a.safetensors", "b.safetensors", second)
    before, after = fpconv.load("a.safetensors"), fpconv.load("b.safetensors")
    assert max(distance(after[name], before[name]) for name in "xy") < 0.125
