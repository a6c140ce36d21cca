"""Reading GGUF files that llama.cpp's own Python package wrote."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import fpconv
from tests.llamacpp.models import read_gguf

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(6, 128)).astype(np.float32)
UP, NORM = "blk.0.ffn_up.weight", "blk.0.ffn_norm.weight"


def write(path, tensors, architecture="llama", **numbers):
    """Write tensors that are each an array, or a type and its bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list(["a", "é", ""])
    writer.add_array("own.floats", [0.5, 1.5])
    writer.add_custom_alignment(64)
    for key, number in numbers.items():
        writer.add_uint16(key, number)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def packed(kind, values=WEIGHT):
    return kind, gguf.quantize(values, kind)


def random_nvfp4(*shape):
    blocks = RANDOM.integers(0, 256, (*shape, 2, 36), np.uint8)
    blocks[..., :4] %= 127
    return Kind.NVFP4, blocks.reshape(*shape, 72)


def test_each_type_that_we_write_decodes_as_llama_cpp_does(here):
    kinds = (Kind.F32, Kind.F16, Kind.BF16, Kind.Q8_0, Kind.MXFP4)
    tensors = {f"{kind.name}.weight": packed(kind) for kind in kinds}
    tensors["Q8_0.weight"][1][0, 2] = 0x80  # -128, which no quantiser of ours writes
    tensors |= {"plain.weight": random_nvfp4(3), "stack.weight": random_nvfp4(2, 3)}
    tensors["stack.scale"] = np.float32([0.3, 7])
    wanted = read_gguf(write("m.gguf", tensors))[2]
    found = fpconv.load("m.gguf")
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name].astype(np.float32), values.astype(np.float32))


def test_stats_counts_overflow_and_nan_and_names_what_it_does_not_read(here, run):
    values = WEIGHT.copy()
    values[0, :3] = 1e6, -1e6, np.nan
    write("m.gguf", {UP: packed(Kind.BF16, values), "other.weight": packed(Kind.Q4_0)})
    report = run("stats", "m.gguf", "--to", "fp16", "--json").json
    (tensor,) = report["tensors"]
    assert (tensor["nan"], tensor["as"]["float16"]["overflow"]) == (1, 2)
    assert "other.weight" in str(report["unread"]) and "Q4_0" in str(report["unread"])
    assert "Q4_0" in run("stats", "m.gguf").out
    assert run("stats", "m.gguf", "--fail-on", "inf").code == 3
    assert run("diff", "m.gguf", "m.gguf", "--tolerance", "0").code == 3
    run("cast", "m.gguf", "--to", "fp16").refused("other.weight", "Q4_0")


def test_bf16_becomes_fp16_and_all_else_stays(here, run):
    tensors = {UP: packed(Kind.BF16), NORM: WEIGHT[0], "blk.0.ssm_conv1d.weight": WEIGHT}
    tensors |= {"blk.0.ssm_in.weight": packed(Kind.BF16), "ids": np.arange(5, dtype=np.int32)}
    write("m.gguf", tensors, "mamba")
    assert run("cast", "m.gguf", "--to", "fp16").err == ""
    before, after = (gguf.GGUFReader(path) for path in ("m.gguf", "m.fp16.gguf"))
    assert [t.tensor_type.name for t in after.tensors] == ["F16", "F32", "F32", "F16", "I32"]
    rounded = gguf.dequantize(tensors[UP][1], Kind.BF16).astype(np.float16)
    np.testing.assert_array_equal(after.tensors[0].data, rounded)
    np.testing.assert_array_equal(after.tensors[-1].data, tensors["ids"])
    for key in before.fields.keys() - {"GGUF.kv_count"}:
        assert after.fields[key].contents() == before.fields[key].contents()


