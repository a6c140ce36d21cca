"""Small models with an overflow planted in them, and plain torch as the judge of a repair."""

from copy import deepcopy

import torch
from torch import nn

BIG = 3e5  # no power of two, so that a repair cannot simply undo the planting


def error(found, expected):
    found, expected = found.double(), expected.double()
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


@torch.no_grad()
def output(module, inputs, dtype):
    result = (
        deepcopy(module)
        .eval()
        .to(dtype)(inputs.to(dtype) if inputs.is_floating_point() else inputs)
    )
    return result if isinstance(result, torch.Tensor) else result[0]


@torch.no_grad()
def scale(module, factors):
    """Multiply each parameter whose name ends as a key does."""
    for ending, factor in factors.items():
        matching = [p for name, p in module.named_parameters() if name.endswith(ending)]
        assert matching, ending
        for parameter in matching:
            parameter *= factor
    return module


class Net(nn.Module):
    """`Net(lambda m, x: m.b(m.a(x)), a=..., b=...)`"""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def language_model(family, **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 96,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(seed, count=24):
    return torch.randint(3, 96, (2, count), generator=torch.Generator().manual_seed(seed))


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
