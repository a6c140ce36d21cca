import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import as_dtype, assert_equal, contents, saved, sharded, tensors_in, weights

SHARDS = [{"a": weights(30, 4), "ids": torch.arange(3)}, {"b": weights(5, seed=1)}]
ALL = SHARDS[0] | SHARDS[1]
INDEX = "model.safetensors.index.json"


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def folder(here):
    config = {"torch_dtype": "float32", "text": {"dtype": "float32"}, "vision": {"dtype": None}}
    folder = sharded(here / "m", SHARDS, config)
    (folder / "tokenizer.json").write_text("{ not ours to read")
    return folder


@pytest.mark.parametrize("source", ["m", "m/", f"m/{INDEX}"])
def test_a_complete_folder(run, folder, here, source):
    assert run("cast", source, "--to", "bf16").err == ""
    out = here / "m-bf16"
    assert contents(out).keys() == contents(folder).keys() and len(list(here.iterdir())) == 2
    assert_equal(tensors_in(out), as_dtype(ALL, torch.bfloat16))
    assert read(out / "config.json") == {
        "torch_dtype": "bfloat16",
        "text": {"dtype": "bfloat16"},
        "vision": {"dtype": None},
    }
    assert read(out / INDEX) == read(folder / INDEX) | {
        "metadata": {"total_size": 274, "note": "kept"}
    }
    assert (out / "tokenizer.json").read_text() == "{ not ours to read"


def test_a_config_never_names_fp8(folder, here):
    fpconv.cast_file(folder, "out", "e4m3")
    assert (here / "out/config.json").read_bytes() == (folder / "config.json").read_bytes()


def test_the_shards_win_over_the_index(run, folder, here):
    index = read(folder / INDEX)
    wanted = dict(index["weight_map"])
    index["weight_map"]["ghost"] = index["weight_map"].pop("ids")
    (folder / INDEX).write_text(json.dumps(index))
    outcome = run("cast", "m", "--to", "bf16")
    assert "ghost" in outcome.err and "ids" in outcome.err
    assert read(here / "m-bf16" / INDEX)["weight_map"] == wanted


def test_weights_that_are_not_converted_are_named(run, folder, here):
    sharded(folder, SHARDS, name="pytorch_model.bin")
    saved(folder / "optimizer.pt", {"state": {}})
    for name in ("tf_model.h5", "flax_model.msgpack", "voice.bin"):
        (folder / name).write_bytes(b"\1\2\3\4")
    warnings = " ".join(run("cast", "m", "--to", "bf16", "--json").json["warnings"])
    written = set(contents(here / "m-bf16"))
    left_out = set(contents(folder)) - written
    assert {name.split("_")[0] for name in left_out} == {"pytorch", "tf", "flax"} and len(
        left_out
    ) == 5
    assert all(name in warnings for name in left_out)
    assert "not converted: optimizer.pt, voice.bin" in warnings
    before = contents(folder)
    assert run("cast", "m", "--to", "bf16", "-o", "m", "--force").code == 0
    assert contents(folder) == contents(here / "m-bf16") | {name: before[name] for name in left_out}


def test_a_pipeline_of_subfolders_and_variants(here):
    sharded(here / "p/unet", SHARDS, name="diffusion_pytorch_model.bin")
    for name in ("model.safetensors", "model.fp16.safetensors"):
        saved(here / "p/vae" / name, {"a": weights(2)})
    (here / "p/vae/config.json").write_text('{"dtype": "float32"}')
    report = fpconv.cast_file("p", to="fp16", keep="vae/*")
    assert sorted(t.name for t in report.tensors) == [
        "unet/a",
        "unet/b",
        "unet/ids",
        "vae/a",
        "vae/model.fp16.safetensors/a",
    ]
    assert_equal(
        torch.load("p-fp16/unet/diffusion_pytorch_model-00002-of-00002.bin"),
        as_dtype(SHARDS[1], torch.float16),
    )
    assert [read(here / f"p-fp16/{part}/config.json")["dtype"] for part in ("unet", "vae")] == [
        "float16",
        "float32",
    ]


