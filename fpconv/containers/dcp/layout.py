"""Telling a checkpoint that many ranks wrote, by its files' names alone."""

import re
from collections.abc import Collection
from pathlib import Path, PurePath, PurePosixPath

from fpconv.errors import InputError

METADATA = ".metadata"

_ZERO = re.compile(r"(\w+_)?zero_pp_rank_\d+_mp_rank_\d+_?(optim|model)_states\.pt")
# As verl, accelerate, Composer and torch_xla name them. A LoRA has a rank too.
_PER_RANK = re.compile(
    r"(?!.*lora)(.*(model|fsdp|optim|checkpoint|ckpt|state|shard|ba\d).*[-_.])?"
    r"rank[-_]?\d+([-_.].+)?\.(pt|pth|bin|ckpt)"
)
_DCP = re.compile(r".*\.distcp|(__\d+)?\.metadata")
_NOT_THE_MODEL = re.compile(
    r"training_args|optim|scheduler|scaler|rng|random_states|sampler|extra_state|custom_checkpoint"
    r"|data(loader)?[._]"
)
_WEIGHTS = (".safetensors", ".sft", ".pt", ".pth", ".bin", ".ckpt", ".onnx")


def is_rank_file(path: PurePath) -> bool:
    """Whether it holds just one rank's part of a checkpoint."""
    if "mp_rank_" in path.name and not _ZERO.fullmatch(path.name):
        return path.parent.name.startswith("global_step")  # elsewhere, it is a model's release
    return any(kind.fullmatch(path.name) for kind in (_ZERO, _PER_RANK, _DCP))


def is_distributed(folder: Path, names: Collection[str]) -> bool:
    """Whether torch.distributed.checkpoint wrote it. `names` are the relative paths of its files.

    Raises if it has no whole weights, but only parts of them that fpconv cannot put together.
    """
    paths = sorted(map(PurePosixPath, names))
    parts = [path for path in paths if is_rank_file(path)]
    if not parts:
        return False
    has_shards = any(path.suffix == ".distcp" and not path.parent.name for path in parts)
    with_zero = {path.parent for path in parts if _ZERO.fullmatch(path.name)}
    whole = [
        path
        for path in paths
        if path.suffix in _WEIGHTS
        and not (is_rank_file(path) or _NOT_THE_MODEL.match(path.name))
        and not (path.name.endswith("model_states.pt") and path.parent in with_zero)
    ]
    if METADATA in names and (has_shards or not any(path.suffix in _WEIGHTS for path in paths)):
        return True
    if whole:
        return False
    raise InputError(f"{folder}: {_why_not(folder, parts)}")


def _why_not(folder: Path, parts: list[PurePosixPath]) -> str:
    if inner := [path.parent for path in parts if path.name == METADATA]:
        model = min(inner, key=lambda path: bool(_NOT_THE_MODEL.match(path.name)))
        return f"its distributed checkpoint is in a subfolder; name that, {folder / model}"
    if any(_DCP.fullmatch(path.name) for path in parts):
        return (
            f"it has the shards of a distributed checkpoint but no {METADATA}, which is written "
            "last; copy it here, or save the checkpoint again with use_collectives=True"
        )
    if zero := [path for path in parts if "mp_rank_" in path.name]:
        top = folder / zero[0].parent.parent if zero[0].parent.name else folder.absolute().parent
        return (
            "this is a DeepSpeed ZeRO checkpoint, whose files each hold one rank's part; join them "
            f"with DeepSpeed's own script, `python {top / 'zero_to_fp32.py'} {top} whole`, "
            "and cast `whole`"
        )
    return (
        f"its files, such as {parts[0]}, each hold one rank's part of the weights, as FSDP saves "
        "them; join them with the trainer's own tool, or save a FULL_STATE_DICT or with "
        "torch.distributed.checkpoint"
    )
