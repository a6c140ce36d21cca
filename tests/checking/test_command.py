"""`fpconv check` on saved models, and the check of a cast's output."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fpconv
from fpconv.checking import casts
from fpconv.core.formats import FLOAT16
from fpconv.inference.saved import check_command
from fpconv.options import Options
from fpconv.source.source import open_source
from tests.browser import browser, open_page  # noqa: F401
from tests.checking import zoo

WO = "encoder.block.1.layer.1.DenseReluDense.wo"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    zoo.save(zoo.build("LlamaForCausalLM"), root / "llama")
    zoo.save(zoo.overflowing_t5(), root / "t5")
    zoo.save(zoo.overflowing_t5().half(), root / "t5-half")
    zoo.save_pipeline(root / "pipeline", zoo.overflowing_vae())
    return root


@pytest.fixture(autouse=True)
def models(saved, here):
    shutil.copytree(saved, here, dirs_exist_ok=True)


def test_a_healthy_model_passes_in_80_columns(run):
    result = run("check", "llama", "--to", "fp16")
    assert (result.code, result.err) == (0, "")
    for word in ("Passes", "prose, code and chat", "noise floor", "top-1", "KL", "65,504"):
        assert word in result.out
    assert max(map(len, result.out.splitlines())) <= 80
    assert run("check", "llama", "-q").out == ""


def test_an_overflow_fails_and_says_where_and_what_to_do(run):
    result = run("check", "t5", "--to", "fp16", "--json")
    result.refused("t5", WO, "--rescale", code=3)
    report = result.json
    (model,) = report["models"]
    assert (report["schema"], report["ok"], report["target"]) == (1, False, "float16")
    assert model["first_overflow"] == {"module": WO, "kind": "Linear", "operator": "mm"}
    assert next(layer for layer in model["layers"] if layer["name"] == WO)["peak"] > 65504
    assert model["outputs"][0]["bfloat16"]["relative_error"] < 0.05
    assert model["as_loaded"]["ok"]
    assert f"{WO}.weight" in model["as_loaded"]["kept_in_float32"]
    assert report["suggested_command"] == "fpconv cast t5 --to fp16 --rescale"


def test_two_models_run_as_their_loader_loads_them(run):
    loaded = run("check", "t5", "t5-half")
    assert loaded.code == 0
    assert "4 tensors in float32" in loaded.out
    assert run("check", "t5", "t5-half", "--to", "fp16").code == 3


def test_a_bfloat16_source_is_not_held_against_its_cast(run):
    model = zoo.build("LlamaForCausalLM", initializer_range=0.5).bfloat16()
    zoo.save(model, Path("bf16"))
    zoo.save(model.half(), Path("fp16"))
    assert run("check", "bf16", "bf16", "--tolerance", "0").code == 0
    result = run("check", "bf16", "fp16", "--json")
    assert result.code == 0
    (output,) = result.json["models"][0]["outputs"]
    assert output["bfloat16"]["relative_error"] > max(0.01, 4 * output["relative_error"])


def test_a_damaged_weight_is_located_and_a_lost_one_is_refused(run):
    shutil.copytree("llama", "other")
    tensors = load_file("llama/model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(tensors | {name: -tensors[name]}, "other/model.safetensors")
    result = run("check", "llama", "other")
    assert result.code == 3
    assert "first passes 0.01 in model.layers.1.mlp.up_proj" in result.out
    save_file({k: v for k, v in tensors.items() if k != name}, "other/model.safetensors")
    run("check", "llama", "other").refused("other", name)
    run("check", "llama", "pipeline").refused("one by one", code=2)


def test_each_model_of_a_pipeline_is_checked(run):
    report = run("check", "pipeline", "--prompt", "a red fox", "--json").json
    verdicts = {model["name"]: model["ok"] for model in report["models"]}
    assert verdicts == {"text_encoder": True, "unet": True, "vae": False}
    assert "your prompt" in report["models"][0]["sample"]
    assert report["failure"].startswith("pipeline: vae:")
    hidden = report["models"][0]["outputs"][-1]
    assert hidden["name"] == "hidden_states"
    assert hidden["relative_error"] < hidden["bfloat16"]["relative_error"] < 0.05


def test_a_pipeline_may_have_no_subfolders(run):
    shutil.copy("pipeline/model_index.json", "pipeline/vae")
    assert run("check", "pipeline/vae").code == 3


def test_a_diffusers_model_runs_in_the_type_of_its_files(run):
    zoo.overflowing_vae().half().save_pretrained("vae", variant="fp16")
    assert "not finite in float16" in run("check", "pipeline/vae", "vae").err


def test_a_model_of_a_pipeline_that_cannot_run_is_no_pass(run):
    shutil.rmtree("pipeline/vae")
    Path("pipeline/unet/diffusion_pytorch_model.safetensors").unlink()
    run("check", "pipeline").refused("unet: not checked", code=3)


def test_inputs_come_from_a_file(run):
    ids = np.arange(10)[None]
    np.savez("good.npz", input_ids=ids)
    np.save("plain.npy", ids)
    report = run("check", "llama", "--inputs", "good.npz", "--inputs", "plain.npy", "--json").json
    first, second = report["models"]
    assert (first["sample"], second["sample"]) == ("good.npz", "plain.npy")
    assert first["outputs"] == second["outputs"]
    np.savez("misspelt.npz", input_id=ids)
    run("check", "llama", "--inputs", "misspelt.npz").refused("did you mean input_ids?")
    np.savez("wrong.npz", input_ids=ids + 1000)
    run("check", "llama", "--inputs", "wrong.npz").refused("does not run on wrong.npz")
    run("check", "llama", "--inputs", "none.npz").refused("none.npz")
    run("check", "pipeline", "--inputs", "good.npz").refused("pipeline/text_encoder", code=2)
    run("check", "llama", "--inputs", "good.npz", "--prompt", "hi").refused("--prompt", code=2)


def test_without_a_tokenizer_it_says_that_the_tokens_are_random(run):
    zoo.build("LlamaForCausalLM").save_pretrained("bare")
    result = run("check", "bare")
    assert result.code == 0
    assert "random tokens" in result.err
    run("check", "bare", "--prompt", "hi").refused("no tokenizer")


@pytest.mark.parametrize("model_type", ["llama", "mine"])
def test_a_model_s_own_code_is_refused_and_not_run(run, model_type):
    Path("llama/mine.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Mine"}
    zoo.edit_config(Path("llama"), model_type=model_type, architectures=["Mine"], auto_map=auto_map)
    run("check", "llama").refused("Mine", "code of its own", "fpconv.check(")
    assert not Path("ran").exists()
    with open_source("llama") as source:
        assert check_command([source]) is None


def test_a_config_cannot_choose_the_kernels(run):
    zoo.edit_config(Path("llama"), attn_implementation="flash_attention_2")
    assert run("check", "llama").code == 0


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("folder", "old", "new"),
    [
        ("pipeline/text_encoder", "model.safetensors", "pytorch_model.bin"),
        ("pipeline/unet", "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ],
)
def test_a_bin_file_is_read_and_never_run(run, folder, old, new):
    tensors = load_file(Path(folder, old))
    torch.save(tensors, Path(folder, new))
    Path(folder, old).unlink()
    assert run("check", folder).code == 0
    torch.save(tensors | {"extra": Touch()}, Path(folder, new))
    run("check", folder).refused(folder, "cannot load")
    assert not Path("ran").exists()


def test_a_language_model_s_bin_file_is_read_and_never_run(run):
    wanted = run("check", "llama", "--json").json["models"][0]["outputs"]
    torch.save(load_file("llama/model.safetensors") | {"extra": Touch()}, "llama/pytorch_model.bin")
    Path("llama/model.safetensors").unlink()
    assert run("check", "llama", "--json").json["models"][0]["outputs"] == wanted
    assert not Path("ran").exists()


def test_what_cannot_be_run_is_refused_before_torch_is_imported():
    Path("empty").mkdir()
    shutil.copy("llama/model.safetensors", "empty")
    script = """