def test_a_hub_cache_snapshot(folder, here):
    (here / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(here / f"blobs/{number}")
        path.symlink_to(f"../blobs/{number}")
    blobs = contents(here / "blobs")
    fpconv.cast_file(folder, folder, "bf16", force=True)
    assert (
        not any(path.is_symlink() for path in folder.iterdir())
        and contents(here / "blobs") == blobs
    )
    assert_equal(tensors_in(folder), as_dtype(ALL, torch.bfloat16))


def test_a_folder_into_one_file(run, folder):
    assert "config.json" in run("cast", "m", "--to", "bf16", "-o", "all.safetensors").err
    assert_equal(load_file("all.safetensors"), as_dtype(ALL, torch.bfloat16))
    saved(folder / "model.fp16.safetensors", ALL)
    run("cast", "m", "--to", "bf16", "-o", "two.safetensors").refused("several sets")
    assert "whatever their names say: model.fp16" in run("cast", "m", "--to", "bf16").err


def test_transformers_loads_the_result(here):
    from transformers import AutoModelForCausalLM, GPT2Config

    model = AutoModelForCausalLM.from_config(
        GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99)
    )
    model.save_pretrained("m", max_shard_size="20KB")
    fpconv.cast_file("m")
    loaded = AutoModelForCausalLM.from_pretrained("m-bf16", dtype="auto")
    assert_equal(loaded.state_dict(), as_dtype(model.state_dict(), torch.bfloat16))


def _index_naming(shard):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))


LAST = "model-00002-of-00002.safetensors"
DAMAGE = {
    "missing shard": (lambda folder: (folder / LAST).unlink(), (LAST, "missing")),
    "and no index": (
        lambda folder: [(folder / n).unlink() for n in (LAST, INDEX)],
        ("1 of its 2",),
    ),
    "cut shard": (lambda folder: (folder / LAST).write_bytes(b"x" * 99), (LAST,)),
    "repeats": (lambda folder: saved(folder / LAST, SHARDS[0]), ("several shards",)),
    "config": (lambda folder: (folder / "config.json").write_text("{"), ("config.json", "JSON")),
    "deep config": (
        lambda folder: (folder / "config.json").write_text('{"a":' * 200 + "1" + "}" * 200),
        ("100 levels",),
    ),
    "index": (lambda folder: (folder / INDEX).write_text("[]"), (INDEX,)),
    "upward": (_index_naming("../x.safetensors"), ("outside",)),
    "absolute": (_index_naming("/x.safetensors"), ("outside",)),
    "no name": (_index_naming(7), ("no file name",)),
    "loop": (lambda folder: (folder / "again").symlink_to("."), ("links to a folder above",)),
    "no weights": (lambda folder: [shutil.rmtree(folder), folder.mkdir()], ("holds no",)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_bad_folders(run, folder, here, kind):
    damage, words = DAMAGE[kind]
    damage(folder)
    run("cast", "m", "--to", "bf16").refused(*words)
    assert [path.name for path in here.iterdir()] == ["m"]


def test_force_replaces_only_an_earlier_output(run, folder, here):
    run("cast", "m", "--to", "bf16", "-o", "out")
    (here / "notes").mkdir()
    (here / "notes/thesis.txt").write_text("years of work")
    saved(here / "models/other/model.safetensors", ALL)
    before = contents(here)
    run("cast", "m", "--to", "fp16", "-o", "models", "--force").refused(
        "other", "not an earlier output"
    )
    run("stats", "m", "--html", f"m/{LAST}", "--force").refused("report.html", code=2)
    run("cast", "m", "--to", "fp16", "-o", "out").refused("--force")
    run("cast", "m", "--to", "fp16", "-o", "out", "--force", "--fail-on", "inexact").refused(code=3)
    for place, words in (
        ("notes", "no weights"),
        (".", "holds the source"),
        ("m/sub", "inside the source"),
    ):
        run("cast", "m", "--to", "fp16", "-o", place, "--force").refused(words)
    assert contents(here) == before
    run("cast", "m", "--to", "fp16", "-o", "out", "--force")
    assert_equal(tensors_in(here / "out"), as_dtype(ALL, torch.float16))


def test_files_that_only_have_the_extensions_of_weights_are_copied(run, here):
    saved(here / "m/pytorch_model.bin", ALL)
    saved(here / "m/args.pt", {"lr": 0.1})
    (here / "m/vocab.bin").write_bytes(pickle.dumps({"a": 1}))
    (here / "m/ggml-model.bin").write_bytes(b"lmgg" + bytes(99))
    others = {name: data for name, data in contents(here / "m").items() if "pytorch" not in name}
    for container in ("torch", "safetensors"):
        fpconv.cast_file("m", container, container=container)
        assert others.items() < contents(here / container).items()
        assert fpconv.diff("m", container, tolerance=0.01).is_rounding
    assert_equal(tensors_in(here / "safetensors"), as_dtype(ALL, torch.bfloat16))
    run("stats", "m", "--fail-on", "nan").refused("ggml-model.bin, vocab.bin were not read", code=3)
    (here / "m/vocab.bin").write_text("version https://git-lfs.github.com/spec/v1")
    run("cast", "m", "--to", "bf16").refused("git lfs pull")
