"""Whether a set of stored weights and a config agree about scales."""

import json

import pytest

import fpconv
from fpconv.containers import safetensors
from fpconv.containers.base import ReadOptions
from fpconv.core.schemes import SCHEMES
from fpconv.quant.reading import find_disagreement
from tests.checkpoints import sharded, weights

CASTS = {name: {"to": name} for name in ("fp16", *SCHEMES)}
CASTS["deepseek"] = {"to": "fp8-block", "layout": "deepseek"}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The weights and the config of each cast of one model."""
    root = tmp_path_factory.mktemp("agreement")
    tensors = {"model.layers.0.mlp.down_proj.weight": weights(256, 256)}
    source = sharded(root / "in", [tensors], {"model_type": "llama", "dtype": "bfloat16"})
    found = {}
    for name, flags in CASTS.items():
        fpconv.cast_file(source, root / name, **flags)
        paths = (root / name).glob("*.safetensors")
        shards = [safetensors.read(path, ReadOptions()) for path in paths]
        found[name] = shards, json.loads((root / name / "config.json").read_text())
    yield found
    for shards, _ in found.values():
        for shard in shards:
            shard.release()


@pytest.mark.parametrize("stored", CASTS)
def test_weights_agree_with_their_own_config_and_no_other(outputs, stored):
    shards = outputs[stored][0]
    agreeing = [name for name in CASTS if not find_disagreement(shards, outputs[name][1])]
    assert agreeing == [stored]
