"""`--fit`: the size is met, the bytes go where they help, and the mix loads."""

import re

import pytest
import torch

import fpconv
from fpconv.calibrate.layers import Calibrator
from tests.calibrate.conftest import build
from tests.calibrate.test_casting import as_dense, kl, load, spy
from tests.checking import zoo
from tests.llamacpp import models as gguf_models


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def formats_of(report):
    return {each.name: each.format for each in report.calibration.fit.allotments}


def test_the_bytes_go_to_the_layer_that_matters(text, here):
    model = build("llama", num_hidden_layers=3, tie_word_embeddings=True)
    for number in (0, 2):  # these add little to the residual stream
        layer = model.model.layers[number]
        layer.mlp.down_proj.weight.data /= 8
        layer.self_attn.o_proj.weight.data /= 8
    source = zoo.save(model.bfloat16(), here / "source")
    fpconv.cast_file(source, "small", "nvfp4", calibrate_on=text)
    limit = size_of(here / "small") + 14_500  # a layer in 8 bits
    report = fpconv.cast_file(source, "out", "nvfp4", calibrate_on=text, fit=limit, html="p.html")
    fit, formats = report.calibration.fit, formats_of(report)
    assert limit - 3000 < size_of(here / "out") == fit.bytes <= limit
    assert {n.split(".")[2] for n in formats if formats[n] != "nvfp4" and "layers" in n} == {"1"}
    assert formats.items() <= {(t.name, "dense" if t.kept else t.target) for t in report.tensors}
    for fused in ("[qkv]", "(gate|up)"):
        assert len({formats[n] for n in formats if re.search(rf"\.1\..*\.{fused}_proj", n)}) == 1
    assert kl(source, here / "out") < 0.5 * kl(source, here / "small")
    sizes, costs = zip(*fit.curve, strict=True)
    assert sorted(sizes) == list(sizes) and sorted(costs, reverse=True) == list(costs)
    assert report.to_dict()["calibration"]["fit"]["limit"] == limit
    assert "KL divergence against size" in (here / "p.html").read_text()


def test_each_weight_s_estimate_is_the_kl_that_it_adds(saved, text, tmp_path, monkeypatch):
    monkeypatch.setattr("fpconv.calibrate.text._PROBE_SHARE", 1)
    source, calls = saved("llama", torch.float16), spy(monkeypatch, Calibrator, "run")
    report = fpconv.cast_file(
        source, tmp_path / "out", "nvfp4", calibrate_on=text, fit="80kB", scale_search=False
    )
    rounded, model = load(as_dense(tmp_path / "out")).state_dict(), load(source)
    scaled = [each for each in report.calibration.fit.allotments if each.format == "nvfp4"]
    assert {"lm_head.weight", "model.embed_tokens.weight"} < {each.name for each in scaled}
    reference, probes = load(source), torch.cat(calls[0][1].probes)
    for name, _, _, estimate in scaled:
        model.load_state_dict(reference.state_dict() | {name: rounded[name]})
        # Attention sums the errors in many tokens' values, which the estimate takes one by one.
        least = 0.3 if "v_proj" in name else 0.6
        assert least < estimate / kl(reference, model, probes) < 1.6, name


@pytest.mark.parametrize("runtime", [None, "vllm"])
def test_a_size_that_cannot_be_met_names_the_least_that_can(saved, text, here, run, runtime):
    command = ["cast", saved("llama"), "--to", "nvfp4", "-o", "out", "--calibrate-on", text]
    command += ["--for", runtime] if runtime else []
    refused = run(*command, "--fit", "10kB")
    refused.refused("cannot fit", code=2)
    least, flag = re.search(r"takes ([\d,]+);.*--fit (\S+)", refused.err).groups()
    run(*command, "--fit", int(least.replace(",", "")) - 1).refused("cannot fit", code=2)
    run(*command, "--fit", "1GB").refused("--to bf16", code=2)
    done = run(*command, "--fit", flag, "--json")
    assert size_of(here / "out") == int(least.replace(",", ""))
    formats = {each["name"]: each["format"] for each in done.json["calibration"]["fit"]["tensors"]}
    assert formats["model.embed_tokens.weight"] == ("dense" if runtime else "nvfp4")
    assert runtime or kl(saved("llama"), here / "out") < 0.05


def test_a_weight_of_unknown_cost_is_scaled_last(saved, text, tmp_path):
    fpconv.cast_file(saved("gpt2"), tmp_path / "plain", "nvfp4")
    flags = {"calibrate_on": text, "fit": size_of(tmp_path / "plain") + 20_000}
    report = fpconv.cast_file(saved("gpt2"), tmp_path / "out", "nvfp4", **flags)
    assert formats_of(report)["transformer.wpe.weight"] == "dense"
    assert "attn.c_proj" in str(report)
    assert kl(saved("gpt2"), tmp_path / "out") < kl(saved("gpt2"), tmp_path / "plain")


def test_a_float16_model_gets_no_mix_that_needs_bfloat16(saved, text, tmp_path):
    source = saved("llama", torch.float16)
    flags = {"calibrate_on": text, "fit": "150kB", "keep": "*.0.mlp.down_proj.*"}
    report = fpconv.cast_file(source, tmp_path / "out", "nvfp4", **flags)
    assert set(formats_of(report).values()) == {"nvfp4", "dense"}
    assert "model.layers.0.mlp.down_proj.weight" not in formats_of(report)
    assert '"float16"' in (tmp_path / "out" / "config.json").read_text()


def test_experts_are_mixed_only_as_their_runtime_allows(saved, text, tmp_path):
    source = saved("mixtral")
    fpconv.cast_file(source, tmp_path / "plain", "mxfp4")
    flags = {"calibrate_on": text, "fit": size_of(tmp_path / "plain") + 45_000}
    for runtime in ("transformers", "vllm"):
        report = fpconv.cast_file(source, tmp_path / runtime, "mxfp4", for_=runtime, **flags)
        experts = {(n.split(".")[2], f) for n, f in formats_of(report).items() if ".experts." in n}
        assert len(experts) == 2
        assert runtime == "vllm" or {fmt for _, fmt in experts} == {"mxfp4"}
        assert size_of(tmp_path / runtime) <= flags["fit"]
    assert kl(source, tmp_path / "transformers") < kl(source, tmp_path / "plain")


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_gguf_mixes_in_q8_0_and_weighs_the_embedding(text, here, name):
    source = gguf_models.save_model(here / "source", name, tie_word_embeddings=True)
    fpconv.cast_file(source, "dense.gguf", "fp32")
    fpconv.cast_file(source, "plain.gguf", "nvfp4")
    limit = (here / "plain.gguf").stat().st_size + 30_000
    report = fpconv.cast_file(source, "out.gguf", "nvfp4", calibrate_on=text, fit=limit)
    assert (here / "out.gguf").stat().st_size == report.calibration.fit.bytes <= limit
    assert formats_of(report)["model.embed_tokens.weight"] == "q8_0"  # tied, so never nvfp4
    _, types, values = gguf_models.read_gguf(here / "out.gguf")
    assert {"NVFP4", "Q8_0"} < set(types.values())
    # No fold touches the output projection, so the package's own decoding must come close.
    wanted = gguf_models.read_gguf(here / "dense.gguf")[2]["blk.1.attn_output.weight"]
    assert ((values["blk.1.attn_output.weight"] - wanted) ** 2).sum() < 0.03 * (wanted**2).sum()
    assert report.calibration.after.kl < report.calibration.before.kl
