"""`inspect` with --from, --list and --steps, and on an element of a file."""

import re
import shlex

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file


def facts(outcome, *keys):
    return [tuple(found[key] for key in keys) for found in outcome.json]


def tip(outcome):
    """The arguments of the command that the output offers."""
    return shlex.split(re.search(r"(?:  |`)fpconv (inspect [^`\n]+)", outcome.out + outcome.err)[1])


def test_the_json_of_a_conversion_ends_with_the_target(run):
    outcome = run("inspect", "0x3fc00000", "--from", "fp32", "--to", "fp16", "--json")
    assert facts(outcome, "format", "bits") == [("float32", "0x3fc00000"), ("float16", "0x3e00")]
    assert outcome.json[-1]["from"] == "float32" and not outcome.err
    same = run("inspect", "0001", "--from", "fp16", "--to", "fp16", "--flush-subnormals", "--json")
    assert facts(same, "bits") == [("0x0001",), ("0x0000",)]


@pytest.mark.parametrize(
    ("args", "name", "bits"),
    [
        (["3e800000"], "float32", "0x3e800000"),
        (["3f800000"], "float32", "0x3f800000"),
        (["DB 0F 49 40"], "float32", "0x40490fdb"),
        (["0100000001001001"], "float16", "0x4049"),
        (["0100000001001001", "-f", "bf16"], "bfloat16", "0x4049"),
        (["3e800000", "--to", "fp16"], "float16", "0x3400"),
        (["0x3fc00001", "--to", "fp16", "--rounding", "up"], "float16", "0x3e01"),
        (["1000", "--from", "fp16"], "float16", "0x63d0"),
        (["400", "--from", "fp16"], "float16", "0x0400"),
        (["2048 + 1 + 1", "-f", "fp16"], "float16", "0x6800"),
    ],
)
def test_the_other_reading_comes_with_a_command_that_gives_it(run, args, name, bits):
    offered = tip(run("inspect", *args))
    assert facts(run(*offered, "--json"), "format", "bits")[-1] == (name, bits)


def test_json_warns_of_a_doubtful_reading_on_standard_error(run):
    outcome = run("inspect", "3e800000", "-f", "fp32", "--json")
    assert outcome.json[0]["exact"] == "inf" and "--from fp32" in outcome.err


def test_byte_order_and_missing_quotes(run):
    for args in (["00", "00", "c0", "3f"], ["3f c0 00 00", "--big-endian"]):
        assert facts(run("inspect", *args, "--from", "fp32", "--json"), "exact") == [("1.5",)]
    assert len(run("inspect", "10", "20", "--from", "fp32", "--json").json) == 2
    assert "did nothing" in run("inspect", "3fc00000", "--from", "fp32", "--big-endian").err


def test_a_packed_pair_shows_both_halves(run):
    lines = run("inspect", "3c004000", "--from", "half2", "--to", "e4m3").out.splitlines()
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "low half 0x4000 0 10000 0000000000 2 normal 0x40 2 exact",
        "high half 0x3c00 0 01111 0000000000 1 normal 0x38 1 exact",
    ]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e8m0fnu", "float6_e3m2fn"])
def test_the_list_has_every_value(run, name):
    dtype = getattr(ml_dtypes, name)
    expected = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    listed = [
        float(found["exact"]) for found in run("inspect", "--list", "-f", name, "--json").json
    ]
    np.testing.assert_array_equal(listed, expected.astype(np.float64))
    assert len(run("inspect", "--list", "-f", name).out.splitlines()) == len(listed) + 1


def test_a_list_of_conversions_goes_on_past_a_nan(run):
    out = run("inspect", "--list", "--from", "e4m3", "--to", "fp4").out
    assert out.count("has no NaN") == 2 and out.count("\n") == 257


