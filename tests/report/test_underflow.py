"""Underflow is judged against a tensor's nonzero values, by every report alike."""

import shlex

import numpy as np
import pytest

import fpconv


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("size", [1_000, 600_000])
@pytest.mark.parametrize(("filler", "is_much"), [(0.0, True), (0.5, False)])
def test_a_few_lost_values_matter_only_among_zeros(run, here, backend, size, filler, is_much):
    values = np.full(size, filler, np.float32)
    values[:5], values[-15:] = 1e-9, 1
    np.savez("a.npz", sparse=values, other=np.full(3 * size, 0.1, np.float32))
    report = fpconv.cast_file("a.npz", to="fp16", dry_run=True, backend=backend)
    stats = report.tensors[0].stats
    assert stats.underflow_share == 5 / np.count_nonzero(values)
    assert ("sparse" in str(report)) == bool(report.tips) == is_much
    for tip in report.tips:
        assert run(*shlex.split(tip.command)[1:], "--json").json["totals"]["underflow"] == 0
    advice = fpconv.stats("a.npz", to="fp16", backend=backend).advice
    assert ("--keep sparse" in advice[-1] or "underflow" in advice[0]) == is_much
