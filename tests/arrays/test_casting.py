from collections import OrderedDict, UserDict, namedtuple
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import fpconv
from fpconv.arrays.strided import read_range, write_range
from tests.checkpoints import SPARSE_LAYOUTS, assert_equal, sparse
from tests.oracles import assert_same_values

BASE = np.random.default_rng(0).standard_normal((70, 90, 110)).astype(np.float32)
VIEWS = {
    "fortran": np.asfortranarray(BASE),
    "sliced": BASE[::-1, 3::2, ::3],
    "big-endian": BASE.astype(">f4").T,
    "broadcast": np.broadcast_to(BASE[0, 0], (5, 110)),
    "unaligned": np.frombuffer(b"x" + BASE[0].tobytes(), np.float32, offset=1),
    "0-d": np.array(3.14, np.float32),
    "empty": BASE[:, :0],
}


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_shape_stride_or_byte_order(view, backend):
    x = VIEWS[view]
    y, stats = fpconv.cast_with_stats(x, "fp16", backend=backend)
    np.testing.assert_array_equal(y, x.astype(np.float16), strict=True)
    assert stats.elements == x.size


@given(st.data(), shapes.array_shapes(min_dims=0, max_dims=4, max_side=4))
def test_ranges_follow_c_order(data, shape):
    array = np.arange(int(np.prod(shape)), dtype=">u4").reshape(shape)
    array = array.transpose(data.draw(st.permutations(range(len(shape)))))
    start = data.draw(st.integers(0, array.size - 1))
    size = data.draw(st.integers(1, array.size - start))
    wanted = array.flatten()
    assert (read_range(array, start, np.empty(size, "u4")) == wanted[start : start + size]).all()
    write_range(array, start, np.full(size, 999, "u4"))
    wanted[start : start + size] = 999
    assert (array.flatten() == wanted).all()


def test_out():
    out = np.empty(BASE.shape[::-1], ">f2").T
    assert fpconv.cast(BASE, "fp16", out=out) is out
    assert (out == BASE.astype(np.float16)).all()
    x = BASE.copy()
    fpconv.cast(x, "e5m2", out=np.empty(x.shape, ml_dtypes.float8_e5m2))
    assert_same_values(fpconv.cast(x, "tf32", out=x), fpconv.cast(BASE, "tf32"))
    with pytest.raises(fpconv.UsageError, match="float16 array of shape"):
        fpconv.cast(BASE, "fp16", out=np.empty(3, np.float16))


def test_numbers_lists_masks_and_integers():
    assert fpconv.cast(3.14, "bf16") == ml_dtypes.bfloat16(3.14)
    assert fpconv.cast([[1, 2049.0]], "fp16").tolist() == [[1, 2048]]
    assert fpconv.cast(np.ma.array([1.0, 2.0], mask=[0, 1]), "fp16").mask.tolist() == [False, True]
    assert fpconv.cast(np.array([70000]), "fp16").tolist() == [70000]


@pytest.mark.parametrize(
    ("x", "to", "how", "words"),
    [
        (np.array([np.nan]), "fp4", {}, "holds NaN"),
        (BASE, "e8m0", {}, "decoded only"),
        (BASE, "e15m112", {}, "does not fit in float64"),
        (BASE, "fp4", {"saturate": False}, "no infinity or NaN"),
        (BASE, "fp16", {"rounding": "nearest"}, "nearest-"),
        (BASE, "fp16", {"backend": "cuda"}, "unknown back end"),
        (BASE, "fp16", {"threads": 0}, "0 threads"),
        ("3.14", "fp16", {}, "cannot cast a str"),
    ],
)
def test_refusals(x, to, how, words):
    with pytest.raises(fpconv.Error, match=words):
        fpconv.cast(x, to, **how)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_tensors(dtype):
    x = torch.nn.Parameter(torch.from_numpy(BASE)).permute(2, 0, 1)[1:]
    assert_equal(fpconv.cast(x, dtype), x.detach().to(dtype))
    out = torch.empty(x.shape, dtype=dtype)
    assert fpconv.cast(x, dtype, out=out) is out
    assert_equal(out, x.detach().to(dtype))
    assert fpconv.cast(x.to("meta"), dtype).device.type == "meta"


@pytest.mark.parametrize("layout", SPARSE_LAYOUTS)
def test_sparse_tensors(layout):
    x = sparse(layout)
    y, stats = fpconv.cast_with_stats(x, "bf16")
    assert_equal(y, x.to(torch.bfloat16))
    assert 0 < stats.elements < x.numel()


