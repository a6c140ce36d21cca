"""Where a source's output goes, and what it may replace there."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from fpconv.casting.passes.files import Arrangement, renamed_for
from fpconv.casting.request import Request
from fpconv.containers.registry import CONTAINERS, WRITABLE, container_by_extension
from fpconv.core.errors import OutputError, UsageError
from fpconv.source.folder_files import (
    LOADER_NAME,
    is_plain,
    may_hold_numbers,
    safetensors_twin,
    weights_of,
)
from fpconv.source.model import Model
from fpconv.source.source import STREAM
from fpconv.storage.transaction import Place, writing


@dataclass
class Destination:
    path: Path | None  # None is standard output
    arrangement: Arrangement
    in_place: bool = False
    adds_variant: bool = False  # the new weights go beside plain ones, and nothing else changes
    notices: list[str] = field(default_factory=list)

    @property
    def is_folder(self) -> bool:
        return not self.arrangement.one_file


def destination_of(model: Model, request: Request, *, alone: bool) -> Destination:
    """`alone`: it is the only source."""
    how = request.arrangement
    if not alone and request.wants_one_file:
        raise UsageError(f"{request.output}: several sources need a folder; give -o FOLDER/")
    if request.rescale and not how.container and not any(s.is_graph for s in model.sets):
        how = replace(how, container="safetensors")  # whose metadata records the shifts
    if request.options.schemes:
        how = replace(how, container="safetensors")
    if request.wants_one_file and how.max_shard_size:
        raise UsageError(f"{request.output}: shards need a folder; give -o FOLDER/")
    if how.max_shard_size or (model.folder and not request.wants_one_file):
        destination = _folder(model, request, how, alone)
    else:
        destination = _file(model, request, how, alone)
    if path := destination.path:
        with writing(path):
            exists = path.exists() and not (destination.is_folder and path.is_symlink())
        if exists and model.path.exists():
            destination.in_place = path.samefile(model.folder.root if model.folder else model.path)
    if path and how.variant and destination.is_folder and path.is_dir() and not path.is_symlink():
        beside = {weights.name.parent for weights in model.sets}
        present = (part / file.name for part in beside for file in (path / part).glob("*"))
        destination.adds_variant = destination.in_place or any(map(is_plain, present))
    if destination.arrangement.container == "onnx" and not all(s.is_graph for s in model.sets):
        raise UsageError(
            f"{model.label}: weights alone make no ONNX model; write .safetensors, .pt or .npz"
        )
    return destination


def _folder(model: Model, request: Request, how: Arrangement, alone: bool) -> Destination:
    own = model.shards[0].container
    if not how.container and (own not in WRITABLE or not model.folder):
        how = replace(how, container=own if own == "torch" else "safetensors")
    if request.output is not None and alone:
        path = Path(request.output)
        # As in a shell, LINK/ means the folder that a link leads to.
        through = path.name in ("", "..") or (path.is_symlink() and request.output.endswith("/"))
        return Destination(path.resolve() if through else path, how)
    name = _name_of(model)
    name = name if model.folder or not name.suffix else name.with_suffix("")
    beside = name.with_name(f"{name.name}-{request.options.to.short_name}")
    return Destination(_inside(request.output, name, beside), how)


def _file(model: Model, request: Request, how: Arrangement, alone: bool) -> Destination:
    own = model.shards[0].container
    own = own if own in WRITABLE and not model.folder else "safetensors"
    wanted, notices = how.container or request.named_container, []
    if (
        how.container
        and request.named_container not in (None, how.container)
        and how.container != "raw"
    ):
        raise UsageError(
            f"{request.output}: that is no name for a {how.container} file; leave out --container"
        )
    path: Path | None = None
    if request.output == STREAM or (request.output is None and model.name is None):
        if not wanted and own not in ("raw", "npy") and request.output is None:
            raise UsageError(
                f"a piped {own} file has no name to give its output; add -o FILE, or "
                f"--container {own} to pipe it on"
            )
        if not wanted and own != "raw":
            notices.append(f"the output is bare values; --container {own} keeps the header")
        if not request.dry_run and sys.stdout.isatty():
            raise UsageError("the output is not for a terminal; pipe it, or name a file with -o")
        wanted = wanted or "raw"
    elif request.output is None or request.into_folder or not alone:
        name = _name_of(model)
        named = container_by_extension(name)
        stem = name.stem if named or own == "raw" else name.name
        same = (wanted or own) == named or (wanted or own) == own == "raw"
        suffix = name.suffix if same else CONTAINERS[wanted or own].extensions[0]
        beside = name.with_name(f"{stem}.{how.variant or request.options.to.short_name}{suffix}")
        apart = beside if how.variant else Path(stem + suffix)
        if LOADER_NAME.fullmatch(name.name):
            usual = renamed_for(PurePosixPath(name.name), wanted or own, how.variant, not same)
            apart = name.with_name(usual.name)
        path = _inside(request.output, apart, apart if how.variant else beside)
    else:
        path = Path(request.output)
        if own == "raw" and path.suffix.lower() == ".bin":
            wanted = how.container
        if not wanted and path.suffix not in ("", model.path.suffix) and own != "raw":
            notices.append(f"{path.suffix} names no container, so the output is {own}")
        if how.variant:
            notices.append("-o names the output, so --variant did nothing")
    return Destination(path, Arrangement(container=wanted or own, one_file=True), notices=notices)


def _name_of(model: Model) -> Path:
    if model.name is None:
        raise UsageError(f"{model.label} has no name to give its output; name one with -o")
    return model.name


def _inside(folder: str | None, name: Path, beside: Path) -> Path:
    """In another folder an output has its source's name. In the source's own it cannot."""
    if folder is None:
        return beside
    with suppress(OSError):
        if beside.parent.samefile(folder):
            return Path(folder, beside.name)
    return Path(folder, name.name)


def folder_place(
    model: Model, destination: Destination, written: Collection[PurePosixPath], size: int
) -> Place:
    """`written` is all that the cast writes in the folder."""
    path = destination.path
    assert path
    place = Place(path, True, size, adds=destination.adds_variant)
    source = (model.folder.root if model.folder else model.path).resolve()
    target = path.parent.resolve() / path.name
    if source in target.parents:
        raise OutputError(f"{path}: it lies inside the source; choose a place outside it")
    if path.is_symlink() or not path.is_dir():
        if path.exists() and path.samefile(source):  # the source may be named by this link
            place.source = model
        return place
    if model.folder and target in source.parents:
        raise OutputError(f"{path}: it holds the source; choose a new name")
    place.files = [path / name for name in written]
    subfolders = {name.parent for name in written if may_hold_numbers(name)}
    present = [
        subfolder / name
        for subfolder in subfolders
        if (path / subfolder).is_dir() and (path / subfolder).resolve() == target / subfolder
        for name in os.listdir(path / subfolder)  # noqa: PTH208
    ]
    others = [child.name for child in path.iterdir() if ".fpconv-" not in child.name]
    if others and not any(map(may_hold_numbers, present)):
        place.refusal = (
            f"it holds {others[0]} and no weights to replace, so it is not an earlier output; "
            "choose a new name"
        )
    sets = {weights_of(name) for name in written if may_hold_numbers(name)}
    stale = {name for name in present if weights_of(name) in sets}
    if destination.in_place and model.folder:
        place.source = model
        if not destination.adds_variant:
            files = model.folder.files
            stale -= model.folder.unlisted  # another model's, unless it was read
            stale.update(files.weights, files.indexes, files.copied)  # a graph may stay as it is
            stale = {
                name for name in stale if (path / name).parent.resolve() == target / name.parent
            }
    twins = {safetensors_twin(name) for name in sets if name.suffix == ".bin"} - sets
    if shadow := next((n for n in present if weights_of(n) in twins and n not in stale), None):
        place.refusal = (
            f"loaders would take its {weights_of(shadow)} in place of the new weights; remove "
            "those files, or add --container safetensors"
        )
    place.stale = [path / name for name in sorted(stale.difference(written))]
    return place
