"""A cast replaces only what it was asked to, and reads only what it planned."""

import errno
import itertools
import os
import shutil
import signal
import threading

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import as_dtype, assert_equal, contents, saved, sharded, tensors_in, weights
from tests.onnx.graphs import softmax_layer

SHARDS = [{f"w{n}": weights(70, 70, seed=n)} for n in range(3)]
ALL = {name: tensor for shard in SHARDS for name, tensor in shard.items()}
LAST = "model-00003-of-00003.safetensors"


@pytest.fixture
def folder(here):
    return sharded(here / "m", SHARDS)


def external(path, location):
    onnx.save(
        softmax_layer(), path, save_as_external_data=True, location=location, size_threshold=0
    )


def test_force_replaces_the_model_and_nothing_else(run, folder, here):
    out = sharded(here / "out", [{"old": weights(2)}, {"older": weights(2)}])
    saved(out / "model.safetensors", {"oldest": weights(2)})
    mine = {"thesis.docx": b"years of work", "notes/a.txt": b"a", "model.fp16.safetensors": b"v"}
    for name, content in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    run("cast", "m", "--to", "bf16")
    assert run("cast", "m", "--to", "bf16", "-o", "out", "--force").code == 0
    assert contents(out) == contents(here / "m-bf16") | mine | {"notes": False}


def test_old_weights_that_would_shadow_the_new_are_named(run, here):
    saved(here / "m/pytorch_model.bin", ALL)
    saved(here / "out/model.safetensors", ALL)
    run("cast", "m", "--to", "bf16", "-o", "out", "--force").refused("model.safetensors", "loaders")


def test_a_cast_in_place_leaves_what_is_not_the_model(run, folder):
    for name in ("tools/.git/HEAD", ".git/HEAD", ".cache/x", "tools/run.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    before = contents(folder)
    assert run("cast", "m", "--to", "bf16", "-o", "m", "--force").code == 0
    after = contents(folder)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if name[0] in ".t")
    assert_equal(tensors_in(folder), as_dtype(ALL, torch.bfloat16))


def test_a_linked_subfolder_is_replaced_and_not_written_through(here):
    saved(here / "shared/model.safetensors", ALL)
    saved(here / "p/unet/model.safetensors", ALL)
    (here / "p/vae").symlink_to("../shared")
    before = contents(here / "shared")
    fpconv.cast_file("p", "p", "bf16", force=True)
    assert contents(here / "shared") == before
    assert_equal(tensors_in(here / "p/vae"), as_dtype(ALL, torch.bfloat16))


def test_no_output_lands_on_a_file_that_the_source_reads(run, folder, here):
    external("old.onnx", "net.onnx.data")
    external("odd.onnx", "weights.npz")
    (folder / "card.html").write_text("<p>")
    before = contents(here)
    for source, flags in (
        ("old.onnx", "-o net.onnx"),
        ("odd.onnx", "-o weights.npz"),
        ("m", f"-o m/{LAST}"),
        ("m", "--html m/card.html"),
    ):
        run("cast", source, "--to", "fp16", *flags.split(), "--force").refused("reads this file")
    assert contents(here) == before
    assert run("cast", "old.onnx", "--to", "fp16", "-o", "old.onnx", "--force").code == 0
    assert onnx.load("old.onnx").graph.initializer[0].data_type == onnx.TensorProto.FLOAT16


def _renamed_over(path):
    saved(path.parent.parent / path.name, {"w2": weights(70, 70, seed=9)}, {"a": "b"}).replace(path)


def _rewritten_with_its_old_time(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [_renamed_over, _rewritten_with_its_old_time, lambda p: os.truncate(p, 999)]
)
@pytest.mark.parametrize("command", ["cast_file", "stats", "diff"])
def test_a_source_that_changes_while_it_is_read(folder, here, command, change):
    first_call = iter([True])

    def progress(done, total):
        if done and next(first_call, False):
            threading.Event().wait(0.02)  # file times tick slowly
            change(folder / LAST)

    with pytest.raises(fpconv.InputError, match=LAST):
        getattr(fpconv, command)(*["m"] * (1 + (command == "diff")), progress=progress)
    assert [path.name for path in here.iterdir()] == ["m"]


