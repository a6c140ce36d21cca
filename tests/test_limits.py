"""Odd inputs and tight limits: it works, or says why not in one line, at a cost in proportion."""

import json
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import fpconv
from tests.checkpoints import saved, sharded, weights

# A child's own ru_maxrss starts from its parent's.
PEAK_MEMORY = """
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from fpconv.cli import main
main()
"""
FEW_HANDLES = """
import resource, fpconv
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
fpconv.cast_file("m", "out")
fpconv.cast_file("m", "one.safetensors")
fpconv.cast_file("m", "joined", max_shard_size="1GB")
assert fpconv.diff("one.safetensors", "out", tolerance=0).is_rounding
assert len(fpconv.load("m")) == len(fpconv.stats("m").tensors) == 60
fpconv.cast_file("f.npz", to="fp16")
assert fpconv.diff("f.npz", "f.fp16.npz").is_rounding
fpconv.cast_file([f"data/{n}.npz" for n in range(60)], "small/", "fp16")
fpconv.cast_file("data", "all.npz", "fp16")
"""


def sparse_safetensors(path, megabytes):
    """Zeros that take no room on the disk."""
    size = 10_000_000
    header = {
        f"w{n}": {"dtype": "F32", "shape": [size // 4], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(megabytes // 10)
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + megabytes * 10**6)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "command",
    ["cast m --to bf16 --force", "cast m --to fp16 -o m.npz --force", "stats m", "diff m m"],
)
def test_memory_stays_flat_when_the_input_grows_tenfold(here, command):
    def peak(megabytes):
        sparse_safetensors(here / "m", megabytes)
        words = [sys.executable, "-c", PEAK_MEMORY, *command.split(), "-q", "--backend", "numpy"]
        return int(subprocess.run(words, capture_output=True, check=True).stdout) / 1000

    assert peak(200) < peak(20) + 10


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_small_file_of_a_data_set_takes_little_memory(here):
    def peak(count):
        (here / "d").mkdir(exist_ok=True)
        for number in range(count):
            (here / f"d/{number}.npy").write_bytes(content)
        command = ["cast", "d", "--to", "fp16", "--dry-run", "-q", "--backend", "numpy"]
        words = [sys.executable, "-c", PEAK_MEMORY, *command]
        return int(subprocess.run(words, capture_output=True, check=True).stdout) * 1000

    np.save("x.npy", weights(16).numpy())
    content = (here / "x.npy").read_bytes()
    few = peak(2000)
    assert peak(8000) < few + 6000 * 1500


def test_a_file_larger_than_the_address_space(spawn, here):
    sparse_safetensors(here / "m.safetensors", 3000)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2**30,) * 2)

    flags = ("--select", "w7", "--backend", "numpy", "--json")
    assert (
        spawn("stats", "m.safetensors", *flags, preexec_fn=limit).json["totals"]["zeros"]
        == 2_500_000
    )


def test_more_files_than_handles(here):
    sharded(here / "m", [{f"w{n}": weights(3, seed=n)} for n in range(60)])
    x = np.asfortranarray(weights(3, 4).numpy())
    np.savez("f.npz", **{f"a{n}": x + n for n in range(60)})
    (here / "data").mkdir()
    for n in range(60):
        np.savez(f"data/{n}.npz", x=x)
    done = subprocess.run([sys.executable, "-c", FEW_HANDLES], capture_output=True, text=True)
    assert done.stderr == ""
    assert np.array_equal(np.load("f.fp16.npz")["a59"], (x + 59).astype("f2"))


def test_a_closed_standard_output(spawn, here):
    saved(here / "m.safetensors", {"w": weights(3)})
    outcome = spawn("cast", "m.safetensors", "--to", "bf16", preexec_fn=lambda: os.close(1))
    assert (outcome.code, outcome.err) == (0, "") and (here / "m.bf16.safetensors").exists()


@pytest.mark.parametrize(
    ("tensors", "refused"),
    [({"": np.float32([1e3])}, ""), ({"n" * 70_000: np.float32([1e3])}, "npz"), (None, "npz npy")],
    ids=["empty name", "long name", "100 dimensions"],
)
def test_odd_names_and_shapes(run, here, tensors, refused):
    if tensors:
        save_file(tensors, "m.safetensors")
    else:
        saved(here / "m.safetensors", {"w": torch.full((1,) * 100, float("nan"))})
    outcomes = [
        run("stats", "m.safetensors", "--html", "m.html"),
        run("diff", *["m.safetensors"] * 2),
    ]
    outcomes += [
        run("cast", "m.safetensors", "--to", "fp16", "-o", f"o.{kind}")
        for kind in ("safetensors", "pt", "npz", "npy")
    ]
    assert [outcome.code for outcome in outcomes[:4]] == [0] * 4
    for outcome, name in zip(outcomes[4:], ("o.npz", "o.npy"), strict=True):
        if name[2:] in refused:
            outcome.refused("m.safetensors", "write a .safetensors file")
        else:
            assert [a.tolist() for a in fpconv.load(name).values()] == [[1e3]]
    if not tensors:
        with pytest.raises(fpconv.InputError, match="NumPy cannot hold"):
            fpconv.load("m.safetensors")


def test_links_that_fork_and_join(run, here):
    saved(here / "m/model.safetensors", {"w": weights(1)})
    for level in range(30):
        (here / str(level)).mkdir()
        for name in "ab":
            (here / (str(level - 1) if level else "m") / name).symlink_to(here / str(level))
    run("cast", "m", "--to", "bf16").refused("over 16 ways")


@pytest.mark.parametrize(("levels", "code"), [(100, 0), (101, 1)])
def test_the_limit_of_nesting_in_a_config(run, here, levels, code):
    saved(here / "m/model.safetensors", {"w": weights(1)})
    (here / "m/config.json").write_text('{"a":' * levels + "1" + "}" * levels)
    assert run("cast", "m", "--to", "bf16").code == code


def test_replacing_the_outputs_of_many_sources_costs_in_proportion(here, monkeypatch):
    sources = [f"{n}.npy" for n in range(100)]
    for source in sources:
        np.save(source, np.ones(1))
    fpconv.cast_file(sources, "out/", "fp16")
    resolved, realpath = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda p, **k: resolved.append(p) or realpath(p, **k))
    fpconv.cast_file(sources, "out/", "fp32", force=True)
    assert len(resolved) < 10 * len(sources) and np.load("out/99.npy").dtype == np.float32


def test_names_that_are_too_long_for_the_file_system(run, here):
    source = saved(here / f"{'n' * 240}.safetensors", {"w": weights(1)})
    for output in (None, "n" * 300):
        with pytest.raises(fpconv.OutputError, match="shorten its name"):
            fpconv.cast_file(source, output)
    with pytest.raises(fpconv.InputError, match="check the path"):
        fpconv.stats("n" * 300)


def test_a_name_that_is_not_valid_unicode(run, here):
    name = os.fsdecode(b"caf\xe9")  # as a data set's file may be called
    saved(here / "m.pt", {name: weights(1)})
    run("cast", "m.pt", "--to", "fp16", "-o", "m.npz").refused("cannot hold the name")
    run("cast", "m.pt", "--to", "fp16", "-o", "m.safetensors").refused("write a .pt file")
    assert list(torch.load(fpconv.cast_file("m.pt").output)) == [name]
