"""What is private stays out of an output, and no file is lost to a cast in place."""

import os

import pytest
import torch

import fpconv
from tests.checkpoints import contents, saved, weights

SECRET = "hf_notARealToken"


@pytest.fixture
def model(here):
    saved(here / "m/model.safetensors", {"w": weights(4)})
    (here / "m/config.json").write_text("{}")
    return here / "m"


def written(path, text=SECRET):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def assert_withheld(run, here, name):
    outcome = run("cast", "m", "--to", "bf16")
    assert outcome.code == 0 and "left out" in outcome.err and name in outcome.err
    assert not any(SECRET.encode() in data for data in contents(here / "m-bf16").values() if data)


@pytest.mark.parametrize(
    "name",
    [
        *(".env", ".env.local", "prod.env", ".netrc", ".ssh/id_rsa", "sub/.aws/credentials"),
        *("id_ed25519", "tls.pem", "hf_token.txt", "secrets.yaml", "gcp-credentials.json"),
    ],
)
def test_a_private_file_is_left_out_and_listed(run, here, model, name):
    written(model / name)
    assert_withheld(run, here, name.removesuffix("/id_rsa").removesuffix("/credentials"))
    assert run("stats", "m", "--fail-on", "nan").code == 0


def test_a_models_own_files_are_not_taken_for_private(run, here, model):
    names = (".gitattributes", "tokens.txt", "tokenizer.json", "special_tokens_map.json", "keys.py")
    for name in names:
        written(model / name, "{}")
    assert run("cast", "m", "--to", "bf16").err == ""
    assert set(names) < set(contents(here / "m-bf16"))


@pytest.mark.parametrize("name", ["notes.txt", "extra.bin", "optimizer.pt", "sub/a.npy"])
def test_a_link_out_of_the_folder_is_left_out(run, here, model, name):
    linked(model / name, written(here / "private" / name, SECRET * 2))
    assert_withheld(run, here, name)


def test_so_is_what_a_linked_folder_or_a_link_to_a_private_file_leads_to(run, here, model):
    linked(model / "docs", written(here / "private/diary.txt").parent)
    linked(model / "settings.txt", written(model / ".env"))
    assert_withheld(run, here, "docs/diary.txt")


def test_a_distributed_checkpoint_withholds_the_same(run, here):
    import torch.distributed.checkpoint as dcp

    with pytest.warns(UserWarning):
        dcp.save({"w": weights(4)}, checkpoint_id="m", no_dist=True)
    written(here / "m/.env")
    linked(here / "m/notes.txt", written(here / "notes.txt"))
    assert_withheld(run, here, ".env")


@pytest.mark.parametrize("store", ["cache/models--org--m/blobs", "m/.git/annex/objects/x"])
def test_links_into_a_store_of_files_are_followed(run, here, model, store):
    linked(model / "README.md", written(here / store / "1a", "about"))
    (model / "model.safetensors").rename(here / store / "2b")
    linked(model / "model.safetensors", here / store / "2b")
    assert run("cast", "m", "--to", "bf16").err == ""
    assert (here / "m-bf16/README.md").read_text() == "about"


def test_a_model_may_borrow_weights_and_a_tokenizer(run, here, model):
    saved(here / "base/vae/model.safetensors", {"v": weights(2)})
    written(here / "base/vae/config.json", "{}")
    linked(model / "vae", here / "base/vae")
    linked(model / "tokenizer.json", written(here / "base/tokenizer.json", "{}"))
    assert "lead out of the folder: vae/model.safetensors" in run("cast", "m", "--to", "bf16").err
    borrowed = {"vae/model.safetensors", "vae/config.json", "tokenizer.json"}
    assert borrowed < set(contents(here / "m-bf16"))


@pytest.mark.parametrize("target", ["private/diary.txt", ".tool/tokenizer.json"])
def test_a_needed_name_that_links_to_something_else_is_refused(run, here, model, target):
    linked(model / "tokenizer.json", written(here / target))
    run("cast", "m", "--to", "bf16").refused("may be private", "--drop tokenizer.json")
    assert run("cast", "m", "--to", "bf16", "--drop", "tokenizer.json").code == 0


