"""What fpconv says of vLLM and SGLang is what their own code makes of its configs."""

import json
import re

import pytest

import fpconv
from fpconv.core.schemes import SCHEMES
from fpconv.quant.runtimes import RUNTIMES
from tests.quant import servers
from tests.quant.architectures import build

pytestmark = pytest.mark.exhaustive

# A scheme's bits and strategy in compressed-tensors, or its block in the deepseek layout.
SETTINGS = {
    "fp8-tensor": [(8, "tensor")],
    "fp8-channel": [(8, "channel")],
    "fp8-block": [(8, "block"), [128, 128]],
    "mxfp8": [(8, "group"), [1, 32]],
    "mxfp4": [(4, "group")],
    "nvfp4": [(4, "tensor_group")],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for kind in ("llama", "mixtral", "deepseek_v3", "granitemoe", "llama4_text"):
        build(kind).save_pretrained(root / kind)
    with servers.importable():
        yield root


def cast(source, output, scheme, **flags):
    report = fpconv.cast_file(source, output, scheme, force=True, **flags)
    (line,) = (note.detail for note in report.notes if note.topic == "Runs in")
    claimed = {name for name in servers.VERSIONS if RUNTIMES[name].title in line}
    return report, json.loads((output / "config.json").read_text())["quantization_config"], claimed


def served_layers(report):
    """The scheme of each Linear layer and each layer's experts, under the servers' names."""
    layers = {}
    for tensor in report.tensors:
        name = re.sub(r"\.experts\..*|\.(in|out)put_linear\.weight", ".experts", tensor.name)
        name = re.sub(
            r"\.(gate|up)_proj", ".gate_up_proj", re.sub(r"\.[qkv]_proj", ".qkv_proj", name)
        )
        if name.endswith((".experts", "proj.weight")):
            layers[name.removesuffix(".weight")] = (
                tensor.target if tensor.target in SCHEMES else None
            )
    assert len(layers) > 4
    return layers


def assert_served(server, report, settings):
    """Return the classes that the server chose."""
    chosen = set()
    for name, scheme in served_layers(report).items():
        method, weights = servers.choose(server, settings, name)
        assert method.startswith("Unquantized") == (scheme is None), (server, name, method)
        found = (weights.num_bits, weights.strategy) if hasattr(weights, "strategy") else weights
        assert scheme is None or found in SETTINGS[scheme], (server, name)
        chosen.add(method)
    return chosen


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "llama4_text"])
def test_the_default_config_also_serves(models, tmp_path, kind, scheme):
    flags = {"for_": "vllm"} if (scheme == "nvfp4" and kind != "llama") else {}
    report, settings, claimed = cast(models / kind, tmp_path / "out", scheme, **flags)
    # No layout has experts in mxfp8 for all three.
    assert len(claimed) == (1 if scheme == "mxfp8" and kind != "llama" else 2)
    for server in claimed:
        assert_served(server, report, settings)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "granitemoe"])
@pytest.mark.parametrize("server", servers.VERSIONS)
def test_a_cast_for_a_server_takes_its_native_fp8_path(models, tmp_path, server, kind, scheme):
    report, settings, claimed = cast(models / kind, tmp_path / "out", scheme, for_=server)
    assert server in claimed
    chosen = assert_served(server, report, settings)
    if "fp8" in scheme:
        assert all(re.search("W8A8|^Fp8", method) for method in chosen), chosen


@pytest.mark.parametrize(
    ("kind", "scheme", "flags"),
    [
        ("llama", "nvfp4", {"rule": "*.mlp.*=fp8-channel"}),
        ("llama", "fp8-channel", {"rule": "*.1.self_attn.q_proj.*=nvfp4", "keep": "*.0.mlp.*"}),
        ("llama", "fp8-block", {"layout": "deepseek", "keep": "*.0.mlp.*"}),
        ("mixtral", "mxfp4", {"rule": "*.self_attn.*=fp8-block"}),
        ("mixtral", "fp8-channel", {"keep": "*.0.*.experts.*"}),
        ("mixtral", "fp8-block", {"keep": "*.0.*.experts.*"}),
        ("mixtral", "nvfp4", {"rule": "*.0.*.experts.*=fp8-channel", "for_": "sglang"}),
        ("deepseek_v3", "fp8-channel", {"rule": "*.mlp.experts.*=mxfp4"}),
        ("granitemoe", "fp8-channel", {"keep": "*put_linear*"}),
    ],
    ids=str,
)
def test_each_layer_of_a_mixture_gets_its_own_scheme(models, tmp_path, kind, scheme, flags):
    report, settings, claimed = cast(models / kind, tmp_path / "out", scheme, **flags)
    assert claimed == servers.VERSIONS.keys()
    for server in claimed:
        assert_served(server, report, settings)


def test_what_a_server_is_said_not_to_load_it_refuses(models, tmp_path):
    for kind, scheme, flags, refusing in [
        ("mixtral", "fp8-channel", {"for_": "transformers"}, ["vllm", "sglang"]),
        ("llama", "fp8-block", {"for_": "transformers"}, ["sglang"]),
        ("llama", "mxfp8", {"for_": "transformers"}, ["sglang"]),
        ("mixtral", "mxfp8", {"for_": "vllm"}, ["sglang"]),
    ]:
        report, settings, claimed = cast(models / kind, tmp_path / "out", scheme, **flags)
        assert not claimed & set(refusing)
        for server in refusing:
            # SGLang trips over the missing settings for activations before it gets to say so.
            kinds = (RuntimeError, ImportError, ValueError, AttributeError)
            with pytest.raises(kinds, match=r"supported|No compressed-tensors|None.*'num_bits'"):
                assert_served(server, report, settings)


def test_a_layer_that_vllm_gives_no_name_is_not_ignored(models, tmp_path):
    _, settings, _ = cast(models / "deepseek_v3", tmp_path / "out", "fp8-channel")
    for name in ("", ".down_proj"):
        assert "Fp8" in servers.choose("vllm", settings, name)[0]
