"""A tip is a command that works when it is pasted, and that helps."""

import shlex
from math import inf
from pathlib import Path

import numpy as np
import pytest
import torch

import fpconv
from tests.checkpoints import saved, weights


def commands(outcome):
    return [
        shlex.split(line)[1:]
        for line in outcome.out.splitlines()
        if line.strip().startswith("fpconv ")
    ]


def worst_error(source, output):
    """Measure an output against its source. An infinity that it gained is past any error."""
    found = [tensor.difference for tensor in fpconv.diff(source, output).tensors]
    return max(inf if tensor.new_inf else tensor.relative_error for tensor in found)


def follow_tips(run, source, *flags):
    """Cast, then run each tip, and yield the worst error and the size of its output."""
    for tip in commands(run("cast", source, *flags)):
        done = run(*(word for word in tip if word != "--dry-run"), "--json")
        assert done.code == 0, (tip, done.err)
        yield worst_error(source, done.json["output"]), done.json["totals"]["bytes_out"]


@pytest.fixture
def model(here):
    big = {f"layers.{n}.it's [big]": weights(50, seed=n) * 1e6 for n in range(6)}
    small = {f"layers.{n}.small": weights(50, seed=n) * 3e-7 for n in range(6)}
    return saved(here / "my model.safetensors", big | small | {"w": weights(9999)}).name


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--all",
        "-o out.npz",
        "--dry-run",
        "--fail-on overflow,underflow",
        "--rule w=fp32 --keep layers.0.*",
        "--drop w",
    ],
)
def test_each_tip_of_a_cast_mends_what_it_met(run, model, flags):
    tips = list(follow_tips(run, model, "--to", "fp16", *flags.split()))
    assert len(tips) == (1 if "--drop" in flags or "--rule" in flags else 2)  # as w is not cast
    assert all(error < 0.003 and size < Path(model).stat().st_size for error, size in tips)


@pytest.mark.parametrize(("to", "scale"), [("fp8", 0.002), ("fp8", 900), ("fp4", 0.05)])
@pytest.mark.parametrize("name", ["table.npy", "table.safetensors"])
def test_the_tip_for_a_matrix_out_of_range_ends_the_matter(run, here, name, to, scale):
    fpconv.save({"table": weights(64, 384) * scale}, name)
    tips = commands(run("cast", name, "--to", to))
    assert len(tips) == 1 and commands(run(*tips[0], "--dry-run")) == []
    done = run(*tips[0], "--json").json
    assert worst_error(name, done["output"]) < (0.03 if to == "fp8" else 0.11)
    assert done["totals"]["bytes_out"] < 0.55 * Path(name).stat().st_size


@pytest.mark.parametrize(("to", "scheme"), [("fp8", "fp8-channel"), ("fp4", "nvfp4")])
def test_a_model_s_weights_are_sent_to_a_scheme(run, here, to, scheme):
    tensors = {f"model.layers.0.mlp.{n}_proj.weight": weights(64, 64) / 500 for n in ("up", "down")}
    tensors |= {"model.embed_tokens.weight": weights(8, 64) / 500, "model.norm.weight": weights(64)}
    source = saved(here / "m.safetensors", tensors).name
    plain = worst_error(source, fpconv.cast_file(source, "plain.safetensors", to, all=True).output)
    ((error, size),) = follow_tips(run, source, "--to", to)
    assert error < plain / 5 and size < 0.35 * Path(source).stat().st_size
    assert Path(f"m.{scheme}.safetensors").exists()


def test_the_scheme_offered_for_a_model_in_range_brings_its_logits_closer(run, here):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=0.1, **shape)
    LlamaForCausalLM(config).save_pretrained("m")
    (tip,) = commands(run("cast", "m", "--to", "fp8"))
    assert run(*tip).code == 0

    def logits(folder):
        model = LlamaForCausalLM(config)
        weights = fpconv.load(fpconv.cast_file(folder, "w.safetensors", "fp32", force=True).output)
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return model(torch.arange(32)[None]).logits.detach()

    plain, scaled = ((logits(name) - logits("m")).norm() for name in ("m-e4m3", "m-fp8-channel"))
    assert scaled < 0.95 * plain


@pytest.mark.parametrize(
    ("tensors", "to"),
    [
        ({"w": weights(64, 384) / 20}, "fp8"),  # a scheme would be no closer
        ({"w": weights(99).bfloat16() * 1e6}, "fp16"),  # bfloat16, or keeping it, is only a copy
        ({"w": weights(99).double() * 1e60}, "fp16"),  # bfloat16 would overflow too
    ],
)
def test_no_tip_is_offered_that_would_not_help(run, here, tensors, to):
    assert commands(run("cast", saved(here / "m.safetensors", tensors), "--to", to)) == []


def test_a_tip_forces_only_the_output_that_was_just_written(run, model):
    to_bf16, keeping = commands(run("cast", model, "--to", "fp16", "--force"))
    assert "--force" not in to_bf16 and "--force" in keeping
    assert commands(run("cast", model, "--to", "fp16", "-o", model, "--force")) == []


def test_the_tip_for_nan_shows_where(run, here):
    np.array([0, np.nan], "f4").tofile("x.raw")
    (tip,) = commands(run("cast", "x.raw", "--from", "fp32", "--to", "bf16"))
    assert "first at [1]" in run(*tip).out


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
    assert "not counting what was left out" in " ".join(out.split())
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
