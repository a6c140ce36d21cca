"""Scaled weights, against their producers' own encoders and decoders where those install."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fpconv
from tests.checkpoints import assert_equal, saved, sharded, tensors_in, weights
from tests.oracles import assert_same_values, expected
from tests.quantised import quantise

E4M3 = torch.float8_e4m3fn
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
Q = (weights(200, 300) * 100).clamp(-448, 448).to(E4M3)
S = weights(2, 3).abs() / 100


def random_bytes(*shape, low=0, high=256):
    return torch.randint(
        low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


def folder_of(here, *shards, settings=FP8):
    return sharded(
        here / "m", shards, {"dtype": "bfloat16", "text_config": {"quantization_config": settings}}
    )


def decoded(here, *shards, settings=FP8):
    fpconv.cast_file(folder_of(here, *shards, settings=settings), "out", "fp32")
    assert json.loads((here / "out/config.json").read_text()) == {
        "dtype": "float32",
        "text_config": {},
    }
    return tensors_in(here / "out")


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP4A16", "NVFP4"]
)
def test_compressed_tensors(here, preset):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 192,
        "intermediate_size": 320,
        "num_attention_heads": 2,
        "vocab_size": 50,
    }
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    )
    quantise(model, preset, "m", max_shard_size="100KB")
    report = fpconv.cast_file("m", "out", "fp32")
    assert sum(tensor.scaled for tensor in report.tensors) == 7 and report.warnings == []
    dense, loading = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(loading.values()) and not hasattr(dense.config, "quantization_config")
    for name, ours in dense.state_dict().items():
        theirs = model.state_dict()[name]
        # The library decodes NVFP4 in bfloat16, in two steps. All else is exact.
        torch.testing.assert_close(
            ours, theirs.float(), atol=0, rtol=2**-7 if preset == "NVFP4" else 0
        )


@pytest.mark.parametrize(("block", "scale_fmt"), [((128, 128), "float"), ((32, 64), "ue8m0")])
def test_transformers_block_fp8(here, block, scale_fmt):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    dense = {"fc.weight": weights(640, 1152), "experts.up_proj": weights(3, 256, 384)}
    stored = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(dense)
    wanted = {
        name: Fp8Dequantize(None)._dequantize_one(
            stored[name], stored[f"{name}_scale_inv"], torch.float32
        )
        for name in dense
    }
    elements = {name: stored.pop(name) for name in dense}
    assert_equal(decoded(here, stored, elements, settings=config.to_dict()), wanted)


@pytest.mark.parametrize("scale_name", ["w1.weight_scale_inv", "w1.scale"])
def test_fp4_experts_in_int8(here, scale_name):
    packed, scales = random_bytes(70, 64).view(torch.int8), random_bytes(70, 4, low=100, high=140)
    stored = {"w1.weight": packed, scale_name: scales.view(torch.float8_e8m0fnu)}
    wanted = Fp8Dequantize(None)._dequantize_one(packed, scales, torch.float32)
    assert_equal(decoded(here, stored), {"w1.weight": wanted})


def test_gpt_oss_is_transposed(here):
    blocks, scales = random_bytes(3, 416, 13, 16), random_bytes(3, 416, 13, low=100, high=140)
    stored = [{"mlp.down_proj_blocks": blocks}, {"mlp.down_proj_scales": scales}]
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_equal(
        decoded(here, *stored, settings={"quant_method": "mxfp4"}), {"mlp.down_proj": wanted}
    )


def test_modelopt_nvfp4(run, here):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    quantised, scale, overall = NVFP4QTensor.quantize(weights(40, 96), block_size=16)
    wanted = quantised.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    stored = {
        "fc.weight": quantised._quantized_data,
        "fc.weight_scale": scale,
        "fc.weight_scale_2": overall,
    }
    folder = sharded(
        here / "m",
        [stored | {"fc.input_scale": torch.tensor(1.0), "attn.k_scale": torch.tensor(1.0)}],
    )
    run("cast", "m", "--to", "fp32").refused("no modelopt config")
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    )
    fpconv.cast_file("m", "out", "fp32")
    torch.testing.assert_close(tensors_in(here / "out"), {"fc.weight": wanted}, atol=0, rtol=2**-22)
    assert not (here / "out/hf_quant_config.json").exists()


def _note(fmt):
    return torch.tensor(list(json.dumps({"format": fmt}).encode()), dtype=torch.uint8)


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


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_partial_blocks_are_rounded_once_and_every_command_sees_one_tensor(here, backend):
    q, s = (weights(576, 2000) * 99).clamp(-448, 448).to(E4M3), weights(5, 16).abs()
    exact = (
        q.double() * s.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[:576, :2000]
    ).numpy()
    folder_of(here, {"fc.weight": q}, {"fc.weight_scale_inv": s})
    wanted, cost = expected(exact, "bfloat16")
    report = fpconv.cast_file("m", "out", "bf16", backend=backend)
    assert_same_values(tensors_in(here / "out")["fc.weight"].float().numpy(), wanted)
    assert (
        report.totals.to_dict()
        == cost
        == fpconv.stats("m", backend="numpy").totals.costs["bfloat16"].to_dict()
    )
    assert fpconv.diff("m", "out").is_rounding
    np.testing.assert_equal(fpconv.load("m"), {"fc.weight": exact.astype(np.float32)})


def test_a_kept_weight_keeps_its_scales(run, here):
    scales = {
        "a.weight_scale_inv": S,
        "b.weight_scale_inv": S.clone(),
        "a.input_scale": S[0, :1].clone(),
    }
    folder_of(here, {"a.weight": Q, "b.weight": Q.clone()}, scales)
    assert (
        "keep their scales"
        in run("cast", "m", "--to", "bf16", "--keep", "a.weight", "-o", "out").err
    )
    result = tensors_in(here / "out")
    assert result.pop("b.weight").dtype == torch.bfloat16
    assert_equal(result, {"a.weight": Q, "a.weight_scale_inv": S, "a.input_scale": S[0, :1]})
    settings = json.loads((here / "out/config.json").read_text())["text_config"][
        "quantization_config"
    ]
    assert settings == FP8 | {"modules_to_not_convert": ["lm_head", "b"]}
    assert fpconv.diff("m", "out").is_rounding
    run("cast", "m", "--to", "e5m2").refused("a.weight is a scaled weight", code=2)


_PAIR = {"fc.weight": Q, "fc.weight_scale_inv": S}
_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}},
}
REFUSED = {
    "its scale is missing": ({"fc.weight": Q}, FP8),
    "other.weight is quantised": (_PAIR | {"other.weight": Q.clone()}, None),
    "weight is missing": (_PAIR | {"other.weight_scale_inv": S.clone()}, FP8),
    "needs [2, 3]": (_PAIR | {"fc.weight_scale_inv": S.T.contiguous()}, FP8),
    "needs [4, 5]": (_PAIR, FP8 | {"weight_block_size": [64, 64]}),
    "malformed": (_PAIR, FP8 | {"weight_block_size": "big"}),
    "no config explains": ({"fc.weight": Q, "fc.scales": S}, None),
    "novel": (_PAIR, {"quant_method": "novel"}),
    "gptq": ({"w": S}, {"quant_method": "gptq"}),
    "GPTQ or AWQ": ({"fc.qweight": torch.zeros(2, dtype=torch.int32)}, None),
    "bitsandbytes": ({"fc.weight": random_bytes(4, 1), "fc.weight.absmax": S}, None),
    "int4": ({"fc.weight_packed": torch.zeros(2, dtype=torch.int32)}, _INT4),
    "integer scheme": (
        {"fc.weight": torch.zeros(2, 3, dtype=torch.int8), "fc.weight_scale": S},
        None,
    ),
    "pre_quant_scale": (_PAIR | {"fc.pre_quant_scale": S.clone()}, FP8),
    "zero points": (_PAIR | {"fc.weight_zero_point": torch.ones(1)}, FP8),
    "ComfyUI's nvfp4": (
        {
            "fc.weight": random_bytes(2, 8),
            "fc.weight_scale": Q[:2, :1].clone(),
            "fc.weight_scale_2": S[0, 0],
            "fc.comfy_quant": _note("nvfp4"),
        },
        None,
    ),
    "global scale": (
        {"fc.weight_packed": random_bytes(2, 16), "fc.weight_scale": Q[:2, :2].clone()},
        None,
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(run, here, words):
    folder_of(here, REFUSED[words][0], settings=REFUSED[words][1])
    run("cast", "m", "--to", "bf16").refused(words)
    assert [path.name for path in here.iterdir()] == ["m"]


def test_plain_fp8_is_an_ordinary_tensor(here):
    plain = {"fc.weight": Q, "norm.scale": S, "gate": Q.clone(), "gate_scale": S[0, :1].to(E4M3)}
    saved(here / "m.safetensors", plain)
    fpconv.cast_file("m.safetensors", to="fp32")
    assert_equal(load_file("m.fp32.safetensors"), {name: t.float() for name, t in plain.items()})


def test_learned_parameters_with_a_scales_name_survive(here):
    learned = {"attn.q_scale": weights(4)}
    saved(here / "m.safetensors", {"fc.weight": Q, "fc.weight_scale": S[0, 0]} | learned)
    fpconv.cast_file("m.safetensors", to="fp32")
    wanted = {name: tensor.float() for name, tensor in learned.items()}
    assert_equal(load_file("m.fp32.safetensors"), wanted | {"fc.weight": Q.float() * S[0, 0]})
