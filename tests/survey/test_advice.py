"""`stats` opens with a choice, and its command does what that line says."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fpconv
from tests.checkpoints import saved, weights
from tests.rescaling.planted import language_model

W = weights(20_000)
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6}


def size_on_disk(path):
    return sum(
        file.stat().st_size for file in (Path(path), *Path(path).rglob("*")) if file.is_file()
    )


def follow(run, source, *flags):
    """Run the advised cast, hold it to the sizes that the first line gave, and compare."""
    line, *rest = run("stats", source, *flags).out.splitlines()
    command = next(text for text in rest if text.strip().startswith("fpconv cast"))
    cast = run(*shlex.split(command)[1:], "--json")
    assert (cast.code, cast.json["warnings"]) == (0, [])
    saving, total = (float(n) * UNITS[unit] for n, unit in re.findall(r"([\d.]+) ([kM]?B)\b", line))
    output = cast.json["output"]
    assert total == pytest.approx(size_on_disk(source), rel=0.01)
    assert size_on_disk(source) - size_on_disk(output) == pytest.approx(saving, rel=0.03)
    return line, fpconv.diff(source, output)


@pytest.mark.parametrize(
    ("tensors", "to", "opening", "error"),
    [
        ({"w": W}, "fp16,bf16", "Choose fp16: it has the least error, 0.00021.", 3e-4),
        ({"w": W}, "e4m3", "Choose e4m3: its error is 0.02", 0.03),
        ({"w": W.half().float()}, "bf16,fp16", "Choose fp16: it loses nothing.", 0),
        ({"w": W.bfloat16().float(), "odd": W[:99]}, "fp16,bf16", "Choose bf16: it loses no", 0),
        ({"w": W.bfloat16().double()}, "fp32,bf16", "Choose bf16: it loses nothing.", 0),
        ({"w": W * 1e5}, "fp16,bf16", "Choose bf16: fp16 would overflow.", 3e-3),
        ({"w": W * 1e-8}, "fp16,bf16", "Choose bf16: fp16 would underflow.", 3e-3),
        ({"w": W * 1e5, "it's [a] bias": 7 + W[:256] / 20}, "bf16", "Choose bf16", 3e-3),
        ({"w": W, "big": W[:2000] * 1e6, "small": W[:2000] * 1e-8}, "fp16", "Choose fp16", 3e-4),
        ({"w": W, "bn.running_var": W[:9].abs() * 9e9}, "fp16,bf16", "Choose fp16", 3e-4),
        ({"w": W, "optimizer.m": W * 1e-9}, "fp16,bf16", "Choose fp16", 3e-4),
        ({"w": W, "0.DenseReluDense.wo.weight": W}, "fp16,bf16", "Choose bf16: fp16 overfl", 3e-3),
    ],
)
def test_the_advised_cast_saves_and_costs_what_was_said(run, here, tensors, to, opening, error):
    source = saved(here / "m.safetensors", {k: v.clone() for k, v in tensors.items()}).name
    line, diff = follow(run, source, "--to", to)
    assert line.startswith(opening) and len(line) <= 80
    assert diff.totals.new_inf == 0
    assert max(tensor.difference.relative_error for tensor in diff.tensors) <= error
    if "it's [a] bias" in tensors:  # its values crowd together, so bfloat16 would merge them
        assert [t.name for t in diff.tensors if not t.difference.different] == ["it's [a] bias"]


@pytest.mark.parametrize(
    ("tensors", "to", "why"),
    [
        ({"w": W.bfloat16()}, "fp16,bf16", "it is bfloat16 already"),
        ({"w": W.half()}, "fp32", "none tried saves a tenth of its size"),
        ({"w": W[:99].clone(), "ids": torch.arange(9999)}, "fp16", "none tried saves"),
        ({"w": W * 1e6}, "fp16", "fp16 would overflow"),
        ({"w": W / 20}, "e2m1", "e2m1 would underflow"),
        ({"w": 1000 + W / 10}, "bf16", "bf16 is too coarse"),
        ({"ids": torch.arange(3)}, "fp16", "it has no float values"),
    ],
)
def test_no_cast_is_advised_where_none_pays(here, tensors, to, why):
    report = fpconv.stats(saved(here / "m.safetensors", tensors), to)
    assert report.advice[0].startswith(f"No cast is worth making: {why}")
    assert report.to_dict()["choice"] is None and "fpconv cast" not in str(report)


def test_a_16_bit_model_is_led_to_a_scheme(run, here):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=99,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained("m")
    report = fpconv.stats("m", ["fp16", "e4m3", "nvfp4"])
    assert report.choice == "nvfp4" and report.advice[-1] == "fpconv cast m --to nvfp4"
    first, *_, command = run("stats", "m").out.splitlines()
    assert first == "No cast is worth making: it is bfloat16 already."
    line, diff = follow(run, "m", *command.split()[3:])
    assert line.startswith("Choose fp8-channel: it has the least error")
    assert diff.totals.relative_error < 0.03
    *_, smaller = run("stats", "m", *command.split()[3:]).out.splitlines()
    assert run(*smaller.split()[1:]).code == 0
    assert size_on_disk("m-nvfp4") < 0.7 * size_on_disk("m-fp8-channel")


def test_a_folder_s_size_counts_the_files_that_are_copied(run, here):
    language_model("llama").save_pretrained("m")
    torch.save({"state": {0: weights(300_000)}}, "m/optimizer.pt")
    *_, command = (advice := fpconv.stats("m", "bf16").advice)
    total = f"{size_on_disk('m') / 1e6:.3g} MB"
    assert advice[0].endswith(f" of {total}.")
    out = run(*command.split()[1:]).out
    assert f"{total} → {size_on_disk('m-bf16') / 1e6:.3g} MB" in out


def test_one_array_of_a_data_set_is_kept_by_name(run, here):
    (here / "data").mkdir()
    for name, scale in (("a", 1), ("b", 1), ("c", 1e6)):
        np.save(f"data/{name}.npy", W.numpy() * np.float32(scale))
    assert follow(run, "data", "--to", "fp16")[1].totals.relative_error < 1e-6


def test_the_saving_of_a_compressed_file_is_not_that_of_its_arrays(run, here):
    np.savez_compressed("a.npz", w=W.numpy(), zeros=np.zeros(50_000, np.float32))
    assert follow(run, "a.npz")[0].startswith("Choose fp16")


def test_no_flag_is_advised_that_the_loader_would_undo(here):
    model = language_model("llama")
    model.model.norm.weight.data = 7 + weights(model.config.hidden_size) / 20
    model.save_pretrained("m")
    assert fpconv.stats("m", "bf16").advice[-1] == "fpconv cast m --to bf16"
    assert (
        "--keep model.norm.weight"
        in fpconv.stats(saved(here / "a.pt", model.state_dict()), "bf16").advice[-1]
    )


@pytest.mark.parametrize("flags", ["--select w", "--drop w"])
def test_advice_on_a_part_leaves_no_infinity(run, here, flags):
    saved(here / "m.safetensors", {"w": W, "v": W.clone(), "big": W[:99] * 1e6})
    command = run("stats", "m.safetensors", "--to", "fp16", "--json", *flags.split()).json[
        "advice"
    ][-1]
    output = run(*shlex.split(command)[1:], "--json").json["output"]
    assert all(np.isfinite(values).all() for values in fpconv.load(output).values())


def test_an_old_graph_is_not_advised_a_format_that_it_lacks(run, here):
    model = onnx.parser.parse_model(
        '<ir_version: 6, opset_import: ["": 11]> g (float[2, 99] x) => (float[2, 99] y) '
        "{ y = MatMul(x, w) }"
    )
    exact = (weights(99, 99) * 1e-3).bfloat16().float().numpy()
    model.graph.initializer.append(onnx.numpy_helper.from_array(exact, "w"))
    onnx.save(model, "old.onnx")
    assert follow(run, "old.onnx")[0].startswith("Choose fp16: bf16 has no operators.")


def test_the_manual_shows_the_real_report(run, here):
    root = Path(__file__).parents[2]
    (here / "model.safetensors").write_bytes((root / "fixtures/tiny.safetensors").read_bytes())
    shown = (root / "docs/stats.md").read_text().split("```text\n")[1].split("```")[0]
    first, last = shown.split("...\n")
    out = run("stats", "model.safetensors").out
    assert out.startswith(first) and out.endswith(last)
