"""Presenting each quantised weight and its scales, from any shard, as one tensor."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import InputError, some_of
from fpconv.core.schemes import E8M0
from fpconv.quant.experts import restack
from fpconv.quant.layouts import (
    Json,
    Layout,
    Settings,
    StoredModel,
    all_layouts,
    find_stated,
    layout_of,
    read_settings,
    unsupported,
)
from fpconv.quant.matching import (
    BYTES,
    companion_endings,
    is_narrow,
    is_narrow_weight,
    missing_scale,
    parent_of,
)
from fpconv.quant.weight import loop_chooser
from fpconv.storage.jsonfile import CONFIG, read_json_object

# Endings of names that give away a scheme which no layout decodes.
_FOREIGN = {
    "GPTQ or AWQ": ("qweight", "qzeros"),
    "bitsandbytes": (".absmax", ".SCB", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
    "pre_quant_scale": ("pre_quant_scale",),
}
_NONE_SCALED = "the config says that they are quantised, and they are not"
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale")  # of the attention cache


def pair_scales(
    shards: Sequence[Checkpoint], where: Path, backend: str, config: Json | None = None
) -> None:
    """Replace each scaled weight with one tensor, and take its scales off the shards' lists.

    `where` is their folder or their one file, and `config` stands in for its config.json.
    Raise InputError for a scheme that fpconv does not decode, and for parts that do not fit.
    """
    model = _open_model(shards, where, backend, config)
    weights = restack(model, list(_unpack(model)))
    paired = {part for weight in weights for part in weight.parts}
    unpaired = {name: tensor for name, tensor in model.tensors.items() if tensor not in paired}
    _check_unpaired(model, unpaired, bool(weights))
    if model.maybe_padded:
        model.warnings.append(
            f"{some_of(model.maybe_padded)}: the zeros at the end may be padding; "
            "they stay, as the file does not give the true shape"
        )
    shards[0].warnings += dict.fromkeys(model.warnings)
    markers = {*_CACHE_SCALES, *companion_endings()}.union(
        *(each.markers for each in all_layouts())
    )
    for tensor in unpaired.values() if weights else ():
        tensor.marker = tensor in model.shared_scales or _is_marker(model, tensor, markers)
    places = {weight.parts[0]: weight for weight in weights}
    for shard in shards:
        own = (piece for tensor in shard.tensors for piece in model.pieces.get(tensor, (tensor,)))
        shard.tensors = [places.get(t, t) for t in own if t in places or t not in paired]


def find_disagreement(shards: Sequence[Checkpoint], config: Json) -> str | None:
    """Say how one set of weights and the config.json that will load it disagree about scales.

    `shards` are as their containers read them, with no scales paired. Return None if they agree.
    """
    is_stated, tensors = any(find_stated(config)), [t for shard in shards for t in shard.tensors]
    if is_stated and not any(_may_be_codes(t) and len(t.shape) > 1 for t in tensors):
        return _NONE_SCALED
    try:
        model = _open_model(shards, shards[0].folder, "numpy", config)
    except InputError:  # codes beside the settings of a scheme that fpconv does not decode
        return None
    try:
        weights = _unpack(model)
    except InputError as error:
        return str(error).removeprefix(f"{model.where}: ").partition("; ")[0]
    if is_stated and not weights:
        return _NONE_SCALED
    settings, stated = model.settings, layout_of(model.settings.stated)
    for weight, layout in weights.items():
        if layout.needs_config and not settings.method:
            return f"{weight.name} has scales, but the config does not say so"
        if stated and not stated.describes(settings, weight, layout):
            return f"{weight.name} is not stored as the config's quantisation settings say"
    return None


def _unpack(model: StoredModel) -> dict[Tensor, Layout]:
    """Find each scaled weight, and the layout that read it."""
    for scheme, endings in _FOREIGN.items():
        if any(name.endswith(endings) for name in model.tensors):
            raise unsupported(model.where, scheme)
    try:
        return {weight: layout for layout in all_layouts() for weight in layout.unpack(model)}
    except ValueError as error:
        raise InputError(
            f"{model.where}: {error}; check that its files and config belong together"
        ) from error


def _scale_endings() -> tuple[str, ...]:
    return tuple(ending for layout in all_layouts() for ending in layout.scale_endings)


def _open_model(
    shards: Sequence[Checkpoint], where: Path, backend: str, config: Json | None = None
) -> StoredModel:
    """Gather a set's tensors and settings. `config` stands in for its config.json."""
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
    endings, folder = _scale_endings(), shards[0].folder
    model = StoredModel(
        where,
        shards[0].path,
        folder,
        tensors,
        {key: value for shard in shards for key, value in shard.metadata.items()},
        loop_chooser(backend, sum(tensor.count for tensor in tensors.values())),
        has_scale_names=any(name.endswith(endings) for name in tensors),
        unclaimed=dict.fromkeys(filter(_may_be_codes, tensors.values())),
    )
    if shards[0].container.holds_model:  # no config beside it is its own
        return model
    try:
        if config is None:
            config = read_json_object(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        if stated := next(find_stated(config), None):
            model.settings = read_settings(folder / CONFIG, stated, config)
        for layout in all_layouts():
            model.settings = layout.find_settings(model) or model.settings
    except InputError:
        # A file that only lies beside a config may have nothing to do with it.
        if model.has_scale_names or where.is_dir():
            raise
        model.settings = Settings()
    return model


def _may_be_codes(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return tensor.layout == "dense" and (
        dtype.bits <= 8 or "int32" in dtype.name or dtype.block > 1
    )


def _is_marker(model: StoredModel, tensor: Tensor, markers: set[str]) -> bool:
    """Whether a tensor only means something beside scaled weights."""
    own = tensor.name.rpartition(".")[2]
    # With no config to vouch for it, a vector that is called a scale may be a learned parameter.
    vouched = model.settings.method or tensor.count == 1 or "scale" not in own.split("_")
    return bool(vouched) and own in markers


def _check_unpaired(model: StoredModel, unpaired: Mapping[str, Tensor], any_paired: bool) -> None:
    """Refuse or warn if a tensor that no layout read suggests a scale that would be ignored."""
    unpaired = {name: t for name, t in unpaired.items() if t not in model.shared_scales}
    for layout in all_layouts():
        layout.check_unpaired(model, unpaired)
    needs_scales = bool(model.settings.method or any_paired) and not model.allows_unscaled
    for tensor in unpaired.values():
        _refuse_unknown_layout(model, tensor, unpaired)
        if _lacks_scale(tensor, needs_scales):
            raise missing_scale(model, tensor)
    endings = _scale_endings()
    idle = [name for name in unpaired if name.endswith(endings)]
    orphans = [name for name in idle if parent_of(name) + "weight" not in unpaired]
    if orphans and needs_scales:
        raise InputError(
            f"{model.where}: {orphans[0]} is a scale whose weight is missing; "
            "cast the whole folder, with every shard"
        )
    if idle:
        model.warnings.append(
            f"{some_of(idle)}: scales with no fp8 or fp4 weight beside them, so not applied"
        )
    if suspects := [pair for pair in _find_suspects(unpaired) if pair[0] not in idle]:
        for name, weight in suspects:
            if weight.rpartition(".")[2] == "weight":  # beside other names, it is only a hint
                unpaired[name].may_scale = weight
        model.warnings.append(
            f"{some_of([name for name, _ in suspects])}: may be the scale of an fp8 or fp4 weight "
            f"({suspects[0][1]}), in a layout that fpconv does not know; it was not applied, "
            "so such a weight's values may be wrong"
        )


def _refuse_unknown_layout(
    model: StoredModel, tensor: Tensor, others: Mapping[str, Tensor]
) -> None:
    name, module = tensor.name, parent_of(tensor.name)
    if "int" in tensor.dtype.name:
        stem = name.removesuffix("_packed")
        scales = ("weight_scale", "weight_scale_inv", "qscale_weight", "scales", "scale")
        beside = [module + ending for ending in scales] if stem.endswith("weight") else []
        if any(scale in others for scale in (*beside, f"{stem}_weight_scale")):
            raise unsupported(model.where, f"an integer scheme ({name} is {tensor.dtype.name})")
    if is_narrow(tensor) and len(tensor.shape) > 1:
        beside = [module + ending for ending in ("scale", "scales", "_scale")]
        for scale in (*beside, f"{name}.scale", f"{name}_scale", f"{name}_weight_scale"):
            if scale in others and not is_narrow(others[scale]):  # or it was cast with the rest
                raise unsupported(model.where, f"a layout that no config explains ({scale})")


def _lacks_scale(tensor: Tensor, needs_scales: bool) -> bool:
    if tensor.dtype.name in (*BYTES, "int32") and tensor.name.endswith("weight_packed"):
        return True
    packed = tensor.dtype.name in BYTES and tensor.name.endswith(("weight", "_blocks", ".blocks"))
    return needs_scales and (packed or is_narrow_weight(tensor))


def _find_suspects(unpaired: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Yield each wider tensor that looks like a scale, and the narrow weight beside it."""
    weights = {parent_of(t.name): t for t in filter(is_narrow_weight, unpaired.values())}
    for tensor in unpaired.values() if weights else ():
        if is_narrow(tensor) or not (tensor.dtype.format or tensor.dtype.name == "uint8"):
            continue
        module = parent_of(tensor.name)
        own, outer = tensor.name[len(module) :].lower(), parent_of(module[:-1])
        weight = weights.get(module)
        if not weight and module.startswith("weight", len(outer)):  # fc.weight_quantizer.amax
            weight = weights.get(outer)
        if not weight or "bias" in own or tensor.count >= weight.count:
            continue
        is_layer = weight.name.rpartition(".")[2] == "weight"  # which has little else but a bias
        if is_layer or tensor.count == 1 or "scal" in own or tensor.dtype.format == E8M0:
            yield tensor.name, weight.name
