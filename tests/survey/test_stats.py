import numpy as np
import pytest
import torch

from tests.checkpoints import saved, sharded, weights
from tests.oracles import doubles, expected

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_figures_agree_with_numpy(run, here, backend):
    broken = weights(700, 500) * 100
    broken[600, 7], broken[650, 0], broken[3, 1], broken[4] = NAN, NAN, -INF, 0
    tensors = {
        "broken": broken,
        "crowded": 1000 + weights(5001) / 1000,
        "tiny": weights(4999) * 1e-30,
        "huge": weights(4999) * 1e30,
        "constant": torch.full((3000,), 0.1),
        "small": torch.tensor([NAN, 1e5, -0.0]),
        "also small": weights(9),
    }
    if backend == "numpy":
        tensors |= {"half": weights(3000).half(), "double": weights(3000).double() * 1e100}
    saved(here / "m.safetensors", tensors | {"ids": torch.arange(5)})
    report = run("stats", "m.safetensors", "--json", "--backend", backend).json
    entries = {entry["name"]: entry for entry in report["tensors"]}
    arrays = {name: doubles(tensor.numpy()).ravel() for name, tensor in tensors.items()}
    everything = np.concatenate(list(arrays.values()))
    for entry, x in [
        *((entries[name], x) for name, x in arrays.items()),
        (report["totals"], everything),
    ]:
        finite = x[np.isfinite(x)]
        assert (entry["min"], entry["max"], entry["zeros"]) == (
            finite.min(),
            finite.max(),
            (x == 0).sum(),
        )
        assert entry["std"] == pytest.approx(finite.std(), rel=1e-4, abs=0)
        assert entry["mean"] == pytest.approx(finite.mean(), rel=1e-6, abs=1e-5 * finite.std())
        for target in ("float16", "bfloat16"):
            wanted = expected(x, target)[1]
            assert {key: entry["as"][target][key] for key in wanted} == wanted
    assert (entries["broken"]["first_nan"], entries["broken"]["first_inf"]) == ([600, 7], [3, 1])
    assert entries["small"]["first_nan"] == [0] and entries["ids"]["min"] is None
    crowded = arrays["crowded"]
    spread = np.sqrt(np.mean((expected(crowded, "bfloat16")[0] - crowded) ** 2)) / crowded.std()
    assert entries["crowded"]["as"]["bfloat16"]["spread_error"] == pytest.approx(spread, rel=1e-3)
    powers = np.frexp(everything[np.isfinite(everything) & (everything != 0)])[1] - 1
    assert report["exponents"] == {
        str(p): n for p, n in zip(*np.unique(powers, return_counts=True), strict=True)
    }
    assert report["totals"]["formats"]["int64"] == {"tensors": 1, "parameters": 5, "bytes": 40}


def test_the_terminal_report(run, here):
    tensors = {f"layers.{n}.{'long_' * 20}weight": weights(50, seed=n) * 4**n for n in range(12)}
    sharded(here / "m", [tensors, {"bad": torch.tensor([[0, NAN]])}])
    out = run("stats", "m", "--to", "fp16", "--to", "e4m3,bf16,e5m2,e6m9").out
    assert max(map(len, out.splitlines())) <= 80
    assert (
        "1 in bad, first at [0, 1]" in out
        and "and 8 more" in out
        and "---==" in out
        and "=!!" in out
    )
    assert run("inspect", "m").out == run("stats", "m").out
    run("inspect", "gone.safetensors").refused("no such file")
    run("stats", "m", "--fail-on", "nan,inf", "--quiet").refused("nan", "bad", code=3)
    assert run("stats", "m", "--fail-on", "nan,inf", "--select", "layers.*").code == 0

    def order(column):
        report = run("stats", "m", "--select", "layers.[189].*", "--sort", column, "--json").json
        return "".join(entry["name"][7] for entry in report["tensors"])

    assert (order("name"), order("std"), order("fp16:overflow")) == ("189", "981", "981")
    for column in ("zeros", "from", "subnormal", "error"):
        assert (
            column in run("stats", "m", "--sort", column).out.split("tensor  ")[1].splitlines()[0]
        )
    run("stats", "m", "--sort", "overflw").refused("did you mean overflow", code=2)


@pytest.mark.parametrize(
    "tensors",
    [
        {},
        {"i": torch.arange(3)},
        {"e": torch.zeros(0)},
        {"n": torch.full((5000,), NAN)},
        {"z": torch.zeros(4)},
        {"far": torch.tensor([1.7e308, -1.7e308, 5e-324], dtype=torch.float64)},
    ],
    ids=lambda tensors: "".join(tensors),
)
def test_odd_files(run, here, tensors):
    saved(here / "m.safetensors", tensors)
    assert run("stats", "m.safetensors", "--json").json["advice"]
    outcome = run("stats", "m.safetensors", "--html", "m.html")
    assert (outcome.code, outcome.err) == (0, "") and " nan" not in outcome.out
