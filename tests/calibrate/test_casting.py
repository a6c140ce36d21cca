"""Calibrated casts, loaded and judged by transformers."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from safetensors.torch import load_file, save_file

import fpconv
from fpconv.calibrate import api, layers
from fpconv.calibrate.staging import Store
from fpconv.inference.saved import find_models
from fpconv.inference.torch.layerwise import LayerwiseModel, open_layerwise
from tests.calibrate.conftest import build
from tests.calibrate.oracle import E2M1, nearest, textbook_gptq
from tests.checking import zoo

IDS = torch.randint(3, 96, (12, 64), generator=torch.Generator().manual_seed(1))


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(IDS[:1, :2])  # a model of several schemes is decoded by its first call
    return torch.nn.Module.float(model).requires_grad_(False)


def kl(source, tested, ids=IDS):
    models = (
        each if isinstance(each, torch.nn.Module) else load(each) for each in (source, tested)
    )
    p, q = (model(ids).logits.double().log_softmax(-1) for model in models)
    return float((p.exp() * (p - q)).sum(-1).mean())


def as_dense(folder):
    """Decode an output that is for another runtime, so that transformers can judge it."""
    fpconv.cast_file(folder, dense := folder.with_name(f"{folder.name}-dense"), "fp32")
    return dense


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", scheme) for scheme in ("nvfp4", "mxfp4", "fp8-tensor")),
        ("mixtral", "mxfp4"),
        ("gpt2", "nvfp4"),  # whose weights are stored transposed
        *(
            pytest.param(*cell, marks=pytest.mark.exhaustive)
            for cell in [
                *(("llama", scheme) for scheme in ("fp8-channel", "mxfp8")),
                *((f, "nvfp4") for f in ("gpt_neox", "gemma2", "phi3", "olmo2", "falcon", "lfm2")),
                ("qwen3_moe", "mxfp4"),
                ("llama4_text", "mxfp4"),
            ]
        ),
    ],
)
def test_it_loads_and_predicts_better_than_a_plain_cast(saved, text, tmp_path, family, scheme):
    source = saved(family)
    fpconv.cast_file(source, tmp_path / "plain", scheme)
    report = fpconv.cast_file(source, tmp_path / "out", scheme, calibrate_on=text)
    assert kl(source, tmp_path / "out") < 0.8 * kl(source, tmp_path / "plain")
    assert report.calibration.matrices >= 8
    plain, out = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    assert {n: (t.shape, t.dtype) for n, t in out.items()} == {
        n: (t.shape, t.dtype) for n, t in plain.items()
    }
    assert len({(tmp_path / name / "config.json").read_text() for name in ("plain", "out")}) == 1


def test_a_float32_model_is_calibrated_too(saved, text, tmp_path):
    source = saved("llama", torch.float32)
    fpconv.cast_file(source, tmp_path / "plain", "nvfp4")
    fpconv.cast_file(source, tmp_path / "out", "nvfp4", calibrate_on=text)
    assert kl(source, tmp_path / "out") < 0.8 * kl(source, tmp_path / "plain")


@pytest.mark.parametrize(("family", "scheme"), [("llama", "nvfp4"), ("mixtral", "mxfp4")])
def test_an_mlx_folder_gains_too_and_passes_its_check(saved, text, tmp_path, family, scheme):
    source = saved(family)
    fpconv.cast_file(source, tmp_path / "plain", scheme, for_="mlx")
    flags = {"for_": "mlx", "calibrate_on": text, "check": True}
    assert fpconv.cast_file(source, tmp_path / "out", scheme, **flags).check.ok
    assert kl(source, as_dense(tmp_path / "out")) < 0.8 * kl(source, as_dense(tmp_path / "plain"))


@pytest.mark.models
def test_a_real_model_gains_on_its_own_text(here, monkeypatch):
    monkeypatch.setattr("fpconv.calibrate.text.TOKENS", 4096)
    monkeypatch.setattr("fpconv.calibrate.text._WINDOW", 128)
    name = "EleutherAI/pythia-70m"
    fpconv.cast_file(f"hf://{name}", "plain", "nvfp4")
    fpconv.cast_file(f"hf://{name}", "out", "nvfp4", calibrate=True)
    prose = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(prose, return_tensors="pt").input_ids
    assert kl(name, here / "out", ids) < 0.75 * kl(name, here / "plain", ids)


def test_partial_blocks_of_fp8_keep_their_scales(saved, text, tmp_path):
    source = saved("llama", hidden_size=128, intermediate_size=256, head_dim=48)
    for name, flags in {"plain": {}, "out": {"calibrate_on": text}}.items():
        fpconv.cast_file(source, tmp_path / name, "fp8-block", **flags)
    plain, out = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    assert all(torch.equal(out[name], plain[name]) for name in plain if "scale" in name)
    assert kl(source, tmp_path / "out") < kl(source, tmp_path / "plain")


@pytest.mark.parametrize(("family", "scheme"), [("llama", "nvfp4"), ("mixtral", "mxfp4")])
def test_it_beats_a_plain_gptq_given_the_same_tokens(
    saved, text, tmp_path, monkeypatch, family, scheme
):
    calls = spy(monkeypatch, layers.Calibrator, "run")
    fpconv.cast_file(saved(family), tmp_path / "out", scheme, calibrate_on=text)
    peer, jobs = load(saved(family)), []
    for layer in peer.model.layers:
        for part in layer.modules():
            if isinstance(part, torch.nn.Linear):
                part.register_forward_pre_hook(lambda m, args: jobs.append((m.weight, args[0])))
        if experts := getattr(layer.mlp, "experts", None):
            experts.register_forward_pre_hook(lambda m, args: jobs.extend(expert_jobs(m, *args)))
    peer(torch.cat(calls[0][1].calibration))
    for weight, inputs in list(jobs):
        rows = inputs.flatten(0, -2).double().numpy()
        hessian, group = rows.T @ rows, 16 if scheme == "nvfp4" else 32
        hessian += np.eye(len(hessian)) * hessian.diagonal().mean() / 100

        def scale(column, own):
            exact = np.abs(own).max(1) / 6  # which no e4m3 scale could better
            return [exact if scheme == "nvfp4" else np.exp2(np.floor(np.log2(exact / 0.75)))]

        order = np.arange(len(hessian))
        weight[:] = torch.from_numpy(
            textbook_gptq(weight.numpy(), hessian, order, E2M1, scale, group)
        )
    assert kl(saved(family), tmp_path / "out") < kl(saved(family), peer)


def expert_jobs(experts, tokens, chosen, _):
    for number, (gate_up, down) in enumerate(
        zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ):
        own = tokens[(chosen == number).any(1)]
        gate, up = (own @ gate_up.T).chunk(2, 1)
        yield from [(gate_up, own), (down, torch.nn.functional.silu(gate) * up)] * bool(len(own))


def test_the_report_gives_the_kl_of_text_that_it_did_not_see(saved, text, here, run, monkeypatch):
    source, calls = saved("llama", torch.float16), spy(monkeypatch, layers.Calibrator, "run")
    fpconv.cast_file(source, "plain", "nvfp4")
    flags = ("--to", "nvfp4", "--calibrate-on", text)
    report = run("cast", source, "-o", "out", *flags, "--json").json
    samples, found = calls[0][1], report["calibration"]
    seen, held_out = torch.cat(samples.calibration), torch.cat(samples.held_out)
    assert not {*map(tuple, seen.tolist())} & {*map(tuple, held_out.tolist())}
    assert (found["tokens"], found["held_out_tokens"]) == (seen.numel(), held_out.numel())
    assert 1024 - seen.shape[1] < seen.numel() <= 1024
    for side, folder in {"before": "plain", "after": "out"}.items():
        wanted = kl(source, as_dense(here / folder), held_out)
        assert found[side]["kl_divergence"] == pytest.approx(wanted, rel=0.02)
    # A tensor's error is that of its rounding, and not of the folding.
    assert all(0.05 < t["relative_error"] < 0.3 for t in report["tensors"] if t["to"] == "nvfp4")


@pytest.mark.parametrize(
    ("family", "dense"),
    [
        ("llama", {"input_layernorm.weight", "post_attention_layernorm.weight"}),
        (
            "gpt_neox",
            {f"{n}_layernorm.{p}" for n in ("input", "post_attention") for p in ("weight", "bias")},
        ),
        ("gemma2", set()),  # its norms multiply by 1 + w
        ("mixtral", {"input_layernorm.weight"}),  # the other feeds every expert
    ],
)
def test_folding_leaves_the_dense_model_s_logits_alone(
    saved, text, tmp_path, monkeypatch, family, dense
):
    source, calls = saved(family), spy(monkeypatch, api.Session, "judge")
    fpconv.cast_file(source, None, "mxfp4", calibrate_on=text, dry_run=True)
    folds, tensors = calls[0][2].folds, load_file(source / "model.safetensors")
    assert {name.split(".", 3)[3] for name in folds if tensors[name].ndim == 1} == dense
    for name, (outputs, inputs) in folds.items():
        tensors[name] = tensors[name].float()
        tensors[name] *= torch.tensor(inputs or [0]).exp2()
        tensors[name].t().mul_(torch.tensor(outputs or [0]).exp2())
    save_file(tensors, shutil.copytree(source, tmp_path / "folded") / "model.safetensors")
    opened = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    assert torch.allclose(
        *(opened(f)(IDS).logits for f in (source, tmp_path / "folded")), atol=1e-4
    )


@pytest.mark.parametrize("flags", [{"keep": "*norm*"}, {"scale_search": False}])
def test_norms_can_be_left_alone(saved, text, tmp_path, flags):
    report = fpconv.cast_file(saved("llama"), tmp_path / "out", "nvfp4", calibrate_on=text, **flags)
    before, after = (load_file(f / "model.safetensors") for f in (saved("llama"), tmp_path / "out"))
    assert all(torch.equal(before[name], after[name]) for name in before if "norm" in name)
    assert "keep" in flags or not report.calibration.folded


def test_a_pytorch_file_gets_its_folded_norms_too(saved, text, tmp_path):
    source = shutil.copytree(saved("llama"), tmp_path / "source")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    for name, folder in {"a": source, "b": saved("llama")}.items():
        fpconv.cast_file(folder, tmp_path / name, "nvfp4", calibrate_on=text)
    assert kl(tmp_path / "a", tmp_path / "b") == 0


def test_the_tip_of_a_plain_cast_runs_and_helps(saved, here, run):
    (tip,) = fpconv.cast_file(saved("llama"), "out", "nvfp4").tips
    before = kl(saved("llama"), here / "out")
    assert run(*shlex.split(tip.command)[1:]).code == 0
    assert kl(saved("llama"), here / "out") < 0.8 * before


def test_its_own_text_is_seeded(saved, here, run):
    done = [
        run("cast", saved("llama"), "--to", "nvfp4", "--calibrate", "-o", name, *flags)
        for name, flags in {"a": (), "b": ("--threads", 3), "c": ("--seed", 1)}.items()
    ]
    assert "text that the model wrote" in done[0].out and "plain rounding →" in done[0].out
    assert "did nothing" not in done[2].err + done[2].out
    assert weights_of(here / "a") == weights_of(here / "b") != weights_of(here / "c")


@pytest.mark.parametrize("family", ["granitemoe", "llama4_text"])
def test_stacked_experts_are_calibrated_one_by_one(saved, text, tmp_path, family):
    source = saved(family)
    fpconv.cast_file(source, tmp_path / "plain", "mxfp4", for_="vllm")
    report = fpconv.cast_file(source, tmp_path / "out", "mxfp4", for_="vllm", calibrate_on=text)
    assert report.calibration.matrices >= 2 * (4 + 2 * 3)
    assert kl(source, as_dense(tmp_path / "out")) < 0.8 * kl(source, as_dense(tmp_path / "plain"))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_what_calibration_cannot_help_is_rounded_plainly(text, tmp_path, family):
    model = build(family)
    layer = model.model.layers[0]
    for router in layer.parameters():
        if router.shape == (4, 64):  # with equal scores, every token picks the same two experts
            router.data[:] = 0
    exact = layer.self_attn.o_proj.weight.data
    exact[:] = torch.from_numpy(nearest(exact.numpy() * 64, E2M1)) / 64
    exact[:, ::32] = 6 / 64
    source = zoo.save(model.bfloat16(), tmp_path / "source")
    fpconv.cast_file(source, tmp_path / "plain", "mxfp4", for_="vllm")
    report = fpconv.cast_file(source, tmp_path / "out", "mxfp4", for_="vllm", calibrate_on=text)
    reasons = {name: why for name, why in report.calibration.plain.items() if ".layers.0." in name}
    assert reasons.pop("model.layers.0.self_attn.o_proj.weight") == layers.NO_BETTER
    assert list(reasons.values()) == [layers.UNREACHED] * (6 if family == "mixtral" else 4)
    assert layers.UNREACHED in " ".join(str(report).split())
    plain, out = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    codes = [name for name in plain if ".layers.0." in name and name.endswith("_packed")]
    assert sum(torch.equal(plain[name], out[name]) for name in codes) == 1 + 6


def interrupt_at(monkeypatch, layer):
    record = Store.record

    def stop(store, number, done):
        if number == layer:
            raise KeyboardInterrupt
        record(store, number, done)

    monkeypatch.setattr(Store, "record", stop)


@pytest.mark.parametrize("flags", [{"calibrate": True}, {"fit": "140kB"}])
def test_it_resumes_by_layer(saved, tmp_path, monkeypatch, flags):
    fpconv.cast_file(saved("llama"), tmp_path / "whole", "nvfp4", **flags)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 1)
        fpconv.cast_file(saved("llama"), tmp_path / "out", "nvfp4", **flags)
    assert not (tmp_path / "out").exists()
    monkeypatch.delattr("fpconv.calibrate.text._generate")
    calls = spy(monkeypatch, layers.Calibrator, "_calibrate_layer")
    with ThreadPoolExecutor(1) as worker:
        flags = flags | {"resume": True, "executor": worker}
        report = fpconv.cast_file(saved("llama"), tmp_path / "out", "nvfp4", **flags)
    assert [layer.name for _, layer, _ in calls] == ["model.layers.1"]
    assert "resumed with 1 layer calibrated" in report.warnings
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_it_does_not_resume_on_other_text(saved, text, here, run, monkeypatch):
    command = ("cast", saved("llama"), "--to", "nvfp4", "-o", "out", "--calibrate-on", "own.txt")
    shutil.copy(text, "own.txt")
    interrupt_at(monkeypatch, 1)
    assert run(*command).code == 130
    (here / "own.txt").write_text(text.read_text()[::-1])
    run(*command, "--resume").refused("own.txt", "changed", "--resume")


def test_harm_is_refused(saved, text, here, run, monkeypatch):
    fold = layers._Rounder.fold
    monkeypatch.setattr(layers._Rounder, "fold", lambda own, names, _, by: fold(own, names, (), by))
    done = run(
        "cast", saved("llama"), "--to", "nvfp4", "-o", "out", "--calibrate-on", text, "--resume"
    )
    done.refused("raised its KL", "leave out --calibrate-on")
    assert not list(here.iterdir())


def test_what_cannot_be_calibrated_is_refused_in_a_line(saved, text, here, run, monkeypatch):
    llama = saved("llama")
    zoo.save(zoo.build("BertForMaskedLM").bfloat16(), "bert")
    fpconv.cast_file(llama, "scaled", "nvfp4")
    (here / "short.txt").write_text("Too short.")
    (here / "binary.txt").write_bytes(b"\xff\xfe\x00\x81")

    def cast(source, *flags, to="nvfp4"):
        return run("cast", source, "--to", to, "-o", "out/", *flags)

    cast("bert", "--calibrate").refused("not a causal language model", "leave out --calibrate")
    cast(llama / "model.safetensors", "--calibrate").refused("folder", "leave out --calibrate")
    cast("scaled", "--calibrate").refused("nothing to calibrate")
    cast(llama, "--fit", "1GB", to="bf16").refused("scaled schemes", "leave out --fit", code=2)
    cast(llama, "--calibrate-on", "short.txt").refused("short.txt", "too few")
    cast(llama, "--calibrate-on", "binary.txt").refused("binary.txt", "UTF-8")
    cast(llama, "--calibrate-on", "absent.txt").refused("absent.txt")
    monkeypatch.setattr("fpconv.calibrate.text.free_memory", lambda: 1000)
    cast(llama, "--calibrate").refused("memory", "--calibrate-on FILE")
    assert not (here / "out").exists()


def test_a_large_model_is_told_the_quicker_way_first(saved, monkeypatch, caplog):
    monkeypatch.setattr("fpconv.calibrate.text.SLOW_TO_WRITE", 1000)
    monkeypatch.delattr(LayerwiseModel, "generate")
    with pytest.raises(AttributeError, match="generate"):
        fpconv.cast_file(saved("llama"), None, "nvfp4", calibrate=True, dry_run=True)
    assert "--calibrate-on FILE" in caplog.text


def test_vllm_gets_the_scales_of_its_inputs(saved, text, tmp_path, monkeypatch):
    calls, flags = (
        spy(monkeypatch, layers.Calibrator, "run"),
        {"for_": "vllm", "calibrate_on": text},
    )
    fpconv.cast_file(saved("mixtral"), tmp_path / "out", "nvfp4", scale_search=False, **flags)
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    inputs = settings["config_groups"]["group_0"]["input_activations"]
    assert (inputs["num_bits"], inputs["group_size"], inputs["dynamic"]) == (4, 16, "local")
    tensors, model, amaxes = (
        load_file(tmp_path / "out" / "model.safetensors"),
        load(saved("mixtral")),
        {},
    )
    for name, part in model.named_modules():
        if name.endswith(("_proj", "experts")):
            part.register_forward_pre_hook(
                lambda _, x, n=name: amaxes.update({n: x[0].abs().max()})
            )
    model(torch.cat(calls[0][1].calibration))
    for stem in (name.removesuffix(".weight_packed") for name in tensors if "packed" in name):
        scale = tensors[f"{stem}.input_global_scale"]
        assert (scale.shape, scale.dtype) == ((1,), torch.float32)
        if not stem.endswith("w2"):
            amax = amaxes.get(stem, amaxes[f"model.layers.{stem.split('.')[2]}.mlp.experts"])
            assert float(scale) == pytest.approx(448 * 6 / float(amax), rel=0.03)


def test_check_rounds_activations_as_compressed_tensors_does(saved, text, tmp_path):
    source, out = saved("llama"), tmp_path / "out"
    fpconv.cast_file(source, out, "nvfp4", for_="vllm", calibrate_on=text)
    model = load(as_dense(out))
    weights_only, scales = kl(source, model), load_file(out / "model.safetensors")
    assert kl(source, out) == pytest.approx(weights_only, rel=0.2)  # transformers rounds no input
    inputs = preset_name_to_scheme("NVFP4", ["Linear"]).input_activations

    def round_inputs(overall, part, args):
        scale, zero = compute_dynamic_scales_and_zp(args[0], inputs, part, overall)
        return fake_quantize(args[0], scale, zero, inputs, global_scale=overall)

    for name, part in model.named_modules():
        if (overall := scales.get(f"{name}.input_global_scale")) is not None:
            part.register_forward_pre_hook(partial(round_inputs, overall))
    with open_layerwise(*find_models(out)) as ours:
        found = ours.logits(ours.run([IDS])[0]["hidden"])
    wanted = model(IDS).logits.flatten(0, 1)
    assert kl(source, model) > 2 * weights_only
    assert torch.isclose(found, wanted, atol=1e-4).all(1).float().mean() > 0.8
