"""Tiny models that have what makes real ones hard to round, and far less text than they get."""

from functools import cache

import numpy as np
import pytest
import torch

from tests.checking import zoo

SIZES = {"hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 64}
CHANGES = {
    "llama": {"head_dim": 16, "attention_bias": True},
    "qwen3_moe": {"moe_intermediate_size": 32},
}


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr("fpconv.calibrate.text.TOKENS", 1024)
    monkeypatch.setattr("fpconv.calibrate.text._WINDOW", 16)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(map(chr, random.integers(32, 127, 3000))))
    return path


@torch.no_grad()
def build(family, **changes):
    """Its inputs are correlated, and a few channels are far larger than the rest."""
    model = zoo.language_model(family, **SIZES | CHANGES.get(family, {}) | changes)
    for name, values in model.named_parameters():
        if values.ndim > 1:
            values.normal_(0, 0.04)
        elif "norm" in name and "layers" in name:
            values[::8] += 3
    embedding = model.get_input_embeddings().weight
    embedding += torch.randn(len(embedding), 6) @ torch.randn(6, embedding.shape[1]) * 0.15
    return model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @cache
    def save(family, dtype=torch.bfloat16, **changes):
        return zoo.save(build(family, **changes).to(dtype), tmp_path_factory.mktemp(family))

    return save
