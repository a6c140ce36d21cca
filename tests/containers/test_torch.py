import argparse
import collections
import enum
import pathlib
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import (
    SPARSE_LAYOUTS,
    as_dtype,
    assert_equal,
    contents,
    saved,
    sparse,
    weights,
)

both_kinds = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def training_checkpoint():
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(weights(2, 4)).sum().backward()
    optimizer.step()
    return {
        "epoch": 1,
        "state_dict": model.state_dict(keep_vars=True),
        "optimizer": optimizer.state_dict(),
    }


@both_kinds
def test_a_nested_checkpoint_keeps_its_tree(run, here, zipped):
    source = training_checkpoint()
    torch.save(source, "c.ckpt", _use_new_zipfile_serialization=zipped)
    assert run("cast", "c.ckpt", "--to", "bf16", "--keep", "bias").err == ""
    result = torch.load("c.bf16.ckpt")
    state = result["state_dict"]
    assert (
        result["epoch"] == 1
        and result["optimizer"]["param_groups"] == source["optimizer"]["param_groups"]
    )
    assert (
        type(state) is collections.OrderedDict and state._metadata == source["state_dict"]._metadata
    )
    assert type(state["weight"]) is torch.nn.Parameter and state["weight"].requires_grad
    assert_equal(
        state, source["state_dict"] | {"weight": source["state_dict"]["weight"].bfloat16()}
    )
    assert_equal(result["optimizer"]["state"], source["optimizer"]["state"])


def test_flat_output_has_the_weights_and_lists_the_rest(run, here):
    source = torch.load(saved(here / "c.pt", training_checkpoint()))
    outcome = run("cast", "c.pt", "--to", "fp16", "-o", "w.safetensors")
    assert all(word in outcome.err for word in ("epoch", "optimizer", "--key"))
    assert_equal(load_file("w.safetensors"), as_dtype(source["state_dict"], torch.float16))
    assert safe_open("w.safetensors", "pt").metadata() == {"format": "pt"}
    run("cast", "c.pt", "--to", "fp32", "-o", "o.npz", "--key", "optimizer.state.1")
    assert sorted(np.load("o.npz")) == ["exp_avg", "exp_avg_sq", "step"]
    run("cast", "c.pt", "--to", "fp16", "--key", "ema").refused("ema", "state_dict", code=2)
    with pytest.warns(UserWarning, match="epoch"):
        assert list(fpconv.load("c.pt")) == ["weight", "bias"]


@both_kinds
def test_shared_and_strided_tensors(run, here, zipped):
    base = weights(300, 400)
    base[0, 0] = 1e9
    source = {
        "a": base[1:],
        "tied": base[1:],
        "view": base[5:, ::2].T,
        "wide": base[3].expand(2, 400),
    }
    source["image"] = weights(2, 3, 4, 5).to(memory_format=torch.channels_last)
    torch.save(source, "m.pt", _use_new_zipfile_serialization=zipped)
    report = fpconv.cast_file("m.pt", to="fp16")
    result = torch.load("m.fp16.pt")
    assert_equal(result, as_dtype(source, torch.float16))
    assert (
        len({result[name].untyped_storage().data_ptr() for name in ("a", "tied", "view", "wide")})
        == 1
    )
    assert all(result[name].stride() == source[name].stride() for name in source)
    assert report.bytes_out < 0.51 * report.bytes_in and report.totals.overflow == 0

    flat = run("cast", "m.pt", "--to", "fp16", "-o", "m.npz", "--rounding", "stochastic")
    assert "tied = a" in flat.err
    assert np.array_equal(*map(np.load("m.npz").get, ("a", "tied")))


def test_one_tensor_under_two_names_cannot_have_two_formats(run, here):
    saved(here / "m.pt", dict.fromkeys(("embed", "head"), weights(3)))
    run("cast", "m.pt", "--to", "fp16", "--keep", "head").refused("embed, head", code=2)


@pytest.mark.parametrize("layout", SPARSE_LAYOUTS)
def test_sparse_tensors(run, here, layout):
    source = sparse(layout)
    saved(here / "m.pt", {"graph": source})
    report = fpconv.cast_file("m.pt", to="bf16")
    assert_equal(torch.load("m.bf16.pt")["graph"], source.to(torch.bfloat16))
    assert 0 < report.totals.elements < source.numel()
    assert fpconv.diff("m.pt", "m.bf16.pt").is_rounding
    run("cast", "m.pt", "--to", "bf16", "-o", "m.safetensors").refused("graph is sparse")


@pytest.fixture
def foreign(monkeypatch):
    """A package that the checkpoint's author had installed."""
    module = types.ModuleType("lightning_like")
    for name, bases in (("Config", (dict,)), ("History", (list,)), ("Callback", ())):
        setattr(module, name, type(name, bases, {"__module__": module.__name__}))
    module.Stage = enum.Enum("Stage", "FIT", module=module.__name__)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@both_kinds
