"""A language model run from its files, against the same model loaded whole by transformers."""

import threading

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fpconv
from fpconv.inference.saved import find_models
from fpconv.inference.torch import arithmetic
from fpconv.inference.torch.deferred import Deferred
from fpconv.inference.torch.layerwise import Matrix, NotLayerwiseError, open_layerwise
from tests.checking import zoo
from tests.rescaling.planted import error

IDS = torch.randint(3, 290, (3, 20), generator=torch.Generator().manual_seed(0))
QUICK = ["gpt2", "gemma2", "mixtral", "granitemoe", "jamba"]
OTHERS = """
    bamba bloom codegen cohere2 deepseek_v3 falcon falcon_mamba gemma3_text gemma3n_text glm4_moe
    gpt_bigcode gpt_neox gpt_oss gptj lfm2 llama llama4_text mamba mamba2 mistral mpt olmo2 olmoe
    opt phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next rwkv smollm3 stablelm
    starcoder2 xglm
"""


def opened(folder, dtype=torch.float32):
    return open_layerwise(*find_models(folder), dtype)


def load_whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model, ids=IDS):
    (outputs,) = model.run([ids])
    return torch.cat([model.logits(rows) for rows in outputs["hidden"].split(25)])


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return zoo.save(zoo.language_model("mixtral").bfloat16(), tmp_path_factory.mktemp("mixtral"))


@pytest.mark.parametrize(
    "family",
    [
        *QUICK,
        *(pytest.param(f, marks=pytest.mark.exhaustive) for f in OTHERS.split()),
    ],
)
@torch.no_grad()
def test_it_computes_what_transformers_does(tmp_path, monkeypatch, family):
    monkeypatch.setattr(arithmetic, "_BLOCK", 1000)
    zoo.language_model(family).bfloat16().save_pretrained(tmp_path, max_shard_size="100kB")
    whole = load_whole(tmp_path)
    inputs = []
    with opened(tmp_path) as model:
        for name in model.blocks:
            whole.get_submodule(name).register_forward_hook(lambda *call: inputs.append(call[2]))
        wanted = whole(IDS, use_cache=False).logits.flatten(0, 1)
        last = inputs[-1]
        assert error(logits_of(model), wanted) < 1e-4
        for layer in model.layers([IDS[:1], IDS[1:]]):
            outputs = layer.run()
        first = (lambda out: out) if isinstance(last, torch.Tensor) else (lambda out: out[0])
        assert error(torch.cat([first(output) for output in outputs]), first(last)) < 1e-4
        prompts = IDS[:, :5]
        whole.generation_config = transformers.GenerationConfig(max_new_tokens=3)
        written = whole.generate(prompts, attention_mask=torch.ones_like(prompts))[:, 5:]
        assert torch.equal(model.generate(prompts, 3), written)
        assert torch.equal(model.generate(prompts, 3, in_memory=True), written)


def test_loading_reads_no_matrix_whole_and_a_pass_reads_each_once(mixtral, monkeypatch):
    monkeypatch.setattr(arithmetic, "_BLOCK", 1000)
    with opened(mixtral) as model:
        sizes = []
        for tensor in model.weights.tensors.values():
            read = tensor.read
            tensor.read = lambda at, out, read=read: sizes.append(out.size) or read(at, out)
        held = [p.stored.values for p in model.module.parameters()]
        assert all(isinstance(values, Deferred) for values in held)
        model.run([IDS])
        counts = [tensor.count for tensor in model.weights.tensors.values()]
        assert 0.7 * sum(counts) < sum(sizes) <= sum(counts)


def test_an_observer_sees_each_stored_matrix_s_inputs(mixtral):
    whole, wanted, seen = load_whole(mixtral), {}, {}
    layer = whole.model.layers[1]
    layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: wanted.update(o=args[0]))
    layer.mlp.experts.register_forward_pre_hook(lambda _, args: wanted.update(experts=args))
    whole(IDS)
    with opened(mixtral) as model:
        for paused in model.layers([IDS[:2], IDS[2:]]):
            paused.run(lambda matrices, rows: seen.setdefault(matrices, []).append(rows))
    rows = {matrices: torch.cat(parts) for matrices, parts in seen.items()}
    attention = rows[(Matrix("model.layers.1.self_attn.o_proj.weight"),)]
    assert error(attention, wanted["o"].flatten(0, 1)) < 1e-5
    expert = "model.layers.1.block_sparse_moe.experts.2"
    found = rows[Matrix(f"{expert}.w1.weight"), Matrix(f"{expert}.w3.weight")]
    tokens, chosen, _ = wanted["experts"]
    routed = tokens[(chosen == 2).any(1)]
    assert 0 < len(found) == len(routed) < IDS.numel()
    assert error(found.T @ found, routed.T @ routed) < 1e-5


