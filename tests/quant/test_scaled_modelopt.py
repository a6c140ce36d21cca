"""ModelOpt's layouts, against its own exporter and decoder."""

import json

import modelopt.torch.quantization as mtq
import pytest
import torch
from huggingface_hub import hf_hub_download
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.diffusers_utils import pad_nvfp4_weights, swizzle_nvfp4_scales
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors import safe_open
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import saved, sharded, tensors_in, weights
from tests.quantised import assert_ranges_agree, loaded, logits, tiny_model

# The most that rounding to each format can cost normal values, as a relative error.
RECIPES = {
    "FP8_DEFAULT_CFG": 0.03,
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": 0.03,
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": 0.03,
    "MXFP8_DEFAULT_CFG": 0.03,
    "MXFP4_DEFAULT_CFG": 0.13,
    "W4A8_MXFP4_FP8_CFG": 0.13,
    "NVFP4_DEFAULT_CFG": 0.11,
    "W4A16_NVFP4_CFG": 0.11,
    "W4A8_NVFP4_FP8_CFG": 0.11,
}
HEADER = {"quantization_config": json.dumps({"quant_algo": "NVFP4", "quant_method": "modelopt"})}


def export(model, recipe, calibrate):
    mtq.quantize(model, getattr(mtq, recipe), calibrate)
    for name, module in model.named_modules():
        if name.endswith("quantizer"):  # simulating most of these formats needs a GPU
            module.forward = lambda values: values
    export_hf_checkpoint(model, torch.float32, export_dir="m")


def assert_within(got, wanted, error):
    assert got.keys() == wanted.keys()
    for name, values in wanted.items():
        assert got[name].shape == values.shape
        assert (got[name] - values).norm() <= error * values.norm(), name


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "family",
    ["llama4", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ("gpt-oss", "qwen-moe"))],
)
def test_exports_run_in_transformers(here, family, recipe):
    export(tiny_model(family), recipe, logits)
    assert fpconv.cast_file("m", "out", "fp32").warnings == []
    assert not (here / "out/hf_quant_config.json").exists()
    dense = loaded("out")
    assert_within(dense.state_dict(), tiny_model(family).state_dict(), RECIPES[recipe])
    assert logits(dense).isfinite().all()
    assert_ranges_agree(here / "m")


def nvfp4(name, values):
    """The stored tensors, and ModelOpt's decoding of them."""
    quantised, scale, overall = NVFP4QTensor.quantize(values, block_size=16)
    dense = quantised.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    parts = {"": quantised._quantized_data, "_scale": scale, "_scale_2": overall}
    return {f"{name}.weight{ending}": part for ending, part in parts.items()}, dense


def test_nvfp4_needs_a_config(run, here):
    stored, wanted = nvfp4("fc", weights(40, 96))
    cache = {"fc.input_scale": torch.tensor(1.0), "attn.k_scale": torch.tensor(1.0)}
    folder = sharded(here / "m", [stored | cache])
    run("cast", "m", "--to", "fp32").refused("no modelopt config")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    fpconv.cast_file("m", "out", "fp32")
    torch.testing.assert_close(tensors_in(here / "out"), {"fc.weight": wanted}, atol=0, rtol=2**-22)


def test_mixed_precision_with_a_kept_weight(run, here):
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in "ab"}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    path = (
        sharded(here / "m", [nvfp4("a", weights(4, 32))[0], nvfp4("b", weights(4, 32))[0]])
        / "hf_quant_config.json"
    )
    path.write_text(json.dumps({"quantization": settings}))
    fpconv.cast_file("m", "out", "bf16", keep="a.weight")
    after = json.loads((here / "out" / path.name).read_text())["quantization"]
    assert (list(after["quantized_layers"]), after["exclude_modules"]) == (["a"], ["b"])
    layers["b"]["quant_algo"] = "W4A16_AWQ"
    path.write_text(json.dumps({"quantization": settings}))
    run("cast", "m", "--to", "bf16").refused("ModelOpt's W4A16_AWQ")


