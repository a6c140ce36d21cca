"""A gate passes only on what was read, and a report describes the model as it will be loaded."""

import json

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import saved, sharded, weights
from tests.onnx.graphs import softmax_layer

NAN = float("nan")


@pytest.fixture
def folder(here):
    return saved(here / "run/model.safetensors", {"w": weights(9)}).parent


BESIDE = {
    "optimizer.pt": lambda path: torch.save({"state": {0: {"exp_avg": torch.tensor([NAN])}}}, path),
    "checkpoint.pth.tar": lambda path: torch.save({"w": torch.tensor([NAN])}, path),
    "means.npy": lambda path: np.save(path, [NAN]),
    "pytorch_model.bin": lambda path: torch.save({"w": torch.tensor([NAN])}, path),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_gate_reads_the_files_beside_the_weights(run, folder, name):
    BESIDE[name](folder / name)
    assert [item["name"] for item in run("stats", "run", "--json").json["unread"]] == [name]
    assert name in run("stats", "run").out.split("Not read")[1]
    run("stats", "run", "--fail-on", "nan").refused("1 value is NaN", f"{name}/", code=3)
    copied = name != "pytorch_model.bin"  # which no loader would take, and the output lacks
    assert run("cast", "run", "--to", "bf16", "--fail-on", "nan").code == (3 if copied else 0)


@pytest.mark.parametrize("name", ["blob.xyz", "state.pkl", "tf_model.h5", "optimizer.pt"])
def test_a_gate_fails_on_what_cannot_be_read(run, folder, name):
    (folder / name).write_bytes(b"\x00\x01\x02\x03" * 9)
    (folder / "README.md").write_text("é")
    (folder / "spiece.model").write_bytes(b"\x00\x01")
    outcome = run("stats", "run", "--fail-on", "nan", "--json")
    outcome.refused(name, "not read", f"--drop {name}", code=3)
    assert [gate["passed"] for gate in outcome.json["gates"]] == [False]
    assert [item["name"] for item in outcome.json["unread"]] == [name]
    assert run("stats", "run", "--fail-on", "nan", "--drop", name).code == 0
    assert run("cast", "run", "--to", "bf16", "--fail-on", "overflow").code == 0


@pytest.mark.parametrize(
    "array",
    [
        np.array([(1, (0.5, 2)), (2, (1, NAN))], [("id", "i4"), ("inner", ">f4", (2,))]),
        np.array([1, NAN], np.longdouble),
        np.array([1, complex(0, NAN)], "c8"),
        np.array([1, NAN], ">c16"),
    ],
    ids=["record", "longdouble", "complex", "big-endian complex"],
)
def test_floats_of_no_format_of_ours(run, here, array):
    np.savez("a.npz", a=array, fine=array[:1])
    outcome = run("stats", "a.npz", "--fail-on", "nan", "--json")
    outcome.refused("1 value is NaN in a", code=3)
    assert outcome.json["tensors"][0]["first_nan"] == [1]
    assert "1 in a" in run("stats", "a.npz").out
    run("cast", "a.npz", "--to", "fp16", "--fail-on", "nan").refused("NaN in a", code=3)
    assert run("stats", "a.npz", "--fail-on", "nan", "--select", "fine").code == 0


def test_thresholds_and_their_json(run, here):
    small = torch.ones(1000).index_fill(0, torch.arange(2), 1e-30)
    saved(
        here / "m.safetensors", {"small": small, "large": torch.ones(10**5), "tiny": small.clone()}
    )
    gates = "underflow>0.2%,underflow>0.1%,underflow>4,underflow>3,nan"
    for command in (("cast", "--to", "fp16"), ("stats",)):
        outcome = run(*command, "m.safetensors", "--fail-on", gates, "--json")
        assert outcome.code == 3
        assert [(g["gate"], g["passed"], g["tensors"]) for g in outcome.json["gates"]] == [
            ("--fail-on nan", True, []),
            ("--fail-on 'underflow>0.2%'", True, []),
            ("--fail-on 'underflow>0.1%'", False, ["small", "tiny"]),
            ("--fail-on 'underflow>4'", True, []),
            ("--fail-on 'underflow>3'", False, ["small", "tiny"]),
        ]
        quiet = run(*command, "m.safetensors", "--fail-on", "underflow>0.1%", "-q")
        quiet.refused("0.2% of the values underflow", "small", code=3)
        assert quiet.out == ""
    kept = fpconv.cast_file("m.safetensors", to="fp16", keep_on="underflow>0.1%").tensors
    assert [tensor.name for tensor in kept if tensor.kept] == ["small", "tiny"]
    for wrong in ("underflow>", "underflow<1", "nan>1.5", "nan>100%"):
        run("stats", "m.safetensors", "--fail-on", wrong).refused("'underflow>0.1%'", code=2)


def test_the_tolerance_gates_each_tensor(run, here):
    saved(here / "m.safetensors", {"w": weights(99), "big": torch.tensor([2.0**20])})
    cast = ("cast", "m.safetensors", "--dry-run", "--tolerance")
    run(*cast, 1e-5, "--to", "bf16").refused("--tolerance 1e-05", "in w", code=3)
    run(*cast, 0.01, "--to", "fp16", "--all").refused("overflow in big", code=3)
    passed = run(*cast, 0.01, "--to", "bf16", "--json")
    assert (passed.code, passed.err, passed.json["gates"][0]["passed"]) == (0, "", True)


@pytest.mark.parametrize(
    "flags",
    ["--seed 3", "--resume", "--scheduler x", "--weights-only", "--no-verify", "--keep-op Add",
     "--prompt hi", "--inputs a.npz", "--convert-io", "--from e4m3", "--drop ghost", "--keep ghost",
     "--variant fp16 -o b.npz", "--no-scale-search"],
)  # fmt: skip
def test_a_flag_that_does_nothing_says_so(run, here, flags):
    np.savez("a.npz", w=np.ones(3, "f4"))
    outcome = run("cast", "a.npz", "--to", "fp16", *flags.split())
    assert outcome.code == 0 and flags.split()[0] in outcome.err and outcome.err.count("\n") == 1


def test_from_reads_the_integers_of_an_npz(here):
    np.savez("a.npz", w=np.array([0x4049], np.uint16), ids=np.arange(2))
    arrays = fpconv.load("a.npz", from_="bf16")
    assert (arrays["w"].tolist(), arrays["ids"].tolist()) == ([3.140625], [0, 1])


def test_every_command_sees_the_same_tensors(run, folder, here):
    other = saved(here / "other/model.safetensors", {"w": weights(9)}).parent
    model = softmax_layer()
    onnx.save(model, folder / "net.onnx")
    model.graph.initializer[0].raw_data = bytes(1024)
    onnx.save(model, other / "net.onnx")
    cast = run("cast", "run", "--to", "fp16", "--keep", "net.onnx/w", "--json")
    for report in (
        cast.json,
        run("stats", "run", "--json").json,
        run("diff", "run", "other", "--json").json,
    ):
        assert [tensor["name"] for tensor in report["tensors"]] == ["w", "net.onnx/w"]
    assert list(fpconv.load("run")) == ["w", "net.onnx/w"]
    assert [tensor["to"] for tensor in cast.json["tensors"]] == ["float16", "float32"]
    run("diff", "run", "other", "--tolerance", 0.5).refused("net.onnx/w", code=3)


def test_diff_does_not_pass_files_that_differ_unread(run, folder, here):
    BESIDE["optimizer.pt"](folder / "optimizer.pt")
    run("cast", "run", "--to", "bf16")
    assert run("diff", "run", "run-bf16", "--tolerance", 0.01).code == 0
    torch.save({}, here / "run-bf16/optimizer.pt")
    run("diff", "run", "run-bf16", "--tolerance", 0.01).refused("optimizer.pt", code=3)


def test_a_quiet_cast_warns_of_new_infinities(run, here):
    saved(here / "m.safetensors", {"w": torch.tensor([1e9, 1])})
    outcome = run("cast", "m.safetensors", "--to", "fp16", "-q", "--all")
    assert (outcome.code, outcome.out) == (0, "")
    assert outcome.err.count("\n") == 1 and "warning: values overflowed in w" in outcome.err


def test_kept_tensors_do_not_dilute_the_error(here):
    w = weights(999)
    tensors = {
        "w": w,
        "running_var": torch.full((99,), 9e3),
        "done": torch.full((99,), 448.0).to(torch.float8_e4m3fn),
    }
    report = fpconv.cast_file(saved(here / "m.safetensors", tensors), to="e4m3")
    error = (w.to(torch.float8_e4m3fn).float() - w).norm() / w.norm()
    assert report.totals.relative_error == pytest.approx(error.item(), rel=1e-4)
    assert report.totals.elements == 999 + 2 * 99


@pytest.mark.parametrize("name", ["betas.npy", "sigmas.raw", "decay.pt"])
def test_a_files_name_makes_nothing_fragile(here, name):
    w = weights(5)
    {
        "npy": lambda: np.save(name, w),
        "raw": lambda: w.numpy().tofile(name),
        "pt": lambda: torch.save(w, name),
    }[name.split(".")[1]]()
    how = {"from_": "fp32"} if "raw" in name else {}
    assert [t.target for t in fpconv.cast_file(name, to="fp16", **how).tensors] == ["float16"]


def _gpt2(value):
    from transformers import AutoModelForCausalLM, GPT2Config

    model = AutoModelForCausalLM.from_config(
        GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    )
    model.transformer.wpe.weight.data[0, 0] = value
    model.save_pretrained("m")
    return lambda path: (
        AutoModelForCausalLM.from_pretrained(path).transformer.wpe.weight[0, 0].item()
    )


@pytest.mark.parametrize("states_dtype", [True, False])
def test_a_tensor_kept_from_overflow_is_finite_as_loaded(run, here, states_dtype):
    loaded = _gpt2(2e5)
    if not states_dtype:
        config = json.loads((here / "m/config.json").read_text())
        (here / "m/config.json").write_text(json.dumps(config | {"dtype": None}))
    outcome = run("cast", "m", "--to", "fp16", "--keep-on", "overflow", "--fail-on", "overflow")
    assert outcome.code == 0 and "config.json says float32" in outcome.err
    assert loaded("m-fp16") == 2e5


def test_a_kept_tensor_that_the_loader_narrows_is_reported(run, here):
    loaded = _gpt2(1e-9)
    flags = ("cast", "m", "--to", "fp16", "--keep-on", "underflow")
    gated = run(*flags, "--fail-on", "underflow")
    assert gated.code == 3 and "once from_pretrained casts" in gated.err
    outcome = run(*flags, "--json")
    assert "from_pretrained narrows" in outcome.err and loaded("m-fp16") == 0
    narrowed = {t["name"]: t["loaded_as"] for t in outcome.json["tensors"] if t["kept"]}
    assert narrowed["transformer.wpe.weight"] == "float16"


def _float32_in(path):
    return {name for name, tensor in load_file(path).items() if tensor.dtype == torch.float32}


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "mixtral"])
def test_what_transformers_holds_in_float32_stays_so(here, kind, to):
    from transformers import AutoConfig, AutoModelForCausalLM

    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    if kind == "deepseek_v3":
        small |= {"first_k_dense_replace": 0, "n_routed_experts": 8, "moe_intermediate_size": 8}
        small |= {"q_lora_rank": 8, "kv_lora_rank": 8, "n_group": 2, "topk_group": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **small)).save_pretrained("m")
    fpconv.cast_file("m", "out", to)
    theirs = AutoModelForCausalLM.from_pretrained("m", dtype=getattr(torch, to)).state_dict()
    assert _float32_in("out/model.safetensors") == {
        n for n in theirs if theirs[n].dtype == torch.float32
    }