@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_of_two_casts_to_one_place_one_wins(folder, here, output):
    errors = []

    def rival():
        try:
            fpconv.cast_file("m", output, "fp16", force=True)
        except fpconv.OutputError as error:
            errors.append(str(error))

    def progress(done, total):
        thread = threading.Thread(target=rival)
        thread.start()
        thread.join()

    fpconv.cast_file("m", output, "bf16", progress=progress)
    assert errors and all("another cast is writing it" in error for error in errors)
    written = tensors_in(here / output) if output == "out" else load_file(output)
    assert_equal(written, as_dtype(ALL, torch.bfloat16))
    assert not list(here.glob(".*"))


def test_modes_are_kept_and_long_names_work(spawn, folder, here):
    (folder / "run.sh").touch(0o755)
    (folder / LAST).chmod(0o600)
    fpconv.cast_file("m", "out")
    fpconv.cast_file("m", "m", force=True)
    private = saved(here / f"{'é' * 120}.safetensors", ALL)
    private.chmod(0o600)
    fpconv.cast_file(private, private, force=True)
    paths = (here / "out/run.sh", folder / "run.sh", folder / LAST, private)
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o755, 0o755, 0o600, 0o600]
    assert len(os.fsencode(private.name)) == 252


def test_names_that_a_zip_would_merge(run, here):
    saved(here / "m.safetensors", {"a\0x": weights(1), "a\0y": weights(1)})
    run("cast", "m.safetensors", "--to", "fp16", "-o", "m.npz").refused("cannot hold the name")


STEPS = ("mkdir", "rename", "replace", "fsync", "pwrite", "unlink", "rmdir", "chmod")
CASTS = {
    "file": ("m.safetensors", "old.safetensors"),
    "new folder": ("m", "new"),
    "folder in place": ("m", "m"),
    "graph and data": ("net.onnx", "net.onnx"),
}


def _with_fault(patch, step, fault):
    """The system call of this number, among those that change the disk, runs `fault` first."""
    calls = itertools.count()

    def faulty(call):
        def wrapped(*args, **named):
            if next(calls) == step:
                fault()
            return call(*args, **named)

        return wrapped

    for name in STEPS:
        patch.setattr(os, name, faulty(getattr(os, name)))
    return calls


def _visible(root):
    return {name: content for name, content in contents(root).items() if ".fpconv-" not in name}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("killed", [False, True], ids=["failed", "killed"])
