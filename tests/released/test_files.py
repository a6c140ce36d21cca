"""The files that a release wrote keep opening. Each folder here was written by its version."""

from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.torch import load_file, save_file

import fpconv

FILES, SECOND = (Path(__file__).with_name(version) for version in ("0.1.0", "0.2.0"))
FIXTURE = Path(__file__).parents[2] / "fixtures/tiny.safetensors"
# Digests of each weight as its release decoded it to float32. A scheme's name alone stands for
# the compressed-tensors layout.
SCALED = {
    "fp8-tensor": "55edd6f1885101ab",
    "fp8-channel": "9a38932e0d4d3f60",
    "fp8-block": "63b15ffa2ad2a9bc",
    "mxfp8": "bb38be98da578eaf",
    "mxfp4": "0203b8f9ad8042fa",
    "nvfp4": "9ca71b72fb72c745",
    "deepseek": "65a703d86fc50a3d",
    "comfyui.safetensors": "94672ca65745b236",
}


@pytest.mark.filterwarnings("ignore:.*read as bfloat16")
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_released_outputs_open_whole(suffix):
    loaded = fpconv.load(FILES / f"tiny.{suffix}")
    source = load_file(FIXTURE)
    assert loaded.keys() == source.keys()
    for name, tensor in source.items():
        narrowed = tensor.is_floating_point() and "inv_freq" not in name
        wanted = tensor.bfloat16() if narrowed else tensor
        assert np.array_equal(loaded[name].astype("f8"), wanted.double().numpy())


def test_a_released_graph_keeps_its_kept_nodes():
    def kept(model):
        notes = {node.name: {e.key for e in node.metadata_props} for node in model.graph.node}
        return [name for name in notes if "fpconv.kept" in notes[name]]

    old = onnx.load(FILES / "net.onnx")
    again, _ = fpconv.onnx.cast_model(FILES / "net.onnx", "fp16")
    assert kept(old) == kept(again) == ["softmax"]
    assert [node.op_type for node in again.graph.node] == [node.op_type for node in old.graph.node]


@pytest.mark.parametrize("name", SCALED)
def test_a_released_scaled_checkpoint_decodes_to_the_same_values(here, name):
    fpconv.cast_file(SECOND / name, "dense.safetensors", "fp32")
    tensors = load_file("dense.safetensors")
    assert tensors.pop("model.norm.weight").eq(1).all()
    weight = tensors.pop("model.layers.0.mlp.down_proj.weight").numpy()
    assert not tensors
    assert sha256(weight.tobytes()).hexdigest()[:16] == SCALED[name]
    wave = np.sin(np.arange(weight.size)).reshape(-1, 128)
    source = wave * np.linspace(0.01, 0.05, len(wave))[:, None]
    error = np.linalg.norm(weight - source) / np.linalg.norm(source)
    assert error < (0.1 if "fp4" in name else 0.03)


@pytest.mark.parametrize("name", ["bands", "offsets"])
def test_released_shifts_explain_a_rescaled_file(here, name):
    source, rescaled = SECOND / f"{name}.safetensors", SECOND / f"{name}.rescaled.safetensors"
    assert fpconv.diff(source, rescaled).is_rounding
    save_file(load_file(rescaled), "without-its-record.safetensors")
    assert not fpconv.diff(source, "without-its-record.safetensors").is_rounding