def test_what_diffusers_holds_in_float32_stays_so(here):
    from diffusers import WanTransformer3DModel as Wan

    Wan(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=8, num_layers=1
    ).save_pretrained("m")
    fpconv.cast_file("m", "out", "bf16")
    theirs = Wan.from_pretrained("m", torch_dtype=torch.bfloat16).state_dict()
    wanted = {name for name, tensor in theirs.items() if tensor.dtype == torch.float32}
    assert wanted and _float32_in("out/diffusion_pytorch_model.safetensors") == wanted


def test_with_no_config_the_usual_float32_names_are_kept(here):
    kept = (
        "mlp.expert_bias",
        "mlp.gate.weight",
        "scale_shift_table",
        "time_embedder.linear_1.bias",
    )
    tensors = {name: weights(4, 8) for name in (*kept, "mlp.gate_proj.weight")}
    fpconv.cast_file(saved(here / "m.safetensors", tensors | {"ffn.gate.weight": weights(2048, 8)}))
    assert _float32_in("m.bf16.safetensors") == set(kept)


def test_an_index_that_disagrees_with_its_shards_passes_no_gate(run, here):
    shards = [{"a": weights(2)}, {"b": weights(2)}]
    sharded(here / "m", shards)
    for name, change in (
        ("short", lambda names: names.pop("b")),
        ("long", lambda names: names.update(c=names["a"])),
    ):
        path = sharded(here / name, shards) / "model.safetensors.index.json"
        change((index := json.loads(path.read_text()))["weight_map"])
        path.write_text(json.dumps(index))
        assert run("diff", "m", name, "--tolerance", 0.01).code == 3
    gated = ("cast", "long", "--to", "bf16", "--fail-on", "nan")
    assert run(*gated).code == 3 and run(*gated, "--drop", "c").code == 0


def test_a_gate_that_may_be_misunderstood_warns(run, here):
    saved(here / "m.safetensors", {"w": torch.tensor([1e9])})
    cast = ("cast", "m.safetensors", "--to", "fp16", "--dry-run", "--all", "--fail-on")
    assert "add --fail-on overflow" in run(*cast, "nan,inf").err
    assert "--fail-on did nothing" in run(*cast, "").err


def test_a_file_called_model_is_told_from_a_tokenizer(run, here):
    saved(here / "m/model.safetensors", {"w": torch.ones(1)})
    (here / "m/bpe.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02")
    assert run("stats", "m", "--fail-on", "nan").code == 0
    saved(here / "m/best.model", {"w": torch.tensor([float("nan")])})
    run("stats", "m", "--fail-on", "nan").refused("NaN in best.model/w", code=3)
