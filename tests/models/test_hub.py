"""Which files are fetched. A folder stands in for the hub; test_real_models.py uses the hub."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from tests.checkpoints import contents, saved, sharded, weights

SHARDS = {
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
}


@pytest.fixture
def hub(here, monkeypatch):
    remote, cache, revisions = here / "remote", here / "cache", set()
    sharded(remote, [{"a": weights(3)}, {"b": weights(3)}])
    saved(remote / "vae/model.safetensors", {"v": weights(2)})
    (remote / "onnx").mkdir()
    for name in (
        "tokenizer.json",
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "onnx/model.onnx.data",
    ):
        (remote / name).write_text("never read")

    def files(folder):
        return {name for name, content in contents(folder).items() if content}

    def model_info(name, revision):
        if name != "org/model":
            raise OSError("404")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files(remote)])

    def snapshot_download(name, revision, allow_patterns):
        revisions.add(revision)
        for file in filter_repo_objects(files(remote), allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, cache / file)
        return cache

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return SimpleNamespace(fetched=lambda: files(cache), revisions=revisions)


def test_a_whole_model(run, hub, here):
    assert run("stats", "hf://org/model@refs/pr/3", "--json").json["totals"]["tensors"] == 3
    assert hub.fetched() == {*SHARDS, "config.json", "vae/model.safetensors"} and hub.revisions == {
        "refs/pr/3"
    }
    (here / "cache/stale.safetensors").write_text("from some other download")
    outcome = run("cast", "hf://org/model", "--to", "bf16")
    assert all(name in outcome.err for name in ("tf_model.h5", "pytorch_model.bin", "model.onnx"))
    assert set(contents(here / "model-bf16")) == {
        *SHARDS,
        "config.json",
        "tokenizer.json",
        "vae",
        "vae/model.safetensors",
    }


@pytest.mark.parametrize(
    ("inner", "fetched", "output"),
    [
        ("vae/model.safetensors", {"vae/model.safetensors"}, "model.bf16.safetensors"),
        ("vae", {"vae/model.safetensors"}, "vae-bf16"),
        ("model.safetensors.index.json", {*SHARDS, "config.json", "tokenizer.json"}, "model-bf16"),
    ],
)
def test_a_part_of_one(run, hub, inner, fetched, output):
    report = run("cast", f"hf://org/model@v1/{inner}", "--to", "bf16", "--json").json
    assert (hub.fetched(), report["output"], hub.revisions) == (fetched, output, {"v1"})


def test_refusals(run, hub):
    run("stats", "hf://").refused("hf://org/model", code=2)
    run("stats", "hf://org/other").refused("hf://org/other", "check the name")
    run("stats", "hf://org/model/vae/model.safetensor").refused(
        "did you mean vae/model.safetensors"
    )