def test_a_cast_in_place_leaves_private_files_where_they_are(run, here, model):
    written(model / ".env")
    linked(model / "notes.txt", written(here / "notes.txt"))
    assert run("cast", "m", "--to", "bf16", "-o", "m", "--force").code == 0
    assert (model / ".env").read_text() == SECRET and (model / "notes.txt").is_symlink()


def test_a_trainers_token_stays_behind(run, here, model):
    token = "hf_" + "aB" * 17
    torch.save({"hub_token": token}, model / "training_args.bin")
    (model / "train.sh").write_text(f"python train.py --hub_token {token}")
    (model / "README.md").write_text(f"Log in with hf_{'x' * 34}.")
    linked(model / "wandb/debug.log", "run-1/debug.log")
    outcome = run("cast", "m", "--to", "bf16")
    assert "secrets: " in outcome.err and "training_args.bin" in outcome.err
    assert set(contents(here / "m-bf16")) == {"model.safetensors", "config.json", "README.md"}


def test_links_whose_targets_are_missing(run, here, model):
    linked(model / "logs/debug.log", "run-1/debug.log")
    assert "missing: logs/debug.log" in run("cast", "m", "--to", "bf16", "--dry-run").err
    linked(model / "logs/loop", model)
    assert run("cast", "m", "--to", "bf16", "--drop", "logs").err == ""
    assert set(contents(here / "m-bf16")) == {"model.safetensors", "config.json"}
    linked(model / "tokenizer.json", "gone")
    run("stats", "m", "--drop", "logs").refused("target is missing", "--drop tokenizer.json")
    assert run("stats", "m", "--drop", "logs", "--drop", "tokenizer.json").code == 0


@pytest.mark.parametrize("other", ["pytorch_model.bin", "pytorch_model-00001-of-00001.bin"])
@pytest.mark.parametrize("output", ["m", "m/../m/"])
def test_a_cast_in_place_does_not_replace_weights_that_it_left_out(run, model, other, output):
    saved(model / other, {"other": weights(2)})
    before = contents(model)
    outcome = run("cast", "m", "--to", "bf16", "-o", output, "--container", "torch", "--force")
    outcome.refused(other, "would be lost")
    assert contents(model) == before


SHARED = {
    "a slice": lambda flat: flat[:6],
    "a strided view": lambda flat: flat[:8].view(2, 4).T[::2],
    "a negated view": lambda flat: torch._neg_view(flat[:6]),
    "an expanded view": lambda flat: flat[:2].expand(3, 2),
}


@pytest.mark.parametrize("kept", SHARED)
@pytest.mark.parametrize("to", ["fp32", "fp16"])
@pytest.mark.parametrize("how", [{"drop": "secret"}, {"key": "model"}])
def test_what_is_left_out_does_not_stay_in_a_shared_storage(here, kept, to, how):
    flat = torch.cat([torch.arange(1.0, 9), torch.full((4,), 1234.0)])
    view = SHARED[kept](flat)
    torch.save({"model": {"w": view, "ids": torch.arange(3)}, "secret": flat[8:]}, "m.pt")
    result = torch.load(fpconv.cast_file("m.pt", to=to, **how).output)
    result = result.get("model", result)
    assert torch.equal(result["w"].float(), view) and result["ids"].tolist() == [0, 1, 2]
    assert 1234 not in torch.empty(0, dtype=result["w"].dtype).set_(result["w"].untyped_storage())


def test_a_dropped_tensor_that_a_bare_storage_still_holds_is_refused(run, here):
    flat = weights(8)
    with pytest.warns(UserWarning):
        torch.save({"w": weights(2), "all": flat.storage(), "secret": flat[4:]}, "m.pt")
    run("cast", "m.pt", "--to", "bf16", "--drop", "secret").refused("share memory", code=2)
    assert os.listdir(here) == ["m.pt"]  # noqa: PTH208
