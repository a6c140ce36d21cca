"""Scaled checkpoints made by their producers' own libraries, and ways to judge their decoding."""

import json

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import fpconv
from fpconv.containers import safetensors
from fpconv.containers.base import ReadOptions
from fpconv.quant.reading import pair_scales
from tests.checkpoints import sharded, tensors_in

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_FAMILIES = {
    "llama": (transformers.LlamaConfig, {}),
    "llama4": (
        transformers.Llama4TextConfig,
        {"num_local_experts": 2, "intermediate_size_mlp": 64},
    ),
    "gpt-oss": (transformers.GptOssConfig, {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "qwen-moe": (
        transformers.Qwen3MoeConfig,
        {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128},
    ),
}


def tiny_model(family="llama", **changes):
    kind, own = _FAMILIES[family]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 50}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(kind(**sizes | counts | own | changes))
    model.config.architectures = [type(model).__name__]
    return model.eval()


def loaded(folder):
    """By transformers, which must find each weight that it wants, and no other."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(2, 40)[None]).logits.float()


def random_bytes(*shape, low=0, high=256):
    return torch.randint(
        low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


def folder_of(here, *shards, settings=FP8):
    return sharded(
        here / "m", shards, {"dtype": "bfloat16", "text_config": {"quantization_config": settings}}
    )


def doubts(report):
    """The start of each warning, but for the one that lists the markers which were dropped."""
    return [w.split(";")[0] for w in report.warnings if not w.startswith("dropped along with")]


def decoded(here, *shards, settings=FP8):
    report = fpconv.cast_file(folder_of(here, *shards, settings=settings), "out", "fp32")
    assert doubts(report) == []
    config = json.loads((here / "out/config.json").read_text())
    assert config == {"dtype": "float32", "text_config": {}}
    assert_ranges_agree(here / "m")
    return tensors_in(here / "out")


def _scaled_weights(source, backend):
    paths = sorted(source.glob("*.safetensors")) if source.is_dir() else [source]
    shards = [safetensors.read(path, ReadOptions()) for path in paths]
    pair_scales(shards, source, backend)
    yield from (tensor for shard in shards for tensor in shard.tensors if tensor.parts)
    for shard in shards:
        shard.release()


def assert_ranges_agree(source):
    """A chunk may start and end anywhere. On both back ends it must match its part of the whole."""
    random = np.random.default_rng(0)
    for twins in zip(*(_scaled_weights(source, b) for b in ("numpy", "numba")), strict=True):
        whole = twins[0].read_all().copy()
        for start, last in np.sort(random.integers(whole.size, size=(8, 2))).tolist():
            for tensor in twins:
                piece = tensor.read(start, np.empty(last + 1 - start, whole.dtype))
                assert np.array_equal(piece, whole[start : last + 1]), tensor.name


def _peaks(weight, shape, args):
    """The largest magnitude under each scale."""
    if args.strategy == "tensor":
        return weight.abs().max().reshape(shape)
    height, width = args.block_structure or (1, args.group_size or weight.shape[1])
    pooled = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)
    return pooled.reshape(shape)


@torch.no_grad()
def quantise(model, preset, folder, weights=None, ignore=(), **saving):
    """Save `model` quantised. It is left holding the library's own decoding of that.

    `weights` changes the preset's settings.
    """
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", *ignore])
    scheme = config.config_groups[preset]
    scheme.weights = scheme.weights.model_copy(update=weights)
    apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        args, overall = module.quantization_scheme.weights, None
        peaks = _peaks(module.weight.float(), module.weight_scale.shape, args)
        for name, parameter in module.named_parameters():
            if name.startswith("input") and name.endswith("scale"):
                parameter.fill_(1)
        if hasattr(module, "weight_global_scale"):
            overall = generate_gparam(-peaks.max(), peaks.max())
            module.weight_global_scale.copy_(overall)
        lowest = -peaks if args.symmetric else -peaks * torch.rand(peaks.shape)
        scale, zero_point = calculate_qparams(lowest, peaks, args, global_scale=overall)
        module.weight_scale.copy_(scale)
        if not args.symmetric:
            module.weight_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
