"""A scaled output works where it is meant to, or its cast is refused with a command that works."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed import checkpoint

import fpconv
from fpconv.core.schemes import SCHEMES
from fpconv.quant import LAYOUTS, WRITTEN_LAYOUTS
from fpconv.quant.layouts import get_layout
from tests.checkpoints import saved, sharded, tensors_in, weights
from tests.quant.architectures import build
from tests.quant.sweep import Subject, distance

SERVERS = ["--for vllm", "--for sglang"]
DOWN = "model.layers.0.mlp.down_proj.weight"
LLAMA = {"model_type": "llama", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """Gives the saved model of an architecture, which is built once."""
    built = {}

    def get(kind):
        if kind not in built:
            built[kind] = Subject(build(kind), tmp_path_factory.mktemp(kind))
        return built[kind]

    return get


def notes(report, topic):
    return " | ".join(note.detail for note in report.notes if note.topic == topic)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("name", WRITTEN_LAYOUTS)
def test_a_layout_has_parts_for_each_scheme_that_it_is_registered_to_write(name):
    for scheme in LAYOUTS[name].writes:
        shape = (2, 128, 128) if get_layout(name).keeps_stacks else (128, 128)
        codes, *_ = get_layout(name).parts("fc.weight", shape, scheme, scheme.scale)
        assert (
            codes.dtype.size_of(torch.Size(codes.shape).numel()) * scheme.per_byte
            == torch.Size(shape).numel()
        )


@pytest.mark.parametrize(
    ("kind", "flags", "cause", "ways_out"),
    [
        ("mixtral", "--to nvfp4", "experts in nvfp4", ["--to mxfp4", *SERVERS]),
        (
            "granitemoe",
            "--to fp8-channel",
            "stacked experts",
            ["--to mxfp4", *SERVERS],
        ),
        ("gpt_oss", "--to nvfp4 --for vllm", "would stay dense", ["--to mxfp4"]),
        ("mixtral", "--to mxfp4 --keep *.0.*.experts.*", "dense experts", SERVERS),
        ("llama4_text", "--to mxfp4 --keep *.0.*.experts.*", "experts left dense", SERVERS),
        ("mixtral", "--to fp8-block --layout compressed-tensors", "experts in fp8-block", []),
        ("t5", "--to nvfp4 --rule *.o.*=fp8-channel", "several schemes", []),
        ("llama", "--to fp8-channel --rule *embed*=fp8-channel --for vllm", "embed_tokens", []),
        ("llama", "--to nvfp4 --rule *embed*=fp8-channel", "embed_tokens", []),
    ],
)
def test_a_refusal_names_commands_that_work(run, here, subject, kind, flags, cause, ways_out):
    command = ("cast", subject(kind).source, "-o", "out", "--force")
    refusal = run(*command, *flags.split())
    refusal.refused(cause)
    assert not Path("out").exists()
    tips = " ".join(refusal.err.split()).rpartition("; ")[2]
    assert re.findall(r"--(?:to|for) [\w-]+", tips) == ways_out
    changed = [f"{flags} {way_out}" for way_out in ways_out]
    changed += [
        re.sub(rf"{flag} \S+", "", flags) for flag in re.findall(r"leave out (--\w+)", tips)
    ]
    assert changed
    for flags in changed:
        assert run(*command, *flags.split()).code == 0


@pytest.mark.parametrize(
    ("kind", "scheme", "flags"),
    [
        ("vit", "fp8-channel", {"keep": "*.0.attention.attention.query.*"}),
        ("llama", "fp8-channel", {"rule": "*embed*=fp8-channel"}),
        ("llama", "nvfp4", {"rule": "*embed*=nvfp4"}),
        ("llama", "mxfp8", {"for_": "sglang"}),
        ("mixtral", "fp8-tensor", {"for_": "vllm"}),
        ("deepseek_v3", "fp8-channel", {"rule": "*.mlp.experts.*=mxfp4"}),
        ("gpt_oss", "mxfp4", {}),
    ],
    ids=str,
)
def test_transformers_runs_it(subject, kind, scheme, flags):
    report = subject(kind).cast(scheme, **flags)
    assert "transformers" in notes(report, "Runs in") and report.warnings == []
    subject(kind).assert_works(4 if "fp4" in f"{scheme} {flags}" else 8)


def test_for_transformers_lifts_the_rule_that_only_servers_have(subject):
    flags = {"keep": "*.k_proj.*", "rule": "*.q_proj.*=nvfp4"}
    with pytest.raises(fpconv.UsageError, match="runtimes fuse"):
        subject("llama").cast("nvfp4", **flags)
    report = subject("llama").cast("nvfp4", for_="transformers", **flags)
    assert notes(report, "Runs in") == "transformers 5.27"
    subject("llama").assert_works(4)


def test_the_report_says_where_it_runs_and_what_is_unverified(run, subject):
    report = subject("mixtral").cast("mxfp8")
    assert notes(report, "Runs in") == "transformers 5.27, SGLang 1.0"
    assert notes(report, "Not in").startswith("vLLM")
    assert re.search(
        "SGLang: no GPU has run it.*SGLang: activations are", notes(report, "Unverified")
    )
    report = subject("mixtral").cast("nvfp4", for_="vllm")
    assert notes(report, "Not in") == "transformers, which does not load experts in nvfp4"
    assert notes(subject("t5").cast("nvfp4"), "Runs in") == "transformers 5.27"
    assert "Runs in" in run("cast", subject("t5").source, "--to", "nvfp4", "--dry-run").out


@pytest.mark.parametrize(
    ("kind", "scheme", "runtime", "strategy"),
    [
        ("llama", "fp8-channel", None, None),
        ("llama", "fp8-channel", "vllm", "token"),
        ("llama", "fp8-block", None, "group"),
        ("llama", "fp8-block", "transformers", None),
        ("llama", "nvfp4", "sglang", None),
        ("mixtral", "fp8-tensor", None, "tensor"),
    ],
)
def test_activations_are_rounded_only_where_needed_or_asked(
    subject, kind, scheme, runtime, strategy
):
    subject(kind).cast(scheme, for_=runtime)
    (group,) = subject(kind).settings["config_groups"].values()
    assert group.get("input_activations", {}).get("strategy") == strategy


def test_an_unseen_architecture_is_not_assumed_to_load(run, here):
    sharded(here / "in", [{DOWN: weights(32, 32)}], {"model_type": "unheard_of"})
    run("cast", "in", "--to", "nvfp4").refused("never seen unheard_of", "--for transformers")
    report = fpconv.cast_file("in", "out", "nvfp4", for_="transformers")
    assert "no record of unheard_of" in notes(report, "Unverified")
    assert notes(report, "Meant for") and not notes(report, "Runs in")
    assert fpconv.stats("in", "nvfp4").targets == ["nvfp4"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["granitemoe", "llama4_text"])
def test_stacked_experts_are_split_for_a_server_and_stacked_again_when_read(subject, kind, scheme):
    model = subject(kind)
    report = model.cast(scheme, for_="vllm")
    assert report.bytes_out < report.bytes_in * (SCHEMES[scheme].bits + 1) / 16
    written = tensors_in(model.output)
    assert all(tensor.ndim < 3 for tensor in written.values())
    assert any(".experts.1.up_proj.weight" in name for name in written)
    before, after = tensors_in(model.source), fpconv.load(model.output)
    assert after.keys() == before.keys()
    for tensor in report.tensors:
        error = distance(torch.from_numpy(after[tensor.name].astype("f4")), before[tensor.name])
        assert error == pytest.approx(tensor.stats.relative_error, abs=1e-4) and error < 0.13


def test_a_split_stack_is_what_its_experts_would_be_one_by_one(tmp_path):
    """transformers saves the same model both ways."""
    model = build("qwen3_moe")
    for form in (True, False):
        model.save_pretrained(tmp_path / f"{form}", save_original_format=form)
        fpconv.cast_file(tmp_path / f"{form}", tmp_path / f"out-{form}", "nvfp4", for_="vllm")
    assert any(tensor.ndim == 3 for tensor in tensors_in(tmp_path / "False").values())
    single, split = (tensors_in(tmp_path / f"out-{form}") for form in (True, False))
    assert split.keys() == single.keys()
    for name, tensor in single.items():
        assert torch.equal(split[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [("qwen3_5_moe_text", "fp8-block"), ("qwen3_next", "fp8-channel"), ("mixtral", "mxfp4")],
)
def test_experts_that_were_saved_stacked_run_too(tmp_path, kind, scheme):
    model = Subject(build(kind), tmp_path, save_original_format=False)
    report = model.cast(scheme)
    assert {tensor.target for tensor in report.tensors if ".experts." in tensor.name} == {scheme}
    model.assert_works(SCHEMES[scheme].element.bits)


def test_gemma_4s_experts_run(tmp_path):
    experts = {"num_experts": 8, "top_k_experts": 8, "moe_intermediate_size": 512}
    model = Subject(build("gemma4_text", enable_moe_block=True, **experts), tmp_path)
    model.cast("mxfp4")
    assert model.settings["quant_method"] == "mxfp4"
    model.assert_works(4)


def test_a_rule_on_stacked_experts_is_obeyed_or_refused(subject):
    report = subject("granitemoe").cast("bf16", rule="*put_linear*=mxfp4")
    assert report.bytes_out < 0.5 * report.bytes_in
    with pytest.raises(fpconv.UsageError, match="stacked experts"):
        subject("gpt_oss").cast("bf16", rule="*.experts.*=fp8-channel")


def test_a_cast_that_leaves_most_of_the_model_dense_is_refused(run, here):
    source = {
        "model.embed_tokens.weight": weights(2000, 128),
        DOWN: weights(192, 128),
        DOWN.replace("down", "up"): weights(256, 192),
    }
    sharded(here / "in", [source], LLAMA)
    run("cast", "in", "--to", "fp8-block").refused("no multiple of 128", "use --to fp8-channel")
    assert run("cast", "in", "--to", "fp8-block", "--keep", "*up_proj*").code == 0
    assert run("cast", "in", "--to", "fp8-channel").code == 0  # an embedding is always dense


@pytest.mark.parametrize("scheme", ["fp8-channel", "nvfp4"])
def test_a_float32_model_becomes_smaller_than_in_16_bits(tmp_path, scheme):
    model = Subject(build("whisper", torch.float32, vocab_size=4000), tmp_path)
    half = model.cast("fp16").bytes_out
    report = model.cast(scheme)
    assert report.bytes_out < 0.8 * half
    assert config_of(model.output)["dtype"] == "bfloat16"
    assert tensors_in(model.output)["model.decoder.embed_tokens.weight"].dtype == torch.bfloat16
    assert report.totals.relative_error > 0.02  # that of the scaled weights alone
    model.assert_works(SCHEMES[scheme].element.bits)


def test_a_float16_model_keeps_its_type_unless_its_runtime_needs_another(tmp_path):
    model = Subject(build("gpt_neox", torch.float16), tmp_path)
    report = model.cast("mxfp4")
    assert config_of(model.output)["dtype"] == "float16" and "float16" in notes(report, "Not in")
    model.assert_works(4)
    (warning,) = model.cast("mxfp4", for_="vllm").warnings
    assert "now says bfloat16" in warning and config_of(model.output)["dtype"] == "bfloat16"


@pytest.mark.parametrize("search", [True, False])
@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_a_float16_scale_below_the_normal_range_clips_nothing(tmp_path, scheme, search):
    values = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    for size in (2e-6, 1e-5, 3e-5, 1e-4):
        source = saved(tmp_path / "in.safetensors", {DOWN: (values * size).half()})
        report = fpconv.cast_file(source, to=scheme, scale_search=search, force=True)
        decoded = torch.from_numpy(fpconv.load(report.output)[DOWN])
        assert distance(decoded, (values * size).half()) < 0.03


def test_a_layer_whose_scale_vllm_does_not_read_stays_dense(tmp_path):
    source = {DOWN: weights(64, 64), "model.layers.1.eh_proj.weight": weights(32, 64)}
    report = fpconv.cast_file(sharded(tmp_path / "in", [source], LLAMA), tmp_path / "o", "nvfp4")
    assert [tensor.name for tensor in report.tensors if tensor.target == "nvfp4"] == [DOWN]


def test_comfyui_is_given_no_weights_that_it_would_rename(run, here):
    flux = {"single_transformer_blocks.0.attn.to_q.weight": weights(64, 64)}
    saved(here / "flux.safetensors", flux)
    for flags in ("--layout comfyui", "--for comfyui"):
        refusal = run("cast", "flux.safetensors", "--to", "fp8-tensor", *shlex.split(flags))
        refusal.refused("diffusers' names", "original names")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_gets_its_config(tmp_path):
    model = Subject(build("llama"), tmp_path)
    state = tensors_in(model.source)
    (model.source / "model.safetensors").unlink()
    checkpoint.save(state, checkpoint_id=model.source, no_dist=True)
    assert model.cast("fp8-channel").warnings == []
    model.assert_works(8)


def test_scales_may_have_an_axis_for_the_values_of_each_group(tmp_path):
    codes, scales = weights(8, 256).to(torch.float8_e4m3fn), weights(8, 2, 1).float().abs()
    settings = {"quant_method": "fp8", "weight_block_size": [1, 128]}
    stored = {"fc.weight": codes, "fc.weight_scale_inv": scales}
    folder = sharded(tmp_path / "in", [stored], {"quantization_config": settings})
    wanted = (codes.float().reshape(8, 2, 128) * scales).reshape(8, 256)
    assert torch.equal(torch.from_numpy(fpconv.load(folder)["fc.weight"]), wanted)


def generate(folder, auto_class, **inputs):
    model = auto_class.from_pretrained(folder)
    inputs = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    return model.generate(**inputs, max_new_tokens=6, do_sample=False)[0]


@pytest.mark.models
@pytest.mark.parametrize("scheme", ["fp8-channel", "nvfp4"])
def test_flan_t5_translates(tmp_path, scheme):
    fpconv.cast_file("hf://google/flan-t5-small", tmp_path / "out", scheme)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    answer = generate(tmp_path / "out", transformers.AutoModelForSeq2SeqLM, **prompt)
    assert "Haus" in tokenizer.decode(answer)


@pytest.mark.models
@pytest.mark.parametrize(("scheme", "megabytes"), [("fp8-channel", 60), ("nvfp4", 53)])
def test_whisper_shrinks_and_generates(tmp_path, scheme, megabytes):
    report = fpconv.cast_file("hf://openai/whisper-tiny", tmp_path / "out", scheme)
    assert report.bytes_out < megabytes * 1e6
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    silence = processor(torch.zeros(16000).numpy(), sampling_rate=16000, return_tensors="pt")
    answer = generate(tmp_path / "out", transformers.AutoModelForSpeechSeq2Seq, **silence)
    assert processor.decode(answer, skip_special_tokens=True).strip() == "you"  # as in float32


@pytest.mark.models
def test_granite_shrinks_and_answers(tmp_path):
    source = "hf://ibm-granite/granite-3.1-1b-a400m-instruct"
    assert fpconv.cast_file(source, tmp_path / "out", "mxfp4").bytes_out < 900e6
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    answer = generate(tmp_path / "out", transformers.AutoModelForCausalLM, **prompt)
    assert "Paris" in tokenizer.decode(answer)
