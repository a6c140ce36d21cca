"""Whatever exponents the traced constraints allow, the function stays the same."""

import random

import pytest
import torch

from fpconv.inference.saved import find_models
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.sample import given_sample
from fpconv.rescaling.trace.constrain import TapeReader
from fpconv.rescaling.trace.search import Repair, Trace
from fpconv.shifts.constraints import Degree
from fpconv.shifts.solve import Program, Solution
from tests.checking import zoo
from tests.checking.zoo import run
from tests.rescaling.planted import error, language_model, output, tokens


def shift_at_random(module, sample):
    """As near to random exponents as the constraints let it, with each epsilon left negligible."""
    trace, rng = Trace(module, [sample]), random.Random(0)
    reader = TapeReader(trace.steps, trace.weights, {})
    stated = reader.constraints
    equations = [*stated.ties, *stated.pins, *(n.mismatch for n in stated.norms if n.share > 1e-7)]
    program = Program(stated.unknowns, equations)
    wishes = {name: rng.choice([-2, -1, 1, 2]) for name in stated.unknowns}
    program.meet({Degree.of(name) * s: k * s for name, k in wishes.items() for s in (1, -1)})
    found = reader.unknowns.shifts(program.exponents)
    trace.apply(Repair(found, {}, stated, Solution({}, []), []))
    return found


def stirred(module):
    """With no weight left at 0 or 1, which would hide a wrong shift, and with tiny epsilons."""
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    for part in module.modules():
        for name, value in vars(part).items():
            if "eps" in name and isinstance(value, float):
                setattr(part, name, 1e-14)
    return module


FAMILIES = """
    bert bloom cohere ernie4_5_moe gemma2 glm4 gpt_bigcode gpt_neox gpt_oss granitemoe lfm2 mamba
    mpt nemotron olmo2 olmoe persimmon phi phimoe rwkv stablelm starcoder2 xglm
"""


@pytest.mark.parametrize(
    "family", ["qwen3", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in FAMILIES.split())]
)
def test_any_allowed_shifts_keep_a_language_model(family):
    model = stirred(language_model(family))
    expected = output(model, tokens(1), torch.float32)
    assert shift_at_random(model, given_sample(tokens(0, count=6), None))
    assert error(output(model, tokens(1), torch.float32), expected) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*zoo.TRANSFORMERS, *zoo.DIFFUSERS])
def test_any_allowed_shifts_keep_each_kind_of_model(name, tmp_path):
    model = stirred(zoo.build(name))
    (saved,) = find_models(zoo.save(model, tmp_path))
    seen, unseen = (built_in_sample(saved, model, which) for which in (0, 1))
    expected = run(model, unseen, torch.float32)
    assert shift_at_random(model, seen)
    for key, found in run(model, unseen, torch.float32).items():
        assert error(found, expected[key]) < 1e-4
