"""A run with weights cast as they are used, against torch's own `.to(dtype)`."""

import copy
from math import inf

import pytest
import torch
from torch import nn

from fpconv.checking.judge import compare_outputs, measure_difference
from fpconv.inference.saved import find_models
from fpconv.inference.torch import arithmetic
from fpconv.inference.torch.deferred import Deferred
from fpconv.inference.torch.evaluator import tensors_in
from fpconv.inference.torch.lazy import LazyWeight, lazy
from fpconv.inference.torch.loading import load, tensor_names
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.sample import given_sample
from tests.checking import zoo
from tests.checking.zoo import run


def error(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize("name", [*zoo.TRANSFORMERS, *zoo.DIFFUSERS])
def test_each_kind_runs_on_two_samples_as_it_does_in_its_own_library(tmp_path, name):
    model = zoo.build(name).bfloat16()
    (saved,) = find_models(zoo.save(model, tmp_path))
    module = load(saved).module
    first, second = (built_in_sample(saved, module, which) for which in (0, 1))
    assert not first.warnings
    found = run(module, first, torch.float32)

    plain = type(model).from_pretrained(tmp_path, torch_dtype=torch.float32)
    with torch.no_grad():
        wanted = dict(tensors_in(first.forward(plain, *first.args, **first.kwargs)))
    assert found.keys() == wanted.keys()
    assert max(error(found[key], wanted[key]) for key in wanted) < 1e-5
    others = compare_outputs(found, run(module, second, torch.float32), first)
    assert max(other.error for other in others.values()) > 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_round_as_torch_s_own_do(monkeypatch, dtype):
    """On small integers every sum is exact in float32, so the order of its terms is no excuse."""
    monkeypatch.setattr(arithmetic, "_BLOCK", 100)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Linear(14, 37), nn.Linear(37, 5, bias=False))
    for value in module.parameters():
        value.data = torch.randint(-9, 10, value.shape) + 1e-5
        value.data[value.abs() < 0.5] = 1
    given = torch.randint(-5, 6, (2, 3, 16)).float()
    found = run(module, given_sample(given, None), dtype)["output"]
    wanted = copy.deepcopy(module).to(dtype)(given.to(dtype))
    assert found.dtype == dtype
    assert torch.equal(found, wanted)
    assert not torch.equal(found.float(), module(given))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_a_model_in_float16_is_close_to_the_same_after_half(tmp_path, name):
    model = zoo.build(name)
    (saved,) = find_models(zoo.save(model, tmp_path))
    sample = given_sample({"input_ids": torch.arange(12)[None]}, None)
    found = run(load(saved).module, sample, torch.float16)["logits"]
    assert error(found, model.half()(**sample.kwargs).logits.detach()) < 1e-3


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "MixtralForCausalLM"])
def test_loading_in_float32_copies_no_weight(tmp_path, name):
    (saved,) = find_models(zoo.save(zoo.build(name).half(), tmp_path))
    for value in load(saved).module.parameters():
        assert isinstance(value, LazyWeight)
        held = value.stored.values
        assert (value.dtype, held.dtype) == (torch.float32, torch.float16)
        assert isinstance(held, Deferred) or not held.untyped_storage().resizable()


def test_a_lazy_weight_rounds_at_each_cast_and_never_writes_to_its_source():
    source = torch.tensor([[1.001, 70000.0], [3.0, 4.0]])
    weight = lazy(lazy(source, torch.float16), torch.float32)
    assert weight.tolist() == source.half().float().tolist()
    row = weight[1]
    weight.t()[0].mul_(2)
    assert row.tolist() == [6.0, 4.0]
    assert source[1].tolist() == [3.0, 4.0]


def test_parameters_are_traced_to_their_names_in_the_files(tmp_path):
    from safetensors import safe_open

    model = zoo.build("MixtralForCausalLM", tie_word_embeddings=True)
    (saved,) = find_models(zoo.save(model, tmp_path))
    stored = safe_open(tmp_path / "model.safetensors", "pt").keys()
    names = tensor_names(load(saved).module, stored)
    assert names["lm_head.weight"] == ["model.embed_tokens.weight"]
    assert sorted(names["model.layers.0.mlp.experts.gate_up_proj"]) == [
        f"model.layers.0.block_sparse_moe.experts.{expert}.{part}.weight"
        for expert in (0, 1)
        for part in ("w1", "w3")
    ]
    assert {name for sources in names.values() for name in sources} == set(stored)


def test_the_figures_for_logits_are_scipy_s():
    from scipy.special import softmax
    from scipy.stats import entropy

    torch.manual_seed(0)
    wanted = torch.randn(2, 50, 30, dtype=torch.float64)
    found = wanted + 0.3 * torch.randn_like(wanted)
    result = measure_difference(wanted, found, is_logits=True)
    assert result.error == pytest.approx(error(found, wanted))
    assert result.top1 == (wanted.argmax(-1) == found.argmax(-1)).sum().item() / 100
    p, q = (softmax(values.numpy(), -1) for values in (wanted, found))
    assert result.kl == pytest.approx(entropy(p, q, axis=-1).mean())


def test_masked_values_and_padding_are_no_error_but_a_new_infinity_is():
    wanted = torch.tensor([1.0, -inf, torch.finfo(torch.float32).min])
    assert measure_difference(wanted, torch.tensor([1.0, -inf, -65504]).half()).error == 0
    assert measure_difference(wanted, torch.tensor([inf, -inf, -65504]).half()).not_finite == 1
    sample = given_sample({"attention_mask": torch.tensor([[1, 0]])}, None)
    sides = [{"x": torch.tensor([[[1.0], [padding]]])} for padding in (2.0, 9.0)]
    assert compare_outputs(*sides, sample)["x"].error == 0
    assert compare_outputs(sides[0], {}, sample)["x"].error == inf
