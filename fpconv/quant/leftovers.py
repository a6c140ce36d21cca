"""Signs, among the tensors that were not paired, of a scale that would be ignored."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, some_of
from fpconv.core.schemes import E8M0
from fpconv.quant.config import not_ours
from fpconv.quant.layouts import SCALE_ENDINGS, module_of

BYTES = ("uint8", "int8", "float4_e2m1fn_x2")


def is_narrow(tensor: Tensor) -> bool:
    """Whether it holds floats of 8 bits or fewer, such as are usually stored with scales."""
    fmt = tensor.dtype.format
    return fmt is not None and fmt.bits <= 8 and fmt != E8M0


def check_leftovers(where: Path, leftovers: Sequence[Tensor], *, scaled: bool) -> Iterator[str]:
    """Yields warnings, or raises InputError. `scaled`: each narrow weight needs a scale."""
    by_name = {tensor.name: tensor for tensor in leftovers}
    for tensor in leftovers:
        _check_layout(where, tensor, by_name)
        if _lacks_scale(tensor, scaled):
            raise missing_scale(where, tensor)
    idle = [name for name in by_name if name.endswith(SCALE_ENDINGS)]
    orphans = [name for name in idle if module_of(name) + "weight" not in by_name]
    if orphans and scaled:
        raise InputError(
            f"{where}: {orphans[0]} is a scale whose weight is missing; "
            "cast the whole folder, with every shard"
        )
    if idle:
        yield f"{some_of(idle)}: scales with no fp8 or fp4 weight beside them, so not applied"
    if suspects := [pair for pair in _suspects(leftovers) if pair[0] not in idle]:
        yield (
            f"{some_of([name for name, _ in suspects])}: may be the scale of an fp8 or fp4 weight "
            f"({suspects[0][1]}), in a layout that fpconv does not know; it was not applied, "
            "so such a weight's values may be wrong"
        )
    prefixes = tuple(n.removesuffix("scaled_fp8") for n in by_name if n.endswith("scaled_fp8"))
    if bare := [t.name for t in leftovers if t.name.startswith(prefixes) and _is_weight(t)]:
        yield f"{some_of(bare)}: no scale, despite scaled_fp8; read unscaled, as ComfyUI would"


def missing_scale(where: Path, weight: Tensor) -> InputError:
    return InputError(
        f"{where}: {weight.name} is quantised, but its scale is missing; "
        "if this is one shard, cast the whole folder"
    )


def _is_weight(tensor: Tensor) -> bool:
    own = tensor.name.rpartition(".")[2]
    return is_narrow(tensor) and len(tensor.shape) > 1 and "scale" not in own


def _check_layout(where: Path, tensor: Tensor, by_name: dict[str, Tensor]) -> None:
    name, module = tensor.name, module_of(tensor.name)
    if name.endswith("_qdata") and name.startswith("_", len(module)):
        raise not_ours(where, f"a torchao layout that no metadata explains ({name})")
    if "int" in tensor.dtype.name:
        stem = name.removesuffix("_packed")
        if f"{stem}_scale_2" in by_name or f"{stem}_weight_scale_2" in by_name:
            raise not_ours(where, "an NVFP4 layout that no modelopt config confirms")
        scales = ("weight_scale", "weight_scale_inv", "qscale_weight", "scales", "scale")
        beside = [module + ending for ending in scales] if stem.endswith("weight") else []
        if any(scale in by_name for scale in (*beside, f"{stem}_weight_scale")):
            raise not_ours(where, f"an integer scheme ({name} is {tensor.dtype.name})")
    if is_narrow(tensor) and len(tensor.shape) > 1:
        beside = [module + ending for ending in ("scale", "scales", "_scale")]
        for scale in (*beside, f"{name}.scale", f"{name}_scale", f"{name}_weight_scale"):
            if scale in by_name and not is_narrow(by_name[scale]):  # or it was cast with the rest
                raise not_ours(where, f"a layout that no config explains ({scale})")


def _lacks_scale(tensor: Tensor, scaled: bool) -> bool:
    if tensor.dtype.name in (*BYTES, "int32") and tensor.name.endswith("weight_packed"):
        return True
    packed = tensor.dtype.name in BYTES and tensor.name.endswith(("weight", "_blocks", ".blocks"))
    return scaled and (packed or _is_weight(tensor))


def _suspects(leftovers: Sequence[Tensor]) -> Iterator[tuple[str, str]]:
    """Each wider tensor that looks like a scale, and the narrow weight that it lies beside."""
    weights = {module_of(tensor.name): tensor for tensor in filter(_is_weight, leftovers)}
    for tensor in leftovers if weights else ():
        if is_narrow(tensor) or not (tensor.dtype.format or tensor.dtype.name == "uint8"):
            continue
        module = module_of(tensor.name)
        own, outer = tensor.name[len(module) :].lower(), module_of(module[:-1])
        weight = weights.get(module)
        if not weight and module.startswith("weight", len(outer)):  # fc.weight_quantizer.amax
            weight = weights.get(outer)
        if not weight or "bias" in own or tensor.count >= weight.count:
            continue
        is_layer = weight.name.rpartition(".")[2] == "weight"  # which has little else but a bias
        if is_layer or tensor.count == 1 or "scal" in own or tensor.dtype.format == E8M0:
            yield tensor.name, weight.name
