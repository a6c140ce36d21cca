"""Where transformers falls short of loading a sound scaled checkpoint."""

import json
from collections.abc import Iterator
from pathlib import Path

from fpconv.core.formats import FLOAT32
from fpconv.core.schemes import FP8_BLOCK, MXFP8, NVFP4
from fpconv.quant.layers import EXPERT
from fpconv.quant.layouts import get_layout
from fpconv.quant.layouts.compressed_tensors import group_by_scheme
from fpconv.quant.select import Selection
from fpconv.storage.jsonfile import DTYPE_KEYS

# Model types, which scripts/list_scaling_limits.py finds by building every architecture.
LIMITS_FILE = Path(__file__).with_name("write_limits.json")

_EXPERTS = {
    FP8_BLOCK: "fails to load experts in fp8-block; add --layout deepseek",
    MXFP8: "fails to load experts in mxfp8; use --to fp8-channel",
    NVFP4: (
        "drops the global scales of experts in nvfp4, and gives wrong results with no error; "
        "use --to mxfp4"
    ),
}


def needs_bfloat16(selection: Selection) -> bool:
    """compressed-tensors decodes a weight with 8-bit scales to bfloat16, whatever the model is."""
    return any(scheme.scale != FLOAT32 for scheme in selection.scaled.values())


def changes_dtype(selection: Selection) -> bool:
    return needs_bfloat16(selection) and "bfloat16" not in map(selection.config.get, DTYPE_KEYS)


def transformers_limits(selection: Selection) -> Iterator[str]:
    config, scaled = selection.config, selection.scaled
    if not (config and scaled) or get_layout(selection.layout).one_file:
        return
    limits = json.loads(LIMITS_FILE.read_bytes())
    library, kind = f"transformers {limits['transformers']}", config.get("model_type")
    if kind in limits["unloadable"]:
        yield f"{library} fails to load {kind} with scaled weights; use --to bf16"
        return
    is_deepseek = selection.layout == "deepseek"  # whose exemptions the loader renames too
    is_renamed = kind in limits["renamed"] and not (selection.is_uniform or is_deepseek)
    if kind in limits["regrouped"] or is_renamed:
        yield (
            f"{library} renames or regroups the layers of {kind} as it loads them, and may then "
            "mismatch weights and scales with no error; try --check"
        )
    if is_deepseek:
        return
    packed = any(scheme.per_byte > 1 for scheme in scaled.values())
    if packed and kind in limits["needs_weight"]:
        yield (
            f"{library} fails to load {kind} with fp4 weights, unless it is told dequantize=True; "
            "--to fp8-channel needs no such flag"
        )
    experts = {scaled.get(t) for t in selection.matrices if EXPERT.match(t.local_name)}
    # It reads all experts in the first group's scheme, and lets dense ones through only in fp8.
    first, *_ = group_by_scheme(selection.modules().scaled)
    if (first.per_byte > 1 and None in experts) or len(experts - {None}) > 1:
        yield (
            f"{library} fails to load this model, as not all its experts are scaled in one scheme; "
            "leave out the --keep or --rule that matches experts"
        )
    yield from (f"{library} {limit}" for scheme, limit in _EXPERTS.items() if scheme in experts)
