"""`fpconv cast` on safetensors files."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import as_dtype, assert_equal, contents, saved, weights
from tests.oracles import expected

TENSORS = {
    "big.weight": weights(2100, 2100),
    "fc.weight": weights(7, 3, seed=1),
    "fc.bias": torch.tensor([1e5, 1e-9, 1.0]),
    "mask": torch.tensor([float("-inf"), float("nan"), 0.0]),
    "scalar": torch.tensor(0.1),
    "empty": torch.zeros(0, 4),
    "position_ids": torch.tensor([2049, 70000]),
    "flags": torch.tensor([True, False, True]),
    "phases": torch.tensor([1 + 0.1j]),
}


@pytest.fixture
def model(here):
    return saved(here / "m.safetensors", TENSORS, {"format": "pt", "note": "é"}).name


def fates(outcome):
    return {t["name"]: t["kept"] or t["to"] for t in outcome.json["tensors"]}


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_values_statistics_and_metadata(run, model, backend):
    report = run("cast", model, "--to", "fp16", "--all", "--json", "--backend", backend).json
    assert_equal(load_file("m.fp16.safetensors"), as_dtype(TENSORS, torch.float16))
    assert safe_open("m.fp16.safetensors", "pt").metadata() == {"format": "pt", "note": "é"}
    floats = {name: t.numpy().ravel() for name, t in TENSORS.items() if t.is_floating_point()}
    for entry in report["tensors"]:
        name = entry["name"]
        assert entry["shape"] == list(TENSORS[name].shape)
        if name in floats:
            wanted = {
                "from": "float32",
                "to": "float16",
                "kept": None,
                **expected(floats[name], "float16")[1],
            }
            assert {key: entry[key] for key in wanted} == wanted
    sizes = {
        "bytes_in": Path(model).stat().st_size,
        "bytes_out": Path(report["output"]).stat().st_size,
    }
    everything = torch.cat([torch.from_numpy(values) for values in floats.values()]).numpy()
    assert report["totals"] == expected(everything, "float16")[1] | sizes
    assert (report["schema"], report["source"], report["target"]) == (1, model, "float16")


def test_the_file_is_the_librarys_own_byte_for_byte(run, here):
    saved(here / "m.safetensors", TENSORS)
    run("cast", "m.safetensors", "--to", "fp16", "--all", "--keep", "scalar")
    wanted = as_dtype(TENSORS, torch.float16) | {"scalar": TENSORS["scalar"]}
    assert (here / "m.fp16.safetensors").read_bytes() == saved(
        here / "w.safetensors", wanted
    ).read_bytes()


def test_the_report_says_what_suffered_and_what_helps(run, model):
    outcome = run("cast", model, "--to", "fp16")
    lines = outcome.out.splitlines()
    assert (outcome.code, outcome.err) == (0, "")
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and "\x1b" not in outcome.out
    assert "1 would overflow" in outcome.out and "--to bf16" in outcome.out
    assert "fc.bias" in outcome.out and "fc.weight" not in outcome.out
    assert "fc.weight" in run("cast", model, "--to", "fp16", "--dry-run", "-v").out
    assert run("cast", model, "--to", "bf16", "--quiet").out == ""


def test_the_order_of_decisions(run, here):
    names = ("a.bias", "b.bias", "c.bias", "a.inv_freq", "b.inv_freq", "w")
    saved(
        here / "m.safetensors",
        {name: torch.tensor([1e5 if name == "c.bias" else 0.1]) for name in names},
    )
    flags = (
        "--rule",
        "a.*=bf16",
        "--rule",
        "a.bias=fp64",
        "--keep",
        "[ab].bias",
        "--keep",
        "nothing",
    )
    outcome = run(
        "cast", "m.safetensors", "--to", "fp16", *flags, "--keep-on", "overflow", "--json"
    )
    assert fates(outcome) == {
        "a.bias": "bfloat16",
        "a.inv_freq": "bfloat16",
        "b.bias": "--keep [ab].bias",
        "b.inv_freq": "fragile: RoPE frequencies, whose error grows with the position",
        "c.bias": "--keep-on overflow",
        "w": "float16",
    }
    assert load_file("m.fp16.safetensors")["c.bias"].item() == 1e5
    assert "'nothing' matches no tensor" in outcome.err and len(outcome.json["warnings"]) == 1


FRAGILE = (
    *("rotary_emb.inv_freq", "gate.e_score_correction_bias", "bn.running_mean", "bn.running_var"),
    *("alphas_cumprod", "sqrt_one_minus_alphas_cumprod", "betas", "model_ema.decay"),
    *("optimizer.state.0.exp_avg_sq", "state.3.step", "attn.k_scale"),
)
STURDY = (
    "time_decay",
    "optimus.weight",
    "norm.beta",
    "logit_scale",
    "step.weight",
    "inv_freq.proj.weight",
)


def test_the_fragile_list(run, here):
    wo = "block.0.DenseReluDense.wo.weight"
    saved(here / "m.safetensors", {name: weights(2) for name in (*FRAGILE, *STURDY, wo)})

    def kept(*flags):
        return {
            t["name"]
            for t in run("cast", "m.safetensors", "--dry-run", "--json", *flags).json["tensors"]
            if t["kept"]
        }

    assert kept("--to", "bf16") == set(FRAGILE)
    assert kept("--to", "fp16") == {*FRAGILE, wo}
    assert kept("--to", "fp16", "--all") == kept("--to", "fp64") == set()


def test_a_gate_or_a_dry_run_writes_nothing(run, model, here):
    before = contents(here)
    gated = run("cast", model, "--to", "fp16", "--fail-on", "underflow,overflow", "--json")
    gated.refused("overflow", "fc.bias", code=3)
    dry = run("cast", model, "--to", "fp16", "--dry-run", "--json")
    assert gated.json | {"gates": []} == dry.json and dry.json["output"] is None
    assert contents(here) == before
    assert run("cast", model, "--to", "fp16", "--json").json["totals"] == dry.json["totals"]
    with pytest.raises(fpconv.GateError) as failure:
        fpconv.cast_file(model, to="fp32", keep="*", fail_on="nan")
    assert failure.value.report.totals.nan == 1


def test_many_small_tensors_get_the_bits_and_figures_of_large_ones(here):
    tensors = {
        f"t{n}": weights(n % 97 * 30, seed=n).to([torch.float32, torch.float64][n % 2])
        for n in range(300)
    }
    report = fpconv.cast_file(
        saved(here / "m.safetensors", tensors), to="fp16", rounding="stochastic", seed=4
    )
    written = load_file(report.output)
    for entry in report.tensors:
        alone, stats = fpconv.cast_with_stats(
            {entry.name: tensors[entry.name]}, "fp16", rounding="stochastic", seed=4
        )
        assert_equal(written[entry.name], alone[entry.name])
        assert entry.stats.to_dict() == pytest.approx(stats.to_dict(), rel=1e-5)


def test_threads_and_the_lack_of_pread_change_nothing(model, here, monkeypatch):
    progress = []
    one = fpconv.cast_file(
        model, "1.safetensors", threads=1, backend="numpy", progress=lambda *p: progress.append(p)
    )
    monkeypatch.setattr("fpconv.storage.positional._POSITIONAL", False)
    many = fpconv.cast_file(model, "5.safetensors", threads=5, backend="numpy")
    assert (here / "1.safetensors").read_bytes() == (here / "5.safetensors").read_bytes()
    assert one.tensors == many.tensors
    assert (
        progress == sorted(progress)
        and progress[-1] == (sum(t.nbytes for t in TENSORS.values()),) * 2
    )


def test_whole_numbers_that_collide(run, here):
    tensors = {
        "ids": torch.arange(512.0),
        "few": torch.arange(200.0),
        "mask": torch.tensor([-1e4, 0]),
    }
    saved(here / "m.safetensors", tensors | {"w": weights(999) * 1000})
    assert run("cast", "m.safetensors", "--to", "bf16", "--all", "--json").json["warnings"] == [
        "whole numbers above 256 collide in ids; --keep leaves them exact"
    ]


def test_hashes_in_the_metadata(run, here):
    stale = dict.fromkeys(("sshs_model_hash", "modelspec.hash_sha256", "sshs_legacy_hash"), "old")
    saved(here / "m.safetensors", {"w": weights(50)}, stale)
    assert "sshs_legacy_hash" in run("cast", "m.safetensors", "--to", "bf16").err
    digest = hashlib.sha256((here / "m.bf16.safetensors").read_bytes()[-100:]).hexdigest()
    wanted = {"sshs_model_hash": digest, "modelspec.hash_sha256": f"0x{digest}"}
    assert safe_open("m.bf16.safetensors", "pt").metadata() == wanted


def test_formats_with_no_plain_type(run, here):
    saved(
        here / "m.safetensors",
        {"w": torch.tensor([[0.5, -6.0, 1.4, 100.0]]), "odd": torch.tensor([1.4])},
    )
    assert "stored as float32" in run("cast", "m.safetensors", "--to", "fp4", "--saturate").err
    packed = load_file("m.e2m1.safetensors")
    assert packed["w"].view(torch.uint8).tolist() == [[0xF1, 0x73]] and packed["odd"].tolist() == [
        1.5
    ]
    run("cast", "m.e2m1.safetensors", "--to", "fp32", "-o", "back.safetensors")
    assert load_file("back.safetensors")["w"].tolist() == [[0.5, -6, 1.5, 6]]
    run("cast", "m.safetensors", "--to", "tf32")
    assert load_file("m.tf32.safetensors")["odd"].tolist() == torch.tensor([1.4]).half().tolist()
    saved(here / "n.safetensors", {"w": torch.full((4,), float("nan"))})
    run("cast", "n.safetensors", "--to", "fp4").refused("n.safetensors: w holds NaN")


def test_names_stay_text(run, here):
    name = "[red]\x1b[2J\u202e</b>"
    saved(here / "m.safetensors", {name: torch.tensor([1e9])})
    for command in (("cast", "--to", "fp16", "--fail-on", "overflow"), ("stats",)):
        outcome = run(*command, "m.safetensors")
        assert "[red]" in outcome.out and not {"\x1b", "\u202e"} & set(outcome.out + outcome.err)


def test_only_what_is_needed_is_imported(model):
    def imports(*args):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "fpconv", *args],
            capture_output=True,
            text=True,
            check=True,
        )
        return {line.split()[-1] for line in done.stderr.splitlines()}

    assert not imports("cast", model, "--to", "bf16") & {
        "torch",
        "ml_dtypes",
        "onnx",
        "numba",
        "llvmlite",
    }
    assert "numpy" not in imports("--help")


def _file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def _entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


_ONE = json.dumps(_entry([1], 0, 4))
BAD_FILES = {
    "empty": (b"", "empty"),
    "short": (b"abc", "truncated"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(9), "GGUF"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(30), "HDF5"),
    "zip": (b"PK\3\4" + bytes(50), "broken or truncated zip"),
    "huge header": ((1 << 60).to_bytes(8, "little") + b"{}", "length is wrong"),
    "not json": (_file(b'{"w": '), "safetensors"),
    "truncated": (_file({"w": _entry([4], 0, 16)}, bytes(9)), "truncated"),
    "trailing": (_file({"w": _entry([1], 0, 4)}, bytes(9)), "does not list"),
    "lying shape": (_file({"w": _entry([10**12], 0, 4)}, bytes(4)), "shape"),
    "overlap": (_file({"a": _entry([2], 0, 8), "b": _entry([2], 4, 12)}, bytes(12)), "offset"),
    "dtype": (_file({"w": _entry([1], 0, 4, "F99")}, bytes(4)), "F99"),
    "metadata": (_file({"__metadata__": {"a": 1}}), "string"),
    "twice": (_file(f'{{"w": {_ONE}, "w": {_ONE}}}'.encode(), bytes(4)), "twice"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(run, here, kind):
    content, words = BAD_FILES[kind]
    (here / "m.safetensors").write_bytes(content)
    run("cast", "m.safetensors", "--to", "bf16").refused("m.safetensors", words)
    assert contents(here) == {"m.safetensors": content}


def test_unusual_but_valid_files(run, here):
    (here / "none.safetensors").write_bytes(_file({}))
    assert run("cast", "none.safetensors", "--to", "bf16").code == 0
    assert load_file("none.bf16.safetensors") == {}
    header = {"w": _entry([1], 1, 5), "b": _entry([1], 0, 1, "U8")}
    (here / "blob").write_bytes(_file(header, b"\7" + torch.tensor([1.5]).numpy().tobytes()))
    run("cast", "blob", "--to", "bf16")
    assert {k: v.item() for k, v in load_file("blob.bf16.safetensors").items()} == {
        "w": 1.5,
        "b": 7,
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--to bf61", "did you mean bf16"),
        ("", "--to"),
        ("--to bf16 --rule bias", "GLOB=FORMAT"),
        ("--to bf16 --fail-on overflows", "did you mean overflow"),
        ("--to bf16 --from fp32", "leave out --from"),
        ("--to bf16 -o x.npy", "holds one"),
        ("--to bf16 -o x.h5", "does not write"),
        ("--to bf16 -o x.onnx", "no ONNX model"),
    ],
)
def test_wrong_usage(run, model, flags, words):
    run("cast", model, *flags.split()).refused(words, code=2)