@pytest.fixture
def weights(here):
    values = np.arange(12, dtype=np.float32).reshape(3, 4) + 0.1
    others = {"ids": np.arange(2), "one": np.array(2, np.float16), "none": np.zeros(0, np.float32)}
    save_file({"a.w": values, "odd[0]": np.ones(1, np.float32), **others}, "m.safetensors")
    return values


def test_an_element_of_a_tensor(run, weights):
    outcome = run(
        "inspect", "m.safetensors", "a.w[1, -1]", "one", "odd[0]", "--to", "bf16", "--json"
    )
    assert facts(outcome, "input", "format")[::2] == [
        ("a.w[1, 3]", "float32"),
        ("one", "float16"),
        ("odd[0][0]", "float32"),
    ]
    assert float(outcome.json[0]["exact"]) == weights[1, 3]
    assert float(outcome.json[1]["exact"]) == weights[1, 3].astype(ml_dtypes.bfloat16)
    run("inspect", "m.safetensors", "a.w").refused("as in 'a.w[2, 3]'", code=2)


def test_a_file_of_one_array_needs_no_name(run, weights):
    np.save("f.npy", np.asfortranarray(weights.astype(">f4")))
    weights.tofile("w.raw")
    for args in (["f.npy", "[2, 1]"], ["w.raw", "[9]", "--from", "fp32"]):
        assert float(run("inspect", *args, "--json").json[0]["exact"]) == weights[2, 1]
    assert run("inspect", "w.raw", "--from", "fp32", "--json").json["totals"]["elements"] == 12


def test_the_place_of_a_nan_that_stats_gives_can_be_inspected(run, here):
    import torch

    broken = torch.tensor([[1, 2], [float("nan"), 4]], dtype=torch.bfloat16)
    torch.save({"model": {"w": broken.T}, "optimizer": {"m": broken.to_sparse()}}, "run.pt")
    tensors = run("stats", "run.pt", "--json").json["tensors"]
    elements = [f"{tensor['name']}{tensor['first_nan']}" for tensor in tensors if tensor["nan"]]
    assert facts(run("inspect", "run.pt", *elements, "--json"), "class") == [("nan",)] * 2


def test_a_scaled_element_is_decoded(run, here):
    elements = np.arange(8, dtype=np.float32).reshape(2, 4).astype(ml_dtypes.float8_e4m3fn)
    scales = np.array([[2], [0.25]], np.float32)
    save_file({"l.weight": elements, "l.weight_scale": scales}, "q.safetensors")
    (found,) = run("inspect", "q.safetensors", "l.weight[1, 3]", "--json").json
    assert found["exact"] == "1.75" and "times its scale" in found["reading"]


@pytest.mark.parametrize(
    ("args", "cause", "code"),
    [
        (["m.safetensors", "a.v[0, 0]"], "did you mean a.w", 2),
        (["m.safetensors", "[0, 0]"], "name a tensor", 2),
        (["m.safetensors", "a.w[3, 0]"], "shape [3, 4]", 2),
        (["m.safetensors", "a.w[0]"], "shape [3, 4]", 2),
        (["m.safetensors", "a.w[:, 0]"], "shape [3, 4]", 2),
        (["m.safetensors", "ids[0]"], "int64, which is not a float", 1),
        (["m.safetensors", "none[0]"], "is empty", 1),
        (["gone.safetensors", "w[0]"], "gone.safetensors", 1),
        (["m.safetensors", "one", "--steps"], "for an expression", 2),
        (["--list"], "needs a format", 2),
        (["--list", "-f", "fp16"], "8 bits or fewer", 2),
        (["--list", "1", "-f", "fp4"], "only formats", 2),
        (["0x3c00", "--big-endian"], "byte dump", 2),
        (["1", "--to", "mxfp4"], "e2m1", 2),
        (["1", "--from", "mxfp4"], "e2m1", 2),
    ],
)
def test_refusals(run, weights, args, cause, code):
    run("inspect", *args).refused(cause, code=code)