@pytest.mark.parametrize("to", ["fp16", "q8_0", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_cast_of_a_bf16_file_is_that_of_its_source(saved, here, name, to):
    fpconv.cast_file(saved(name), "bf16.gguf", "bf16")
    fpconv.cast_file("bf16.gguf", "second.gguf", to)
    fpconv.cast_file(saved(name), "first.gguf", to)
    assert Path("second.gguf").read_bytes() == Path("first.gguf").read_bytes()


def test_a_packed_file_keeps_its_codes(saved, here):
    fpconv.cast_file(saved("mixtral"), "mx.gguf", "mxfp4")
    fpconv.cast_file("mx.gguf", "nv.gguf", "nvfp4")
    fpconv.cast_file("nv.gguf", "again.gguf", "nvfp4")
    fpconv.cast_file("nv.gguf", "dense.gguf", "fp32", keep="*attn_q*")
    assert Path("again.gguf").read_bytes() == Path("nv.gguf").read_bytes()
    _, types, values = read_gguf("dense.gguf")
    assert (types["blk.0.attn_q.weight"], types["blk.0.ffn_up_exps.weight"]) == ("NVFP4", "F32")
    assert read_gguf("nv.gguf")[1]["blk.0.ffn_up_exps.weight"] == "NVFP4"
    for name, wanted in read_gguf("mx.gguf")[2].items():
        np.testing.assert_array_equal(values[name], wanted)


def test_an_unknown_architecture_gets_no_global_scale(here):
    fpconv.cast_file(write("m.gguf", {UP: WEIGHT}, "new"), "n.gguf", "nvfp4")
    assert read_gguf("n.gguf")[1] == {UP: "NVFP4"}


def test_diff_pairs_a_folder_with_its_file_either_way_round(saved, here):
    cast = fpconv.cast_file(saved("granitemoe"), "m.gguf", "nvfp4")
    report = fpconv.diff(saved("granitemoe"), "m.gguf")
    errors = {tensor.name: tensor.difference.relative_error for tensor in report.tensors}
    assert errors == pytest.approx({t.name: t.stats.relative_error for t in cast.tensors}, rel=1e-3)
    assert len(fpconv.diff("m.gguf", saved("granitemoe")).tensors) == len(errors)
    assert fpconv.diff(saved("llama"), "m.gguf").only_in_b


def test_what_is_not_read_is_neither_missing_nor_fine(saved, here, run):
    fpconv.cast_file(saved("llama"), "whole.gguf", "fp32")
    values = read_gguf("whole.gguf")[2]
    write("m.gguf", values | {UP: packed(Kind.Q4_0, values[UP])})
    for source, name in {
        saved("llama"): "model.layers.0.mlp.up_proj.weight",
        "whole.gguf": UP,
    }.items():
        report = fpconv.diff(source, "m.gguf")
        assert [item.name for item in report.unread] == [name]
        assert not (report.only_in_a or report.is_rounding)
        assert "1 tensor could not be read" in str(report)
        run("diff", source, "m.gguf", "--tolerance", 1).refused(name, "not read", code=3)
    assert "No cast can be made" in run("stats", "m.gguf").out


def test_an_embedding_s_error_counts_when_the_codes_are_kept(saved, here):
    fpconv.cast_file(saved("llama"), "scaled", "mxfp4")
    report = fpconv.cast_file("scaled", "m.gguf", "mxfp4")
    wanted = fpconv.diff("scaled", "m.gguf").totals
    assert report.totals.max_abs_error == pytest.approx(wanted.max_abs_error) != 0
    assert "typical" not in str(report)


def test_likely_mistakes_name_the_way_out(saved, here, run):
    run("cast", saved("llama"), "--to", "q4_k_m").refused("llama-quantize", code=2)
    run("cast", saved("llama"), "--to", "mxfp4", "--for", "ollama").refused("llama.cpp", code=2)
    run("cast", saved("llama"), "--to", "q8_0", "--for", "mlx").refused("q8_0", "mxfp8", code=2)


def test_its_tensors_can_go_to_another_container(here, run):
    write("m.gguf", {UP: packed(Kind.Q8_0)})
    assert "not for running" in run("cast", "m.gguf", "--to", "fp32", "-o", "m.npz").err
    np.testing.assert_array_equal(np.load("m.npz")[UP], read_gguf("m.gguf")[2][UP])


def test_a_part_of_a_split_model_and_other_versions_are_refused(here, run):
    run("stats", write("part.gguf", {UP: WEIGHT}, **{"split.count": 2})).refused("--merge")
    Path("big.gguf").write_bytes(b"GGUF" + struct.pack(">IQQ", 3, 0, 0))
    run("stats", "big.gguf").refused("little-endian")


def test_damage_anywhere_in_the_header_is_refused_or_read(here):
    tensors = {NORM: WEIGHT[0, :16], UP: random_nvfp4(1), "blk.0.ffn_up.scale": np.float32([2])}
    whole = Path(write("m.gguf", tensors)).read_bytes()
    start, path, refused = gguf.GGUFReader("m.gguf").data_offset, Path("damaged.gguf"), 0
    for cut in range(4, len(whole) - 64, 7):
        path.write_bytes(whole[:cut])
        with pytest.raises(fpconv.InputError, match="not a whole GGUF file"):
            fpconv.load(path)
    for at in range(start):
        for byte in (0, 0xFF):
            path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                fpconv.cast_file(path, "out.gguf", "fp16", dry_run=True)
            except fpconv.InputError:
                refused += 1
    assert start / 2 < refused < 2 * start


def test_stats_measures_llama_cpps_own_scheme(saved, here, run):
    cast = fpconv.cast_file(saved("llama"), "q.gguf", "q8_0")
    fpconv.cast_file(saved("llama"), "m.gguf", "bf16")
    measured = run("stats", "m.gguf", "--to", "q8_0", "--json").json["totals"]["as"]["q8_0"]
    scaled = fpconv.Stats.total(t.stats for t in cast.tensors if t.target == "q8_0")
    assert measured["relative_error"] == pytest.approx(scaled.relative_error, rel=1e-3)
    assert run("formats", "q8_0", "--json").json[0]["bits"] == 8.5
    run("stats", ".").refused("name one", "m.gguf")
    run("cast", "m.gguf", "--to", "nvfp4", "-o", "m.safetensors").refused("names", code=2)
