"""The layout of compressed-tensors, which llmcompressor writes and which vLLM prefers."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import Format
from fpconv.core.schemes import (
    E2M1,
    E8M0,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_ROW,
    PER_TENSOR,
    SCHEMES,
    Block,
    Scheme,
)
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.experts import stacking_of
from fpconv.quant.layers import EXPERT, OUTSIDE_LAYERS, ROUTER, TOWER, fused_names
from fpconv.quant.layouts import (
    Json,
    Layout,
    Loading,
    Modules,
    Naming,
    Settings,
    StoredModel,
    architecture_of,
    decoded_modules,
    extend_list,
    find_stated,
    parse_block,
    unsupported,
)
from fpconv.quant.matching import (
    FP8_SCHEMES,
    Match,
    check_scale_type,
    find_block,
    is_allowed,
    match_all,
    misfit,
    scale_shape,
)
from fpconv.quant.weight import Integer, QuantizedWeight, ScaledTensor, to_float64

_PACKED = Naming((MXFP4,), "weight_packed", "weight_scale")
_NAMINGS = (
    _PACKED._replace(schemes=(NVFP4,), global_scale="weight_global_scale"),
    _PACKED,
    Naming(FP8_SCHEMES, "weight", "weight_scale"),  # which most other producers use too
)
_BARE = Naming(FP8_SCHEMES, "", "_scale", dense="")  # for a parameter that is not called weight
_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "float-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
_HEAD = "lm_head"  # when it is tied, it is in the model but not in the files
# The names under which servers look up a layer's experts, whatever the checkpoint calls them.
_EXPERT_PROBES = ("0.gate_proj", "0.up_proj", "0.down_proj", "0.w1", "0.w2", "0.w3")


class CompressedTensors(Layout):
    methods = ("compressed-tensors",)
    written = _NAMINGS
    mixes_schemes = True
    input_scale = "input_global_scale"
    scale_endings = ("weight_scale", "weight_global_scale")
    companions = (
        "input_scale",
        "input_global_scale",
        "output_scale",
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
    )

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        settings = Settings(self.methods[0])
        if stated.get("transform_config"):
            raise unsupported(path, "compressed-tensors' transforms")
        if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported(path, f"compressed-tensors' {sparsity}")
        for weights, stored in _weight_groups(stated):
            kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
            if kind not in ("float", "int") or bits not in (4, 8):
                raise unsupported(path, f"compressed-tensors' {kind}{bits}")
            if stored not in _FORMATS:
                raise unsupported(path, f"compressed-tensors' {stored}")
            settings.allow(f"{'fp' if kind == 'float' else kind}{bits}", *_stated_blocks(weights))
        return settings

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        is_stated = model.settings.method in self.methods
        matches = match_all(model, *_NAMINGS, *[_BARE] * is_stated)
        yield from (_unpack_floats(match, is_stated) for match in matches)
        for stored in list(model.unclaimed) if is_stated else ():
            scale = model.tensors.get(stored.name.removesuffix("packed") + "scale")
            if scale and stored.dtype.name == "int32" and stored.name.endswith(_PACKED.codes):
                match = Match(model, _PACKED, E2M1, stored, scale)
                yield match.claim(_fit_integers(match))

    def lazy_schemes(self, settings: Settings) -> frozenset[Scheme]:
        stated = () if settings.stated.get("dequantize") else SCHEMES.values()
        return frozenset(
            s for s in stated if s.block in settings.blocks.get(f"fp{s.element.bits}", ())
        )

    def describes(self, settings: Settings, weight: Tensor, reader: Layout) -> bool:
        module = weight.name.removesuffix(".weight")
        if reader is not self or module in (settings.stated.get("ignore") or ()):
            return False
        return not isinstance(weight, ScaledTensor) or is_allowed(settings, weight.weight)

    def scale_format(self, model_format: Format) -> Format:
        return model_format  # as that is the type in which a scale is loaded

    def config(self, modules: Modules, loading: Loading) -> Json:
        scaled = _with_aliases(modules.scaled)
        probes = [
            f"{module}.{probe}" for module in modules.dense_experts for probe in _EXPERT_PROBES
        ]
        dense, by_scheme = [*modules.dense, *probes], _group_by_scheme(scaled, bool(probes))
        # The last group takes every Linear that no other names. transformers gives its scheme to
        # all experts, unless another group's targets hold the word "experts", and if it decodes as
        # it loads, it gives the first group's scheme to every other layer.
        groups: dict[str, Json] = {}
        for scheme, own in by_scheme.items():
            is_last = len(groups) == len(by_scheme) - 1
            listed = [name for name in modules.forced if scaled[name] == scheme] if is_last else own
            others = [*dense, *(name for name in scaled if scaled[name] != scheme)]
            patterns = _make_targets(listed, modules.scaled, others)
            group = groups[f"group_{len(groups)}"] = {
                "targets": ["Linear", *patterns] if is_last else patterns,
                "format": _format_name(scheme),
                "weights": _describe_weights(scheme),
            }
            if scheme in loading.activations:
                group["input_activations"] = _describe_activations(scheme)
        formats = {group["format"] for group in groups.values()}
        stated: Json = {
            "quant_method": self.methods[0],
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": _make_ignore(dense, list(scaled)),
        }
        # Otherwise transformers decodes on the top module's first call, which `generate` and a
        # submodule may not make. The servers take no notice of this key.
        if loading.decodes_at_once:
            stated["dequantize"] = True
        return {"quantization_config": stated}

    def exempt(self, stated: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        extend_list(stated, "ignore", decoded_modules(decoded, kept, each_expert=True))

    def check_mixture(self, config: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        if stacking := stacking_of(architecture_of(config)):  # its loaders want them one by one
            is_lost = any(name.endswith(stacking[:2]) for name in decoded)
        else:  # transformers takes no notice of `ignore` for packed experts
            is_lost = any(map(EXPERT.match, decoded)) and _packs_experts(next(find_stated(config)))
        if is_lost:
            raise UsageError(
                f"{kept[0]} would stay quantised, and then the decoded experts would not load; "
                "add --keep '*.experts.*', or keep no scaled weight"
            )


# Reading settings


def _weight_groups(stated: Json) -> Iterator[tuple[Json, str]]:
    """Yield each group's settings for weights, and the format that it is stored in."""
    for group in (stated.get("config_groups") or {}).values():
        if group.get("weights"):
            yield group["weights"], group.get("format") or stated.get("format") or "dense"


