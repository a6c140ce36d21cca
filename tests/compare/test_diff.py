import numpy as np
import pytest
import torch

import fpconv
from tests.checkpoints import as_dtype, saved, sharded, weights

A = {
    "w": weights(600, 600),
    "b": torch.tensor([1e5, float("nan"), 0.1]),
    "ids": torch.tensor([2**60, 1]),
}


@pytest.fixture
def a(here):
    return saved(here / "a.pt", {"state_dict": A}).name


def test_a_rounding_across_containers(run, a, here):
    rounded = as_dtype(A, torch.bfloat16)
    sharded(here / "b", [{"w": rounded.pop("w")}, rounded])
    assert "exactly the rounding of A" in run("diff", a, "b").out
    report = run("diff", a, "b", "--json", "--tolerance", 0.01).json
    error = (A["w"].bfloat16().double() - A["w"].double()).numpy()
    entry = report["tensors"][0]
    assert (entry["name"], entry["format_b"], entry["max_abs_error"]) == (
        "w",
        "bfloat16",
        np.abs(error).max(),
    )
    assert entry["relative_error"] == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(A["w"]), rel=1e-4
    )
    assert report["is_rounding"] and report["only_in_a"] == report["only_in_b"] == []
    run("diff", a, "b", "--tolerance", 1e-4).refused("w is off by more than 0.0001", code=3)
    assert "exactly the values" in run("diff", a, a, "--tolerance", 0).out


def test_an_overflow_is_a_rounding_but_fails_the_gate(run, a, here):
    saved(here / "b.safetensors", as_dtype(A, torch.float16))
    outcome = run("diff", a, "b.safetensors", "--tolerance", 1, "--json")
    outcome.refused("b differs in NaN, infinity", code=3)
    assert outcome.json["is_rounding"] and outcome.json["totals"]["new_inf"] == 1


def test_every_kind_of_change(run, a, here):
    changed = A["w"].clone()
    changed[0, 0] += 0.5
    changed[-1, -1] = float("nan")
    saved(
        here / "b.safetensors",
        {
            "w": changed,
            "b": torch.zeros(2),
            "ids": A["ids"] + torch.tensor([1, 0]),
            "new": weights(1),
        },
    )
    report = run("diff", a, "b.safetensors", "--json").json
    w, b, ids = report["tensors"]
    assert (w["different"], w["new_nan"], w["max_abs_error"]) == (2, 1, pytest.approx(0.5))
    assert (b["mismatch"], b["relative_error"], ids["different"]) == (
        "shape [3] became [2]",
        None,
        1,
    )
    assert report["only_in_b"] == ["new"] and not report["is_rounding"]
    outcome = run("diff", a, "b.safetensors", "--tolerance", 9)
    outcome.refused("new is on one side only", code=3)
    assert "1 NaN" in outcome.out and "became [2]" in outcome.out


def test_nameless_arrays_and_a_zero_reference(here):
    np.save("zeros.npy", np.zeros(4))
    np.ones(4, "f2").tofile("ones.raw")
    report = fpconv.diff("zeros.npy", "ones.raw", from_b="fp16")
    assert (report.totals.max_abs_error, report.to_dict()["totals"]["relative_error"]) == (1, None)
    with pytest.raises(fpconv.GateError):
        report.enforce(1e9)


def test_a_folder_of_training_checkpoints_is_compared_whole(run, here):
    tree = {"state_dict": {"w": weights(3)}, "optimizer": {"state": {0: {"exp_avg": weights(3)}}}}
    saved(here / "run/last.ckpt", tree)
    fpconv.cast_file("run")
    assert fpconv.diff("run", "run-bf16", tolerance=0.01).is_rounding
    tree["optimizer"]["state"][0]["exp_avg"] *= 2
    saved(here / "run-bf16/last.ckpt", tree)
    run("diff", "run", "run-bf16", "--tolerance", 0.01).refused("exp_avg is off", code=3)


def test_sets_of_the_same_names_pair_up_across_containers(here):
    for seed, name in enumerate(("pytorch_model.bin", "ema.pt", "pytorch_model.old.bin")):
        saved(here / "m" / name, {"w": weights(3, seed=seed)})
    fpconv.cast_file("m", "out", container="safetensors")
    report = fpconv.diff("m", "out", tolerance=0.01)
    assert report.is_rounding
    assert [t.name for t in report.tensors] == ["ema.pt/w", "w", "pytorch_model.old.bin/w"]
