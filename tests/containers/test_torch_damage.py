"""Damaged PyTorch files, and files past the limits."""

import argparse
import contextlib
import io
import itertools
import os
import pickle
import pickletools
import random
import time
import zipfile

import numpy as np
import pytest
import torch

import fpconv
from fpconv.containers.torch import pickles
from fpconv.containers.torch.limits import LimitError
from tests.checkpoints import assert_equal, contents, saved, sparse, weights

TENSOR = (
    b"ctorch._utils\n_rebuild_tensor\n((X\7\0\0\0storagectorch\nFloatStorage\n"
    b"X\1\0\0\0000X\3\0\0\0cpuK\1tQK\0%b\x85%b\x85tR"
)
ONE = TENSOR % (b"K\1", b"K\1")


def with_pickle(path, data, storages=(b"\0" * 4,), method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("m/data.pkl", data)
        for key, storage in enumerate(storages):
            archive.writestr(f"m/data/{key}", storage)


@pytest.mark.parametrize(
    "tensor",
    [
        weights(300, 1000),
        weights(300, 1000).T,
        weights(300, 1000)[:2],
        weights(300, 1000).int()[:2],
    ],
    ids=["plain", "transposed", "unseen part", "copied"],
)
def test_a_flipped_bit_in_tensor_data(run, here, tensor):
    saved(here / "good.pt", {"w": tensor})
    data = bytearray((here / "good.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (here / "m.pt").write_bytes(data)
    before = contents(here)
    for output in ("out.pt", "out.safetensors"):
        run("cast", "m.pt", "--to", "bf16", "-o", output).refused("m.pt", "checksum")
    run("diff", "good.pt", "m.pt").refused("m.pt", "checksum")
    with pytest.raises(fpconv.InputError, match="checksum"):
        fpconv.load("m.pt")
    if tensor.is_floating_point():
        run("stats", "m.pt").refused("m.pt", "checksum")
    assert contents(here) == before


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_file_that_is_truncated_while_it_is_read(here, zipped):
    torch.save([weights(9999), weights(9999, 9).T], "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(fpconv.InputError, match=r"m\.pt"):
        fpconv.cast_file("m.pt", to="bf16", threads=1, progress=lambda *_: os.truncate("m.pt", 99))
    assert list(contents(here)) == ["m.pt"]


def test_the_limit_on_nesting(run, here):
    tree = weights(1)
    for _ in range(100):
        tree = [tree]
    result = torch.load(fpconv.cast_file(saved(here / "m.pt", tree), to="fp16").output)
    assert str(result).startswith("[" * 100 + "tensor") and "float16" in str(result)
    run("stats", saved(here / "m.pt", [tree])).refused("100 levels")


DOUBLING = b"q\0h\0\x86"
PAST_A_LIMIT = {
    "bytes in one object": b"c__builtin__\nbytearray\n" + pickle.dumps(10**12, 2)[2:-1] + b"\x85R",
    "tensors of one name": b"}(" + ONE.join([b"K\1", b"q\0"]) + b"K\1h\0" * 200 + b"u",
    "1,000,000 tensors": ONE + DOUBLING * 60,
    "characters in the names": b"}X\0\0\1\0" + b"k" * 65536 + ONE + b"s" + DOUBLING * 15,
    "levels of nesting": b")" + b"\x85" * 20_000,
    "for each byte stored": TENSOR % (pickle.dumps(10**15, 2)[2:-1], b"K\0"),
    "values on a pickle's stack": b"N" * 70_000,
    "10,000,000 objects": b"](ca\nB\nq\0(" + b"N" * 9000 + b"tq\1R" + b"h\0h\1R" * 2000 + b"e",
    "outside its storage": TENSOR % (b"K\2", b"K\1"),
    "outside the file": b"\x82\1",
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_pickles_that_ask_too_much(run, here, monkeypatch, words):
    monkeypatch.setattr(pickles, "MAX_STACK", 9999)
    with_pickle("m.pt", b"\x80\2" + PAST_A_LIMIT[words] + b".")
    run("cast", "m.pt", "--to", "bf16").refused("m.pt", words)


def test_too_many_objects_and_a_pickle_that_unpacks_too_far(run, here, monkeypatch):
    with_pickle("m.pt", b"N0" * 2_000_000 + b"N.", method=zipfile.ZIP_DEFLATED)
    run("stats", "m.pt").refused("compression of a pickle")
    monkeypatch.setattr(pickles, "MAX_OBJECTS", 999)
    with_pickle("m.pt", b"]0" * 99_999 + b"N.")
    run("stats", "m.pt").refused("999 objects")


@pytest.mark.parametrize(
    ("unit", "times", "words"),
    [
        (b"]0", 10_500_000, "10,000,000 objects"),
        (b"N0", 51_000_000, "100,000,000 pickle opcodes"),
        (b"h\0Q0", 1_100_000, "1,000,000 tensors"),
    ],
    ids=["objects", "opcodes", "tensors"],
)
def test_a_huge_pickle_is_refused_before_much_is_parsed(unit, times, words):
    stream = io.BytesIO(b"Nq\0" + unit * times + b".")
    started = time.process_time()
    with pytest.raises(LimitError, match=words):
        pickles.parse(stream, lambda given: given)
    assert time.process_time() - started < 10


@pytest.mark.parametrize("protocol", range(1, 6))
def test_a_large_pickle_is_counted_as_pickletools_does(protocol):
    pick = random.Random(protocol)
    values = [
        (pick.randbytes(size), "é.\n" * size, {size: {0.5 * size}}, -(7**size), size > 9, bytearray)
        for size in (*range(300), 20_000 // 7)
    ]
    data = pickle.dumps(values, protocol)
    wanted = "".join(opcode.code for opcode, _, _ in pickletools.genops(data))
    assert b"".join(pickles._opcodes(io.BytesIO(data + b"N."))).decode("latin-1") == wanted


@pytest.mark.filterwarnings("ignore:.*leaving out losses")
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_large_pickle_within_the_limits_is_read(here, zipped):
    losses = [n / 7 for n in range(300_000)]
    torch.save({"losses": losses, "w": weights(3)}, "m.pt", _use_new_zipfile_serialization=zipped)
    assert_equal(torch.from_numpy(fpconv.load("m.pt", key="w")["w"]), weights(3))


def test_keys_and_lengths_that_would_stall_or_exhaust_an_unpickler(run, here):
    with_pickle("m.pt", b"})" + DOUBLING * 99 + ONE + b"r\xff\xff\xff\xffs.")
    assert fpconv.cast_file("m.pt", to="fp16").totals.elements == 1
    sparse_of_sparse = b"ctorch._utils\n_rebuild_sparse_tensor\nh\1(h\0h\0h\0)t\x86Rq\0000"
    layout = b"ctorch.serialization\n_get_layout\nVtorch.sparse_csr\n\x85Rq\0010"
    with_pickle("m.pt", layout + ONE + b"q\0000" + sparse_of_sparse * 40 + b"h\0.")
    run("stats", "m.pt").refused("limit")
    with_pickle("m.pt", b"\x80\5\x96" + (1 << 60).to_bytes(8, "little"))
    run("stats", "m.pt").refused("damaged")


def mutated(pick, data):
    data = bytearray(data)
    for _ in range(pick.choice((1, 1, 2, 4))):
        at = pick.randrange(len(data))
        match pick.randrange(6):
            case 0:
                del data[at : at + pick.randrange(1, 9)]
            case 1:
                other = pick.randrange(len(data))
                data[at:at] = data[other : other + pick.randrange(1, 30)]
            case 2:
                data[at] = pick.choice(b"(}])tRbsueaQN0\x85\x86\x88\x81hq\xff\0")
            case _:
                data[at] ^= 1 << pick.randrange(8)
    return bytes(data)


def varied_tree():
    base, module = weights(4, 3), torch.nn.BatchNorm1d(2)
    noted = weights(2)
    noted.note = argparse.Namespace(x=base)
    return {
        "model": {"w": torch.nn.Parameter(base), "t": base.T[1:], "noted": noted, "bn": module},
        "rest": [sparse("coo"), sparse("csr"), np.float32([1, 2]), (base.half(), {1}, None)],
    }


def commands_on(pick):
    # A mutation may land in a value and make it overflow. With `all`, that is still written.
    options = {"to": pick.choice(("bf16", "e5m2")), "all": True, "force": True, "backend": "numpy"}
    yield lambda: fpconv.cast_file("m.pt", "out.pt", **options)
    yield pick.choice(
        (
            lambda: fpconv.cast_file("m.pt", "out.safetensors", **options),
            lambda: fpconv.cast_file("m.pt", "out.pt", key="rest", **options),
            lambda: fpconv.cast_file("m.pt", "out.pt", drop=["w", "rest.3.0"], **options),
            lambda: fpconv.load("m.pt", key="."),
        )
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rounds", [120, pytest.param(5000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", ["legacy", "pickle 2", "pickle 5"])
def test_mutated_pickles_give_a_result_or_our_own_error(here, kind, rounds):
    zipped, protocol = kind != "legacy", 5 if "5" in kind else 2
    tree = varied_tree()
    if not zipped:
        del tree["model"]["bn"]  # its source code would be most of the file
    torch.save(tree, "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    if zipped:
        with zipfile.ZipFile("a.pt") as archive:
            data = archive.read("a/data.pkl")
            storages = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    pick, results = random.Random(kind), 0
    for _ in range(rounds):
        if zipped:
            with_pickle("m.pt", mutated(pick, data), storages)
        else:
            (here / "m.pt").write_bytes(mutated(pick, (here / "a.pt").read_bytes()))
        for command in commands_on(pick):
            with contextlib.suppress(fpconv.InputError, fpconv.UsageError):
                command()
                results += 1
    assert 0 < results < 2 * rounds


@pytest.mark.parametrize("rounds", [200, pytest.param(10_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_mutated_zip_is_refused_or_read_rightly(here, method, rounds):
    source = {"a": weights(9), "b": torch.arange(5)}
    with zipfile.ZipFile(saved(here / "a.pt", source)) as old:
        with_pickle("b.pt", old.read("a/data.pkl"), [old.read(f"a/data/{n}") for n in "01"], method)
    data = (here / ("b.pt" if method else "a.pt")).read_bytes()
    pick, refused = random.Random(method), 0
    for _ in range(rounds):
        (here / "m.pt").write_bytes(mutated(pick, data))
        try:
            arrays = fpconv.load("m.pt")
        except fpconv.InputError:
            refused += 1
        else:
            assert_equal({name: torch.from_numpy(array) for name, array in arrays.items()}, source)
    assert 0 < refused < rounds


NESTINGS = {
    "tuples": lambda n: b")" + b"\x85" * n,
    "pairs": lambda n: b")" + b"N\x86" * n,
    "lists": lambda n: b"]q\0" * n + b"a" * (n - 1),
    "dicts": lambda n: b"}K\0" * n + b"N" + b"s" * n,
    "long lists": lambda n: b"](" * n + b"Ne" * n,
}


@pytest.mark.parametrize("kind", NESTINGS)
def test_a_deep_pickle_is_refused_before_much_is_parsed(monkeypatch, kind):
    steps, step = itertools.count(), pickles._PickleParser._step
    monkeypatch.setattr(pickles._PickleParser, "_step", lambda *args: (next(steps), step(*args)))
    with pytest.raises(LimitError, match="levels of nesting"):
        pickles.parse(io.BytesIO(NESTINGS[kind](990_000) + b"."))
    assert next(steps) < 140_000
