"""A model's folder on disk: its files, its shards, and their indexes."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from fpconv.containers.base import ReadOptions
from fpconv.core.errors import InputError, first_line
from fpconv.source.folder_files import Files, family, is_dropped, sort_files
from fpconv.storage.jsonfile import read_json_object

MAX_DEPTH = 32
MAX_VISITS = 16  # links that fork and join can lead to one folder in billions of ways
_HOUSEKEEPING = re.compile(r"\.git|\.cache|\..*\.fpconv-.*|\._.*")  # ._x: macOS's notes on x


@dataclass
class Index:
    path: PurePosixPath
    document: dict[str, Any]
    shards: list[PurePosixPath]


@dataclass
class Folder:
    root: Path
    files: Files
    indexes: list[Index]
    dropped: list[PurePosixPath]
    unlisted: set[PurePosixPath] = field(default_factory=set)  # by the one index that was named

    def families(self) -> dict[PurePosixPath, list[PurePosixPath]]:
        """Each set of shards that make one model, by its index or by its files' common name."""
        by_shards = {tuple(index.shards): index for index in reversed(self.indexes) if index.shards}
        sets = {index.path: index.shards for index in reversed(by_shards.values())}
        indexed = {shard for shards in sets.values() for shard in shards}
        for path in self.files.weights:
            if path not in indexed:
                sets.setdefault(family(path), []).append(path)
        return sets


def files_in(root: Path) -> list[PurePosixPath]:
    return list(_walk(root, PurePosixPath(), (), Counter()))


def scan_folder(path: Path, found: list[PurePosixPath], options: ReadOptions) -> Folder:
    """`path` is the folder, or the one index in it that counts."""
    root, only_index = (path, None) if path.is_dir() else (path.parent, path.name)
    dropped = {path: None for path in found if is_dropped(path, options)}
    files = sort_files(path for path in found if path not in dropped)
    chosen = [PurePosixPath(only_index)] if only_index else files.indexes
    indexes = [_read_index(root, relative) for relative in chosen]
    for index in indexes:  # an index may miss a whole shard, such as an empty one
        names = {family(shard) for shard in index.shards if family(shard) != shard}
        totals = {shard.name.rpartition("-of-")[2] for shard in index.shards}
        kin = (
            p
            for p in files.weights
            if family(p) in names and p.name.rpartition("-of-")[2] in totals
        )
        index.shards = sorted({*index.shards, *kin} - dropped.keys())
    others = (*files.weights, *files.indexes, *files.onnx) if only_index else ()
    if only_index:
        files.left_out |= dict.fromkeys(others, f"{only_index} does not list them")
        files.weights, files.indexes, files.onnx = [], chosen, []
    listed = {path for index in indexes for path in (index.path, *index.shards)}
    files.weights = sorted({*files.weights, *(s for index in indexes for s in index.shards)})
    files.forget(listed)
    folder = Folder(root, files, indexes, list(dropped), set(others))
    shared = Counter(shard for shards in folder.families().values() for shard in shards)
    if twice := [shard for shard, count in shared.items() if count > 1]:
        raise InputError(
            f"{root / twice[0]}: indexes of different models list it; name the index that you mean"
        )
    for name, shards in folder.families().items():
        if name not in listed:
            _check_numbering(root, shards)
    return folder


def _walk(
    folder: Path, relative: PurePosixPath, above: tuple[Path, ...], visits: Counter[Path]
) -> Iterator[PurePosixPath]:
    real = folder.resolve()
    visits[real] += 1
    if real in above or len(above) > MAX_DEPTH:
        raise InputError(
            f"{folder}: it links to a folder above it, or lies over {MAX_DEPTH} deep; remove it"
        )
    if visits[real] > MAX_VISITS:
        raise InputError(f"{real}: links lead to it in over {MAX_VISITS} ways; remove them")
    try:
        children = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot list it ({first_line(error)})") from error
    for entry in children:
        if _HOUSEKEEPING.fullmatch(entry.name):
            continue
        if entry.is_symlink() and not Path(entry).exists():
            raise InputError(
                f"{entry.path}: a link whose target is missing; download the model again"
            )
        if entry.is_dir():
            yield from _walk(Path(entry), relative / entry.name, (*above, real), visits)
        elif entry.is_file():
            yield relative / entry.name


def listed_shards(path: Path, document: dict[str, Any], at: PurePosixPath) -> list[PurePosixPath]:
    """The shards of the index at `at`, relative to the model's folder."""
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or not isinstance(document.get("metadata") or {}, dict):
        raise InputError(
            f"{path}: not a shard index, as it has no weight_map; mend it, or delete it"
        )
    if not all(isinstance(name, str) and "\0" not in name for name in weight_map.values()):
        raise InputError(f"{path}: its weight_map holds what is no file name; mend it")
    shards = set(weight_map.values())
    for name in shards:
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(f"{path}: it points outside its folder, to {name}; mend it")
    return sorted({at.parent / posixpath.normpath(name) for name in shards})


def _read_index(root: Path, relative: PurePosixPath) -> Index:
    document = read_json_object(root / relative)
    shards = listed_shards(root / relative, document, relative)
    for shard in shards:
        if not (root / shard).is_file():
            raise InputError(
                f"{root / shard}: {relative.name} lists this shard, but it is missing; download it"
            )
    return Index(relative, document, shards)


def _check_numbering(root: Path, shards: list[PurePosixPath]) -> None:
    numbered = re.search(r"\d+-of-(\d+)", shards[0].name)
    if numbered and len(shards) < int(numbered[1]):
        raise InputError(
            f"{root / shards[0]}: only {len(shards)} of its {int(numbered[1])} shards are here, "
            "so some are missing; download them"
        )