@pytest.mark.parametrize("swizzle", [swizzle_nvfp4_scales, dict])
@pytest.mark.parametrize("padding", ["row", "row_col"])
def test_one_layer_that_does_not_fill_its_tiles_tells_for_all(here, swizzle, padding):
    (whole, wanted), (odd, odd_wanted) = nvfp4("a", weights(256, 256)), nvfp4("b", weights(40, 96))
    stored = swizzle(pad_nvfp4_weights(whole | odd | {"b.bias": weights(40)}, padding))
    saved(here / "m.safetensors", stored, HEADER)
    assert fpconv.cast_file("m.safetensors", "out.safetensors", "fp32").warnings == []
    wanted = {"a.weight": wanted, "b.weight": odd_wanted, "b.bias": weights(40)}
    torch.testing.assert_close(load_file("out.safetensors"), wanted, atol=0, rtol=2**-22)
    assert not safe_open("out.safetensors", "pt").metadata()
    assert_ranges_agree(here / "m.safetensors")


def assert_order_is_inferred(here, stored, wanted):
    for swizzle, verdict in ((dict, "it did not"), (swizzle_nvfp4_scales, "it did")):
        saved(here / "m.safetensors", swizzle(stored), HEADER)
        (warning,) = fpconv.cast_file("m.safetensors", to="fp32", force=True).warnings
        assert warning.endswith(verdict)
        torch.testing.assert_close(load_file("m.fp32.safetensors"), wanted, atol=0, rtol=2**-22)


def test_rows_of_unlike_sizes_tell_the_order(here):
    stored, wanted = {}, {}
    for n in range(8):
        parts, wanted[f"{n}.weight"] = nvfp4(
            n, weights(256, 256) * (weights(256, 1, seed=n) / 4).exp()
        )
        stored |= parts
    assert_order_is_inferred(here, stored, wanted)


@pytest.mark.models
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "openai/whisper-tiny"])
def test_trained_weights_tell_the_order(here, name):
    stored, wanted = {}, {}
    for key, values in load_file(hf_hub_download(name, "model.safetensors")).items():
        if values.dim() == 2 and not any(size % 128 for size in values.shape):
            parts, wanted[key] = nvfp4(key.removesuffix(".weight"), values)
            stored |= parts
    assert_order_is_inferred(here, stored, wanted)


def test_scales_whose_order_nothing_tells_are_refused(run, here):
    layers = (nvfp4(name, weights(256, 256, seed=ord(name)))[0] for name in "abcdefghij")
    stored = swizzle_nvfp4_scales({k: v for layer in layers for k, v in layer.items()})
    saved(here / "m/model.safetensors", stored, HEADER)
    (here / "m/config.json").write_text('{"quantization_config": {"quant_algo": "NVFP4"}}')
    run("cast", "m", "--to", "bf16").refused("may have swizzled")
    comfy = {"_quantization_metadata": '{"layers": {"a": {"format": "nvfp4"}}}'}
    saved(here / "m/model.safetensors", stored, HEADER | comfy)
    run("cast", "m", "--to", "bf16").refused("both ModelOpt's and ComfyUI's")


def test_flattened_conv3d_runs_in_diffusers(run, here):
    from diffusers import AutoencoderKLWan
    from modelopt.torch.export.hf_export_handlers import _export_quantized_conv3d_weight

    torch.manual_seed(0)
    sizes = {"base_dim": 6, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
    model = AutoencoderKLWan(**sizes, temperal_downsample=[False, True])
    model.save_pretrained("m")
    wanted, video = load_file("m/diffusion_pytorch_model.safetensors"), weights(1, 3, 5, 8, 8)
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(video))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv3d):
            _export_quantized_conv3d_weight(module, torch.float32)
    stored = {k: v for k, v in model.state_dict().items() if "quantizer" not in k}
    saved(here / "m/diffusion_pytorch_model.safetensors", stored)
    settings = {"quant_algo": "NVFP4", "config_groups": {"g": {"targets": ["Conv3d"]}}}
    config = json.loads((here / "m/config.json").read_text()) | {"quantization_config": settings}
    (here / "m/config.json").write_text(json.dumps(config))

    fpconv.cast_file("m", "out", "fp32")
    dense = AutoencoderKLWan.from_pretrained("out")
    assert_within(dense.state_dict(), wanted, 0.14)  # some weights have only a few values
    assert dense(video).sample.shape == video.shape
    (here / "m/config.json").write_text(json.dumps(config | {"_class_name": "Other"}))
    run("cast", "m", "--to", "bf16").refused("flattened Conv3d")
