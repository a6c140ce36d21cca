"""Seeded random trees and views, with torch and NumPy as the oracles."""

import collections
import contextlib
import random
import zipfile
import zlib

import numpy as np
import pytest
import torch

import fpconv
from fpconv.arrays import strided
from fpconv.containers.base import Entry, ReadOptions
from fpconv.containers.torch import TorchWriter, leaves, read
from fpconv.containers.torch import writer as writing
from fpconv.containers.torch.archive import Checksum
from tests.checkpoints import SPARSE_LAYOUTS, assert_equal, sparse, weights

TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "e5m2": torch.float8_e5m2}
TYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint16)


def random_view(pick, base):
    view = base.permute(pick.sample(range(base.ndim), base.ndim))
    steps = (slice(pick.choice((0, 0, 1)), None, pick.choice((1, 1, 2))) for _ in view.shape)
    view = view[tuple(steps)]
    return view.expand(2, *view.shape) if pick.random() < 0.2 else view


def random_tensor(pick, earlier):
    if earlier and pick.random() < 0.4:
        old = pick.choice(earlier)
        return pick.choice((old, old.detach(), random_view(pick, old.detach())))
    shape = [pick.choice((0, 1, 2, 3, 5, 5, 17)) for _ in range(pick.randrange(4))]
    tensor = (weights(*shape, seed=pick.randrange(999)) * 9).abs().to(pick.choice(TYPES))
    if tensor.is_floating_point() and pick.random() < 0.3:
        tensor = torch.nn.Parameter(tensor, requires_grad=pick.random() < 0.5)
    earlier.append(tensor)
    return random_view(pick, tensor.detach()) if pick.random() < 0.3 else tensor


def random_tree(pick, earlier, depth=0):
    if depth == 0 or (depth < 4 and pick.random() < 0.4):
        children = [random_tree(pick, earlier, depth + 1) for _ in range(pick.randrange(6))]
        keys = pick.sample(["a", "b.c", "model", 0, 1, (2, "x"), None], len(children))
        kind = pick.choice((dict, collections.OrderedDict, list, tuple))
        return kind(zip(keys, children, strict=True) if issubclass(kind, dict) else children)
    if pick.random() < 0.7:
        return random_tensor(pick, earlier)
    others = (None, 2**70, 0.5, "a", b"\xff", {1}, torch.Size([2]), torch.float32, 1j)
    return pick.choice((*others, sparse(pick.choice(SPARSE_LAYOUTS))))


