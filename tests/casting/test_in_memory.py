"""What works on files works on arrays and tensors in memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import as_dtype, assert_equal, saved, weights

STATE = {
    "w": weights(40, 30),
    "norm.weight": weights(5),
    "bias": weights(5, seed=1),
    "big": torch.tensor([1e5, 1.0]),
    "ids": torch.arange(3),
}
HOW = {"keep": "norm.*", "rule": {"bias": "bf16"}, "keep_on": "overflow"}
HOW |= {"rounding": "stochastic", "seed": 0}


def test_a_state_dict_is_cast_as_its_file_is(here):
    report = fpconv.cast_file(saved(here / "m.safetensors", STATE), to="fp16", **HOW)
    result, stats = fpconv.cast_with_stats(STATE, "fp16", fail_on="overflow", **HOW)
    assert_equal(result, load_file(report.output))
    assert result["big"] is STATE["big"] and result["w"].dtype == torch.float16
    assert stats.to_dict() == pytest.approx(report.totals.to_dict())


def test_gates_patterns_and_ties():
    with pytest.raises(fpconv.GateError, match=r"1 value overflows in model\.big") as failure:
        fpconv.cast({"model": STATE}, "fp16", fail_on="overflow")
    assert failure.value.report.totals.overflow == 1
    with pytest.raises(fpconv.GateError):
        fpconv.cast([np.array([np.nan])], "fp16", keep="*", fail_on="nan")
    with pytest.warns(UserWarning, match="'nrom' matches no tensor"):
        fpconv.cast(STATE, "fp16", keep="nrom")
    tied = fpconv.cast({"a": STATE["w"], "b": STATE["w"]}, "fp16", rule="b=bf16")
    assert tied["a"] is tied["b"] and tied["a"].dtype == torch.bfloat16
    with pytest.raises(fpconv.UsageError, match="one tensor"):
        fpconv.cast({"a": STATE["w"], "b": STATE["w"]}, "fp16", rule="b=bf16", keep="a")
    assert fpconv.cast(3.14, "fp16", fail_on="overflow") == np.float16(3.14)


def test_stats_and_diff(here):
    path = saved(here / "m.safetensors", STATE)
    by_name = [
        {t["name"]: t for t in fpconv.stats(source).to_dict()["tensors"]}
        for source in (STATE, path)
    ]
    assert by_name[0] == by_name[1]
    layer = torch.nn.Linear(3, 2)
    assert [tensor.name for tensor in fpconv.stats(layer).tensors] == ["weight", "bias"]
    assert fpconv.diff(STATE, as_dtype(STATE, torch.bfloat16), tolerance=0.01).is_rounding
    assert fpconv.diff(path, {k: v.numpy() for k, v in STATE.items()}, tolerance=0).is_rounding
    assert fpconv.diff(
        STATE["w"].T, STATE["w"].T.numpy() * 2
    ).totals.relative_error == pytest.approx(1)
    with pytest.raises(fpconv.UsageError, match="cannot read a float"):
        fpconv.stats(1.5)


def test_no_gate_passes_on_what_it_did_not_look_into():
    a, b = ({"net": torch.nn.Linear(2, 2), "epoch": 3} for _ in "ab")
    with pytest.raises(fpconv.GateError, match=r"net\.weight is off"):
        fpconv.diff(a, b, tolerance=0)
    with pytest.raises(fpconv.GateError, match="1 value is NaN"):
        fpconv.stats([1.0, float("nan")], fail_on="nan")
    a["ema"] = SimpleNamespace(w=torch.tensor([float("nan")]))
    with pytest.raises(fpconv.GateError, match="ema was not read"):
        fpconv.stats(a, fail_on="nan")
    assert fpconv.stats(a, fail_on="nan", drop="ema").totals.parameters == 6


def test_save(here):
    state = STATE | {"t": STATE["w"].T * 2, "half": weights(3).bfloat16()}
    fpconv.save(state, "a.safetensors", metadata={"note": "é"})
    assert_equal(load_file("a.safetensors"), state)
    assert safe_open("a.safetensors", "pt").metadata() == {"format": "pt", "note": "é"}
    fpconv.save(state, "a.pt", "fp16", keep_on="overflow")
    assert_equal(torch.load("a.pt"), as_dtype(state, torch.float16) | {"big": STATE["big"]})
    arrays = {
        "x": np.arange(6, dtype=">f4").reshape(2, 3).T,
        "n": np.array([7], ">i2"),
        "s": np.array(["é"]),
    }
    fpconv.save({"set": arrays}, "a.npz")
    for name, array in arrays.items():
        assert_array_equal(np.load("a.npz")[f"set.{name}"], array)
    fpconv.save(arrays["x"], "a.npy", to="fp16")
    assert_array_equal(np.load("a.npy"), arrays["x"].astype("f2"), strict=True)
    fpconv.save(state, "shards", max_shard_size="5kB")
    assert fpconv.diff(state, "shards", tolerance=0).is_rounding


def test_save_writes_each_array_under_each_name(here):
    arrays = {f"a{n}": np.full((2, 2), n, "f4") for n in range(200)}
    np.savez("a.npz", **arrays)
    with np.load("a.npz") as on_demand:
        fpconv.save(on_demand, "a.safetensors")
    assert_equal(load_file("a.safetensors"), {k: torch.from_numpy(v) for k, v in arrays.items()})
    fpconv.save(dict.fromkeys("ab", arrays["a1"]), "b.safetensors")
    assert_equal(load_file("b.safetensors"), dict.fromkeys("ab", torch.ones(2, 2)))


def test_save_follows_a_rule_with_no_format_for_the_rest(here):
    state = {"w": weights(3), "v": weights(3).double()}
    fpconv.save(state, "a.safetensors", rule={"w": "bf16"})
    assert_equal(load_file("a.safetensors"), state | {"w": state["w"].bfloat16()})


def test_save_loses_nothing(here):
    fpconv.save(STATE, "a.npz")
    with pytest.raises(fpconv.OutputError, match="exists"):
        fpconv.save(STATE, "a.npz")
    with pytest.raises(fpconv.UsageError, match="epoch is not an array"):
        fpconv.save({"epoch": 3, **STATE}, "b.safetensors")
    with pytest.raises(fpconv.UsageError, match="names no container"):
        fpconv.save(STATE, "b")
    assert [path.name for path in here.iterdir()] == ["a.npz"]


def test_a_report_prints_as_the_command_does(run, here):
    saved(here / "m.safetensors", STATE | {"<b>": weights(2)})
    for words, job in (
        (("stats",), fpconv.stats),
        (("diff", "m.safetensors"), lambda path: fpconv.diff(path, path)),
        (
            ("cast", "--to", "fp16", "--dry-run"),
            lambda path: fpconv.cast_file(path, to="fp16", dry_run=True),
        ),
    ):
        shown, report = run(*words, "m.safetensors").out, job("m.safetensors")
        lines = [
            [line for line in text.splitlines() if line[:4] != "Size"]
            for text in (shown, str(report))
        ]
        assert lines[0] == lines[1]
        assert "<table" in report._repr_html_() and "<b>" not in report._repr_html_()


def test_a_mask_is_not_lost_in_silence(here):
    state = {"a": np.ma.array([1.0, 2.0], mask=[False, True])}
    with pytest.raises(fpconv.UsageError, match="the mask of a"):
        fpconv.save(state, "a.npz")
    assert fpconv.cast(state, "fp16", keep_on="overflow")["a"].mask.tolist() == [False, True]