import sys, fpconv
from fpconv.inference.saved import check_command
from fpconv.source.source import open_source
for name in ("llama", "pipeline", "empty", "llama/model.safetensors"):
    with open_source(name) as source:
        assert bool(check_command([source])) == (name in ("llama", "pipeline"))
for name in ("empty", "none", "llama/model.safetensors"):
    try:
        fpconv.check(name)
    except fpconv.InputError as error:
        print(error)
assert "torch" not in sys.modules
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for line, words in zip(lines, ("no config.json", "none", "its folder, llama"), strict=True):
        assert words in line


def test_a_missing_library_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    run("check", "llama").refused("fpconv[check]")


def check_cast(source, output, **options):
    with open_source(source) as opened:
        return casts.check_cast(opened, Path(output), output, Options(to=FLOAT16, **options))


def test_a_cast_is_judged_in_the_types_that_it_stores():
    report = check_cast("t5", "t5-half")
    assert not report.ok
    assert report.models[0].as_loaded.ok
    fpconv.cast_file("t5", "kept", "fp16", keep="*.wo.*")
    assert check_cast("t5", "kept").ok
    assert not check_cast("t5", "kept", rescale=True).ok


def test_a_cast_that_does_not_load_fails():
    Path("t5-half/model.safetensors").write_bytes(b"broken")
    assert "transformers cannot load it" in check_cast("t5", "t5-half").failure


