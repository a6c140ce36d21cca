"""What each runtime loads, as data, and why it would not load a given model.

The rules are those of each runtime's loader. `architectures.json` adds what loading small models
showed, which no rule foretells; `python -m tests.quant.sweep` writes it.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.core.formats import BFLOAT16, Format
from fpconv.core.schemes import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    SCHEMES,
    Scheme,
)
from fpconv.quant.experts import SPLITTABLE

Schemes = frozenset[Scheme]

TABLE = Path(__file__).with_name("architectures.json")
MIXED = "mixed"  # in the table, several schemes among a model's Linear layers

_ALL, _NONE = frozenset(SCHEMES.values()), Schemes()
_FP8 = _ALL - {MXFP4, NVFP4}
_FP4 = _ALL - _FP8
# If transformers decodes these on the first call, it gives bfloat16 whatever the model's type is.
LAZY_BFLOAT16 = _FP4 | {MXFP8}
_ANY_TYPE = ("",)


class Support(NamedTuple):
    """What a runtime loads in one layout."""

    linear: Schemes = _NONE
    experts: Schemes = _NONE
    heads: Schemes = _NONE
    other_layers: bool = False  # such as embeddings and routers, if the Linears are not mixed
    stacks: tuple[str, ...] = ()  # the starts of the model types whose stacked experts it takes
    # The schemes that load with no settings for activations.
    weight_only_linear: Schemes = _ALL
    weight_only_experts: Schemes = _ALL
    mixes_experts: bool = True  # each layer's experts may have a scheme of their own
    beside_dense_experts: Schemes = _ALL  # if some stay dense, the others or some Linears need one
    needs_all_stacks: bool = False  # none may stay dense
    # The model types whose experts it turns into Linear layers, so that none may stay stacked.
    linear_experts: tuple[str, ...] = ()
    bfloat16_only: Schemes = _NONE
    bfloat16_only_if_mixed: Schemes = _NONE


class Contents(NamedTuple):
    """What decides whether a runtime loads one scaled model."""

    layout: str
    model_type: str
    dtype: Format
    linear: Schemes
    experts: Schemes
    head: Scheme | None
    other_layer: str | None  # a scaled weight that is no Linear's
    layer_names: frozenset[str]  # the last parts of the scaled modules' names
    scales_stacks: bool
    has_dense_stacks: bool
    has_dense_experts: bool  # stored one by one
    has_diffusers_names: bool
    activations: Schemes = _NONE  # those whose config has the runtime round activations too


class Runtime(NamedTuple):
    title: str
    version: str  # whose rules these are
    takes: Mapping[str, Support]  # by layout
    caveat: str | None = None  # what has not been verified, if that is more than the architecture
    fuses: bool = False  # it joins q, k and v, so they must share a scheme
    has_fp8_kernels: bool = False  # it multiplies in fp8 if the config says so
    has_nvfp4_kernels: bool = False  # likewise in nvfp4, given input scales, or else in 16 bits
    drops_diffusers_scales: bool = False  # as it renames the weights
    split_layers: Mapping[str, str] = {}  # by model type, one that it splits without its scales


_SERVER = Support(
    linear=_ALL,
    experts=_ALL,
    heads=_ALL,
    stacks=SPLITTABLE,
    weight_only_experts=_FP4 | {MXFP8},
    bfloat16_only=frozenset({MXFP8, MXFP4}),
)
_SERVED_GPT_OSS = Support(
    experts=frozenset({MXFP4}),
    stacks=("gpt_oss",),
    needs_all_stacks=True,
    bfloat16_only=frozenset({MXFP4}),
)
_MLX = _FP4 | {MXFP8}
_BLOCKS = frozenset({FP8_BLOCK})
_BLOCKS_AND_MX = frozenset({FP8_BLOCK, MXFP8})
_SPLIT_FOR_TRANSFORMERS = ("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")
_NO_GPU = "no GPU has run it; only the config was checked, against the loader's own code"

RUNTIMES = {
    "transformers": Runtime(
        "transformers",
        "5.27",
        {
            "compressed-tensors": Support(
                linear=_ALL,
                # It multiplies an fp8 expert by its scales as they are, and drops a global scale.
                experts=frozenset({FP8_TENSOR, FP8_CHANNEL, MXFP4}),
                heads=_ALL,
                other_layers=True,
                stacks=(*_SPLIT_FOR_TRANSFORMERS, "llama4"),
                mixes_experts=False,
                beside_dense_experts=_FP8,
                linear_experts=("llama4",),
                bfloat16_only_if_mixed=LAZY_BFLOAT16,
            ),
            "deepseek": Support(
                _BLOCKS_AND_MX, _BLOCKS_AND_MX, _BLOCKS_AND_MX, stacks=_SPLIT_FOR_TRANSFORMERS
            ),
            "gpt-oss": Support(experts=frozenset({MXFP4}), stacks=_ANY_TYPE),
        },
        split_layers={
            **dict.fromkeys(("nomic_bert", "jina_embeddings_v3"), "Wqkv"),
            **dict.fromkeys(("param2moe", "sarvam_moe"), "query_key_value"),
        },
    ),
    "vllm": Runtime(
        "vLLM",
        "0.36",
        {
            "compressed-tensors": _SERVER,
            "deepseek": Support(_BLOCKS, _BLOCKS, stacks=SPLITTABLE),
            "gpt-oss": _SERVED_GPT_OSS,
        },
        _NO_GPU,
        fuses=True,
        has_fp8_kernels=True,
        has_nvfp4_kernels=True,
    ),
    "sglang": Runtime(
        "SGLang",
        "1.0",
        {
            "compressed-tensors": _SERVER._replace(
                experts=_ALL - {MXFP8},
                heads=_ALL - _BLOCKS,
                weight_only_linear=_ALL - _BLOCKS_AND_MX,
            ),
            "deepseek": Support(
                _BLOCKS_AND_MX, _BLOCKS_AND_MX, stacks=SPLITTABLE, bfloat16_only=frozenset({MXFP8})
            ),
            "gpt-oss": _SERVED_GPT_OSS,
        },
        _NO_GPU,
        fuses=True,
        has_fp8_kernels=True,
    ),
    "comfyui": Runtime(
        "ComfyUI",
        "",
        {"comfyui": Support(_ALL, _ALL, _ALL, other_layers=True)},
        "it has not been run, and on an fp8 GPU it rounds activations too",
        drops_diffusers_scales=True,
    ),
    "mlx": Runtime(
        "mlx-lm",
        "0.32",
        {
            # Its models tell from the first layer alone whether the experts need stacking.
            "mlx": Support(
                linear=_MLX,
                experts=_MLX,
                heads=_MLX,
                stacks=SPLITTABLE,
                beside_dense_experts=_NONE,
                needs_all_stacks=True,
            )
        },
        "only its CPU back end has run such outputs, and no Apple GPU",
        split_layers=dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "kv_b_proj"),
    ),
    "fpconv": Runtime("fpconv", "", {"arrays": Support(_ALL, _ALL, _ALL, other_layers=True)}),
}
DEFAULT, FOR_ARRAYS = "transformers", "fpconv"  # what an output is for, unless a flag says


@cache
def read_table() -> dict[str, Any]:
    """Read what the sweep found, by model type.

    An entry has the runtimes in which it `runs`, the schemes that `fail` in each layout, and the
    sweep's casts that were `refused`, for that reason or another.
    """
    table: dict[str, Any] = json.loads(TABLE.read_bytes())["architectures"]
    return table


def has_seen(runtime: str, model_type: str) -> bool:
    """Whether the sweep loaded this architecture, and this runtime has code for it."""
    return runtime in read_table().get(model_type, {}).get("runs", ())


def was_loaded(contents: Contents) -> bool:
    """Whether the sweep loaded this architecture in these schemes, and did not just refuse it."""
    refused = read_table().get(contents.model_type, {}).get("refused", ())
    cells = {contents.layout, *map(str, contents.linear | contents.experts)}
    return cells.union([MIXED] if is_mixed(contents) else []).isdisjoint(refused)


def default_runtime(layout: str | None) -> str:
    """Name the runtime that a layout is for, when --for names none."""
    return next((name for name, each in RUNTIMES.items() if layout in each.takes), DEFAULT)


def is_mixed(contents: Contents) -> bool:
    """Whether the Linear layers have several schemes, so transformers cannot decode on loading."""
    support = RUNTIMES[DEFAULT].takes.get(contents.layout, Support())
    are_linear = contents.model_type.startswith(support.linear_experts)
    return len(contents.linear | (contents.experts if are_linear else _NONE)) > 1


def needs_bfloat16(runtime: str, contents: Contents) -> bool:
    support = RUNTIMES[runtime].takes.get(contents.layout, Support())
    only = support.bfloat16_only | (support.bfloat16_only_if_mixed if is_mixed(contents) else _NONE)
    return bool(only & (contents.linear | contents.experts))


def choose_activations(
    runtime: str | None, contents: Contents, is_calibrated: bool = False
) -> Schemes:
    """List the schemes that are to round activations too. `runtime` is what --for names.

    By default, these are only those without which some runtime would not load the model.
    """
    if runtime:
        wanted = _FP8 if RUNTIMES[runtime].has_fp8_kernels else _NONE
        wanted |= {NVFP4} if is_calibrated and RUNTIMES[runtime].has_nvfp4_kernels else _NONE
        return wanted & (contents.linear | contents.experts)
    supports = filter(None, (each.takes.get(contents.layout) for each in RUNTIMES.values()))
    return _FP8 & _NONE.union(*(_needing_activations(support, contents) for support in supports))


def _needing_activations(support: Support, contents: Contents) -> Schemes:
    linear = contents.linear - support.weight_only_linear
    return linear | (contents.experts - support.weight_only_experts)


def find_obstacle(runtime: str, contents: Contents) -> str | None:
    """Say what a runtime does not load of a model, to follow the words "does not load"."""
    return next(_obstacles(runtime, contents), None)


def _obstacles(runtime: str, contents: Contents) -> Iterator[str]:
    layout, kind = contents.layout, contents.model_type
    if not (support := RUNTIMES[runtime].takes.get(layout)):
        yield f"the {layout} layout"
        return
    if RUNTIMES[runtime].drops_diffusers_scales and contents.has_diffusers_names:
        yield "the scales of weights that have diffusers' names"
    if contents.scales_stacks and not kind.startswith(support.stacks):
        yield f"the stacked experts of {kind} in {_name(contents.experts)}"
    linear, experts = contents.linear, contents.experts
    are_linear = kind.startswith(support.linear_experts)
    if are_linear:
        linear, experts = linear | experts, _NONE
    if contents.has_dense_stacks and (are_linear or support.needs_all_stacks):
        yield f"{kind} with some of its experts left dense"
    if refused := linear - support.linear:
        yield f"{_name(refused)} in the {layout} layout"
    if refused := experts - support.experts:
        yield f"experts in {_name(refused)}"
    if len(experts) > 1 and not support.mixes_experts:
        yield "experts in several schemes"
    if contents.has_dense_experts and (experts or linear).isdisjoint(support.beside_dense_experts):
        yield f"dense experts beside weights in {_name(experts or linear)}"
    if (split := RUNTIMES[runtime].split_layers.get(kind)) in contents.layer_names:
        yield f"the scales of {split}, which it splits"
    if contents.head and contents.head not in support.heads:
        yield f"a head in {contents.head}"
    if contents.other_layer and not support.other_layers:
        yield f"{contents.other_layer} with scales"
    if contents.other_layer and is_mixed(contents):
        yield f"{contents.other_layer} with scales in a model of several schemes"
    if refused := _needing_activations(support, contents) - contents.activations:
        yield f"{_name(refused)} for weights alone"
    if contents.dtype != BFLOAT16 and needs_bfloat16(runtime, contents):
        yield f"{_name(linear | experts)} in a {contents.dtype.name} model"
    failing = (
        read_table().get(kind, {}).get("fail", {}).get(layout, ()) if runtime == DEFAULT else ()
    )
    if refused := frozenset(scheme for scheme in linear | experts if scheme.name in failing):
        yield f"{kind} in {_name(refused)}"
    if MIXED in failing and is_mixed(contents):
        yield f"{kind} with Linear layers in several schemes"


def _name(schemes: Schemes) -> str:
    return " and ".join(sorted(map(str, schemes)))
