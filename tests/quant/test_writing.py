"""Scaled output is compared with compressed-tensors' own, and run in transformers."""

import json
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import compress_module
from compressed_tensors.quantization import QuantizationScheme, initialize_module_for_quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

import fpconv
from fpconv.core.schemes import SCHEMES
from tests.checkpoints import assert_equal, contents, saved, sharded, tensors_in, weights

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "initializer_range": 0.1,
}
TOKENS = torch.arange(3, 35)[None]
Q, K, V = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")
DOWN = "model.layers.0.mlp.down_proj.weight"
LLAMA = {"model_type": "llama", "dtype": "bfloat16"}


def tiny(folder, kind="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    model.save_pretrained(folder, max_shard_size="80KB")
    return folder


def logits(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(found.values()), found
    with torch.no_grad():
        return model(TOKENS).logits.float()


def distance(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def assert_runs_as_decoded(folder):
    """transformers makes of the output what it makes of the weights that fpconv decodes from it."""
    dense = folder.with_name("dense")
    fpconv.cast_file(folder, dense, "bf16", force=True)
    assert distance(logits(folder), logits(dense)) < 0.04


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def reasons(report):
    return {tensor.name: tensor.kept for tensor in report.tensors}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


def by_compressed_tensors(weight, group, peak):
    scheme = QuantizationScheme.model_validate(group)
    args, layer = scheme.weights, torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype)
    layer.weight.data = weight
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    padded = torch.nn.functional.pad(weight.abs(), (0, 0, 0, -rows % height))
    peaks = padded.reshape(-1, height, columns // width, width).amax((1, 3))
    if args.strategy == "tensor":
        peaks = peaks.max().reshape(1)
    overall = None
    if args.strategy == "tensor_group":
        overall = layer.weight_global_scale.data = generate_gparam(-peak, peak)
    layer.weight_scale.data = calculate_qparams(-peaks, peaks, args, overall)[0].to(weight.dtype)
    compress_module(layer)
    return layer.state_dict()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_with_no_search_the_bytes_are_those_of_compressed_tensors(tmp_path, scheme, dtype):
    source = {name: weights(200, 256, seed=n) * (n + 1) for n, name in enumerate((Q, K, V))}
    source[DOWN] = weights(2100, 256) ** 3 / 16  # more than one chunk
    source[Q][150, :3] = -0.0
    if not (scheme.startswith("mx") and dtype == torch.float16):  # where its 2^-127 underflows
        source[Q][:128, :128] = source[Q][5] = 0
    source = {name: values.to(dtype) for name, values in source.items()}
    folder = sharded(tmp_path / "in", [{name: source[name]} for name in source], LLAMA)
    fpconv.cast_file(folder, tmp_path / "out", scheme, scale_search=False)

    (group,) = settings_of(tmp_path / "out")["config_groups"].values()
    wanted = {}
    for name, values in source.items():
        peak = torch.cat([source[n] for n in ((DOWN,) if name == DOWN else (Q, K, V))]).abs().max()
        parts = by_compressed_tensors(values, group, peak.reshape(1))
        wanted |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    assert_equal(tensors_in(tmp_path / "out"), wanted)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == wanted.keys()
    assert index["metadata"]["total_size"] == sum(part.nbytes for part in wanted.values())


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [*((s, None) for s in SCHEMES), ("fp8-block", "deepseek"), ("mxfp8", "deepseek")],
)
def test_transformers_runs_it_unedited(llama, tmp_path, scheme, layout):
    report = fpconv.cast_file(llama, tmp_path / "out", scheme, layout=layout)
    assert report.warnings == []
    assert_runs_as_decoded(tmp_path / "out")
    before, after = tensors_in(llama), tensors_in(tmp_path / "dense")
    for tensor in report.tensors:
        assert (tensor.kept is None) == tensor.name.endswith("proj.weight")
        error = distance(after[tensor.name], before[tensor.name])
        assert tensor.stats.relative_error == pytest.approx(error, abs=4e-4)  # it went through bf16
    assert report.totals.relative_error < {"mxfp4": 0.115, "nvfp4": 0.083}.get(scheme, 0.027)


@pytest.mark.parametrize(
    ("model", "scheme", "flags"),
    [
        ({"dtype": torch.float32}, "nvfp4", {}),
        ({"dtype": torch.float16}, "mxfp8", {}),
        ({"intermediate_size": 192}, "fp8-block", {}),
        ({"intermediate_size": 64}, "fp8-block", {"layout": "deepseek"}),
        ({"num_hidden_layers": 2}, "nvfp4", {"keep": "*.1.self_attn.q_proj.weight"}),
        ({}, "nvfp4", {"rule": "*.q_proj.*=fp8-channel"}),
        ({}, "fp8-channel", {"rule": "lm_head.*=fp8-channel"}),
        ({"kind": "gpt_neox"}, "fp8-channel", {"rule": "embed_out.*=fp8-channel"}),
        ({"kind": "gpt_neox"}, "nvfp4", {"rule": "embed_out.*=fp8-channel"}),
        ({"kind": "gpt_neox"}, "fp8-block", {"rule": "embed_out.*=mxfp4"}),
        ({}, "bf16", {"rule": "*.mlp.*=mxfp4"}),
        ({"kind": "mixtral", "num_local_experts": 2}, "fp8-channel", {"rule": "*experts*=mxfp4"}),
        (
            {"kind": "mixtral", "num_local_experts": 2},
            "nvfp4",
            {"keep": "*.experts.*", "rule": "*.o_proj.*=fp8-channel"},
        ),
        ({}, "fp8-block", {"rule": "*.o_proj.*=mxfp8", "for_": "transformers"}),
    ],
    ids=str,
)
def test_other_models_and_flags_run_too(tmp_path, model, scheme, flags):
    report = fpconv.cast_file(tiny(tmp_path / "in", **model), tmp_path / "out", scheme, **flags)
    assert 0.02 < max(tensor.stats.relative_error for tensor in report.tensors) < 0.12
    assert_runs_as_decoded(tmp_path / "out")


def test_packed_experts_are_not_decoded_while_other_weights_stay_scaled(run, here):
    moe = tiny(here / "in", "mixtral", num_local_experts=2)
    command = ("cast", "m", "--to", "bf16", "--keep", "*.self_attn.*", "-o", "out", "--force")
    fpconv.cast_file(moe, "m", "mxfp4")
    run(*command).refused("add --keep '*.experts.*'", code=2)
    assert run(*command, "--keep", "*.experts.*").code == 0
    assert_runs_as_decoded(here / "out")

    fpconv.cast_file(moe, "m", "mxfp4", rule="*.experts.*=fp8-channel", force=True)
    assert run(*command).code == 0
    assert_runs_as_decoded(here / "out")


def test_each_dense_tensor_has_its_reason(tmp_path):
    layer = "model.layers.0."
    wanted = {
        "model.embed_tokens.weight": ((32, 128), "an embedding"),
        "lm_head.weight": ((32, 128), "a head"),
        "pooler.dense.weight": ((32, 128), "outside the repeated layers"),
        "visual.blocks.0.attn.qkv.weight": ((32, 128), "tower"),
        layer + "norm.weight": ((128,), "a norm"),
        layer + "conv1d.weight": ((32, 1, 128), "a convolution"),
        layer + "mlp.gate.weight": ((8, 128), "a router"),
        layer + "mlp.experts.down_proj": ((2, 32, 128), "stacked experts"),
        layer + "mixer.A_log": ((32, 128), "a bare matrix"),
        layer + "mystery.weight": ((8, 128), "does not say"),
        layer + "fc1.weight": ((8, 128), "scales beside it"),
        layer + "fc1.weight_scale": ((1,), "vector"),
        Q: ((32, 128), "fused with k_proj"),
        K: ((32, 192), "no multiple of 128"),
        DOWN: ((512, 128), None),
    }
    source = {name: weights(*shape).bfloat16() for name, (shape, _) in wanted.items()}
    report = fpconv.cast_file(
        sharded(tmp_path / "in", [source], LLAMA), tmp_path / "o", "fp8-block"
    )
    written = tensors_in(tmp_path / "o")
    assert reasons(report)[DOWN] is None
    for name, (_, words) in wanted.items():
        if words:
            assert words in reasons(report)[name]
            assert_equal(written[name], source[name])
    assert any("mystery" in warning for warning in report.warnings)


def test_gpt2s_names_are_told_by_the_config(run, here):
    source = {"h.0.attn.c_attn.weight": weights(32, 96), "wte.weight": weights(200, 32)}
    for kind in ("gpt2", "gpt_bigcode", "unheard_of"):
        sharded(here / kind, [source], {"model_type": kind})
    for_vllm = ("--to", "fp8-channel", "--for", "vllm")
    run("cast", "gpt2", *for_vllm).refused("vLLM does not load h.0.attn.c_attn.weight")
    assert run("cast", "gpt_bigcode", *for_vllm).code == 0

    command = ("cast", "unheard_of", "--to", "fp8-channel", "--for", "transformers", "-o", "out")
    refusal = run(*command)
    refusal.refused("unheard_of", "cannot tell", "c_attn")
    assert not Path("out").exists()
    tip = re.search(r"--rule '.*?'", refusal.err)[0]
    assert run(*command, *shlex.split(tip)).code == 0
    assert tensors_in(here / "out")["h.0.attn.c_attn.weight"].dtype == torch.float8_e4m3fn


def test_a_flag_moves_a_whole_fused_group(run, llama, tmp_path):
    report = fpconv.cast_file(llama, tmp_path / "out", "nvfp4", keep=K)
    assert [bool(reasons(report)[name]) for name in (Q, K, V, DOWN)] == [True, True, True, False]
    flags = ("--to", "nvfp4", "--keep", K, "--rule", f"{Q}=mxfp4", "--dry-run")
    run("cast", llama, *flags).refused("runtimes fuse", "q_proj", "k_proj", code=2)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "nvfp4"])
