"""compressed-tensors' layouts, against its own encoder and decoder."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers import AutoModelForCausalLM
from transformers.quantizers.base import SequentialLlama4TextExperts

import fpconv
from tests.checkpoints import weights
from tests.quantised import (
    assert_ranges_agree,
    decoded,
    folder_of,
    loaded,
    logits,
    quantise,
    random_bytes,
    tiny_model,
)

PRESETS = [
    *((name, {}) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP4A16", "NVFP4")),
    ("MXFP4A16", {"scale_dtype": torch.bfloat16}),
    ("MXFP8A16", {"scale_dtype": torch.bfloat16}),
    ("W4A16", {"group_size": 32}),
    ("W4A16_ASYM", {"group_size": 64}),
    ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}),
    ("W8A16", {"group_size": None, "strategy": "channel"}),
]


@pytest.mark.parametrize(("preset", "changes"), PRESETS, ids=str)
def test_each_preset_loads_in_transformers(here, preset, changes):
    model = tiny_model(hidden_size=192, intermediate_size=320)
    quantise(model, preset, "m", changes, max_shard_size="100KB")
    report = fpconv.cast_file("m", "out", "fp32")
    assert sum(tensor.scaled for tensor in report.tensors) == 7 and report.warnings == []
    dense = loaded("out")
    assert not hasattr(dense.config, "quantization_config")
    for name, ours in dense.state_dict().items():
        theirs = model.state_dict()[name]
        # The library decodes NVFP4 in bfloat16, in two steps. All else is exact.
        torch.testing.assert_close(
            ours, theirs.float(), atol=0, rtol=2**-7 if preset == "NVFP4" else 0
        )
    assert_ranges_agree(here / "m")


def test_a_kept_int4_weight_still_runs(here):
    model = tiny_model()
    quantise(model, "W4A16_ASYM", "m")
    report = fpconv.cast_file("m", "out", "fp32", keep="*.mlp.*")
    assert {tensor.source for tensor in report.tensors if tensor.scaled} == {"int4"}
    torch.testing.assert_close(logits(loaded("out")), logits(model))


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W4A16_ASYM"])
def test_llama4s_experts_are_fused_again(run, here, preset):
    model = tiny_model("llama4", num_hidden_layers=2)
    for layer in model.model.layers:
        layer.feed_forward.experts = SequentialLlama4TextExperts(model.config)
    left_dense = ["re:.*router", "re:model.layers.0"]
    quantise(model, preset, "m", ignore=left_dense, max_shard_size="100KB")
    for module in model.modules():
        module.quantization_enabled = False  # of activations
    fpconv.cast_file("m", "out", "fp32")
    torch.testing.assert_close(logits(loaded("out")), logits(model))
    assert_ranges_agree(here / "m")

    command = ("cast", "m", "--to", "fp32", "-o", "kept", "--keep", "*.self_attn.*")
    run(*command).refused("add --keep '*.experts.*'", code=2)
    assert run(*command, "--keep", "*.experts.*").code == 0
    assert logits(loaded("kept")).isfinite().all()


def int4(stored="pack-quantized", **changes):
    weights = {"type": "int", "num_bits": 4, "group_size": 8} | changes
    groups = {"g": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": groups}


# Neither side fills its last word.
CODES = random_bytes(11, 20, high=16).to(torch.int8) - 8
ZEROS = random_bytes(11, 3, high=16).flip(0).to(torch.int8) - 8
PACKED = {
    "fc.weight_packed": pack_to_int32(CODES, 4),
    "fc.weight_scale": weights(11, 3).half(),
    "fc.weight_shape": torch.tensor([11, 20], dtype=torch.int32),
}


@pytest.mark.parametrize(
    "zeros", [ZEROS, pack_to_int32(ZEROS, 4, packed_dim=0)], ids=["old", "new"]
)
@pytest.mark.parametrize("order", [None, torch.full([20], -1), torch.arange(20) * 7 % 20 // 8])
def test_int4_with_zero_points_and_reordered_groups(here, zeros, order):
    stored = PACKED | {"fc.weight_zero_point": zeros}
    stored |= {} if order is None else {"fc.weight_g_idx": order.int()}
    group = torch.arange(20) // 8 if order is None or -1 in order else order
    wanted = (CODES - ZEROS[:, group]).float() * PACKED["fc.weight_scale"][:, group].float()
    result = decoded(here, stored, settings=int4())
    torch.testing.assert_close(result, {"fc.weight": wanted}, atol=0, rtol=0)


_MXFP4 = {"fc.weight_packed": random_bytes(2, 16), "fc.weight_scale": torch.full([2, 1], 0.25)}
REFUSED = {
    "an integer scheme": (PACKED, None),
    "int3": (PACKED, int4(num_bits=3)),
    "marlin-24": (PACKED, int4("marlin-24")),
    "needs [11, 5]": (PACKED, int4(group_size=4)),
    "not [11, 20] in the config's integers": (PACKED, int4(num_bits=8)),
    "no weight_shape": ({k: v for k, v in PACKED.items() if "shape" not in k}, int4()),
    "its scale is missing": ({"fc.weight_packed": PACKED["fc.weight_packed"]}, int4()),
    "needs [2, 3]": (PACKED | {"fc.weight_zero_point": ZEROS.int()}, int4()),
    "one of the groups": (PACKED | {"fc.weight_g_idx": torch.arange(20)}, int4()),
    "exponents from 0 to 255": (_MXFP4, int4("mxfp4-pack-quantized", type="float", group_size=32)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(run, here, words):
    folder_of(here, REFUSED[words][0], settings=REFUSED[words][1])
    run("cast", "m", "--to", "bf16").refused(words)
    assert [path.name for path in here.iterdir()] == ["m"]


@pytest.mark.models
def test_a_real_model_in_int4(here):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    quantise(model, "W4A16_ASYM", "m", {"group_size": 64})
    fpconv.cast_file("m", "out", "bf16")
    assert torch.equal(logits(loaded("out")), logits(AutoModelForCausalLM.from_pretrained("m")))
