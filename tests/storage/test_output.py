"""Nothing is lost and nothing is half-written, whatever goes wrong."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import assert_equal, contents, saved, sharded, weights

# The real command, signalled just after its third write.
SIGNALLED = """
import itertools, os, sys
from fpconv.cli import main
number, pwrite, writes = int(sys.argv.pop(1)), os.pwrite, itertools.count(1)
def signalling(*args):
    written = pwrite(*args)
    if next(writes) == 3:
        os.kill(os.getpid(), number)
    return written
os.pwrite = signalling
main()
"""


@pytest.fixture
def model(here):
    return saved(here / "m.safetensors", {"w": weights(3000, 3000)}).name


def test_an_existing_output_needs_force(run, model, here):
    (here / "m.bf16.safetensors").write_text("old")
    run("cast", model, "--to", "bf16").refused("m.bf16.safetensors", "--force")
    run("cast", model, "--to", "bf16", "-o", model).refused("--force")
    assert run("cast", model, "--to", "bf16", "-o", model, "--force").code == 0
    assert_equal(load_file(model)["w"], weights(3000, 3000).bfloat16())


def test_places_that_cannot_be_written(run, model, here):
    run("cast", "missing.safetensors", "--to", "bf16").refused(
        "missing.safetensors", "no such file"
    )
    run("cast", model, "--to", "bf16", "-o", "no/m.safetensors").refused("no folder")
    run("cast", model, "--to", "bf16", "-o", "no/deeper/").refused("no folder")
    os.mkfifo("pipe")
    run("cast", model, "--to", "bf16", "-o", "pipe", "--force").refused("not an ordinary file")


def test_a_symlink_is_replaced_and_the_umask_honoured(spawn, model, here):
    (here / "precious").write_text("data")
    (out := here / "out.safetensors").symlink_to("precious")
    assert spawn("cast", model, "--to", "bf16", "-o", out, "--force", umask=0o027).code == 0
    assert (here / "precious").read_text() == "data"
    assert not out.is_symlink() and out.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["old.safetensors", "old.npz", "old.pt"])
def test_a_disk_that_fills_up(spawn, model, here, name):
    (here / name).write_text("old")
    before = contents(here)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000,) * 2)

    spawn("cast", model, "--to", "bf16", "-o", name, "--force", preexec_fn=limit).refused(
        name, "make space"
    )
    assert contents(here) == before


def test_too_little_space_is_noticed_first(run, model, here, monkeypatch):
    sharded(here / "m", [{"w": torch.zeros(10**6)}])
    before, usage = contents(here), shutil.disk_usage(here)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    run("cast", model, "--to", "bf16").refused("needs 18 MB", "1 MB free")
    run("cast", "m", "--to", "bf16").refused("needs 2 MB")
    assert contents(here) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_mid_write(model, here, number):
    (here / "m.bf16.safetensors").write_text("old")
    before = contents(here)
    command = [
        sys.executable,
        "-c",
        SIGNALLED,
        str(int(number)),
        "cast",
        model,
        "--to",
        "bf16",
        "--force",
    ]
    default = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=default)
    assert (done.returncode, done.stderr.strip()) == (128 + number, "fpconv: interrupted")
    assert contents(here) == before
