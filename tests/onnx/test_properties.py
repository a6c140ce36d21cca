"""Random graphs, with casts, branches, loops, functions and kept nodes in any arrangement."""

import itertools
import random

import numpy as np
import onnx
import pytest

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import F16, assert_casts_are_tidy, normal, parsed


class Grower:
    """Writes a model whose values are all float[2,2] and of modest size."""

    def __init__(self, seed):
        self.random, self.numbers, self.functions = random.Random(seed), itertools.count(), []

    def body(self, visible, depth):
        visible, lines, own = list(visible), [], []
        for _ in range(self.random.randint(1, 7 - 2 * depth)):
            name = f"v{next(self.numbers)}"
            lines.append(self.statement(name, visible, depth))
            visible.append(name)
            own.append(name)
        return " ".join(lines), own

    def statement(self, name, visible, depth):
        a, b = self.random.choice(visible[-3:]), self.random.choice(visible)
        label = f"[{name}_{self.random.choice('kcc')}]"
        simple = [
            f"{label} {name} = Tanh({a})",
            f"{label} {name} = Mean({a}, {b})",
            f"{label} {name} = Transpose({a})",
            f"{name}m = MatMul({a}, {b}) {label} {name} = Sigmoid({name}m)",
            f"{name} = Cast<to=1>({a})",
            f"{name} = CastLike({a}, {b})",
            f"{name}d = Cast<to=11>({a}) {name}a = Abs({name}d) {name} = Cast<to=1>({name}a)",
            f"{name}h = Cast<to=10>({a}) {name}n = Neg({name}h) {name} = Cast<to=1>({name}n)",
            f"{name} = Constant<value=float[2,2]{{0.1, 0.2, 0.3, 0.4}}>()",
            f"{name}s = Shape({a}) "
            f"{label} {name} = ConstantOfShape<value=float[1]{{0.3}}>({name}s)",
            f"{name}q = SequenceConstruct({a}, {b}) {name}i = Constant<value_int=1>() "
            f"{label} {name} = SequenceAt({name}q, {name}i)",
        ]
        kind = self.random.randrange(len(simple) + 3 * (depth < 2)) - len(simple)
        if kind < 0:
            return simple[kind]
        if kind == 0:
            (yes, kept), (no, other) = self.body(visible, depth + 1), self.body(visible, depth + 1)
            return (
                f"{name}t = Constant<value_float={self.random.choice((-9.0, 9.0))}>() "
                f"{name}m = ReduceMax<keepdims=0>({a}) {name}c = Less({name}m, {name}t) "
                f"{label} {name} = If({name}c) <"
                f"then_branch = t () => (float[2,2] {kept[-1]}) {{ {yes} }}, "
                f"else_branch = e () => (float[2,2] {other[-1]}) {{ {no} }}>"
            )
        if kind == 1:
            lines, own = self.body([*visible, f"{name}v"], depth + 1)
            return (
                f"{name}n = Constant<value_int=2>() {label} {name} = Loop({name}n, , {a}) <body = "
                f"b (int64 {name}i, bool {name}g, float[2,2] {name}v) => "
                f"(bool {name}a, float[2,2] {own[-1]}) {{ {name}a = Identity({name}g) {lines} }}>"
            )
        lines, own = self.body(["p", "q"], depth + 1)
        self.functions.append(
            '<domain: "local", opset_import: ["" : 18, "local" : 1]> '
            f"F{name} (p, q) => ({own[-1]}) {{ {lines} }}"
        )
        return f"{label} {name} = local.F{name}({a}, {b})"

    def model(self):
        lines, own = self.body(["w", "x"], 0)
        outputs = dict.fromkeys([own[-1], self.random.choice(own), self.random.choice(own)])
        signature = ", ".join(f"float[2,2] {name}" for name in outputs)
        text = f"g (float[2,2] x) => ({signature}) {{ {lines} }} {' '.join(self.functions)}"
        return parsed(text, imports=', "local" : 1', w=normal(2, 2, seed=1))


def check(seed):
    model, feed = Grower(seed).model(), {"x": normal(2, 2)}
    options = {
        "keep": "*_k" if seed % 2 else (),
        "convert_io": seed % 3 == 0,
        "weights_only": seed % 15 == 1,
        "verify": seed % 5 == 0,
    }
    result, report = cast_model(model, "fp16", **options)
    widened, _ = cast_model(result, "fp32", convert_io=True, verify=False)
    wanted = oracles.run_truly(model, feed)
    for each in (result, widened):
        onnx.checker.check_model(each, full_check=True)
        assert [v.name for v in each.graph.output] == [v.name for v in model.graph.output]
        assert np.allclose(oracles.run_truly(each, feed), wanted, atol=0.005)
    if result != model:
        is_narrow = result.graph.input[0].type.tensor_type.elem_type == F16
        as_deployed = oracles.run(result, {"x": feed["x"].astype("f2" if is_narrow else "f4")})
        assert np.allclose(as_deployed, wanted, atol=0.005)
        assert_casts_are_tidy(result)
        assert report.graphs[0].verified or not options["verify"]
    assert not oracles.narrow_nodes(widened)
    assert cast_model(result, "fp16", **options)[0] == result


@pytest.mark.parametrize("first", range(0, 60, 30))
def test_random_graphs(first):
    for seed in range(first, first + 30):
        check(seed)


@pytest.mark.exhaustive
def test_many_random_graphs():
    for seed in range(60, 1500):
        check(seed)
