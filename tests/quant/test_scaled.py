"""Scaled weights of transformers, DeepSeek, gpt-oss and Mistral, and what is refused."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations import fbgemm_fp8
from transformers.integrations.finegrained_fp8 import (
    Fp8Dequantize,
    FP8Embedding,
    Fp8Quantize,
    replace_with_fp8_linear,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fpconv
from tests.checkpoints import assert_equal, saved, sharded, tensors_in, weights
from tests.oracles import assert_same_values, expected
from tests.quantised import (
    E4M3,
    E8M0,
    FP8,
    assert_ranges_agree,
    decoded,
    folder_of,
    loaded,
    logits,
    random_bytes,
    tiny_model,
)

Q = (weights(200, 300) * 100).clamp(-448, 448).to(E4M3)
S = weights(2, 3).abs() / 100


def f4(packed):
    return packed.view(torch.float4_e2m1fn_x2)


def by_transformers(elements, scales):
    return Fp8Dequantize(None)._dequantize_one(elements, scales, torch.float32)


@pytest.mark.parametrize(("block", "scale_fmt"), [((128, 128), "float"), ((32, 64), "ue8m0")])
def test_transformers_block_fp8(here, block, scale_fmt):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    dense = {"fc.weight": weights(640, 1152), "experts.up_proj": weights(3, 256, 384)}
    stored = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(dense)
    wanted = {name: by_transformers(stored[name], stored[f"{name}_scale_inv"]) for name in dense}
    elements = {name: stored.pop(name) for name in dense}
    assert_equal(decoded(here, stored, elements, settings=config.to_dict()), wanted)


@pytest.mark.parametrize("scale_name", ["w1.weight_scale_inv", "w1.scale"])
def test_fp4_experts_in_int8(here, scale_name):
    packed, scales = random_bytes(70, 64).view(torch.int8), random_bytes(70, 4, low=100, high=140)
    stored = {"w1.weight": packed, scale_name: scales.view(E8M0)}
    wanted = by_transformers(packed, scales)
    assert_equal(decoded(here, stored), {"w1.weight": wanted})


def test_gpt_oss_is_transposed(here):
    blocks, scales = random_bytes(3, 416, 13, 16), random_bytes(3, 416, 13, low=100, high=140)
    stored = [{"mlp.down_proj_blocks": blocks}, {"mlp.down_proj_scales": scales}]
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_equal(
        decoded(here, *stored, settings={"quant_method": "mxfp4"}), {"mlp.down_proj": wanted}
    )


def test_original_gpt_oss_is_not_transposed(here):
    blocks, scales = random_bytes(3, 40, 5, 16), random_bytes(3, 40, 5, low=100, high=140)
    stored = {"mlp.mlp1_weight.blocks": blocks, "mlp.mlp1_weight.scales": scales}
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    folder = sharded(here / "m", [stored])
    fpconv.cast_file(folder, "out", "fp32")
    assert_equal(tensors_in(here / "out"), {"mlp.mlp1_weight": wanted})


@pytest.mark.parametrize("scale_name", ["w1.scale", "w1.weight_scale", "w1.weight_scale_inv"])
def test_f4_with_an_e8m0_scale_needs_no_config(here, scale_name):
    packed, scales = f4(random_bytes(70, 48)), random_bytes(70, 3, low=100, high=140).view(E8M0)
    q, s = Q[:128, :256].clone(), scales[:1, :2].clone()
    saved(
        here / "m.safetensors",
        {"w1.weight": packed, scale_name: scales, "q.weight": q, "q.scale": s},
    )
    fpconv.cast_file("m.safetensors", to="fp32")
    wanted = {"w1.weight": by_transformers(packed, scales), "q.weight": by_transformers(q, s)}
    assert_equal(load_file("m.fp32.safetensors"), wanted)
    assert_ranges_agree(here / "m.safetensors")


def test_mxfp8(here):
    q, scales = Q[:, :288].clone(), random_bytes(200, 9, low=100, high=140)
    stored = {"fc.weight": q, "fc.weight_scale_inv": scales}
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}
    assert_equal(
        decoded(here, stored, settings=settings), {"fc.weight": by_transformers(q, scales)}
    )


@pytest.mark.parametrize(("block", "columns"), [(None, 1), ([128, 128], 2)])
def test_fused_experts_have_a_row_of_scales_for_each_half(here, block, columns):
    q, scales = Q[:192, :256].clone().view(3, 64, 256), weights(3, 2, columns).abs()
    stored = {
        "experts.gate_up_proj": q,
        "experts.gate_up_proj_scale_inv": scales,
        "experts.gate_up_proj_activation_scale": torch.ones(3),
    }
    result = decoded(here, stored, settings=FP8 | {"weight_block_size": block})
    assert_equal(result, {"experts.gate_up_proj": by_transformers(q, scales)})


@pytest.mark.parametrize("names", [["table"], ["table.shard_0", "table.shard_1"]])
def test_fp8_embedding(here, names):
    table = FP8Embedding(200, 300)
    table.load_state_dict({"weight": Q, "weight_scale": S[0, :1]})
    stored = {f"{n}.weight": q.clone() for n, q in zip(names, Q.chunk(len(names)), strict=True)}
    result = decoded(here, stored, {"table.weight_scale": table.weight_scale.data})
    assert result.keys() == stored.keys()
    assert_equal(torch.cat([result[name] for name in stored]), table(torch.arange(200)))


def test_fbgemm(here, monkeypatch):
    def per_row(values):  # fbgemm's own needs a GPU
        scale = values.abs().amax(1) / 448
        return (values / scale[:, None]).to(E4M3), scale

    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", per_row, raising=False)
    model = tiny_model("llama4", intermediate_size=128)  # square, so a shape cannot tell the axis
    dense = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    layer, stored = model.model.layers[0], dict(dense)
    layer.feed_forward.experts = fbgemm_fp8.FbgemmFp8Llama4TextExperts(model.config)
    for name in (name for name in dense if "proj" in name):
        parts = fbgemm_fp8.FbgemmFp8Quantize(None).convert({name: [dense[name]]}, model)
        stored |= {key: part.data.contiguous() for key, part in parts.items()}
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    fpconv.cast_file(sharded(here / "m", [stored], config), "out", "fp32")
    result = loaded("out")
    torch.testing.assert_close(result.state_dict(), dense, rtol=2**-4, atol=1e-6)
    assert logits(result).isfinite().all()


MISTRAL = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
_BLOCKS = {"qscheme_weight": "BLOCK", "block_size_out": 100, "block_size_in": 150}


@pytest.mark.parametrize(("more", "scale"), [({}, S[0, 0].bfloat16()), (_BLOCKS, S[:, :2].clone())])
def test_mistral_beside_its_transformers_copy(run, here, more, scale):
    folder = folder_of(here, {"q.weight": Q, "q.weight_scale_inv": S})
    native = {"wq.weight": Q, "wq.qscale_weight": scale, "wq.qscale_act": torch.ones(())}
    native["k_fake_quantizer.qscale_act"] = torch.ones(())
    saved(folder / "consolidated.safetensors", native | {"wk.weight": weights(2, 2)})
    (folder / "params.json").write_text(json.dumps({"dim": 4, "quantization": MISTRAL | more}))
    assert run("cast", "m", "--to", "fp32", "-o", "out").code == 0
    assert_equal(
        load_file("out/consolidated.safetensors"),
        {"wq.weight": by_transformers(Q, scale), "wk.weight": weights(2, 2)},
    )
    assert json.loads((here / "out/params.json").read_text()) == {"dim": 4}
    run("cast", "m", "--to", "bf16", "--keep", "wq.*").refused("params.json cannot say", code=2)
    (folder / "params.json").write_text(json.dumps({"quantization": {"qformat_weight": "int3"}}))
    run("cast", "m", "--to", "bf16").refused("Mistral's int3")


def test_another_programs_params_json_is_only_copied(here):
    (sharded(here / "m", [{"w": S}]) / "params.json").write_text("[1, 2")
    fpconv.cast_file("m", "out", "bf16")
    assert (here / "out/params.json").read_text() == "[1, 2"


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_keeping_part_of_a_mixture_of_experts(run, here, key):
    model = tiny_model("qwen-moe")
    model.save_pretrained("dense")
    dense = tensors_in(here / "dense")
    settings = transformers.FineGrainedFP8Config()
    linear = {name: tensor for name, tensor in dense.items() if "_proj" in name}
    stored = dense | Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(linear)
    config = model.config.to_dict() | {"quantization_config": FP8 | {key: ["lm_head", "mlp.gate"]}}
    sharded(here / "m", [stored], config)

    fpconv.cast_file("m", "out", "fp32", keep="*.self_attn.*")
    after = json.loads((here / "out/config.json").read_text())["quantization_config"]
    assert after == FP8 | {key: ["lm_head", "mlp.gate", "model.layers.0.mlp.experts"]}
    # On a GPU these modules would be built, and must want just what the files hold.
    settings = transformers.FineGrainedFP8Config(**after)
    replace_with_fp8_linear(model, settings.modules_to_not_convert, settings, pre_quantized=True)
    scales = [
        {n for n in names if "scale" in n}
        for names in (model.state_dict(), tensors_in(here / "out"))
    ]
    assert scales[0] == scales[1] and len(scales[0]) == 4
    torch.testing.assert_close(logits(loaded("out")), logits(loaded("m")))

    command = ("cast", "m", "--to", "bf16", "--keep", "*.experts.0.*")
    refusal = run(*command)
    refusal.refused("load as one", code=2)
    assert run(*command, "--keep", refusal.err.split("'")[1]).code == 0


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
    "ModelOpt's W4A16_AWQ": (_PAIR, {"quant_algo": "W4A16_AWQ"}),
    "fc.weight is quantised": ({"fc.weight": f4(random_bytes(4, 16))}, FP8),
    "explains (fc.scale)": ({"fc.weight": f4(random_bytes(4, 16)), "fc.scale": S}, None),
    "needs [2, 4, 3]": (
        {"w.blocks": random_bytes(2, 4, 3, 16), "w.scales": random_bytes(2, 3, 4)},
        None,
    ),
    "integer scheme": (
        {"fc.weight": torch.zeros(2, 3, dtype=torch.int8), "fc.weight_scale": S},
        None,
    ),
    "pre_quant_scale": (_PAIR | {"fc.pre_quant_scale": S.clone()}, FP8),
    "zero points": (_PAIR | {"fc.weight_zero_point": torch.ones(1)}, FP8),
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
    plain = {
        "fc.weight": Q,
        "fc.bias": S[0].clone(),
        "norm.scale": S,
        "gate": Q.clone(),
        "gate_scale": S[0, :1].to(E4M3),
    }
    saved(here / "m.safetensors", plain)
    assert fpconv.cast_file("m.safetensors", to="fp32").warnings == []
    assert_equal(load_file("m.fp32.safetensors"), {name: t.float() for name, t in plain.items()})


def test_learned_parameters_with_a_scales_name_survive(here):
    learned = {"attn.q_scale": weights(4)}
    saved(here / "m.safetensors", {"fc.weight": Q, "fc.weight_scale": S[0, 0]} | learned)
    fpconv.cast_file("m.safetensors", to="fp32")
    wanted = {name: tensor.float() for name, tensor in learned.items()}
    assert_equal(load_file("m.fp32.safetensors"), wanted | {"fc.weight": Q.float() * S[0, 0]})


@pytest.mark.parametrize("weight", [Q, f4(random_bytes(200, 150))], ids=["fp8", "F4"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("fc.alpha", ()), ("fc.w_s", (200, 1)), ("fc.weight_quantizer._amax", (1,))],
)
def test_an_unknown_tensor_beside_a_narrow_weight_is_named(run, here, weight, name, shape):
    stored = {"fc.weight": weight, "fc.bias": weights(200), name: torch.ones(shape)}
    saved(here / "m.safetensors", stored)
    run("cast", "m.safetensors", "--to", "bf16").refused(name, "fc.weight", "--keep or --drop")
    assert run("cast", "m.safetensors", "--to", "fp16", "--drop", name).code == 0
    (warning,) = fpconv.cast_file("m.safetensors", to="bf16", keep=name).warnings
    assert warning.startswith(f"{name}: may be the scale") and "fc.weight" in warning
    assert name in run("stats", "m.safetensors").err
