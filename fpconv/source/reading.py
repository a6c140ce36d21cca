"""Reading a source into a `Model`: which reader a path gets, and the side files for a gate."""

from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from fpconv.containers.base import ReadOptions
from fpconv.containers.dcp.layout import is_distributed
from fpconv.containers.detect import detect
from fpconv.containers.registry import CONTAINERS
from fpconv.core.errors import Error, InputError, UsageError
from fpconv.source.folder import files_in
from fpconv.source.folder_files import (
    LOADER_NAME,
    family,
    is_index,
)
from fpconv.source.folder_reading import read_distributed, read_folder
from fpconv.source.loaders import Loader
from fpconv.source.model import Model, WeightSet
from fpconv.source.weight_sets import add_weights, read_checkpoint
from fpconv.storage.jsonfile import CONFIG, read_json_object

TREES = ("torch", "dcp")  # the containers whose tensors may lie in a tree


def read_weights(model: Model, *, flat: bool | None = None) -> None:
    """Fill in `model.sets`, or read them anew with trees flattened or not."""
    if flat is not None:
        model.options = replace(model.options, flat=flat)
    model.sets, model.missing, model.index_faults = [], [], []
    path, only = model.path, model.options.only
    if path.is_dir() or (is_index(path) and path.is_file()):
        root = path if path.is_dir() else path.parent
        found = [file for file in files_in(root) if only is None or file in only]
        if path.is_dir() and is_distributed(path, list(map(str, found))):
            read_distributed(model, found)
        else:
            read_folder(model, found)
    else:
        _read_file(model)
    _check_source_format(model)
    if not model.options.flat and any(
        shard.container in TREES and any(tensor.parts for tensor in shard.tensors)
        for shard in model.shards
    ):
        read_weights(model, flat=True)


def _check_source_format(model: Model) -> None:
    """--from is for the arrays that cannot say what they are. Labels may lie beside them."""
    hint, first = model.options.source_format, model.shards[0]
    if not hint or first.container == "raw" or any(t.dtype.format == hint for t in model.tensors):
        return
    if first.container == "npy" and first.tensors and not model.folder:
        held = first.tensors[0].dtype.name
        raise UsageError(f"{model.path}: it holds {held}, not {hint}; leave out --from")
    model.notices.append(f"--from did nothing, as no untyped or integer array is as wide as {hint}")


def _read_file(model: Model) -> None:
    path, options = model.path, model.options
    model.watch(path)
    shard = read_checkpoint(
        model, path, detect(path, raw_allowed=options.source_format is not None), options
    )
    weights = WeightSet(PurePosixPath(path.name), [shard])
    if LOADER_NAME.fullmatch(family(weights.name).name):
        with suppress(InputError):  # a file that only lies beside a config is read without it
            weights.loader = Loader.of(read_json_object(path.with_name(CONFIG)))
    add_weights(model, weights, path, options.prefix)
    if options.prefix and CONTAINERS[shard.container].one_array:
        for tensor in shard.tensors:
            tensor.name = model.label


def read_side_files(model: Model, *, left_out: bool) -> list[WeightSet]:
    """For a gate: open what can be opened of `model.unread_files`, which keeps the rest."""
    side = replace(model, sets=[])
    options = ReadOptions(flat=False, backend=model.options.backend, drop=model.options.drop)
    for index, item in enumerate(model.unread_files):
        relative = PurePosixPath(item.name.removeprefix(model.options.prefix))
        is_fetched = model.options.only is None or relative in model.options.only
        if model.folder and is_fetched and (left_out or not item.left_out):
            path, prefix = model.folder.root / relative, f"{item.name}/"
            model.watch(path)
            try:
                shard = read_checkpoint(model, path, detect(path), replace(options, prefix=prefix))
                add_weights(side, WeightSet(relative, [shard]), path, prefix)
            except Error as error:
                cause = str(error).removeprefix(f"{path}: ").partition("; ")[0]
                model.unread_files[index] = item._replace(reason=cause)
    opened = {weights.prefix for weights in side.sets}
    model.unread_files = [item for item in model.unread_files if f"{item.name}/" not in opened]
    model.unread_files += [item for shard in side.shards for item in shard.unread]
    return side.sets