def _stated_blocks(weights: Json) -> list[Block]:
    if weights.get("block_structure"):
        return [parse_block(weights["block_structure"])]
    if (weights.get("group_size") or 0) > 0:
        return [parse_block((1, weights["group_size"]))]
    by_strategy = {"tensor": [PER_TENSOR], "channel": [PER_ROW]}
    return by_strategy.get(weights.get("strategy", ""), [PER_TENSOR, PER_ROW])


def _packs_experts(stated: Json) -> bool:
    """Whether the group that transformers takes for the experts' is other than fp8."""

    def rank(group: Json) -> int:
        targets = [str(target) for target in group.get("targets") or ()]
        patterns = [target for target in targets if target.startswith("re:")]
        return 2 if any("experts" in p for p in patterns) else int(patterns != targets)

    groups: dict[str, Json] = stated.get("config_groups") or {}
    weights = max(groups.values(), key=rank, default={}).get("weights")
    return bool(weights and (weights.get("type"), weights.get("num_bits")) != ("float", 8))


# Reading weights


def _unpack_floats(match: Match, is_stated: bool) -> ScaledTensor:
    weight = replace(match.fit(), divides=True)
    # An MX scale's code is put in whatever type the config's scale_dtype names.
    if match.element.bits == 4:
        is_mx = not match.global_scale
    else:
        groups = _weight_groups(match.model.settings.stated) if is_stated else ()
        is_mx = weight.block == MXFP8.block and any(s == "mxfp8-quantized" for _, s in groups)
    if is_mx and match.scale.dtype.bits > 8:
        weight = replace(weight, scales=_as_exponents(match.model.where, match.scale))
    return match.claim(weight)


def _as_exponents(where: Path, scale: Tensor) -> Tensor:
    def read(start: int, buffer: Words) -> Words:
        values = to_float64(scale.read(start, np.empty(buffer.size, scale.dtype.word)), scale.dtype)
        with np.errstate(invalid="ignore"):
            codes = values.astype(np.uint8)
        if (codes != values).any():
            raise InputError(
                f"{where}: {scale.name} should hold exponents from 0 to 255, and does not; "
                "check that its files and config belong together"
            )
        return codes

    return Tensor(scale.name, scale.shape, DType.of(E8M0), read)


