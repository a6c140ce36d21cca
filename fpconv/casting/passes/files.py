"""Which files a set of weights is written to, and what they are called."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from fpconv.casting.plan import Step
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.containers.registry import CONTAINERS
from fpconv.core.errors import InputError, UsageError
from fpconv.shifts.checkpoints import KEY, recorded, with_record
from fpconv.source.folder_files import LOADER_NAME
from fpconv.source.model import Model, WeightSet

_SIZE = re.compile(r"(?i)(?P<number>\d*\.?\d+)\s*((?P<unit>[kmgt])(?P<binary>i)?)?b?")
_HEADER_BYTES = 100  # for each tensor, besides its name


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    container: str | None = None  # None: each file keeps its own
    one_file: bool = False
    variant: str | None = None
    max_shard_size: int | None = None

    def __post_init__(self) -> None:
        if self.variant is not None and not re.fullmatch(r"[\w-]+", self.variant):
            raise UsageError(f"the variant {self.variant!r} cannot be part of a name; try fp16")


class PlannedFile(NamedTuple):
    path: PurePosixPath  # within the output's folder
    container: str
    steps: list[Step]
    source: Checkpoint  # its metadata and structure


def gathered(model: Model, steps: list[Step], container: str) -> PlannedFile:
    """All of a folder in one file, in which tensors go by their full names."""
    names = [
        (step.shard.path.parent, step.tensor.local_name)
        for step in steps
        if step.shard.container != "npz"
    ]
    if len(set(names)) < len(names):
        raise InputError(
            f"{model.label}: it holds several sets of the same weights; name one file or index"
        )
    renamed: dict[Tensor | None, Tensor] = {}
    for step in steps:
        old = step.tensor
        renamed[old] = replace(old, local_name=old.name, tied_to=renamed.get(old.tied_to))
    steps = [replace(step, tensor=renamed[step.tensor]) for step in steps]
    return _merged(PurePosixPath(), container, steps, model.shards)


def _merged(
    path: PurePosixPath, container: str, steps: list[Step], shards: list[Checkpoint]
) -> PlannedFile:
    metadata = {k: v for shard in shards for k, v in shard.metadata.items() if k != KEY}
    source = Checkpoint(shards[0].path, "safetensors", [step.tensor for step in steps], metadata)
    return PlannedFile(path, container, steps, with_record(source, recorded(shards)))


def arranged(
    model: Model, weights: WeightSet, shards: list[Checkpoint], steps: list[Step], how: Arrangement
) -> tuple[list[PlannedFile], dict[PurePosixPath, dict[str, Any]]]:
    """The files, and their indexes. `shards` are the set's own, as the steps read them."""
    container = how.container or shards[0].container
    by_loaders = LOADER_NAME.fullmatch(weights.name.name)
    resharding = how.max_shard_size and (by_loaders or len(shards) > 1 or not model.folder)
    name = weights.name if model.folder or by_loaders else PurePosixPath("model.safetensors")
    name = renamed_for(
        name, container, how.variant, container != shards[0].container or not model.folder
    )
    if how.max_shard_size and resharding:
        if container not in ("safetensors", "torch"):
            raise UsageError(
                f"{model.label}: only safetensors and PyTorch files come in shards; "
                "add --container safetensors"
            )
        lots = _packed(steps, how.max_shard_size)
        files = [_merged(name, container, lot, shards) for lot in lots]
    else:
        own = {shard: list(members) for shard, members in groupby(steps, lambda step: step.shard)}
        root = model.folder.root if model.folder else model.path.parent
        files = [
            PlannedFile(
                PurePosixPath(shard.path.relative_to(root).as_posix())
                if len(shards) > 1 or weights.indexes
                else weights.name,
                how.container or shard.container,
                own.get(shard, []),
                shard,
            )
            for shard in shards
        ]
        if name == weights.name and model.folder:
            return files, {i.path: _index(i.path, i.document, files) for i in weights.indexes}
    if len(files) == 1:
        return [files[0]._replace(path=name)], {}
    numbers = (f"{name.stem}-{n + 1:05}-of-{len(files):05}" for n in range(len(files)))
    files = [f._replace(path=name.with_stem(n)) for f, n in zip(files, numbers, strict=True)]
    path, document = _index_name(name), weights.indexes[0].document if weights.indexes else {}
    return files, {path: _index(path, document, files)}


def renamed_for(
    name: PurePosixPath, container: str, variant: str | None, new_container: bool
) -> PurePosixPath:
    """What loaders call these weights in that container and variant."""
    extensions = CONTAINERS[container].extensions
    parts = LOADER_NAME.fullmatch(name.name)
    if not parts:
        return name.with_suffix(extensions[0]) if new_container else name
    base, suffix = parts["base"], name.suffix
    if new_container:
        suffix = ".bin" if container == "torch" else extensions[0]
        if base in ("model", "pytorch_model"):
            base = "pytorch_model" if container == "torch" else "model"
    return name.with_name(".".join(filter(None, (base, variant or parts["variant"]))) + suffix)


def _index_name(name: PurePosixPath) -> PurePosixPath:
    parts = LOADER_NAME.fullmatch(name.name)
    if parts and parts["variant"]:
        return name.with_name(f"{parts['base']}{name.suffix}.index.{parts['variant']}.json")
    return name.with_name(f"{name.name}.index.json")


def _packed(steps: list[Step], limit: int) -> list[list[Step]]:
    """In order. A tensor over the limit has a shard to itself."""
    lots: list[list[Step]] = [[]]
    filled = 0
    for step in steps:
        size = step.size + sum(_HEADER_BYTES + len(t.local_name) for t, _ in step.outputs)
        if filled and size and filled + size > limit:
            lots.append([])
            filled = 0
        lots[-1].append(step)
        filled += size
    return lots


def _index(path: PurePosixPath, old: dict[str, Any], files: list[PlannedFile]) -> dict[str, Any]:
    steps = [step for file in files for step in file.steps]
    metadata = (old.get("metadata") or {}) | {"total_size": sum(step.size for step in steps)}
    if "total_parameters" in metadata and any(step.tensor.parts for step in steps):
        metadata["total_parameters"] = sum(step.tensor.count for step in steps)
    weight_map = {
        tensor.local_name: str(file.path.relative_to(path.parent))
        for file in files
        for step in file.steps
        for tensor, _ in step.outputs
    }
    return old | {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
