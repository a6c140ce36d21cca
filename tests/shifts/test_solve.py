"""The solver, on graphs small enough to work out by hand or by trying every exponent."""

import itertools
import random

from fpconv.core.formats import get_format
from fpconv.shifts.constraints import ZERO, Constraints, Degree, Site
from fpconv.shifts.solve import Equations, solve

FP16 = get_format("fp16")
HERE = Site("matmul", "here")


def two_layers(peak, typical_up=1.0, typical_down=1.0):
    """output = down(relu(up(x)))"""
    constraints = Constraints()
    up = constraints.weight("up", 1, typical_up)
    down = constraints.weight("down", 1, typical_down)
    constraints.activation(up, HERE, peak, weights=("up",))
    constraints.pin(Site("output", ""), up + down)
    return constraints, up


def test_a_factor_of_two_to_spare_is_healthy():
    assert solve(two_layers(32_000)[0], FP16).exponents == {}


def test_a_repair_leaves_a_factor_of_eight():
    assert solve(two_layers(33_000)[0], FP16).exponents == {"up": -3, "down": 3}


def test_headroom_gives_way_to_subnormals_and_overflow_does_not():
    assert solve(two_layers(100_000, typical_up=2**-10)[0], FP16).exponents["up"] == -3
    assert solve(two_layers(100_000, typical_up=2**-20)[0], FP16).exponents["up"] == -2


def test_a_weight_that_moves_is_lifted_out_of_the_subnormals():
    assert solve(two_layers(100_000, typical_down=2**-20)[0], FP16).exponents["down"] == 7


def test_a_pinned_value_names_the_operator_that_pins_it():
    constraints, up = two_layers(100_000)
    bias = constraints.weight("bias", 1)
    constraints.pin(Site("gelu", "act"), bias)
    constraints.tie(Site("add", "fc"), up, bias)
    solution = solve(constraints, FP16)
    assert solution.exponents == {}
    assert solution.stuck == [(HERE, 100_000, Site("gelu", "act"), ("up",))]


def test_an_epsilon_is_scaled_only_where_it_matters():
    for share, expected in [(1e-9, {"w": -4}), (0.1, {"w": -4, "eps": -8})]:
        constraints = Constraints()
        stream = constraints.weight("w", 1)
        constraints.activation(stream, HERE, 100_000)
        constraints.norm(HERE, stream * 2, share, constraints.unknown("eps"))
        assert solve(constraints, FP16).exponents == expected


def test_equations_reduce_to_zero_just_what_they_imply():
    a, b, c = map(Degree.of, "abc")
    equations = Equations(list("abc"))
    equations.add(a - b * 3, 0)
    equations.add(b + c, 1)
    assert equations.reduce(a + c * 3) == (ZERO, 1)
    assert equations.reduce(a + c)[0]


def test_nothing_is_stuck_if_any_exponents_fit():
    rng = random.Random(0)
    fitted = 0
    for _ in range(40):
        constraints = Constraints()
        unknowns = [constraints.unknown(name) for name in "abc"]
        degrees = [sum((u * rng.randint(-1, 2) for u in unknowns), ZERO) for _ in range(5)]
        constraints.pin(HERE, degrees[0])
        peaks = [(degree, 2 ** rng.uniform(8, 19)) for degree in degrees[1:]]
        for degree, peak in peaks:
            constraints.activation(degree, HERE, peak)
        solution = solve(constraints, FP16)
        assert degrees[0].at(solution.exponents) == 0
        tries = (
            dict(zip("abc", k, strict=True)) for k in itertools.product(range(-4, 5), repeat=3)
        )
        if any(
            not degrees[0].at(k) and all(peak * 2 ** d.at(k) <= 65504 for d, peak in peaks)
            for k in tries
        ):
            fitted += 1
            assert not solution.stuck
    assert fitted > 20