def test_a_stacked_expert_is_named_by_its_index(tmp_path):
    zoo.language_model("granitemoe").save_pretrained(tmp_path)
    seen = set()
    with opened(tmp_path) as model:
        next(model.layers([IDS])).run(lambda matrices, rows: seen.update(matrices))
        stacked = {name for name, t in model.weights.tensors.items() if len(t.shape) == 3}
    wanted = {Matrix(name, (e,)) for name in stacked if ".0." in name for e in range(4)}
    assert len(wanted) == 8
    assert wanted < seen


@torch.no_grad()
def test_a_replaced_weight_is_used_unrounded_and_can_be_put_back(mixtral):
    whole = load_whole(mixtral)
    before = whole(IDS).logits.flatten(0, 1)
    name, values = "model.layers.0.block_sparse_moe.experts.1.w3.weight", torch.randn(48, 32)
    whole.model.layers[0].mlp.experts.gate_up_proj[1, 48:] = values
    after = whole(IDS, output_hidden_states=True)
    with opened(mixtral) as model:
        layers = model.layers([IDS])
        next(layers).run()
        model.weights.replace(name, values)
        assert error(logits_of(model), after.logits.flatten(0, 1)) < 1e-5
        layers.close()
        layers = model.layers([IDS])
        next(layers)
        assert error(next(layers).calls[0].args[0], after.hidden_states[1]) < 1e-5
        layers.close()
        model.weights.replace(name, None)
        assert error(logits_of(model), before) < 1e-5
        with pytest.raises(ValueError, match="shape"):
            model.weights.replace(name, values.T)
    assert not [thread for thread in threading.enumerate() if type(thread).__name__ == "_Pass"]


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-channel"])
@torch.no_grad()
def test_scaled_weights_are_decoded_as_their_own_library_decodes_them(tmp_path, scheme):
    zoo.language_model("llama", intermediate_size=64).bfloat16().save_pretrained(tmp_path / "a")
    fpconv.cast_file(tmp_path / "a", tmp_path / "b", scheme)
    source, scaled = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(IDS).logits.flatten(0, 1)
        for name in "ab"
    )
    with opened(tmp_path / "b", None) as model:
        assert error(logits_of(model), scaled) < error(source, scaled) / 2


def test_other_kinds_of_model_are_refused(tmp_path):
    zoo.build("T5ForConditionalGeneration").save_pretrained(tmp_path)
    with pytest.raises(NotLayerwiseError, match="not a causal language model"), opened(tmp_path):
        pass


STEPS = {
    "transpose": lambda x, n: x.transpose(n % x.ndim, -1),
    "slice": lambda x, n: x.narrow(
        n % x.ndim, x.shape[n % x.ndim] // 2, 1 + (x.shape[n % x.ndim] > 2)
    ),
    "tail": lambda x, n: x[..., -2:],
    "select": lambda x, n: x.select(n % x.ndim, -1) if x.ndim > 1 else x,
    "stack": lambda x, n: torch.stack([x, x.clone()], n % (x.ndim + 1)),
    "cat": lambda x, n: torch.cat([x, x.narrow(n % x.ndim, 0, 1), x], n % x.ndim),
    "chunk": lambda x, n: x.chunk(2, n % x.ndim)[-1],
    "flatten": lambda x, n: x.reshape(-1, x.shape[-1]),
    "repeat": lambda x, n: x.expand(2, *x.shape),
    "contiguous": lambda x, n: x.contiguous(),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 11)), max_size=6))
@settings(max_examples=150)
def test_a_deferred_tensor_is_what_torch_would_have_made(steps):
    wanted = torch.arange(60.0).reshape(3, 4, 5)
    found = Deferred.of(wanted)
    for name, number in steps:
        wanted, found = STEPS[name](wanted, number), STEPS[name](found, number)
    assert isinstance(found, Deferred)
    assert torch.equal(found.whole(), wanted)