def assert_cast(got, source, dtype, storages):
    assert type(got) is type(source)
    if isinstance(source, torch.Tensor):
        assert got.requires_grad == source.requires_grad
        if source.layout == torch.strided:
            assert (got.stride(), got.storage_offset()) == (
                source.stride(),
                source.storage_offset(),
            )
            if source.numel():
                old, new = (tensor.untyped_storage().data_ptr() for tensor in (source, got))
                assert storages.setdefault(old, new) == new
            got, source = (
                t.detach().flatten().clone(memory_format=torch.contiguous_format)
                for t in (got, source)
            )
        assert_equal(got, source.to(dtype) if source.is_floating_point() else source)
    elif isinstance(source, dict):
        assert list(got) == list(source)
        assert_cast(list(got.values()), list(source.values()), dtype, storages)
    elif isinstance(source, list | tuple):
        for ours, theirs in zip(got, source, strict=True):
            assert_cast(ours, theirs, dtype, storages)
    else:
        assert got == source


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.exhaustive)]
)
def test_random_trees_load_as_torch_would_cast_them(here, seeds):
    for seed in seeds:
        pick = random.Random(seed)
        protocol, name = pick.choice((1, 2, 2, 2, 3, 4, 5)), pick.choice(list(TARGETS))
        source = random_tree(pick, [])
        zipped = pick.random() < 0.7
        torch.save(source, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        fpconv.cast_file("m.pt", "out.pt", to=name, all=True, force=True, backend="numpy")
        assert zipfile.ZipFile("out.pt").testzip() is None, seed
        assert_cast(torch.load("out.pt", weights_only=protocol == 2), source, TARGETS[name], {})


@pytest.mark.parametrize("rounding", ["nearest-even", "stochastic"])
def test_large_views_on_threads(here, monkeypatch, rounding):
    for module in (leaves, writing):
        monkeypatch.setattr(module, "BAND", 1 << 19)
    base, flat = weights(1100, 4000), weights(900_000)
    source = {"t": base.T, "left": flat[:600_000].view(600, -1)[:, ::3], "right": flat[500_000:]}
    torch.save(source, "m.pt")
    for threads in (1, 3):
        fpconv.cast_file(
            "m.pt", f"{threads}.pt", to="bf16", rounding=rounding, seed=0, threads=threads
        )
    assert (here / "1.pt").read_bytes() == (here / "3.pt").read_bytes()
    assert zipfile.ZipFile("3.pt").testzip() is None
    if rounding != "stochastic":
        assert_cast(torch.load("3.pt"), source, torch.bfloat16, {})


def test_views_that_cover_their_storage_can_stream_along_it(here, monkeypatch):
    for module, name in ((leaves, "gather"), (writing, "scatter")):
        monkeypatch.delattr(module, name)
    tied, image = weights(30, 40), weights(2, 3, 4, 5).to(memory_format=torch.channels_last)
    source = {"t": tied.T, "plain": tied, "image": image, "alone": weights(7, 1, 9).mT}
    torch.save(source, "m.pt")
    checkpoint = read(here / "m.pt", ReadOptions(flat=False))
    writer = TorchWriter([Entry(t, t.dtype, True) for t in checkpoint.tensors], checkpoint)
    reads = writer.reorder()
    with contextlib.ExitStack() as writer.resources, checkpoint.reading():
        for tensor, write in zip(checkpoint.tensors, writer.open(here / "out.pt"), strict=True):
            write(0, reads.get(tensor, tensor.read)(0, np.empty(tensor.count, "u4")))
        writer.finish()
    assert zipfile.ZipFile("out.pt").testzip() is None
    assert_cast(torch.load("out.pt"), source, torch.float32, {})


def test_gather_and_scatter_agree_with_numpy(monkeypatch):
    pick = random.Random(0)
    storage = np.arange(6000, dtype="u4")
    for _ in range(300):
        monkeypatch.setattr(strided, "_WINDOW", pick.choice((1, 40, 9999)))
        monkeypatch.setattr(strided, "_GAP", pick.choice((0, 5, 2048)))
        shape = tuple(pick.randrange(1, 7) for _ in range(pick.randrange(5)))
        place = strided.Strided(7, shape, tuple(pick.choice((0, 1, 3, 50, 290)) for _ in shape))
        shown = np.ndarray(shape, "u4", storage, 28, [4 * s for s in place.strides]).ravel()
        start = pick.randrange(shown.size)
        wanted = shown[start : pick.randrange(start, shown.size) + 1]
        disk = storage.copy()

        def fetch(run, index, disk=disk):
            run[:] = disk[index : index + run.size]

        def store(run, index, disk=disk):
            disk[index : index + run.size] = run

        assert np.array_equal(strided.gather(fetch, place, start, np.empty_like(wanted)), wanted)
        strided.scatter(fetch, store, place, start, wanted + 10_000)
        assert np.array_equal(disk, storage + 10_000 * np.isin(storage, wanted))


def test_a_checksum_of_pieces_in_any_order_with_gaps_and_overlaps():
    pick, data = random.Random(0), np.random.default_rng(0).integers(0, 256, 200, np.uint8)
    for _ in range(300):
        checksum = Checksum()
        for _ in range(pick.randrange(12)):
            start = pick.randrange(0, 200, 20)
            checksum.add(data[start : start + pick.choice((20, 20, 50))], start)
        got = checksum.finish(200, lambda gap, at: np.copyto(gap, data[at : at + gap.size]))
        assert got == zlib.crc32(data)
