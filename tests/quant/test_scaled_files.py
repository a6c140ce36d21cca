"""Scaled weights that a file's own header or notes describe: ComfyUI's and torchao's.

Their libraries are no dependencies of ours, so the tests that need one are skipped without it.
"""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import assert_equal, saved, sharded, weights
from tests.quantised import (
    E4M3,
    E8M0,
    assert_ranges_agree,
    doubts,
    loaded,
    logits,
    random_bytes,
    tiny_model,
)

Q = (weights(200, 320) * 100).clamp(-448, 448).to(E4M3)
S = weights(2, 3).abs() / 100
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def cast(here, stored, metadata=None, warnings=()):
    """The dense tensors, and the metadata that is left."""
    saved(here / "m.safetensors", stored, metadata)
    report = fpconv.cast_file("m.safetensors", "out.safetensors", "fp32", force=True)
    assert doubts(report) == list(warnings)
    assert_ranges_agree(here / "m.safetensors")
    return load_file("out.safetensors"), safe_open("out.safetensors", "pt").metadata()


def in_tiles(scales):
    """By the offset that cuBLAS gives each scale."""
    row, column = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    height, width = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    tile = row // 128 * (width // 4) + column // 4
    tiled = torch.zeros(height * width, dtype=torch.uint8)
    tiled[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales.view(torch.uint8)
    return tiled.view(height, width).view(scales.dtype)


def times(values, scales):
    return values * scales.float().repeat_interleave(values.shape[1] // scales.shape[1], 1)


def _note(fmt, **more):
    return torch.tensor(list(json.dumps({"format": fmt} | more).encode()), dtype=torch.uint8)


_LAYERS = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "float8_e4m3fn"}}})}
COMFY = {
    "old": (
        {
            "fc.weight": Q,
            "fc.scale_weight": S[0, 0],
            "fc.scale_input": S[1, 1].clone(),
            "scaled_fp8": torch.zeros(2).to(E4M3),
        },
        {},
    ),
    "note": (
        {
            "fc.weight": Q.view(torch.uint8),
            "fc.weight_scale": S[0, 0],
            "fc.comfy_quant": _note("float8_e4m3fn"),
        },
        {},
    ),
    "metadata": ({"fc.weight": Q.view(torch.uint8), "fc.weight_scale": S[0, 0]}, _LAYERS),
}


@pytest.mark.parametrize("kind", COMFY)
def test_comfyui(here, kind):
    stored, metadata = COMFY[kind]
    saved(here / "m.safetensors", stored, metadata | {"title": "x"})
    fpconv.cast_file("m.safetensors", "out.safetensors", "fp32")
    assert_equal(load_file("out.safetensors"), {"fc.weight": Q.float() * S[0, 0]})
    assert safe_open("out.safetensors", "pt").metadata() == {"title": "x"}
    fpconv.cast_file("m.safetensors", "kept.safetensors", "bf16", keep="fc.weight")
    assert_equal(load_file("kept.safetensors"), stored)
    assert safe_open("kept.safetensors", "pt").metadata() == metadata | {"title": "x"}


def test_comfyuis_marker_applies_only_under_its_prefix(here):
    scaled = {f"unet.{name}": tensor for name, tensor in COMFY["old"][0].items()}
    result, _ = cast(here, scaled | {"text.fc.weight": Q.clone()})
    assert_equal(result, {"unet.fc.weight": Q.float() * S[0, 0], "text.fc.weight": Q.float()})
    bare = "unet.head.weight: no scale, despite scaled_fp8"
    result, _ = cast(here, scaled | {"unet.head.weight": Q.clone()}, warnings=[bare])
    assert_equal(result["unet.head.weight"], Q.float())


def test_comfyuis_nvfp4_has_the_high_nibble_first_and_may_be_padded(here):
    codes, scales = random_bytes(144, 96, high=16), random_bytes(144, 6, low=8, high=99).view(E4M3)
    codes[140:] = 0
    stored = {
        "fc.weight": codes[:, ::2] << 4 | codes[:, 1::2],
        "fc.weight_scale": in_tiles(scales).view(torch.uint8),
        "fc.weight_scale_2": torch.tensor(0.25),
        "fc.comfy_quant": _note("nvfp4"),
    }
    wanted = times(FP4_VALUES[codes.long()], scales) / 4
    assert_equal(cast(here, stored | {"fc.bias": weights(140)})[0]["fc.weight"], wanted[:140])
    padded = "fc.weight: the zeros at the end may be padding"
    assert_equal(cast(here, stored, warnings=[padded])[0], {"fc.weight": wanted})


def _torchao(kind, **data):
    entries = {"fc.weight": {"_type": kind, "_data": data}, "fc.bias": {"_type": "Tensor"}}
    described = {name: json.dumps(entry) for name, entry in entries.items()}
    return described | {"tensor_names": json.dumps([*entries]), "format": "pt"}


def test_torchao(here):
    rows = weights(200, 1).abs()
    stored = {"fc._weight_qdata": Q, "fc._weight_scale": rows, "fc.bias": weights(200)}
    result, metadata = cast(here, stored, _torchao("Float8Tensor", block_size=[1, 320]))
    assert_equal(result, {"fc.weight": Q.float() * rows, "fc.bias": weights(200)})
    assert metadata == {"format": "pt"}

    scales = random_bytes(200, 10, low=100, high=140).view(E8M0)
    element = {"_type": "torch.dtype", "_data": "float8_e4m3fn"}
    metadata = _torchao("MXTensor", block_size=32, elem_dtype=element, is_swizzled_scales=True)
    result, _ = cast(here, stored | {"fc._weight_scale": in_tiles(scales)}, metadata)
    assert_equal(result["fc.weight"], times(Q.float(), scales))