@pytest.mark.parametrize("kind", CASTS)
def test_a_fault_at_each_step_leaves_the_old_or_the_new(here, monkeypatch, kind, killed):
    start, work = here / "start", here / "work"
    sharded(start / "m", SHARDS[:2])
    saved(start / "m.safetensors", ALL)
    (start / "old.safetensors").write_text("old")
    external(start / "net.onnx", "net.onnx.data")
    source, output = (work / name for name in CASTS[kind])

    def cast():
        how = {"verify": False} if "graph" in kind else {}
        return fpconv.cast_file(source, output, "fp16", force=True, backend="numpy", **how)

    def reset():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(start, work)

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    reset()
    with monkeypatch.context() as patch:
        calls = _with_fault(patch, -1, fail)
        cast()
    old, new, seen = contents(start), contents(work), set()
    for step in range(next(calls)):
        reset()
        if killed:
            if not (child := os.fork()):
                _with_fault(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
                try:
                    cast()
                finally:
                    os._exit(0)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
        else:
            with monkeypatch.context() as patch:
                _with_fault(patch, step, fail)
                try:
                    cast()
                    assert _visible(work) == new
                except fpconv.OutputError as error:
                    assert "Input/output error" in str(error)
                    assert _visible(work) == old
        state = _visible(work)
        if state not in (old, new):  # killed between two moves: parts are missing, but none mixed
            assert killed and (state.items() <= old.items() or state.items() <= new.items())
            with pytest.raises(fpconv.InputError, match=r"old files are in .*fpconv-partial"):
                fpconv.stats(source)
            assert "put back" in cast().warnings[0]
        elif state == old:
            cast()
        assert _visible(work) == new and (state == new or contents(work) == new)
        seen.add("old" if state == old else "new" if state == new else "between")
    assert {"old", "new"} <= seen and ("between" in seen) == (killed and source == output)


def test_the_files_of_a_killed_cast_are_not_put_back_over_newer_ones(run, folder, monkeypatch):
    if not (child := os.fork()):
        rename = os.rename
        monkeypatch.setattr(os, "rename", lambda *paths: (rename(*paths), os._exit(0)))
        fpconv.cast_file("m", "m", force=True)
    os.waitpid(child, 0)
    (moved,) = (path for path in folder.glob(".*/old/m/*"))
    (folder / moved.name).write_text("mended by hand")
    before = contents(folder)
    run("cast", "m", "--to", "bf16", "-o", "m", "--force").refused("cannot be put back", "/old")
    assert contents(folder) == before


def test_an_onnx_cast_checks_for_space_first(run, here, monkeypatch):
    onnx.save(softmax_layer(), "net.onnx")
    usage = shutil.disk_usage(here)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    run("cast", "net.onnx", "--to", "fp16").refused("make space")


def test_several_sources_are_written_all_or_none(run, here):
    np.save("a.npy", np.ones(3, "f4"))
    np.save("b.npy", np.full(3, 1e9, "f4"))
    before = contents(here)
    for flags in ((), ("-o", "out/")):
        outcome = run(
            "cast", "a.npy", "b.npy", "--to", "fp16", "--fail-on", "overflow", "-q", *flags
        )
        outcome.refused("b.npy", code=3)
    assert contents(here) == before


def test_a_cast_in_place_loses_nothing_to_a_new_container(run, here):
    (here / "data").mkdir()
    np.savez("data/a.npz", x=np.ones(2), ids=np.array([{}], object))
    saved(here / "run/last.ckpt", {"state_dict": ALL, "epoch": 3})
    before = contents(here)
    for name, lost in (("data", "a.npz/ids"), ("run", "last.ckpt")):
        flags = ("--to", "fp16", "--container", "safetensors", "-o", name, "--force")
        run("cast", name, *flags).refused("would lose", lost)
    assert contents(here) == before


def test_drop_deletes_no_file(run, folder):
    saved(folder / "checkpoint-5/optimizer.pt", ALL)
    outcome = run("cast", "m", "--to", "bf16", "-o", "m", "--force", "--drop", "checkpoint-*")
    assert "still holds checkpoint-5/optimizer.pt" in outcome.err
    assert_equal(torch.load("m/checkpoint-5/optimizer.pt"), ALL)


def test_a_cast_in_place_leaves_the_graphs_that_it_does_not_convert(run, folder):
    external(folder / "net.onnx", "net.onnx.data")
    (folder / "broken.onnx").write_bytes(b"\xff" * 9)
    before = {name: content for name, content in contents(folder).items() if ".onnx" in name}
    outcome = run("cast", "m", "--to", "e4m3", "-o", "m", "--force")
    assert outcome.code == 0 and "not converted" in outcome.err
    assert len(before) == 3 and before.items() < contents(folder).items()


def test_a_file_cast_in_place_does_not_lose_its_tree(run, here):
    scaled = {"a.weight": weights(4, 4).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(1)}
    saved(here / "last.ckpt", {"state_dict": scaled, "optimizer": ALL})
    before = contents(here)
    outcome = run("cast", "last.ckpt", "--to", "bf16", "-o", "last.ckpt", "--force")
    outcome.refused("would lose", "optimizer")
    assert contents(here) == before


def test_a_cast_in_place_of_one_index_leaves_the_weights_that_it_does_not_list(folder):
    saved(folder / "model.safetensors", {"other": weights(2)})
    fpconv.cast_file(folder / "model.safetensors.index.json", folder, force=True)
    assert_equal(tensors_in(folder), as_dtype(ALL, torch.bfloat16) | {"other": weights(2)})


def test_a_cast_in_place_of_a_link_to_a_folder_replaces_the_link(run, folder, here):
    (here / "latest").symlink_to("m")
    before = contents(folder)
    assert run("cast", "latest", "--to", "bf16", "-o", "latest", "--force").code == 0
    assert contents(folder) == before
    assert_equal(tensors_in(here / "latest"), as_dtype(ALL, torch.bfloat16))
