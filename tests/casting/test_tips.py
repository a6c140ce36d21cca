"""A tip is a command that works when it is pasted, and that helps."""

import shlex

import numpy as np
import onnx
import pytest
import torch

import fpconv
from tests.checkpoints import saved, weights
from tests.onnx.graphs import softmax_layer


def commands(outcome):
    return [
        shlex.split(line)[1:]
        for line in outcome.out.splitlines()
        if line.strip().startswith("fpconv ")
    ]


@pytest.fixture
def model(here):
    big = {f"layers.{n}.it's [big]": weights(50, seed=n) * 1e6 for n in range(6)}
    small = {f"layers.{n}.small": weights(50, seed=n) * 1e-8 for n in range(6)}
    return saved(here / "my model.safetensors", big | small | {"w": weights(999)}).name


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-o out.npz",
        "--dry-run",
        "--fail-on overflow,underflow",
        "--rule w=fp32 --keep layers.0.*",
    ],
)
def test_each_tip_of_a_cast_mends_what_it_met(run, model, flags):
    tips = commands(run("cast", model, "--to", "fp16", *flags.split()))
    assert len(tips) == 2
    for tip in tips:
        outcome = run(*tip, "--json")
        assert (outcome.code, outcome.json["totals"]["overflow"]) == (0, 0), tip


def test_a_tip_forces_only_the_output_that_was_just_written(run, model):
    to_bf16, keeping = commands(run("cast", model, "--to", "fp16", "--force"))
    assert "--force" not in to_bf16 and "--force" in keeping
    assert commands(run("cast", model, "--to", "fp16", "-o", model, "--force")) == []


def test_the_tip_for_values_that_vanish(run, model):
    *_, tip = commands(run("cast", model, "--to", "fp16", "--drop", "*big*"))
    assert run(*tip, "--json").json["totals"]["underflow"] == 0


def test_the_tip_for_nan_shows_where(run, here):
    np.array([0, np.nan], "f4").tofile("x.raw")
    (tip,) = commands(run("cast", "x.raw", "--from", "fp32", "--to", "bf16"))
    assert "first at [1]" in run(*tip).out


@pytest.mark.parametrize("flags", ["", "--select w", "--select layers.0.*", "--drop w"])
def test_the_advised_command_leaves_no_overflow(run, model, flags):
    (tip,) = commands(run("stats", model, "--to", "fp16", *flags.split()))
    totals = run(*tip, "--json").json["totals"]
    assert totals["overflow"] == 0 and ("select" in flags or totals["underflow"] == 0)


def test_an_old_graph_is_not_advised_a_format_that_it_lacks(run, here):
    model = softmax_layer()
    model.opset_import[0].version = 11
    w = (weights(16, 16).bfloat16().float() * 1e-3).bfloat16().float()
    model.graph.initializer[0].raw_data = w.numpy().tobytes()
    onnx.save(model, "old.onnx")
    (tip,) = commands(run("stats", "old.onnx"))
    assert [tensor["to"] for tensor in run(*tip, "--json").json["tensors"]] == ["float16"]


def test_tensors_that_a_cast_keeps_raise_no_alarm(here):
    tensors = {"w": weights(999), "bn.running_var": torch.tensor([9e9])}
    advice = " ".join(fpconv.stats(saved(here / "m.safetensors", tensors)).advice)
    assert "running_var" not in advice and "float16 has the range" in advice


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("base.fvecs", np.array([2, 0, 0], "i4").tobytes()),
        ("table", b"PAR1\x15\x04" + bytes(30)),
        ("table.csv", b"1.5,2.5\n"),
        ("numbers.txt", b"1.5 2.5 3.5\n4.5 5.5 6.5\n"),
        ("__0_0.distcp", b"PK\3\4" + bytes(28)),
    ],
)
def test_files_with_headers_are_not_advised_from(run, here, name, content):
    (here / name).write_bytes(content)
    outcome = run("stats", name)
    outcome.refused(name)
    assert not any(word in outcome.err for word in ("--from", "download", "broken"))


def test_sizes_claim_no_saving_from_what_was_left_out(run, here):
    tensors = {"w": weights(5000), "ema.w": weights(5000)}
    for name in ("model.safetensors", "pytorch_model.bin"):
        saved(here / "m" / name, tensors)
    assert "40.1 kB → 20.1 kB" in (out := run("cast", "m", "--to", "bf16").out)
    assert "only the files that were cast" in " ".join(out.split())
    out = run("cast", "m", "--to", "bf16", "--drop", "ema", "--force").out
    assert "20 kB → 10.1 kB" in out and "20.1 kB left out" in " ".join(out.split())


def test_no_tip_recommends_narrowing_fragile_tensors(run, here):
    saved(here / "m.safetensors", {"w": weights(9), "inv_freq": weights(9)})
    assert "--all" not in run("cast", "m.safetensors", "--to", "bf16").out


def test_float16_from_bfloat16_warns_of_activations(run, here):
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=99)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("m")
    assert "activations past" in " ".join(
        run("cast", "m/model.safetensors", "--to", "fp16").out.split()
    )
    (tip,) = commands(run("cast", "m", "--to", "fp16"))
    assert tip[:2] == ["check", "m"] and run(*tip).code == 0
    assert f"`fpconv {' '.join(tip)}`" in " ".join(fpconv.stats("m").advice)
