"""A scaled model keeps its codes in another layout, and whatever does change is counted."""

import pytest
import torch

import fpconv
from fpconv.core.schemes import SCHEMES
from tests.checkpoints import assert_equal, sharded, tensors_in, weights
from tests.quant.architectures import build
from tests.quant.sweep import Subject

Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")
DOWN = "model.layers.0.mlp.down_proj.weight"
LLAMA = {"model_type": "llama", "dtype": "bfloat16"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def integers(low, high, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)


def fp4_values(packed, scales):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()
    return E2M1[codes] * scales.double().repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


def nvfp4_values(stored, name):
    values = fp4_values(stored[f"{name}_packed"], stored[f"{name}_scale"])
    return values / stored[f"{name}_global_scale"].double()


def assert_same_values(first, second):
    before, after = fpconv.load(first), fpconv.load(second)
    assert before.keys() == after.keys()
    assert all((before[name] == after[name]).all() for name in before)


def told(report):
    return " | ".join(note.detail for note in report.notes if note.topic == "Codes")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    tensors = {Q: weights(256, 256), K: weights(128, 256, seed=1) * 3, DOWN: weights(2176, 256)}
    shards = [{name: values.bfloat16()} for name, values in tensors.items()]
    return sharded(tmp_path_factory.mktemp("dense"), shards, LLAMA)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_cast_to_its_own_scheme_changes_no_byte(dense, tmp_path, scheme):
    # The second cast would search, and so choose other scales if it rounded.
    fpconv.cast_file(dense, tmp_path / "first", scheme, scale_search=False)
    report = fpconv.cast_file(tmp_path / "first", tmp_path / "second", scheme)
    assert_equal(tensors_in(tmp_path / "second"), tensors_in(tmp_path / "first"))
    assert report.totals.inexact == 0
    assert report.totals.elements == 2560 * 256
    assert told(report) == "kept in 3 weights"


@pytest.mark.parametrize(
    ("first", "layout", "second", "then"),
    [
        ("fp8-block", "deepseek", "fp8-block", "compressed-tensors"),
        ("fp8-block", "compressed-tensors", "fp8-block", "deepseek"),
        ("mxfp8", "deepseek", "mxfp8", "compressed-tensors"),
        ("mxfp8", "compressed-tensors", "mxfp8", "deepseek"),
        ("fp8-tensor", None, "fp8-channel", None),
        ("fp8-tensor", None, "fp8-block", None),
        ("mxfp4", None, "nvfp4", None),
    ],
)
def test_codes_move_to_any_layout_and_finer_blocks(dense, tmp_path, first, layout, second, then):
    fpconv.cast_file(dense, tmp_path / "first", first, layout=layout)
    report = fpconv.cast_file(tmp_path / "first", tmp_path / "second", second, layout=then)
    before, after = tensors_in(tmp_path / "first"), tensors_in(tmp_path / "second")
    for name in (Q, K, DOWN):
        name += "_packed" * first.endswith("4")
        assert_equal(after[name], before[name])
    assert_same_values(tmp_path / "first", tmp_path / "second")
    assert report.totals.inexact == 0


@pytest.mark.parametrize(
    ("kind", "first", "flags", "second", "then"),
    [
        ("llama", "fp8-block", {"layout": "deepseek"}, "fp8-block", {}),  # float32 scales
        ("llama", "mxfp4", {}, "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}, "mxfp4", {}),
        ("llama4_text", "mxfp4", {}, "nvfp4", {}),
        ("llama4_text", "fp8-tensor", {}, "fp8-block", {}),
        ("granitemoe", "nvfp4", {"for_": "vllm"}, "nvfp4", {"for_": "sglang"}),
    ],
)
def test_a_repacked_model_is_the_same_model(tmp_path, kind, first, flags, second, then):
    subject = Subject(build(kind), tmp_path)
    fpconv.cast_file(subject.source, tmp_path / "first", first, **flags)
    report = fpconv.cast_file(tmp_path / "first", subject.output, second, **then)
    assert_same_values(tmp_path / "first", subject.output)
    assert "not kept" not in told(report)
    if not then:
        subject.assert_works(SCHEMES[second].element.bits)


def test_mxfp4_to_nvfp4_counts_the_values_whose_scales_do_not_fit(tmp_path):
    exponents = {Q: integers(100, 128, 64, 4), K: integers(105, 120, 64, 4)}
    source = {f"{name}_packed": integers(0, 256, 64, 64, seed=n) for n, name in enumerate((Q, K))}
    source |= {f"{name}_scale": scales for name, scales in exponents.items()}
    report = fpconv.cast_file(sharded(tmp_path / "in", [source], LLAMA), tmp_path / "out", "nvfp4")
    out, costs = tensors_in(tmp_path / "out"), {t.name: t.stats for t in report.tensors}
    assert out[f"{Q}_global_scale"] == out[f"{K}_global_scale"] == 256
    for name in (Q, K):
        before = fp4_values(source[f"{name}_packed"], 2.0 ** (exponents[name].double() - 127))
        after = nvfp4_values(out, name)
        fits = (exponents[name] >= 127 - 17).repeat_interleave(32, -1)  # e4m3 has 18 powers of two
        assert torch.equal(after[fits], before[fits])
        assert costs[name].inexact == (after != before).sum() > 0
        assert costs[name].underflow == ((after == 0) & (before != 0)).sum()
        assert costs[name].max_abs_error == (after - before).abs().max() <= 2.0**-18


def modelopt_folder(folder, factors):
    source = {}
    for seed, (name, factor) in enumerate(factors.items()):
        source[name] = integers(0, 256, 60, 32, seed=seed)
        source[f"{name}_scale"] = integers(80, 127, 60, 4, seed=seed).view(torch.float8_e4m3fn)
        source[f"{name}_scale_2"] = torch.tensor(factor)
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return sharded(folder, [source], LLAMA | {"quantization_config": stated}), source


def test_a_factor_becomes_a_divisor_and_the_report_says_what_that_costs(tmp_path):
    folder, source = modelopt_folder(tmp_path / "in", {DOWN: 0.00037})
    report = fpconv.cast_file(folder, tmp_path / "out", "nvfp4")
    out = tensors_in(tmp_path / "out")
    assert_equal(out[f"{DOWN}_packed"], source[DOWN])
    assert_equal(out[f"{DOWN}_scale"], source[f"{DOWN}_scale"])
    before = fp4_values(source[DOWN], source[f"{DOWN}_scale"]) * source[f"{DOWN}_scale_2"].double()
    error = (nvfp4_values(out, DOWN) - before).norm() / before.norm()
    assert 0 < report.totals.relative_error == pytest.approx(float(error)) and error < 6e-8
    assert "reciprocals" in told(report)


@pytest.mark.parametrize(("runtime", "k_divisor"), [(None, 2**10), ("transformers", 2**12)])
def test_fused_weights_come_to_share_a_global_scale_where_servers_need_it(
    tmp_path, runtime, k_divisor
):
    folder, _ = modelopt_folder(tmp_path / "in", {Q: 2.0**-10, K: 2.0**-12})
    fpconv.cast_file(folder, tmp_path / "out", "nvfp4", for_=runtime)
    out = tensors_in(tmp_path / "out")
    assert (out[f"{Q}_global_scale"], out[f"{K}_global_scale"]) == (2**10, k_divisor)
    assert_same_values(folder, tmp_path / "out")


def test_a_second_rounding_is_told(dense, tmp_path):
    fpconv.cast_file(dense, tmp_path / "first", "nvfp4")
    report = fpconv.cast_file(tmp_path / "first", tmp_path / "second", "mxfp4")
    assert told(report).startswith("not kept in 3 weights")
    assert report.totals.inexact


def test_a_nan_is_not_repacked(tmp_path):
    source = {f"{Q}_packed": integers(1, 256, 4, 16), f"{Q}_scale": integers(255, 256, 4, 1)}
    with pytest.raises(fpconv.Error, match="holds NaN"):
        fpconv.cast_file(sharded(tmp_path / "in", [source], LLAMA), tmp_path / "out", "nvfp4")
    assert not (tmp_path / "out").exists()