@pytest.mark.parametrize(
    "flags",
    [
        ("--to", "nvfp4", "--rule", "*.self_attn.*=fp8-channel"),
        ("--to", "fp8-block", "--layout", "deepseek"),
    ],
)
def test_scaled_weights_pass_unless_their_scales_are_wrong(run, flags):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    zoo.save(zoo.build("LlamaForCausalLM", **sizes).bfloat16(), Path("wide"))
    result = run("cast", "wide", *flags, "-o", "scaled/", "--check", "--json")
    assert result.code == 0, result.err
    assert result.json["check"]["models"][0]["outputs"][0]["relative_error"] > 0.01
    assert not result.json["check"]["models"][0]["kept_in_float32"]
    assert run("cast", "scaled", "--to", "fp16", "--check").code == 0
    tensors = {k: v.clone() for k, v in load_file("scaled/model.safetensors").items()}
    wrong = {k: 16 * v for k, v in tensors.items() if "scale" in k and v.itemsize > 1}
    save_file(tensors | wrong, "scaled/model.safetensors")
    assert run("check", "wide", "scaled").code == 3


def test_scales_are_not_called_unchecked():
    fpconv.cast_file("llama", "scaled", "fp8-channel")
    assert fpconv.check("scaled").warnings == []


def test_a_scaled_source_earns_a_dense_output_no_slack(run):
    model = zoo.build("LlamaForCausalLM")
    model.lm_head.weight.data *= 1e-5  # into float16's subnormals
    zoo.save(model, Path("faint"))
    fpconv.cast_file("faint", "scaled", "fp8-channel")
    head = model.lm_head.weight.data
    assert 0.05 < (head.half().float() - head).norm() / head.norm() < 0.12
    run("cast", "scaled", "--to", "fp16", "--check").refused("is off by", code=3)


