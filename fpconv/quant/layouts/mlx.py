"""The folders of mlx-lm, as `load_model` in its `utils.py` reads them.

A weight's codes are packed in uint32 words, the first in the lowest bits, beside uint8 `scales`.
A layer's experts are stacked, with a tensor for each projection.

No nvfp4 weight is written with a global scale. A Linear layer has no place for one, and experts
that have one run only on a GPU.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.schemes import MXFP4, MXFP8, NVFP4, Scheme, grid
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.experts import stacking_of
from fpconv.quant.layouts import (
    Json,
    Layout,
    Loading,
    Modules,
    Naming,
    Settings,
    StoredModel,
    StoredPart,
    unsupported,
)
from fpconv.quant.matching import Match, check_scale_type, misfit
from fpconv.quant.weight import DECODED, QuantizedRows, QuantizedWeight, to_float64
from fpconv.storage.jsonfile import objects_in

_NAMING = Naming((MXFP8, MXFP4, NVFP4), ".weight", ".scales", dense=".weight")
_AMAX = ".global_scale"  # the largest magnitude that an expert's codes and scales can stand for
_WORD = DType("uint32", 32)
# Each scheme's group fills another number of words, so the shapes alone tell them apart.
_BY_WORDS = {(s.block[1] or 0) * s.element.bits // _WORD.bits: s for s in _NAMING.schemes}

_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_PROJECTION_OF = {old: new for new, old in _MIXTRAL_NAMES.items()}
_ONE_EXPERT = re.compile(r"(.*\.)experts\.(\d{1,6})\.((?:gate|up|down)_proj|w[123])(\.\w+)")
_STACKS = tuple(f".switch_mlp.{projection}.weight" for projection in _MIXTRAL_NAMES)

# The model types whose logits agree with transformers' in tests/quant/test_mlx_lm.py, by the kinds
# of RoPE scaling under which they do. mlx-lm's code for most takes no notice of any.
_BY_ROPE = {
    "linear llama3 longrope yarn": (
        "granite granitemoe llama mistral olmo2 olmoe qwen2 qwen3 seed_oss smollm3"
    ),
    "linear llama3 yarn": "deepseek_v3 glm4_moe_lite",
    "linear": "gemma3_text nemotron",
    "longrope": "phi3",
    "yarn": "ministral3 olmo3",
    "": (
        "cohere cohere2 ernie4_5 ernie4_5_moe gemma gemma2 glm4 glm4_moe gptj helium "
        "hunyuan_v1_dense jamba mamba mixtral phi qwen2_moe qwen3_moe stablelm starcoder2"
    ),
}
ROPES = {kind: ropes.split() for ropes, kinds in _BY_ROPE.items() for kind in kinds.split()}
# Those whose head is always the embedding there, or never, whatever the config says.
TIES = dict.fromkeys(("cohere", "cohere2", "gemma", "gemma2"), True) | dict.fromkeys(
    "deepseek_v3 glm4 glm4_moe glm4_moe_lite gptj helium phi qwen2_moe seed_oss stablelm".split(),  # noqa: SIM905
    False,
)


class Mlx(Layout):
    methods = ("mlx",)
    written = (_NAMING,)
    mixes_schemes = True
    has_global_scale = False
    vocabulary_scheme = MXFP8
    model_types = tuple(ROPES)
    weight_files = "model*.safetensors"
    stacks_experts = True
    config_keys = ("quantization",)

    def recognises(self, stated: Json) -> bool:
        return "quant_method" not in stated and {"bits", "group_size"} <= stated.keys()

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        for settings in objects_in(stated):  # the model's, and those of single layers
            if (mode := settings.get("mode", "affine")) not in map(str, _NAMING.schemes):
                raise unsupported(path, f"MLX's {mode} mode")
        return Settings(self.methods[0])

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        for codes in list(model.unclaimed):
            stem = codes.name.removesuffix(_NAMING.codes)
            scales, amax = (model.tensors.get(stem + end) for end in (_NAMING.scale, _AMAX))
            if not (scales and (codes.dtype, scales.dtype) == (_WORD, views.BYTE)):
                continue
            scheme = _find_scheme(codes, scales, amax)
            parts = [codes, scales, *filter(None, [amax])]
            is_stack = len(codes.shape) == 3 and codes.name.endswith(_STACKS)
            for own in _unstack(model, parts) if is_stack else [parts]:
                yield _decode(model, scheme, *own)

    def describes(self, settings: Settings, weight: Tensor, reader: Layout) -> bool:
        return reader is self

    def why_unloadable(self, config: Json, names: Sequence[str]) -> str | None:
        kind, is_tied = str(config.get("model_type") or ""), config.get("tie_word_embeddings")
        if kind not in ROPES:
            return f"{kind or 'a model with no model_type'} in any form that fpconv has tested"
        for name in map(str, config.get("architectures") or ()):
            if not name.endswith("ForCausalLM"):
                return f"{name}, which is no causal language model"
        scaling = _flatten_rope(config).get("rope_scaling")
        if scaling and scaling["type"] not in ROPES[kind]:
            return f"{kind} with {scaling['type']} RoPE scaling"
        if is_tied is not None and bool(is_tied) != TIES.get(kind, bool(is_tied)):
            return f"{kind} with {'a tied head' if is_tied else 'a head of its own'}"
        if stacking_of(kind) and any(name.endswith(".router.weight") for name in names):
            return f"{kind} unless it was saved in its original format"
        return None

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        stem, (rows, columns) = name.removesuffix(_NAMING.dense), shape
        words = columns * scheme.element.bits // _WORD.bits
        return [
            StoredPart(stem + _NAMING.codes, (rows, words), _WORD, 1),
            StoredPart(stem + _NAMING.scale, grid(scheme.block, rows, columns), views.BYTE, 1),
        ]

    def pack(self, rows: QuantizedRows, scheme: Scheme) -> list[Words]:
        return [rows.codes.view(_WORD.word), rows.scales]

    def place_in_stack(self, name: str) -> tuple[str, int] | None:
        if not (found := _ONE_EXPERT.fullmatch(name)):
            return None
        parent, number, projection, ending = found.groups()
        projection = _PROJECTION_OF.get(projection, projection)
        return f"{parent}switch_mlp.{projection}{ending}", int(number)

    def config(self, modules: Modules, loading: Loading) -> Json:
        ((usual, _),) = Counter(modules.scaled.values()).most_common(1)
        stated = _describe(usual)
        for module, scheme in modules.scaled.items():
            weight = module + _NAMING.codes
            stored, _ = self.place_in_stack(weight) or (weight, 0)
            if scheme != usual:
                stated[stored.removesuffix(_NAMING.codes)] = _describe(scheme)
        # mlx-lm reads the first. The second stops transformers from taking the codes for values.
        return {"quantization": stated, "quantization_config": stated}

    def translate(self, config: Json) -> Json:
        # transformers 5 renames these or leaves them out, and mlx-lm then fails or takes a default.
        kind, layers = config.get("model_type"), config.get("layer_types") or ()
        older: Json = {}
        if kind == "qwen3_moe" and "num_local_experts" in config:
            older["num_experts"] = config["num_local_experts"]
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if kind in ("glm4_moe", "qwen3_moe") and width and heads and not config.get("head_dim"):
            older["head_dim"] = width // heads
        if kind in ("cohere2", "gemma3_text") and "full_attention" in layers:
            older["sliding_window_pattern"] = layers.index("full_attention") + 1
        return older | _flatten_rope(config)

    def exempt(self, stated: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        for name in decoded:  # any other module is scaled only if it has scales
            stated.pop(name.removesuffix(_NAMING.dense), None)

    def check_mixture(self, config: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        if any(".experts." in name or "put_linear" in name for name in (*decoded, *kept)):
            raise UsageError(
                f"{kept[0]} would stay quantised, and then mlx-lm would not load the experts; "
                "keep no scaled weight"
            )
        self.exempt(config.get("quantization") or {}, decoded, kept)

    def clean_metadata(
        self, metadata: dict[str, str], decoded: Sequence[str], kept: Sequence[str]
    ) -> None:
        if metadata.get("format") == "mlx" and not kept:
            metadata["format"] = "pt"


# Reading


def _find_scheme(codes: Tensor, scales: Tensor, amax: Tensor | None) -> Scheme:
    words, rest = divmod(codes.count, max(scales.count, 1))
    fits = len(codes.shape) > 1 and codes.shape[:-1] == scales.shape[:-1] and not rest
    if not (fits and words in _BY_WORDS):
        raise misfit(scales, f"which suits none of MLX's float modes for {list(codes.shape)}")
    check_scale_type(amax)
    if amax and (amax.shape != codes.shape[:-2] or not _BY_WORDS[words].has_global_scale):
        raise misfit(amax, "not one value for each nvfp4 expert")
    return _BY_WORDS[words]


def _unstack(model: StoredModel, stacks: Sequence[Tensor]) -> list[list[Tensor]]:
    """Replace the parts of a stack with those of each expert, named as transformers names them."""

    def rename(name: str, number: int) -> str:
        parent, _, rest = name.rpartition("switch_mlp.")
        projection, _, ending = rest.partition(".")
        if parent.endswith("block_sparse_moe.") and not stacking_of(model.settings.architecture):
            projection = _MIXTRAL_NAMES[projection]
        return f"{parent}experts.{number}.{projection}.{ending}"

    for stack in stacks:
        pieces, shape = [], stack.shape[1:]
        for number in range(stack.shape[0]):
            piece = views.sliced(stack, number * prod(shape), shape)
            piece.name, piece.local_name = (rename(n, number) for n in stack.names[:2])
            pieces.append(piece)
        model.split(stack, pieces)
    return [list(own) for own in zip(*(model.pieces[stack] for stack in stacks), strict=True)]


def _decode(
    model: StoredModel, scheme: Scheme, codes: Tensor, scales: Tensor, amax: Tensor | None = None
) -> Tensor:
    weight = QuantizedWeight(
        views.unpacked(codes, scheme.element.bits),
        scheme.element,
        views.retyped(scales, DType.of(scheme.scale)),
        scheme.block,
        amax and _as_factor(amax, scheme),
    )
    return Match(model, _NAMING, scheme.element, codes, scales, amax).claim(weight)


def _as_factor(amax: Tensor, scheme: Scheme) -> Tensor:
    def read(start: int, buffer: Words) -> Words:
        values = to_float64(amax.read(start, np.empty(buffer.size, amax.dtype.word)), amax.dtype)
        return (values / (scheme.scale.max * scheme.element.max)).view(buffer.dtype)

    return Tensor(amax.name, amax.shape, DECODED, read)


# Writing settings


def _describe(scheme: Scheme) -> Json:
    return {"group_size": scheme.block[1], "bits": scheme.element.bits, "mode": scheme.name}


def _flatten_rope(config: Json) -> Json:
    """Give a config's RoPE settings under the keys that came before `rope_parameters`."""
    stated = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(stated, dict):
        return {}
    rope = dict(stated.get("full_attention") or stated)
    flat = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    flat["rope_scaling"] = None if kind == "default" else rope | {"rope_type": kind, "type": kind}
    if local := (stated.get("sliding_attention") or {}).get("rope_theta"):
        flat["rope_local_base_freq"] = local
    return flat


LAYOUT = Mlx()