def _fit_integers(match: Match) -> QuantizedWeight:
    """Join the parts of a weight in `pack-quantized`: 4-bit or 8-bit integers in int32 words."""
    weight, scale, beside = match.stored, match.scale, match.companions()
    settings = match.model.settings
    check_scale_type(scale)
    stated = beside.get("weight_shape")
    if not stated or stated.count != len(weight.shape) or stated.count < 2:
        raise ValueError(f"{weight.name} has no weight_shape beside it that fits")
    *outer, length = _read_integers(stated).tolist()
    widths = [
        bits
        for bits in (4, 8)
        if f"int{bits}" in settings.blocks and (*outer, -(-length * bits // 32)) == weight.shape
    ]
    if len(widths) != 1:
        raise misfit(weight, f"which is not {[*outer, length]} in the config's integers")
    element = Integer(widths[0])
    codes = views.cropped(views.unpacked(weight, element.bits), length)
    _, block = find_block(codes, scale, settings.blocks[element.name])
    shape = scale_shape(block, codes)
    scale = views.reshaped(scale, *shape)
    zeros = beside.get("weight_zero_point")
    zeros = _read_zero_points(zeros, element, shape) if zeros else None
    if order := beside.get("weight_g_idx"):
        scale, zeros, block = _reorder_groups(order, scale, zeros, block, length)
    return QuantizedWeight(codes, element, scale, block, zero_points=zeros)


def _read_integers(tensor: Tensor) -> Words:
    if not tensor.dtype.name.startswith("int"):
        raise ValueError(f"{tensor.name} is {tensor.dtype.name}, and should hold integers")
    return tensor.read_all().view(tensor.dtype.name)


def _read_zero_points(zeros: Tensor, element: Integer, shape: tuple[int, ...]) -> Tensor:
    """View the zero points as codes. Only newer files pack them, down the columns."""
    *lead, rows, columns = shape
    packed = (*lead, -(-rows * element.bits // 32), columns)
    if zeros.dtype.name == "int32" and zeros.shape == packed:
        return views.first_rows(views.unpacked_rows(zeros, element.bits), rows)
    if zeros.dtype.name != "int8" or zeros.count != prod(shape):
        raise misfit(zeros, f"but its weight needs {list(packed)}")
    plain = views.reshaped(zeros, *shape)
    offset = np.uint8(1 << element.bits - 1)
    return views.from_rows(
        zeros.name, shape, views.BYTE, lambda *span: views.rows_of(plain, *span) + offset
    )


def _reorder_groups(
    order: Tensor, scale: Tensor, zeros: Tensor | None, block: Block, length: int
) -> tuple[Tensor, Tensor | None, Block]:
    """Give each column a scale of its own, from the group that `order` puts it in."""
    groups = _read_integers(order)
    if (groups == -1).all():  # never set
        return scale, zeros, block
    if groups.size != length or groups.min() < 0 or groups.max() >= scale.shape[-1]:
        raise ValueError(f"{order.name} does not give each column one of the groups")
    scale = views.picked_columns(scale, lambda: _read_integers(order), length)
    zeros = views.picked_columns(zeros, lambda: _read_integers(order), length) if zeros else None
    return scale, zeros, (block[0], 1)


# Writing settings


def _with_aliases(scaled: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """Add the names by which servers know the scaled modules, once they have fused them."""
    aliases: dict[str, Scheme] = {}
    for module, scheme in scaled.items():
        if expert := EXPERT.match(module):
            aliases |= dict.fromkeys((f"{expert[1]}.{probe}" for probe in _EXPERT_PROBES), scheme)
        else:
            aliases |= dict.fromkeys(fused_names(module), scheme)
    return aliases | dict(scaled)


def _group_by_scheme(
    scaled: Mapping[str, Scheme], has_dense_experts: bool
) -> dict[Scheme, list[str]]:
    """List the modules of each scheme. The last is the experts', or else the commonest."""
    by_scheme: dict[Scheme, list[str]] = {}
    for module, scheme in scaled.items():
        by_scheme.setdefault(scheme, []).append(module)

    def rank(scheme: Scheme) -> tuple[bool, bool, int]:
        # transformers lets dense experts through only if it takes them for fp8.
        suits_dense = has_dense_experts and scheme.per_byte == 1
        return any(map(EXPERT.match, by_scheme[scheme])), suits_dense, len(by_scheme[scheme])

    return {scheme: by_scheme[scheme] for scheme in sorted(by_scheme, key=rank)}


def _format_name(scheme: Scheme) -> str:
    if scheme.scale.bits > 8:
        return "float-quantized"
    return f"{scheme.name}{'-pack' if scheme.per_byte > 1 else ''}-quantized"


def _describe_weights(scheme: Scheme) -> Json:
    common = {"num_bits": scheme.element.bits, "type": "float", "symmetric": True, "dynamic": False}
    if strategy := {PER_TENSOR: "tensor", PER_ROW: "channel"}.get(scheme.block):
        return common | {"strategy": strategy}
    if scheme.block[0] != 1:
        return common | {"strategy": "block", "block_structure": list(scheme.block)}
    return common | {
        "strategy": "tensor_group" if scheme.has_global_scale else "group",
        "group_size": scheme.block[1],
        "scale_dtype": f"torch.{'uint8' if scheme.scale == E8M0 else scheme.scale.name}",
    }


def _describe_activations(scheme: Scheme) -> Json:
    """Describe inputs that are rounded as they come. Only a global scale has to be stored."""
    if scheme.has_global_scale:
        return _describe_weights(scheme) | {"dynamic": "local"}
    common = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    if strategy := {PER_TENSOR: "tensor", PER_ROW: "token"}.get(scheme.block):
        return common | {"strategy": strategy}
    grouped = common | {"strategy": "group", "group_size": scheme.block[1]}
    return grouped | ({"scale_dtype": "torch.uint8"} if scheme.scale == E8M0 else {})


def _make_ignore(dense: Sequence[str], scaled: Sequence[str]) -> list[str]:
    """List the dense modules, by whole regions where possible: a loader may add and rename some."""
    regions = [
        pattern
        for pattern in (OUTSIDE_LAYERS, TOWER, ROUTER)
        if any(re.match(pattern, name) for name in (_HEAD, *dense))
        and not any(re.match(pattern, name) for name in scaled)
    ]
    rest = [name for name in dense if not any(re.match(pattern, name) for pattern in regions)]
    head = [] if _HEAD in scaled else [_HEAD]
    return [*head, *(f"re:({pattern}).*" for pattern in regions), *_make_patterns(rest, scaled)]


def _make_targets(
    modules: Sequence[str], stored: Container[str], others: Sequence[str]
) -> list[str]:
    """Match the modules of a group. Those that are not `stored` are the servers' aliases."""
    patterns = _make_patterns([name for name in modules if name in stored], others)
    aliases = _make_patterns([name for name in modules if name not in stored], others)
    if patterns:  # transformers warns of a pattern that matches nothing, so none stands alone
        patterns[-1] += "".join(f"|{a.removeprefix('re:')}" for a in aliases if a not in patterns)
    return [pattern.replace("experts", "expert[s]") for pattern in patterns]


def _make_patterns(modules: Sequence[str], others: Sequence[str]) -> list[str]:
    """Match each module by the shortest ending of its name that none of `others` has.

    Loaders add, drop and rename the first parts of a name.
    """
    taken = {ending for name in others for ending in _endings(name)} if modules else set()
    shortest = (
        next((f"(.*\\.)?{end}" for end in _endings(name) if end not in taken), re.escape(name))
        for name in modules
    )
    return [f"re:{pattern}$" for pattern in dict.fromkeys(shortest)]


def _endings(module: str) -> Iterator[str]:
    """Yield patterns for a name's endings, shortest first: with any numbers, then with its own."""
    parts = [re.escape(part) for part in module.split(".")]
    for spelled in ([r"\d+" if part.isdigit() else part for part in parts], parts):
        for first in reversed(range(len(parts))):
            if not parts[first].isdigit():
                yield r"\.".join(spelled[first:])


LAYOUT = CompressedTensors()