def test_weights_that_no_loader_runs_are_called_unchecked(run):
    Path("llama/2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(4, 4)}, "llama/2_Dense/model.safetensors")
    tensors = {k: v.clone() for k, v in load_file("llama/model.safetensors").items()}
    save_file(tensors | {"value_head.weight": torch.ones(4, 4)}, "llama/model.safetensors")
    for command in (("check", "llama"), ("cast", "llama", "--to", "fp16", "--check")):
        warned = [line for line in run(*command).err.splitlines() if "unchecked" in line]
        assert ["value_head.weight" in line for line in warned] == [True, False]
        assert "2_Dense/model.safetensors" in warned[1]


def test_an_offset_in_the_logits_does_not_hide_other_predictions(run):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    model = zoo.build("PhiForCausalLM", **sizes, initializer_range=0.2)
    model.lm_head.bias.data += 1e4
    model.lm_head.weight.data *= 20
    zoo.save(model, Path("offset"))
    failed = run("cast", "offset", "--to", "nvfp4", "--check")
    assert failed.code == 3
    assert "KL divergence" in failed.err
    assert "noise floor" in failed.out
    assert run("cast", "offset", "--to", "nvfp4", "--check", "--tolerance", "0.1").code == 3
    assert run("cast", "offset", "--to", "nvfp4", "--max-kl", "100").code == 0


def test_a_repair_is_judged_on_a_sample_that_it_did_not_see():
    for name in ("llama", "t5"):
        samples = check_cast(name, name, rescale=True, prompts=("hello",)).models
        assert ["your prompt" in model.sample for model in samples] == [True, False]
    assert samples[1].sample != fpconv.check("t5").models[0].sample


def test_the_tip_repairs_it(run):
    failed = run("cast", "t5", "--to", "fp16", "--all", "--check")
    assert failed.code == 3
    assert not Path("t5-fp16").exists()
    command = run("check", "t5", "--prompt", "It's late", "--json").json["suggested_command"]
    assert run(*shlex.split(command)[1:]).code == 0
    assert run("check", "t5", "t5-fp16", "--to", "fp16").code == 0


def test_the_tip_of_a_cast_keeps_its_flags(run):
    flags = ("-o", "my out", "--max-shard-size", "50kB", "--tolerance", "0.02")
    failed = run("cast", "t5", "--to", "fp16", "--all", "--check", *flags, "--json")
    command = failed.json["check"]["suggested_command"]
    assert "--tolerance 0.02" in command
    assert run(*shlex.split(command)[1:]).code == 0
    assert len(list(Path("my out").glob("*.safetensors"))) > 1


def test_the_tip_works_after_a_plain_cast(run):
    assert run("cast", "t5", "--to", "fp16").code == 0
    command = run("check", "t5", "--tolerance", "0.02", "--json").json["suggested_command"]
    assert command.endswith("--tolerance 0.02 -o t5-fp16-rescaled")
    assert run(*shlex.split(command)[1:]).code == 0


def test_random_texts_have_the_end_token_that_a_classifier_reads(run):
    from transformers import BartConfig, BartForSequenceClassification

    config = BartConfig(**zoo.SPEECH | {"vocab_size": 12, "eos_token_id": 7})
    BartForSequenceClassification(config).save_pretrained("bart")
    result = run("check", "bart")
    assert result.code == 0, result.err


def test_another_architecture_is_named_as_the_cause(run):
    result = run("check", "llama", "t5", "--json")
    result.refused("it is a T5ForConditionalGeneration", "LlamaForCausalLM", code=3)
    assert result.json["advice"] == []


def test_inputs_without_a_batch_axis_get_a_hint(run):
    np.savez("flat.npz", input_ids=np.arange(10))
    run("check", "llama", "--inputs", "flat.npz").refused("batch axis")


def test_onnx_goes_through_the_verifier(run):
    from onnx import helper, numpy_helper, save

    def write(name, gain):
        x, y = (helper.make_tensor_value_info(name, 1, [4, 64]) for name in "xy")
        weight = gain * np.random.default_rng(0).normal(size=(64, 64))
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        graph = helper.make_graph(
            nodes, "g", [x], [y], [numpy_helper.from_array(weight.astype("f"), "w")]
        )
        save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
            name,
        )

    write("a.onnx", 1)
    write("b.onnx", 1.5)
    result = run("check", "a.onnx", "--to", "fp16", "--json", "--html", "page.html")
    assert result.code == 0
    assert 1e-5 < result.json["models"][0]["outputs"][0]["relative_error"] < 1e-3
    run("check", "a.onnx", "b.onnx").refused("off by 5.00e-01", code=3)
    run("check", "a.onnx", "llama").refused("ONNX", code=2)
    for command in ("check", "cast"):
        run(command, "a.onnx", "--to", "fp16", "--max-kl", "1").refused("--tolerance", code=2)
    run("check", "a.onnx", "--prompt", "hi").refused("--inputs", code=2)


def test_the_page_plots_peaks_against_the_limit(run, browser):  # noqa: F811
    name = "<img src=x onerror=alert(1)>"
    Path("t5").rename(name)
    result = run("check", name, "--html", "page.html", "--json")
    assert result.code == 3
    run("check", name, "--html", "page.html").refused("--force")
    open_page(browser, Path("page.html"))
    find = lambda selector: browser.find_elements("css selector", selector)  # noqa: E731
    assert name in find("h1")[0].text
    assert not find("img")
    assert WO in find(".banner.failed")[0].text
    limit = float(find("line.limit")[0].get_attribute("y1"))
    heights = {
        dot.get_attribute("textContent").partition(":")[0]: float(dot.get_attribute("cy"))
        for dot in find("[aria-label='Peak activation by layer'] circle")
        if dot.get_attribute("textContent").endswith("in float32")
    }
    peaks = {
        layer["name"]: layer["peak"] for layer in json.loads(result.out)["models"][0]["layers"]
    }
    assert {n for n in heights if heights[n] < limit} == {n for n in peaks if peaks[n] > 65504}


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("google/flan-t5-small", 3),
        ("openai-community/gpt2", 0),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 0),
        ("openai/whisper-tiny", 0),
        ("facebook/dinov2-small", 0),
    ],
)
def test_real_models(run, name, code):
    result = run("check", f"hf://{name}", "--to", "fp16")
    assert result.code == code, result.err