def test_foreign_objects_survive_without_their_packages(run, here, foreign, zipped):
    callback, config = foreign.Callback(), foreign.Config(lr=0.1, depth=3)
    callback.best, callback.itself, config.frozen = weights(2), callback, True
    extras = {
        "args": argparse.Namespace(lr=0.1, path=pathlib.PurePosixPath("/data")),
        "config": config,
        "history": foreign.History([1, 2]),
        "recent": collections.deque([1], maxlen=5),
        "counts": collections.defaultdict(list, a=[1]),
        "by_kind": {foreign.Callback: foreign.Stage.FIT, foreign.Stage.FIT: np.float64(0.5)},
        "plain": ({1, 2}, b"\xff", 10**30, range(3), torch.float32),
    }
    source = {
        "state_dict": {"w": weights(3)},
        "callback": callback,
        "array": np.arange(3),
        **extras,
    }
    torch.save(source, "c.ckpt", _use_new_zipfile_serialization=zipped)
    del sys.modules[foreign.__name__]
    outcome = run("cast", "c.ckpt", "--to", "bf16")
    assert outcome.code == 0 and "argparse.Namespace" in outcome.err
    sys.modules[foreign.__name__] = foreign

    result = torch.load("c.bf16.ckpt", weights_only=False)
    for name, wanted in extras.items():
        assert result[name] == wanted and type(result[name]) is type(wanted)
    assert result["config"].frozen and result["callback"].itself is result["callback"]
    assert result["array"].tolist() == [0, 1, 2]
    assert_equal(result["callback"].best, weights(2).bfloat16())


class Trap:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_no_code_runs(run, here):
    import os

    saved(here / "a.pt", {"w": weights(2), "trap": Trap(exec, ("open('ran', 'w')",))})
    with torch.serialization.safe_globals([exec]):
        assert "trap" in run("cast", "a.pt", "--to", "bf16", "-o", "a.safetensors").err
        assert exec in torch.serialization.get_safe_globals()
    saved(here / "b.pt", {"trap": Trap(os.mkdir, ("ran",))})
    assert "mkdir" in run("cast", "b.pt", "--to", "bf16").err
    assert not (here / "ran").exists()


def test_a_whole_module(run, here):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    saved(here / "m.pt", module)
    run("cast", "m.pt", "--to", "bf16", "--all", "-o", "m.safetensors")
    run("cast", "m.pt", "--to", "bf16", "--all")
    wanted = as_dtype(module.state_dict(), torch.bfloat16)
    assert_equal(load_file("m.safetensors"), wanted)
    assert_equal(torch.load("m.bf16.pt", weights_only=False).state_dict(), wanted)


def test_a_file_saved_on_a_gpu_rezipped_or_misnamed(here, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        saved(here / "gpu.pt", {"w": weights(999)})
    with (
        zipfile.ZipFile("gpu.pt") as old,
        zipfile.ZipFile("z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    (here / "x.safetensors").write_bytes((here / "gpu.pt").read_bytes())
    for name in ("gpu.pt", "z.pt", "x.safetensors"):
        assert (fpconv.load(name)["w"] == weights(999).numpy()).all()


def test_bare_tensors_and_other_types(run, here):
    saved(here / "bare.pt", weights(3))
    fpconv.cast_file("bare.pt", to="e5m2")
    assert_equal(torch.load("bare.e5m2.pt"), weights(3).to(torch.float8_e5m2))
    source = {
        "w": weights(2),
        "e": torch.zeros(0),
        "i": torch.arange(3),
        "c": torch.ones(2, dtype=torch.cdouble),
    }
    saved(here / "m.pt", source | {"meta": torch.zeros(2, device="meta")})
    fpconv.cast_file("m.pt", to="fp16")
    result = torch.load("m.fp16.pt")
    assert result.pop("meta").is_meta
    assert_equal(result, as_dtype(source, torch.float16))
    saved(here / "m.safetensors", source | {"c": torch.tensor(True)}, {"note": "x"})
    assert "note" in run("cast", "m.safetensors", "--to", "bf16", "-o", "s.pth").err
    assert_equal(torch.load("s.pth"), as_dtype(load_file("m.safetensors"), torch.bfloat16))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_refusals(run, here):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), weights(2)), "script.pt")
    torch.save({"w": weights(999)}, "cut.pt", _use_new_zipfile_serialization=False)
    (here / "cut.pt").write_bytes((here / "cut.pt").read_bytes()[:-99])
    deep = [weights(1)]
    for _ in range(120):
        deep = [deep]
    saved(here / "deep.pt", deep)
    before = contents(here)
    for name, words in (
        ("script", "TorchScript"),
        ("cut", "download or save it again"),
        ("deep", "100 levels"),
    ):
        run("cast", f"{name}.pt", "--to", "bf16").refused(f"{name}.pt", words)
    assert contents(here) == before


def test_torch_is_not_imported(here):
    saved(here / "m.pt", training_checkpoint())
    script = """
import sys, fpconv
fpconv.cast_file("m.pt", to="bf16")
fpconv.cast_file("m.pt", "w.safetensors", to="fp16")
fpconv.cast_file("w.safetensors", "w.pt", to="e4m3")
fpconv.stats("m.pt"), fpconv.diff("m.pt", "m.bf16.pt")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_nothing_outside_the_weights_goes_unnoticed(run, here):
    saved(here / "text.pt", {"model": {"w": "text"}})
    run("cast", "text.pt", "--to", "fp16", "-o", "a.safetensors").refused("no torch tensors")
    tree = {
        "net": {"w": weights(2)},
        "head": weights(2),
        "global_step": torch.tensor(12345.0),
        "_note": "x",
    }
    saved(here / "a.pt", tree)
    run("cast", "a.pt", "--to", "fp16", "--key", "_note").refused("_note holds no torch tensors")
    assert "_note" in run("cast", "a.pt", "--to", "bf16", "--key", ".", "-o", "all.safetensors").err
    flat = load_file("all.safetensors")
    assert flat.keys() == {"net.w", "head", "global_step"} and flat["global_step"].item() == 12345
    saved(here / "b.pt", tree | {"head": torch.full((2,), torch.nan)})
    assert fpconv.diff("a.pt", "b.pt").totals.new_nan == 2
