"""MLX folders as files. test_mlx_lm.py runs them."""

import json

import pytest
import torch

import fpconv
from fpconv.inference.saved import find_models
from tests.checkpoints import assert_equal, saved, sharded, tensors_in, weights
from tests.quant.architectures import build
from tests.quant.sweep import distance
from tests.quant.test_repack import assert_same_values, fp4_values, told

LAYER = "model.layers.0"
Q, DOWN, EMBEDDING = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.down_proj", "model.embed_tokens"
LLAMA = {"model_type": "llama", "dtype": "bfloat16"}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def folder_of(folder, modules, config=LLAMA):
    shards = [{f"{name}.weight": values.bfloat16()} for name, values in modules.items()]
    return sharded(folder, shards, config)


def experts(sizes):
    return {
        f"{LAYER}.mlp.experts.{number}.{name}": weights(40, 64, seed=3 * number + seed) * size
        for number, size in enumerate(sizes)
        for seed, name in enumerate(PROJECTIONS)
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def nvfp4_values(stored, module):
    scales = stored[f"{module}.scales"].view(torch.float8_e4m3fn)
    return fp4_values(stored[f"{module}.weight"].view(torch.uint8), scales)


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_the_bytes_are_those_of_compressed_tensors_with_the_experts_stacked(tmp_path, scheme):
    modules = {Q: weights(4200, 128)} | experts([1] * 12)
    source = folder_of(tmp_path / "in", modules, LLAMA | {"model_type": "qwen3_moe"})
    fpconv.cast_file(source, tmp_path / "plain", scheme, for_="vllm")
    fpconv.cast_file(source, tmp_path / "mlx", scheme, layout="mlx")
    plain, wanted = tensors_in(tmp_path / "plain"), {}
    codes = "weight_packed" if scheme == "mxfp4" else "weight"
    for ours, theirs, dtype in (
        ("weight", codes, torch.uint32),
        ("scales", "weight_scale", torch.uint8),
    ):
        wanted[f"{Q}.{ours}"] = plain[f"{Q}.{theirs}"].view(dtype)
        for name in PROJECTIONS:
            own = [plain[f"{LAYER}.mlp.experts.{n}.{name}.{theirs}"] for n in range(12)]
            wanted[f"{LAYER}.mlp.switch_mlp.{name}.{ours}"] = torch.stack(own).view(dtype)
    assert_equal(tensors_in(tmp_path / "mlx"), wanted)

    fpconv.cast_file(tmp_path / "plain", tmp_path / "there", scheme, for_="mlx")
    fpconv.cast_file(tmp_path / "mlx", tmp_path / "back", scheme, for_="vllm")
    assert_equal(tensors_in(tmp_path / "there"), wanted)
    assert_equal(tensors_in(tmp_path / "back"), plain)
    assert "quantization" not in config_of(tmp_path / "back")


@pytest.mark.parametrize(("kind", "scheme"), [("granitemoe", "nvfp4"), ("mixtral", "mxfp4")])
def test_it_reads_back_under_the_names_of_its_source(tmp_path, kind, scheme):
    build(kind).save_pretrained(tmp_path / "in")
    fpconv.cast_file(tmp_path / "in", tmp_path / "mlx", scheme, for_="mlx")
    report = fpconv.cast_file(tmp_path / "mlx", tmp_path / "again", scheme, for_="mlx")
    assert_equal(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "mlx"))
    assert "not kept" not in told(report)
    fpconv.cast_file(tmp_path / "mlx", tmp_path / "dense", "bf16")
    before, after = tensors_in(tmp_path / "in"), tensors_in(tmp_path / "dense")
    assert before.keys() == after.keys()
    assert all(distance(after[name], before[name]) < 0.12 for name in before)
    assert not [key for key in config_of(tmp_path / "dense") if "quant" in key]


def test_the_config_names_each_layers_scheme_and_rope_as_mlx_lm_reads_it(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}
    modules = {name: weights(64, 64) for name in (Q, DOWN, EMBEDDING, "lm_head")}
    config = LLAMA | {"rope_parameters": rope, "tie_word_embeddings": True}
    fpconv.cast_file(
        folder_of(tmp_path / "in", modules, config), tmp_path / "out", "nvfp4", for_="mlx"
    )
    config = config_of(tmp_path / "out")
    assert config["quantization"] == {
        **{"group_size": 16, "bits": 4, "mode": "nvfp4"},
        EMBEDDING: {"group_size": 32, "bits": 8, "mode": "mxfp8"},
    }
    assert config["rope_theta"] == 5e5
    assert config["rope_scaling"] == {"type": "linear", "rope_type": "linear", "factor": 2.0}
    assert not [name for name in tensors_in(tmp_path / "out") if "lm_head" in name]


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("size", [0.004, 0.02, 1, 300])
def test_nvfp4_does_without_a_global_scale(tmp_path, size, backend):
    values = (weights(64, 256) * size).bfloat16()
    source = folder_of(tmp_path / "in", {Q: values})
    report = fpconv.cast_file(source, tmp_path / "out", "nvfp4", for_="mlx", backend=backend)
    error = distance(nvfp4_values(tensors_in(tmp_path / "out"), Q), values)
    assert report.totals.relative_error == pytest.approx(error, rel=1e-4)
    assert error < (0.12 if size < 0.01 else 0.09)


