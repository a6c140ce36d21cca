"""Writing GGUF, as llama.cpp's own Python package reads it. test_runtime.py runs the files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from safetensors.torch import load_file

import fpconv
from tests.llamacpp.models import (
    MODELS,
    TEMPLATE,
    TOKENIZERS,
    edit_json,
    read_gguf,
    save_model,
    save_tokenizer,
)

CONVERTER = "convert_hf_to_gguf.py"
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"


def load_weights(folder):
    return {k: v.float().numpy() for k, v in load_file(folder / "model.safetensors").items()}


def edit_weights(folder, **changes):
    """Replace tensors, or remove those that are None."""
    weights = load_weights(folder) | changes
    kept = {k: v.astype(ml_dtypes.bfloat16) for k, v in weights.items() if v is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def pair_rows(values, head_size=32):
    """Order rows as Meta's original checkpoints do, which llama.cpp follows."""
    heads = range(0, len(values), head_size)
    half = head_size // 2
    return values[[top + n + side for top in heads for n in range(half) for side in (0, half)]]


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(("to", "kind"), [("bf16", "BF16"), ("fp16", "F16"), ("fp32", "F32")])
def test_a_llama_gets_llama_cpps_names_rows_and_types(llama, run, to, kind):
    assert run("cast", llama, "--to", to, "-o", "m.gguf").err == ""
    source, (metadata, types, values) = load_weights(llama), read_gguf("m.gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    assert len(values) == len(source)
    for name, wanted in source.items():
        own = names.get_name(name, [".weight"])
        assert types[own] == (kind if wanted.ndim == 2 else "F32")
        wanted = wanted.astype(np.float16) if types[own] == "F16" else wanted
        is_paired = "q_proj" in name or "k_proj" in name
        np.testing.assert_array_equal(values[own], pair_rows(wanted) if is_paired else wanted)
    assert gguf.LlamaFileType(metadata["general.file_type"]).name.endswith(f"_{kind}")
    assert (metadata["general.name"], metadata["llama.attention.head_count_kv"]) == ("tiny", 2)


@pytest.mark.parametrize("to", ["fp32", "q8_0"])
def test_heads_that_span_chunks_and_threads_are_paired(here, to):
    sizes = {"hidden_size": 1600, "head_dim": 200, "intermediate_size": 32, "num_hidden_layers": 1}
    save_model(here / "wide", "llama", **sizes)
    fpconv.cast_file("wide", "m.gguf", to, threads=3)
    found = read_gguf("m.gguf")[2]["blk.0.attn_q.weight"]
    np.testing.assert_allclose(found, pair_rows(load_weights(here / "wide")[Q], 200), atol=2e-3)


@pytest.mark.parametrize("to", ["q8_0", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_blocks_hold_what_the_report_measured(llama, to, backend):
    report = fpconv.cast_file(llama, "m.gguf", to, backend=backend)
    source, (_, types, values) = load_weights(llama), read_gguf("m.gguf")
    measured = {tensor.name: tensor.stats for tensor in report.tensors}
    error = relative_error(values["blk.0.attn_q.weight"], pair_rows(source[Q]))
    assert error == pytest.approx(measured[Q].relative_error, rel=1e-3)
    assert error < {"q8_0": 0.006, "mxfp4": 0.12, "nvfp4": 0.09}[to]
    assert types["blk.1.ffn_down.weight"] == to.upper()
    assert types["token_embd.weight"] == types["output.weight"] == "Q8_0"
    assert measured["lm_head.weight"].subnormal == 0
    assert report.bytes_out == Path("m.gguf").stat().st_size


def test_q8_0_is_ggmls_but_for_the_rounding_of_its_scale(llama):
    fpconv.cast_file(llama, "m.gguf", "q8_0")
    ours = next(
        t.data for t in gguf.GGUFReader("m.gguf").tensors if t.name == "blk.0.ffn_up.weight"
    )
    kind, source = gguf.GGMLQuantizationType.Q8_0, load_weights(llama)[UP]
    theirs = gguf.quantize(source, kind)
    np.testing.assert_array_equal(*(blocks.reshape(-1, 34)[:, :2] for blocks in (ours, theirs)))
    errors = [relative_error(gguf.dequantize(blocks, kind), source) for blocks in (ours, theirs)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("to", ["bf16", "nvfp4"])
def test_experts_are_stacked_and_parted_however_they_were_saved(saved, here, to):
    for name in ("qwen3_moe", "qwen3_moe stacked", "granitemoe"):
        fpconv.cast_file(saved(name), f"{name}.gguf", to)
    one_by_one, stacked = load_weights(saved("qwen3_moe")), load_weights(saved("granitemoe"))
    wanted = np.stack(
        [one_by_one[f"model.layers.1.mlp.experts.{n}.up_proj.weight"] for n in range(4)]
    )
    up = stacked["model.layers.1.block_sparse_moe.input_linear.weight"][:, 192:]
    for name, source in (("qwen3_moe", wanted), ("qwen3_moe stacked", wanted), ("granitemoe", up)):
        _, types, values = read_gguf(f"{name}.gguf")
        assert relative_error(values["blk.1.ffn_up_exps.weight"], source) <= 0.1 * (to != "bf16")
        assert types["blk.1.ffn_gate_inp.weight"] == "F32"
        # Granite's graph would ignore it.
        assert ("blk.1.ffn_up_exps.scale" in types) == (to == "nvfp4" and name != "granitemoe")


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_reads_back_as_its_source(saved, here, name):
    fpconv.cast_file(saved(name), "m.gguf", "bf16")
    report = fpconv.diff(saved(name), "m.gguf", tolerance=0)
    assert len(report.tensors) == len(load_weights(saved(name)))


def test_llama_3_s_frequencies_are_those_of_transformers(saved, here):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    fpconv.cast_file(saved("llama 3"), "m.gguf")
    wanted, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(saved("llama 3")), "cpu")
    found = 500.0 ** -(np.arange(16) / 16) / read_gguf("m.gguf")[2]["rope_freqs.weight"]
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_config_of_transformers_4_gives_the_same_file(saved, here):
    old = shutil.copytree(saved("llama yarn"), here / "llama-yarn")
    rope = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    edit_json(
        old / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=500, head_dim=None
    )
    edit_weights(old, **{"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16)})
    shutil.copy(old / "model.safetensors", old / "consolidated.safetensors")
    fpconv.cast_file(old, "old.gguf")
    fpconv.cast_file(saved("llama yarn"), "new.gguf")
    assert Path("old.gguf").read_bytes() == Path("new.gguf").read_bytes()


def test_a_sliding_window_bounds_the_context(saved, here, run):
    assert "200 tokens" in run("cast", saved("mistral"), "--to", "bf16", "-o", "m.gguf").out
    assert read_gguf("m.gguf")[0]["llama.context_length"] == 200


def test_a_tied_head_is_written_once(llama):
    import torch

    weights = load_file(llama / "model.safetensors")
    torch.save(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"]},
        llama / "pytorch_model.bin",
    )
    (llama / "model.safetensors").unlink()
    fpconv.cast_file(llama, "m.gguf", "nvfp4")
    assert "output.weight" not in read_gguf("m.gguf")[1]


def test_keep_and_rule_choose_types_and_experts_follow_each_other(saved, here):
    rules = {
        "*experts.1.up_proj*": "q8_0",
        "*embed*": "mxfp4",
        "*.0.*attn*": "fp16",
        "*norm*": "bf16",
    }
    fpconv.cast_file(saved("qwen3_moe"), "m.gguf", "nvfp4", rule=rules, keep="*.2.down_proj*")
    types = read_gguf("m.gguf")[1]
    wanted = {"ffn_up_exps": "Q8_0", "ffn_down_exps": "BF16", "ffn_gate_exps": "NVFP4"}
    wanted |= {"attn_q": "F16", "attn_q_norm": "F32", "ffn_norm": "F32"}
    assert {name: types[f"blk.0.{name}.weight"] for name in wanted} == wanted
    assert (types["token_embd.weight"], types["blk.1.attn_q.weight"]) == ("MXFP4", "NVFP4")


def test_a_weight_that_would_overflow_keeps_its_type(llama):
    edit_weights(llama, **{UP: load_weights(llama)[UP] * 1e6})
    report = fpconv.cast_file(llama, "m.gguf", "fp16")
    _, types, values = read_gguf("m.gguf")
    assert (types["blk.0.ffn_up.weight"], types["blk.1.ffn_up.weight"]) == ("BF16", "F16")
    assert report.totals.overflow and all(np.isfinite(each).all() for each in values.values())


def test_rows_that_are_no_whole_blocks_go_wider_or_are_refused(here, run):
    save_model(here / "odd", "llama", intermediate_size=96)
    assert "rows of 96 values" in run("cast", "odd", "--to", "nvfp4", "-o", "m.gguf").out
    assert read_gguf("m.gguf")[1]["blk.0.ffn_down.weight"] == "Q8_0"
    save_model(here / "narrow", "llama", hidden_size=96)
    run("cast", "narrow", "--to", "nvfp4", "-o", "n.gguf").refused("96", "use --to mxfp4")
    assert run("cast", "narrow", "--to", "mxfp4", "-o", "n.gguf").code == 0


@pytest.mark.parametrize("to", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_scaled_model_keeps_every_code(saved, here, name, to):
    fpconv.cast_file(saved(name), "scaled", to, for_="vllm")
    fpconv.cast_file("scaled", "m.gguf", to)
    scaled = [t for t in fpconv.diff("scaled", "m.gguf").tensors if "_proj" in t.name]
    # nvfp4's global scale becomes its reciprocal.
    assert max(t.difference.relative_error for t in scaled) <= 6e-8 * (to == "nvfp4")


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_vocabulary_has_its_name_its_special_tokens_and_its_template(llama, kind):
    tokenizer = save_tokenizer(llama, kind)
    edit_json(llama / "tokenizer_config.json", chat_template="stale")
    fpconv.cast_file(llama, "m.gguf")
    metadata = read_gguf("m.gguf")[0]
    found = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, size = found["tokens"], tokenizer.get_vocab_size()
    assert (found["pre"], found["model"]) == (kind, "llama" if kind == "default" else "gpt2")
    assert tokens[:size] == list(map(tokenizer.id_to_token, range(size)))
    assert found["token_type"][size:] == [gguf.TokenType.UNUSED] * (640 - size)
    assert found["token_type"][tokens.index("<|end|>")] == gguf.TokenType.CONTROL
    special = [tokens[found[f"{role}_token_id"]] for role in ("bos", "eos", "eot")]
    assert special == ["<s>", "</s>", "<|end|>"]
    assert found["add_bos_token"] == (tokenizer.encode("a").tokens[0] == "<s>")
    assert metadata["tokenizer.chat_template"] == TEMPLATE


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma3"}, ["gemma3", CONVERTER]),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, ["code of its own", CONVERTER]),
        ({"hidden_act": "gelu"}, ["hidden_act", CONVERTER]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["longrope", CONVERTER]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, ["beta_fast"]),
        ({"model_type": "qwen3_moe", "num_experts": 4}, ["norm_topk_prob", CONVERTER]),
        ({"model_type": "qwen2", "head_dim": 16}, ["head_dim", CONVERTER]),
        ({"num_hidden_layers": 10**9}, ["no tensor for", "blk.2.attn_q"]),
        ({"num_hidden_layers": 1}, ["no place for", "model.layers.1."]),
        ({"num_key_value_heads": 4}, ["k_proj", "[64, 128]"]),
        ({"hidden_size": "wide"}, ["hidden_size"]),
        ({"rms_norm_eps": None}, ["rms_norm_eps"]),
        ({"rope_parameters": [1]}, ["rope_parameters"]),
    ],
)
def test_a_config_that_llama_cpp_would_not_follow_is_refused(llama, run, changes, words):
    edit_json(llama / "config.json", **changes)
    run("cast", llama, "--to", "bf16", "-o", "m.gguf").refused("tiny", *words)
    assert [path.name for path in Path().iterdir()] == ["tiny"]


_SPLIT = {"type": "Split", "pattern": {"Regex": r"\w+"}, "behavior": "Isolated", "invert": False}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}


@pytest.mark.parametrize(
    ("kind", "part", "change"),
    [
        ("smollm", "normalizer", {"type": "Lowercase"}),
        ("smollm", "pre_tokenizer", {"type": "Sequence", "pretokenizers": [_SPLIT, _BYTES]}),
        ("smollm", "pre_tokenizer", _BYTES | {"add_prefix_space": True, "use_regex": True}),
        ("smollm", "post_processor", {"type": "RobertaProcessing"}),
        ("smollm", "model", {"type": "Unigram"}),
        ("smollm", "model", {"ignore_merges": True}),
        ("smollm", "added_tokens", [{"id": 630, "content": "<x>", "rstrip": True}]),
        ("default", "model", {"merges": []}),
        ("default", "normalizer", {"type": "NFKC"}),
    ],
)
def test_a_tokenizer_that_we_cannot_name_is_refused(llama, run, kind, part, change):
    old = json.loads(save_tokenizer(llama, kind).to_str())[part]
    edit_json(llama / "tokenizer.json", **{part: old | change if part == "model" else change})
    run("cast", llama, "--to", "bf16", "-o", "m.gguf").refused("tokenizer.json", CONVERTER)


def test_a_folder_that_is_not_one_whole_model_is_refused(llama, run):
    def refused(*words, source=llama):
        run("cast", source, "--to", "bf16", "-o", "m.gguf").refused(*words)

    refused("name a folder", source=llama / "model.safetensors")
    edit_weights(llama, **{"score.weight": np.ones((2, 128))})
    refused("--drop score.weight")
    assert run("cast", llama, "--to", "bf16", "-o", "n.gguf", "--drop", "score.weight").code == 0
    edit_weights(llama, **{"score.weight": None})
    edit_json(llama / "tokenizer.json", added_tokens=[{"id": 640, "content": "<new>"}])
    refused("token 640 is past")
    (llama / "tokenizer.json").unlink()
    refused("no tokenizer.json", CONVERTER)
    edit_weights(llama, **{"lm_head.weight": None})
    refused("output.weight")


def test_a_link_out_of_the_folder_is_not_copied_into_the_file(llama, run):
    Path("secret").write_text("hunter2")
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.jinja").symlink_to(Path("secret").resolve())
    run("cast", llama, "--to", "bf16", "-o", "m.gguf").refused("chat_template.jinja")


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--to fp8-channel -o m.gguf", "q8_0"),
        ("--to e4m3 --for llama.cpp", "q8_0"),
        ("--to bf16 -o m.gguf --rule *=fp64", "float64"),
        ("--to q8_0 -o m.safetensors", "NAME.gguf"),
        ("--to nvfp4 --for llama.cpp -o m.safetensors", "NAME.gguf"),
        ("--to nvfp4 --for vllm -o m.gguf", "--for"),
        ("--to mxfp4 --layout gpt-oss -o m.gguf", "--layout"),
        ("--to bf16 --for llama.cpp --max-shard-size 1MB", "--max-shard-size"),
        ("--to fp16 --rescale -o m.gguf", "--rescale"),
    ],
)
def test_flags_that_do_not_suit_gguf_are_refused_first(here, run, flags, word):
    run("cast", "absent", *flags.split()).refused(word, code=2)


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ("--to nvfp4 --for llama.cpp", "tiny.nvfp4.gguf"),
        ("--to q8_0", "tiny.q8_0.gguf"),
        ("--to bf16 --container gguf -o out/", "out/tiny.gguf"),
        ("--to bf16 -o tiny/beside.gguf", "tiny/beside.gguf"),
    ],
)
def test_the_output_is_one_file(llama, run, flags, path):
    done = run("cast", llama, *flags.split())
    assert (done.code, done.err) == (0, "")
    assert "llama.cpp" in done.out and Path(path).read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize("has_extra", [True, False])
def test_it_needs_the_gguf_extra_and_not_torch(llama, has_extra):
    absent = ["torch", "transformers", "tokenizers", *["gguf"] * (not has_extra)]
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); from fpconv.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "cast", "tiny", "--to", "nvfp4", "-o", "m.gguf"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode == 0, "fpconv[gguf]" in done.stderr) == (has_extra, not has_extra)


def test_float64_that_no_type_holds_is_refused(llama, run):
    weights = load_weights(llama)
    save_file(weights | {UP: weights[UP].astype(np.float64) * 1e300}, llama / "model.safetensors")
    run("cast", llama, "--to", "bf16", "-o", "m.gguf").refused(UP, "float64", "--all")