@pytest.mark.parametrize(("value", "word"), [("nan", "NaN"), ("-inf", "infinity")])
def test_a_weight_that_is_not_finite_is_named(run, here, scheme, value, word):
    source = {Q: weights(32, 32), K: weights(32, 32)}
    source[K][7, 7] = float(value)
    sharded(here / "in", [source], LLAMA)
    run("cast", "in", "--to", scheme, "-o", "out").refused(K, word)
    assert not Path("out").exists()
    assert f"{scheme} needs finite values" in fpconv.stats("in", scheme).advice[0]


def test_a_resumed_cast_keeps_the_global_scale_of_finished_shards(here):
    source = [{name: weights(64, 64, seed=n) * (3 - n)} for n, name in enumerate((Q, K, V))]
    fpconv.cast_file(sharded(here / "in", source, LLAMA), "whole", "nvfp4")

    def stop_in_the_last(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpconv.cast_file("in", "out", "nvfp4", progress=stop_in_the_last)
    assert "resumed with 2" in fpconv.cast_file("in", "out", "nvfp4", resume=True).warnings[0]
    assert contents(here / "out") == contents(here / "whole")


def test_a_pipelines_diffusers_parts_stay_dense(run, here):
    config = {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.30.0"}
    sharded(here / "in/transformer", [{"blocks.0.attn.to_q.weight": weights(64, 64)}], config)
    run("cast", "in", "--to", "mxfp4").refused("diffusers does not load", "original names")
    sharded(here / "in/text_encoder", [{Q: weights(32, 32)}], LLAMA)
    run("cast", "in", "--to", "mxfp4").refused("80% of its values", "diffusers does not load")
    fpconv.cast_file("in", "out", "mxfp4", keep="transformer/*")
    assert settings_of(here / "out/text_encoder")["format"] == "mxfp4-pack-quantized"
    assert json.loads(Path("out/transformer/config.json").read_text()) == config


def test_comfyuis_layout(run, here):
    block = "model.diffusion_model.double_blocks.0.img_attn.qkv."
    source = {
        block + "weight": weights(96, 40).half(),
        "first_stage_model.mid.0.to_q.weight": weights(8, 8),
        "text_encoders.t5.block.0.q.weight": weights(8, 8),
    }
    saved(here / "flux.safetensors", source)
    flags = ("--to", "fp8-tensor", "--layout", "comfyui")
    assert run("cast", "flux.safetensors", *flags, "-o", "out.safetensors").code == 0
    written, weight = load_file("out.safetensors"), source.pop(block + "weight").float()
    note = written.pop(block + "comfy_quant").numpy().tobytes()
    assert json.loads(note) == {"format": "float8_e4m3fn"}
    scale = weight.abs().max() / 448
    parts = {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
    assert_equal(written, source | {block + name: part for name, part in parts.items()})
    decoded = fpconv.load("out.safetensors")[block + "weight"].astype("float32")
    assert distance(torch.from_numpy(decoded), weight) < 0.03


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--to nvfp4 --layout deepseek", "--to fp8-block"),
        ("--to nvfp4 --layout deepsek", "deepseek"),
        ("--to bf16 --layout deepseek", "scheme"),
        ("--to fp8-tensor --layout comfyui", "one file"),
        ("--to nvfp4 --for vlm", "vllm"),
        ("--to nvfp4 --for comfyui", "--to fp8-tensor"),
        ("--to fp8-tensor --for vllm --layout comfyui", "leave out --layout"),
        ("--to fp8-block --layout deepseek --rule *.mlp.*=mxfp8", "only one scheme"),
        ("--to nvfp4 --for vllm -o out.safetensors", "no config.json"),
        ("--to nvfp4 --rounding stochastic", "nearest"),
        ("--to nvfp4 -o out.npz", "safetensors"),
        ("--to nvpf4", "nvfp4"),
    ],
)
def test_flags_that_do_not_go_together(run, llama, here, flags, words):
    run("cast", llama, *flags.split()).refused(words, code=2)


def test_one_file_has_no_config_and_says_so(tmp_path):
    source = saved(tmp_path / "in.safetensors", {Q: weights(32, 32)})
    (warning,) = fpconv.cast_file(source, to="mxfp4").warnings
    assert "no config.json" in warning
    folder = sharded(tmp_path / "in", [{Q: weights(32, 32)}], LLAMA)
    assert (
        "no config.json"
        in fpconv.cast_file(folder, tmp_path / "o.safetensors", "mxfp4").warnings[0]
    )


@pytest.mark.parametrize(
    ("first", "layout", "second"),
    [("fp8-block", "deepseek", "nvfp4"), ("nvfp4", "compressed-tensors", "fp8-channel")],
)
def test_a_scaled_source_goes_straight_to_another_scheme(llama, tmp_path, first, layout, second):
    fpconv.cast_file(llama, tmp_path / "first", first, layout=layout)
    fpconv.cast_file(tmp_path / "first", tmp_path / "second", second, keep=DOWN)
    fpconv.cast_file(llama, tmp_path / "direct", second, keep=DOWN)
    assert settings_of(tmp_path / "second") == settings_of(tmp_path / "direct")
    got, direct = (tensors_in(tmp_path / name) for name in ("second", "direct"))
    assert {k: v.dtype for k, v in got.items()} == {k: v.dtype for k, v in direct.items()}
    assert_runs_as_decoded(tmp_path / "second")
    assert distance(tensors_in(tmp_path / "dense")[Q], tensors_in(llama)[Q]) < 0.09


def test_threads_back_ends_and_workers_write_the_same_bytes(llama, tmp_path):
    fpconv.cast_file(llama, tmp_path / "one", "nvfp4", threads=1, backend="numpy")
    with ProcessPoolExecutor(2, get_context("spawn")) as workers:
        fpconv.cast_file(llama, tmp_path / "many", "nvfp4", backend="numba", executor=workers)
    assert contents(tmp_path / "many") == contents(tmp_path / "one")


def test_stats_advises_a_scheme_that_loads_and_skips_one_that_cannot_be(run, here):
    tiny(here / "moe", "mixtral", num_local_experts=2)
    report = fpconv.stats("moe", "fp8-block,mxfp4,nvfp4")
    (warning,) = report.warnings
    assert "does not load experts in nvfp4" in warning
    assert run(*shlex.split(report.command)[1:], "-o", "out").code == 0
    assert_runs_as_decoded(here / "out")

    sharded(here / "narrow", [{Q: weights(32, 32)}], LLAMA)
    report = fpconv.stats("narrow", "fp8-block,nvfp4")
    assert report.targets == ["nvfp4"] and "no multiple of 128" in report.warnings[0]
    run("stats", "narrow", "--to", "fp8-block").refused("no multiple of 128")


@pytest.mark.parametrize("to", ["fp16", "fp32"])
def test_kept_fp4_weights_keep_the_model_in_bfloat16(llama, tmp_path, to):
    fpconv.cast_file(llama, tmp_path / "first", "nvfp4", rule="*.o_proj.*=fp8-channel")
    fpconv.cast_file(tmp_path / "first", tmp_path / "out", to, keep="*.mlp.*")
    assert_runs_as_decoded(tmp_path / "out")


def test_a_dropped_config_is_missed(llama, tmp_path):
    (warning,) = fpconv.cast_file(llama, tmp_path / "out", "nvfp4", drop="config.json").warnings
    assert "no config.json" in warning


def test_stats_foretells_the_cast(run, llama, tmp_path):
    compared = run("stats", llama, "--to", "fp16,fp8-channel,nvfp4", "--json").json["totals"]["as"]
    for scheme in ("fp8-channel", "nvfp4"):
        report = fpconv.cast_file(llama, tmp_path / scheme, scheme)
        assert compared[scheme]["relative_error"] == pytest.approx(report.totals.relative_error)
        written = tensors_in(tmp_path / scheme).values()
        assert compared[scheme]["bytes"] == sum(tensor.nbytes for tensor in written)


@pytest.mark.parametrize(("plain", "scheme"), [("fp8", "fp8-channel"), ("fp4", "nvfp4")])
def test_a_plain_cast_points_to_the_schemes(run, llama, plain, scheme):
    shown = run("cast", llama, "--to", plain, "--dry-run")
    assert scheme in shown.out + shown.err


@pytest.mark.models
@pytest.mark.parametrize(
    ("scheme", "error"), [("fp8-channel", 0.027), ("mxfp4", 0.115), ("nvfp4", 0.083)]
)
def test_smollm_meets_its_error_and_passes_the_check(tmp_path, scheme, error):
    source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    report = fpconv.cast_file(source, tmp_path / "out", scheme, check=True)
    assert report.totals.relative_error <= error
    assert [verdict.passed for verdict in report.gates] == [True]
