"""Telling a checkpoint that many ranks wrote, by its files' names alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from fpconv.core.errors import InputError

METADATA = ".metadata"

_ZERO = re.compile(r"(\w+_)?zero_pp_rank_\d+_mp_rank_\d+_?(optim|model)_states\.pt")
_PER_RANK = re.compile(r"(?P<stem>(.*[-_.])?rank[-_]?)(?P<rank>\d+)([-_.].+)?\.(pt|pth|bin|ckpt)")
_SURELY_SHARDED = re.compile(r"fsdp|world_size|-of-")
_DCP = re.compile(r".*\.distcp|(__\d+)?\.metadata")
_NOT_THE_MODEL = re.compile(
    r"training_args|optim|scheduler|scaler|rng|random_states|sampler|extra_state|custom_checkpoint"
    r"|data(loader)?[._]"
)
_WEIGHTS = (".safetensors", ".sft", ".pt", ".pth", ".bin", ".ckpt", ".onnx")


def rank_files(paths: Iterable[PurePosixPath]) -> set[PurePosixPath]:
    """Those that hold just one rank's part of a checkpoint."""
    paths = list(paths)
    with_zero = {path.parent for path in paths if _ZERO.fullmatch(path.name)}
    parts = set()
    numbered: dict[tuple[PurePosixPath, str], dict[PurePosixPath, int]] = defaultdict(dict)
    for path in paths:
        if _DCP.fullmatch(path.name):
            parts.add(path)
        elif path.name.endswith("_states.pt"):  # DeepSpeed's; some models are released as one
            if path.parent in with_zero:
                parts.add(path)
        elif match := _PER_RANK.fullmatch(path.name):
            numbered[path.parent, match["stem"]][path] = int(match["rank"])
    for ranks in numbered.values():
        # A LoRA has a rank too, and rank 0 alone is usually a whole model.
        if {0, 1} <= set(ranks.values()) or any(_SURELY_SHARDED.search(p.name) for p in ranks):
            parts.update(ranks)
    return parts


def is_distributed(folder: Path, names: Collection[str]) -> bool:
    """Whether torch.distributed.checkpoint wrote it. `names` are the relative paths of its files.

    Raises if it has no whole weights, but only parts of them that fpconv cannot put together.
    """
    paths = set(map(PurePosixPath, names))
    if not (parts := rank_files(paths)):
        return False
    weights = [path for path in paths - parts if path.suffix in _WEIGHTS]
    has_shards = any(path.suffix == ".distcp" and not path.parent.name for path in parts)
    if METADATA in names and (has_shards or not weights):
        return True
    if any(not _NOT_THE_MODEL.match(path.name) for path in weights):
        return False
    raise InputError(f"{folder}: {_why_not(folder, sorted(parts))}")


def _why_not(folder: Path, parts: list[PurePosixPath]) -> str:
    if inner := [path.parent for path in parts if path.name == METADATA]:
        model = min(inner, key=lambda path: bool(_NOT_THE_MODEL.match(path.name)))
        return f"its distributed checkpoint is in a subfolder; name that, {folder / model}"
    if any(_DCP.fullmatch(path.name) for path in parts):
        return (
            f"it has the shards of a distributed checkpoint but no {METADATA}, which is written "
            "last; copy it here, or save the checkpoint again with use_collectives=True"
        )
    if zero := [path for path in parts if _ZERO.fullmatch(path.name)]:
        top = folder / zero[0].parent.parent if zero[0].parent.name else folder.absolute().parent
        return (
            "this is a DeepSpeed ZeRO checkpoint, whose files each hold one rank's part; join them "
            f"with DeepSpeed's own script, `python {top / 'zero_to_fp32.py'} {top} whole`, "
            "and cast `whole`"
        )
    example = min(parts, key=lambda path: bool(_NOT_THE_MODEL.match(path.name)))
    return (
        f"its files, such as {example}, each hold one rank's part of the weights, as FSDP saves "
        "them; join them with the trainer's own tool, or save a FULL_STATE_DICT or with "
        "torch.distributed.checkpoint"
    )
