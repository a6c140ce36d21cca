"""Programs written for a release keep working, and the files that it wrote keep opening."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.torch import load_file

import fpconv
from tests.released import surface

FILES = Path(__file__).parent / "0.1.0"
RELEASED = json.loads((FILES / "surface.json").read_text())
# None stands for "not given", which means what the old default did.
SAME_DEFAULTS = {("tolerance", "0.01"): "None"}


def test_names_and_signatures():
    assert set(RELEASED["names"]) <= set(fpconv.__all__)
    assert all(hasattr(fpconv, name) for name in fpconv.__all__)
    today = surface.signatures()
    for function, old in RELEASED["signatures"].items():
        new = {name: (kind, default) for name, kind, default in today[function]}
        for name, kind, default in old:
            allowed = {(kind, default), (kind, SAME_DEFAULTS.get((name, default)))}
            assert new.pop(name) in allowed, (function, name)
        assert all(default != "required" for _, default in new.values()), function
        by_position = [name for name, kind, _ in old if kind != "KEYWORD_ONLY"]
        assert [name for name, *_ in today[function]][: len(by_position)] == by_position


def test_flags():
    today = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert flags.items() <= today[command].items(), command


def test_attributes_and_json_keys():
    objects = surface.results()
    today = surface.attributes(objects)
    for name, attributes in RELEASED["attributes"].items():
        assert set(attributes) <= set(today[name]), name
    assert set(RELEASED["json"]) <= set(surface.json_keys(objects))
    assert {objects[name].to_dict()["schema"] for name in ("cast", "stats", "diff")} == {1}


def test_exit_codes(run, here):
    cast = ("cast", surface.FIXTURE, "--dry-run", "--to")
    outcomes = [
        run(*cast, "bf16"),
        run("cast", "missing.safetensors", "--to", "bf16"),
        run(*cast, "no-such-format"),
        run(*cast, "fp16", "--fail-on", "overflow"),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 1, 2, 3]
    assert issubclass(fpconv.UsageError, ValueError)
    assert issubclass(fpconv.MissingExtraError, ImportError)


@pytest.mark.filterwarnings("ignore:.*read as bfloat16")
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_released_outputs_open_whole(suffix):
    loaded = fpconv.load(FILES / f"tiny.{suffix}")
    source = load_file(surface.FIXTURE)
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