def test_trees_keep_their_types_and_ties():
    Pair, state = namedtuple("Pair", "x label"), torch.nn.BatchNorm1d(3).state_dict()
    state["twin"] = state["weight"].detach()
    wrapped = UserDict(pixels=BASE[0, 0])
    tree, stats = fpconv.cast_with_stats(
        {"state": state, "batch": [Pair(wrapped, "cat"), 0.1]}, "fp16"
    )
    assert type(tree["state"]) is OrderedDict and tree["state"]._metadata == state._metadata
    assert tree["state"]["twin"] is tree["state"]["weight"]
    assert tree["state"]["num_batches_tracked"].dtype == torch.int64
    assert tree["batch"][0].x["pixels"].dtype == np.float16 and tree["batch"][1] == 0.1
    assert wrapped["pixels"].dtype == np.float32 and state["weight"].dtype == torch.float32
    assert stats.elements == 4 * 3 + 110


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_in_dataloader_workers(start):
    data = [torch.full((3_000_000,), n + 0.1) for n in range(2)]
    fpconv.cast_with_stats(data, "bf16", backend="numba")  # threads and a loop, before the fork
    collate = partial(fpconv.cast_with_stats, to="bf16", backend="numba")
    loader = torch.utils.data.DataLoader(
        data, num_workers=1, collate_fn=collate, multiprocessing_context=start, timeout=90
    )
    for ((got,), stats), given_tensor in zip(loader, data, strict=True):
        assert_equal(got, given_tensor.bfloat16())
        assert stats.inexact == 3_000_000


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_out_is_written_as_copy_would(backend):
    x = torch.tensor([1.0, 2.0, 3.0])
    cast = partial(fpconv.cast, x, "fp16", backend=backend)

    saved, weight = torch.zeros(3).half(), torch.ones(3).half().requires_grad_()
    loss = (weight * saved).sum()
    cast(out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    negated = torch.zeros(3).half()._neg_view()
    assert cast(out=negated).tolist() == [1, 2, 3]
    assert cast(out=torch.zeros(6).half()[::2]).tolist() == [1, 2, 3]

    with torch.inference_mode():
        frozen = torch.zeros(3).half()
        assert cast(out=frozen).tolist() == [1, 2, 3]
    for out, words in (
        (torch.zeros(1).half().expand(3), "single memory location"),
        (frozen, "InferenceMode"),
        (weight, r"torch\.no_grad"),
    ):
        with pytest.raises(fpconv.UsageError, match=words):
            cast(out=out)
    assert weight.tolist() == [1, 1, 1]
    with torch.no_grad():
        assert cast(out=weight).tolist() == [1, 2, 3]

    between = weight * 2
    cast(out=between).sum().backward()
    assert weight.grad.tolist() == [0, 0, 0]
    with pytest.raises(fpconv.UsageError, match="meta"):
        fpconv.cast(x.to("meta"), "fp16", out=saved)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_lazy_and_permuted_tensors(backend):
    x = torch.from_numpy(BASE[:4, :6, :8].copy())
    views = [x, x._neg_view(), x.permute(2, 0, 1), x[1], x[:0], x[0, 0, 0], x[:1].expand(5, 6, 8)]
    for got, view in zip(fpconv.cast(views, "fp16", backend=backend), views, strict=True):
        assert_equal(got, view.resolve_neg().half())
    stochastic = partial(fpconv.cast, to="fp16", rounding="stochastic", seed=0, backend=backend)
    assert_equal(stochastic(views[2]), stochastic(views[2].contiguous()))


@pytest.mark.parametrize("strides", [(0, 2), (2, 2)])
def test_an_out_that_overlaps_itself_is_refused(strides):
    out = np.lib.stride_tricks.as_strided(np.zeros(9, np.float16), (3, 3), strides)
    with pytest.raises(fpconv.UsageError, match="share their memory"):
        fpconv.cast(np.ones((3, 3)), "fp16", out=out)


def test_a_masked_result_has_a_mask_of_its_own():
    x = np.ma.array([1.0, 2.0], mask=[0, 1])
    out = np.ma.array(np.zeros(2, np.float16), mask=[1, 0])
    assert fpconv.cast(x, "fp16", out=out) is out
    for result in (out, fpconv.cast(x, "fp16")):
        assert result.tolist() == [1, None]
        result[0] = np.ma.masked
        assert x.tolist() == [1, None]
    assert fpconv.cast(x.data, "fp16", out=out).tolist() == [1, 2]
    assert fpconv.cast(np.ma.array([1.0]), "fp16").tolist() == [1]


def test_values_made_on_demand_are_not_taken_for_ties(tmp_path):
    np.savez(tmp_path / "a.npz", **{f"w{n}": np.full(4, float(n)) for n in range(20)})
    with np.load(tmp_path / "a.npz") as arrays:
        assert [y[0] for y in fpconv.cast(arrays, "fp16").values()] == list(range(20))


def test_a_sum_of_stats_is_a_new_object():
    stats = fpconv.cast_with_stats(BASE[0], "fp16")[1]
    for total in (sum([stats]), fpconv.Stats.total([stats]), stats + fpconv.Stats()):
        assert total == stats and total is not stats


def test_the_limit_on_nesting():
    tree = {"w": np.ones(1), "step": 3}
    for _ in range(99):
        tree = {"inner": tree}
    assert fpconv.cast_with_stats(tree, "fp16")[1].elements == 1
    with pytest.raises(fpconv.UsageError, match="over 100 deep"):
        fpconv.cast([tree], "fp16")