@pytest.mark.parametrize("size", [1e-3, 1e-6, 1e4])
def test_a_weight_that_needs_a_global_scale_takes_mxfp4(tmp_path, size):
    modules = {Q: weights(64, 64), DOWN: weights(64, 64) * size} | experts([size] * 2)
    source = folder_of(tmp_path / "in", modules, LLAMA | {"model_type": "olmoe"})
    report = fpconv.cast_file(source, tmp_path / "out", "nvfp4", for_="mlx")
    assert [t.name for t in report.tensors if t.target != "mxfp4"] == [f"{Q}.weight"]
    assert any("7 weights did not take nvfp4" in note.detail for note in report.notes)
    decoded = fpconv.load(tmp_path / "out")
    for name, values in modules.items():
        assert distance(torch.from_numpy(decoded[f"{name}.weight"]), values) < 0.13


def test_nvfp4_keeps_its_codes_as_its_global_scale_is_folded_in(tmp_path):
    source = folder_of(tmp_path / "in", {Q: weights(64, 256) / 5})
    fpconv.cast_file(source, tmp_path / "plain", "nvfp4")
    report = fpconv.cast_file(tmp_path / "plain", tmp_path / "mlx", "nvfp4", for_="mlx")
    stored, plain = tensors_in(tmp_path / "mlx"), tensors_in(tmp_path / "plain")
    assert_equal(stored[f"{Q}.weight"].view(torch.uint8), plain[f"{Q}.weight_packed"])
    before = torch.from_numpy(fpconv.load(tmp_path / "plain")[f"{Q}.weight"])
    error = distance(nvfp4_values(stored, Q), before)
    assert report.totals.relative_error == pytest.approx(error, rel=1e-4)
    assert 0 < error < 0.035
    assert "no place for a global scale" in told(report)
    fpconv.cast_file(tmp_path / "mlx", tmp_path / "back", "nvfp4")
    assert_same_values(tmp_path / "mlx", tmp_path / "back")


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"model_type": "bloom"}, [], "mlx-lm does not load bloom"),
        ({"architectures": ["Qwen3MoeModel"]}, [], "no causal language model"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, [], "with yarn RoPE scaling"),
        ({"model_type": "qwen2_moe", "tie_word_embeddings": True}, [], "with a tied head"),
        ({}, ["--keep", "*.experts.*"], "dense experts"),
        ({}, ["--keep-on", "inexact"], "none of its weights"),
        ({}, ["--container", "torch"], "safetensors"),
        ({}, ["--to", "fp8-block"], "use the scheme --to mxfp8"),
    ],
)
def test_what_mlx_lm_would_not_run_is_refused(run, here, changes, flags, cause):
    modules = {Q: weights(512, 64)} | experts([1, 1])
    folder_of(here / "in", modules, LLAMA | {"model_type": "qwen3_moe"} | changes)
    result = run("cast", "in", "-o", "out", "--to", "mxfp4", "--for", "mlx", *flags)
    result.refused(cause, code=2 if "--to" in flags or "--container" in flags else 1)
    assert not (here / "out").exists()


def test_a_missing_expert_is_refused(run, here):
    modules = {name: values for name, values in experts([1] * 3).items() if ".1.up" not in name}
    folder_of(here / "in", modules, LLAMA | {"model_type": "olmoe"})
    run("cast", "in", "--to", "mxfp4", "--for", "mlx").refused("incomplete")


def test_mlx_integers_and_misshapen_scales_are_refused(run, here):
    codes = {f"{Q}.weight": torch.zeros(8, 12, dtype=torch.uint32)}
    saved(here / "odd.safetensors", codes | {f"{Q}.scales": torch.zeros(8, 4, dtype=torch.uint8)})
    run("cast", "odd.safetensors", "--to", "bf16").refused("none of MLX's float modes")
    stated = {"group_size": 32, "bits": 4, "mode": "mxfp4", Q: {"group_size": 64, "bits": 6}}
    affine = codes | {f"{Q}.{name}": weights(8, 1) for name in ("scales", "biases")}
    sharded(here / "affine", [affine], LLAMA | {"quantization_config": stated})
    run("cast", "affine", "--to", "bf16").refused("MLX's affine mode")


def test_a_check_judges_it_by_the_limit_for_its_width(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "in")
    report = fpconv.cast_file(tmp_path / "in", tmp_path / "out", "mxfp4", for_="mlx", check=True)
    (saved_model,) = find_models(tmp_path / "out")
    assert (saved_model.quantisation, saved_model.quantised_bits) == ("MLX's mxfp4", 4)
    assert report.check.ok
