"""`fpconv.rescale` on small models from transformers' own classes."""

import pytest
import torch

import fpconv
from tests.rescale.planted import error, language_model, output, scale, tokens

EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
PLANTED = {
    "tied embeddings": (
        "llama",
        {"tie_word_embeddings": True},
        {"embed_tokens.weight": 30, "up_proj.weight": 100, "down_proj.weight": 2000},
    ),
    "biases and positions": (
        "gpt2",
        {},
        {"wte.weight": 30, "wpe.weight": 30, "c_fc.weight": 30, "mlp.c_proj.weight": 2e4},
    ),
    "a scaled, tied embedding": (
        "gemma",
        {},
        {"embed_tokens.weight": 5, "up_proj.weight": 100, "down_proj.weight": 2000},
    ),
    "(1 + w) norms that feed the stream": ("gemma3_text", {}, {"embed_tokens.weight": 5}),
    "fused gate and up": ("phi3", {}, {"gate_up_proj.weight": 400, "down_proj.weight": 1e-4}),
    "fused experts": (
        "mixtral",
        EXPERTS,
        {"embed_tokens.weight": 30, "gate_up_proj": 400, "experts.down_proj": 1e-1},
    ),
}


def planted(name):
    family, settings, factors = PLANTED[name]
    model = scale(language_model(family, **settings), factors)
    for key, weight in model.named_parameters():
        if family == "gemma3_text" and ".post_" in key:
            weight.data.uniform_(20, 4e4 if "feedforward" in key else 200)
    return model


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_overflow_is_repaired(name):
    model, unseen = planted(name), tokens(1)
    expected = output(model, unseen, torch.float32)
    assert error(output(model, unseen, torch.float16), expected) > 0.05
    fpconv.rescale(model, {"input_ids": tokens(0, count=12)})
    assert error(output(model, unseen, torch.float32), expected) < 3e-4
    assert error(output(model, unseen, torch.float16), expected) < 5e-3


def test_an_epsilon_in_the_config_is_scaled_with_the_stream(tmp_path):
    model = language_model("llama", rms_norm_eps=1e-3)
    scale(model, {"up_proj.weight": 100, "down_proj.weight": 2000})
    expected = output(model, tokens(1), torch.float32)
    report = fpconv.rescale(model, tokens(0))
    (exponent,) = report.shifts["model.embed_tokens.weight"].exponents
    assert model.config.rms_norm_eps == 1e-3 * 4.0**exponent
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert error(output(each, tokens(1), torch.float32), expected) < 1e-6