_QDATA = {"fc._weight_qdata": Q, "fc._weight_scale": S[:1, :1].clone()}
_SCALED = {"fc.weight": Q, "fc.weight_scale": S[0, 0]}
REFUSED = {
    "no metadata explains": (_QDATA, None),
    "torchao's Int4Tensor": (_QDATA, _torchao("Int4Tensor")),
    "torchao's MX fp6_e2m3": (_QDATA, _torchao("MXTensor", elem_dtype="fp6_e2m3")),
    "fc._weight_qdata is stored is malformed": (_QDATA, _torchao("Float8Tensor")),
    "ComfyUI's svdquant_w4a4": (_SCALED | {"fc.comfy_quant": _note("svdquant_w4a4")}, None),
    "rotated": (_SCALED | {"fc.comfy_quant": _note("nvfp4", convrot=True)}, None),
    "is not [200, 10] in tiles": (_SCALED | {"fc.comfy_quant": _note("mxfp8")}, None),
    "its scale is missing": ({"fc.weight": Q}, _LAYERS),
    "_quantization_metadata is malformed": (_SCALED, {"_quantization_metadata": "[]"}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(run, here, words):
    saved(here / "m.safetensors", *REFUSED[words])
    run("cast", "m.safetensors", "--to", "bf16").refused(words)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(256, 128), (150, 96)])
@pytest.mark.parametrize("fmt", ["float8_e4m3fn", "mxfp8", "nvfp4"])
def test_against_comfy_kitchen(here, fmt, shape):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    layout = getattr(kitchen, f"TensorCore{'FP8' if '_' in fmt else fmt.upper()}Layout")
    elements, params = layout.quantize(weights(*shape))
    parts = layout.state_dict_tensors(elements, params)
    stored = {f"fc.weight{ending}": part for ending, part in parts.items()}
    result, _ = cast(here, stored | {"fc.comfy_quant": _note(fmt), "fc.bias": weights(shape[0])})
    wanted = layout.dequantize(elements, params)[: shape[0]]
    torch.testing.assert_close(result["fc.weight"], wanted, atol=0, rtol=2**-22)


@pytest.mark.exhaustive
def test_against_torchao(here):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors import safetensors_support as support
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    matrix, experts, odd = weights(256, 384), weights(2, 128, 128), weights(70, 96)
    tensors = [
        *(Float8Tensor.from_hp(matrix, granularity=g) for g in (PerRow(), PerBlock([128, 128]))),
        *(Float8Tensor.from_hp(experts, granularity=g) for g in (PerRow(), PerRow(1), PerTensor())),
        Float8Tensor.from_hp(weights(8, 4, 3, 3), torch.float8_e5m2, PerTensor()),
    ]
    for values in (matrix, experts, odd):
        for swizzled in ({"is_swizzled_scales": True}, {"is_swizzled_scales": False}):
            for element in (E4M3, torch.float4_e2m1fn_x2):
                tensors.append(MXTensor.to_mx(values, element, 32, **swizzled))
            for overall in (None, torch.tensor(0.003)):
                tensors.append(NVFP4Tensor.to_nvfp4(values, per_tensor_scale=overall, **swizzled))
    named = {f"fc{number}.weight": tensor for number, tensor in enumerate(tensors)}
    result, metadata = cast(here, *support.flatten_tensor_state_dict(named))
    wanted = {name: tensor.dequantize(torch.float32) for name, tensor in named.items()}
    torch.testing.assert_close(result, wanted, atol=0, rtol=2**-22)
    assert not metadata

    fpconv.cast_file("m.safetensors", "kept.safetensors", "fp32", keep="fc0.*")
    metadata = safe_open("kept.safetensors", "pt").metadata()
    mixed, rest = support.unflatten_tensor_state_dict(load_file("kept.safetensors"), metadata)
    assert not rest and isinstance(mixed.pop("fc0.weight"), Float8Tensor)
    assert_equal(mixed, {name: result[name] for name in named if name != "fc0.weight"})


@pytest.mark.exhaustive
def test_a_torchao_folder_runs_in_transformers(here):
    quantization = pytest.importorskip("torchao.quantization")
    from transformers import AutoModelForCausalLM, TorchAoConfig

    tiny_model().save_pretrained("dense")
    settings = TorchAoConfig(quantization.Float8WeightOnlyConfig())
    model = AutoModelForCausalLM.from_pretrained("dense", quantization_config=settings)
    model.save_pretrained("m", max_shard_size="100KB")
    for name, keep in (("out", []), ("kept", ["*.mlp.*"])):
        fpconv.cast_file("m", name, "fp32", keep=keep)
        torch.testing.assert_close(logits(loaded(name)), logits(model))


def test_torchao_without_its_safetensors_form_is_refused(run, here):
    config = {"quantization_config": {"quant_method": "torchao"}}
    sharded(here / "m", [{"fc.weight": S}], config, "pytorch_model.bin")
    run("cast", "m", "--to", "bf16").refused("torchao")
