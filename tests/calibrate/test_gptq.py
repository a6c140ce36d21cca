"""The rounding loop, against GPTQ as its paper states it, in float64 and with ml_dtypes."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fpconv.calibrate import gptq
from fpconv.calibrate.codes import Codes, pack, unpack
from fpconv.calibrate.knapsack import Knapsack
from fpconv.core.formats import FLOAT32
from fpconv.core.schemes import FP8_CHANNEL, MXFP4, NVFP4
from tests.calibrate.oracle import E2M1, E4M3, nearest, textbook_gptq

OUTPUTS, INPUTS, TOKENS = 40, 160, 1500


@pytest.fixture(scope="module")
def problem():
    """Weights, and inputs that are correlated and of unlike sizes."""
    random = np.random.default_rng(0)
    mixed = random.normal(size=(TOKENS, 24)) @ random.normal(size=(24, INPUTS))
    inputs = (mixed + random.normal(size=mixed.shape)) * random.lognormal(0, 0.7, INPUTS)
    return random.normal(size=(OUTPUTS, INPUTS)).astype(np.float32), inputs.astype(np.float32)


def plain_codes(weights, scheme):
    element = E4M3 if scheme == FP8_CHANNEL else E2M1
    blocks = weights.reshape(OUTPUTS, -1, scheme.block[1] or INPUTS)
    scales, divisor = np.abs(blocks).max(2) / np.float32(ml_dtypes.finfo(element).max), 1.0
    if scheme == FP8_CHANNEL:
        words = scales.view(np.uint32)
    elif scheme == MXFP4:
        scales = np.exp2(np.ceil(np.log2(scales)))
        words = scales.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    else:
        words = (scales * (divisor := 100.0)).astype(E4M3).view(np.uint8)
        scales = words.view(E4M3).astype(np.float32) / divisor
    elements = nearest(blocks / scales[..., None], element).astype(element).view(np.uint8)
    scale_format = FLOAT32 if scheme == FP8_CHANNEL else scheme.scale
    return Codes(scheme, elements.reshape(weights.shape), words, scale_format, divisor), element


def calibrate(problem, plain, group):
    weights, inputs = problem
    hessian = gptq.make_hessian(list(torch.from_numpy(inputs).split(400)))
    factor = gptq.factorize(hessian.clone(), TOKENS, group)
    damped = hessian.double().numpy()
    sizes = damped.diagonal()
    damped = damped + np.diag(sizes * gptq._DAMPING * INPUTS / TOKENS + gptq._FLOOR * sizes.mean())
    return gptq.round_matrix(weights, plain, factor, group), damped, factor.order.numpy()


def output_error(problem, codes):
    return np.square(problem[1] @ (codes.values(slice(None)) - problem[0]).T).sum()


@pytest.mark.parametrize("scheme", [FP8_CHANNEL, MXFP4, NVFP4], ids=str)
def test_under_given_scales_it_is_gptq(problem, scheme):
    plain, element = plain_codes(problem[0], scheme)
    codes, hessian, order = calibrate(problem, plain, 1)
    assert (np.diff(hessian.diagonal()[order]) <= 0).all()
    scales = plain.spread(slice(None)) / plain.divisor
    wanted = textbook_gptq(
        problem[0], hessian, order, element, lambda column, _: [scales[:, column]]
    )
    # A value within float32's error of a tie goes either way, and changes the rest of its row.
    assert np.isclose(codes.values(slice(None)), wanted, rtol=1e-5).all(1).mean() > 0.8
    assert np.array_equal(codes.scales, plain.scales)
    assert output_error(problem, codes) < 0.3 * output_error(problem, plain)


@pytest.mark.parametrize("scheme", [MXFP4, NVFP4], ids=str)
def test_each_group_takes_the_scale_under_which_gptq_loses_least(problem, scheme):
    plain, element = plain_codes(problem[0], scheme)
    group = scheme.block[1]

    def candidates(column, weights):
        fitting = np.abs(weights).max(1) / 6 * plain.divisor
        if scheme == MXFP4:
            return [np.exp2(np.floor(np.log2(fitting / 0.75)) + step) for step in (0, -1, 1)]
        code = fitting.astype(E4M3).view(np.int8)
        return [(code + step).view(E4M3).astype(float) / plain.divisor for step in range(-1, 7)]

    codes, hessian, order = calibrate(problem, plain, group)
    assert all(len(set(own // group)) == 1 for own in order.reshape(-1, group))
    wanted = textbook_gptq(problem[0], hessian, order, element, candidates, group)
    assert np.isclose(codes.values(slice(None)), wanted, rtol=1e-5).all(1).mean() > 0.8
    assert np.array_equal(unpack(pack(codes.elements, scheme), scheme), codes.elements)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_huge_token_counts_for_no_more_than_ten(monkeypatch, dtype):
    monkeypatch.setattr(gptq, "_PANEL", 24)
    rows = torch.randn(5000, 64, generator=torch.Generator().manual_seed(0))
    rows[0, 3], rows[1] = 30_000, 0
    hessian = gptq.make_hessian(list(rows.to(dtype).split(700)), dtype)
    rows[0] *= (10 * rows.square().sum(1).median()) ** 0.5 / rows[0].norm()
    wanted = rows.T @ rows
    assert torch.allclose(hessian / hessian.trace(), wanted / wanted.trace(), atol=1e-4)
    assert torch.equal(hessian, hessian.T)


@pytest.mark.parametrize("fill", [0.0, float("nan"), float("inf")])
def test_useless_inputs_give_no_factor(fill):
    assert gptq.factorize(gptq.make_hessian([torch.full((64, 32), fill)]), 64, 16) is None


def test_zeros_and_dead_inputs_stay_finite(problem):
    weights, inputs = (each.copy() for each in problem)
    plain, _ = plain_codes(weights, NVFP4)
    weights[3], inputs[:, 16:40] = 0, 0
    values = calibrate((weights, inputs), plain, 16)[0].values(slice(None))
    assert not values[3].any()
    assert np.abs(values - weights)[:, 16:32].max() < 0.6


OPTIONS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 99)), min_size=1, max_size=3)


@given(st.lists(OPTIONS, max_size=5), st.integers(0, 100))
def test_the_knapsack_finds_what_trying_everything_does(groups, room):
    limit = room + sum(min(size for size, _ in options) for options in groups)
    fitting = (mix for mix in product(*groups) if sum(size for size, _ in mix) <= limit)
    chosen = [own[at] for own, at in zip(groups, Knapsack(groups, 100).choose(room), strict=True)]
    assert sum(size for size, _ in chosen) <= limit
    assert sum(cost for _, cost in chosen) == min(sum(c for _, c in mix) for mix in fitting)
