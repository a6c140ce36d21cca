import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fpconv
from tests.checkpoints import contents, saved, sharded, weights

HOW = {"rounding": "stochastic", "seed": 0, "backend": "numpy"}
FLAGS = ("--to", "bf16", "--rounding", "stochastic", "--seed", "0", "--backend", "numpy")
STOPPED_IN_THE_THIRD = """
import os, sys
from fpconv.cli import main
from fpconv.containers.safetensors import SafetensorsWriter as Output
number = int(sys.argv.pop(1))
Output.finish = lambda self: "00003-of" in self._path.name and os.kill(os.getpid(), number)
main()
"""


@pytest.fixture
def local(here):
    sharded(here / "m", [{f"w{n}": weights(300, 300, seed=n)} for n in range(5)])
    return fpconv.cast_file("m", "local", **HOW)


def interrupt(number):
    command = [sys.executable, "-c", STOPPED_IN_THE_THIRD, str(int(number)), "cast", "m", *FLAGS]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_resume_redoes_only_unfinished_shards(run, local, here, number):
    stopped = interrupt(number)
    assert ("--resume" in stopped.stderr) == (number == signal.SIGTERM)
    assert not (here / "m-bf16").exists()
    finished = {path.name: path.stat().st_mtime_ns for path in here.glob(".*/new/m-bf16/*")}
    assert len(finished) == 2

    report = run("cast", "m", *FLAGS, "--resume", "--json").json
    assert contents(here / "m-bf16") == contents(here / "local") and not list(here.glob(".*"))
    assert finished == {name: (here / "m-bf16" / name).stat().st_mtime_ns for name in finished}
    assert all(report[key] == local.to_dict()[key] for key in ("tensors", "totals"))


def test_resume_notices_changes(run, local, here):
    interrupt(signal.SIGTERM)
    run("cast", "m", *FLAGS, "--resume", "--seed", 1).refused("the options changed")
    saved(
        here / "m/model-00001-of-00005.safetensors",
        {"w0": weights(300, 300, seed=9)},
        {"format": "pt"},
    )
    run("cast", "m", *FLAGS, "--resume").refused("the source changed")
    assert run("cast", "m", *FLAGS).code == 0 and not list(here.glob(".*"))
    assert fpconv.diff("m", "m-bf16").totals.relative_error < 0.005


def test_an_executor(local, here):
    with ThreadPoolExecutor(3) as executor:
        report = fpconv.cast_file("m", "pooled", executor=executor, keep_on="overflow", **HOW)
    assert report.tensors == local.tensors and contents(here / "pooled") == contents(here / "local")


def test_a_cluster_that_loses_a_worker(run, local, here):
    from distributed import Client, LocalCluster

    def die_once_in_the_third_shard(note):
        from fpconv.containers.safetensors import SafetensorsWriter as Output

        def finish(self):
            if "00003-of" in self._path.name and not note.exists():
                note.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        Output.finish = finish

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        with Client(cluster) as client:
            client.run(die_once_in_the_third_shard, here / "killed")
        report = run("cast", "m", *FLAGS, "--scheduler", cluster.scheduler_address, "--json").json
    assert (here / "killed").exists() and not list(here.glob(".*"))
    assert contents(here / "m-bf16") == contents(here / "local")
    assert report == local.to_dict() | {"output": "m-bf16"}


def test_an_address_that_is_none(run, local, here):
    run("cast", "m", *FLAGS, "--scheduler", "nonsense://").refused("no Dask scheduler")
    assert not list(here.glob(".*"))
