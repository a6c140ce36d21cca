"""Reading the headers of a file into a `Model`, or handing a folder on to its own reader."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.containers.detect import detect
from fpconv.containers.registry import Container
from fpconv.core.errors import Error, InputError, UsageError
from fpconv.quant import may_hold_scales
from fpconv.source.loaders import (
    LOADER_NAME,
    Loader,
    family,
    is_index,
)
from fpconv.source.model import Model, WeightSet
from fpconv.storage.jsonfile import CONFIG, read_json_object


def read_weights(model: Model, *, flat: bool | None = None) -> None:
    """Fill in `model.sets`, or read them anew with trees flattened or not."""
    if flat is not None:
        model.options = model.options._replace(flat=flat)
    model.sets, model.missing, model.index_faults = [], [], []
    path = model.path
    if path.is_dir() or (is_index(path) and path.is_file()):
        from fpconv.source.folder_reading import read_folder

        read_folder(model)
    else:
        _read_file(model)
    _check_source_format(model)
    if not model.options.flat and any(
        shard.container.holds_trees and any(tensor.parts for tensor in shard.tensors)
        for shard in model.shards
    ):
        read_weights(model, flat=True)


def _check_source_format(model: Model) -> None:
    """Object to a --from that explains no array. Labels may lie beside those that it does."""
    hint, first = model.options.source_format, model.shards[0]
    if not hint or first.container.headerless or any(t.dtype.format == hint for t in model.tensors):
        return
    if first.container.one_array and first.tensors and not model.folder:
        held = first.tensors[0].dtype.name
        raise UsageError(f"{model.path}: it holds {held}, not {hint}; leave out --from")
    model.notices.append(f"--from did nothing, as no untyped or integer array is as wide as {hint}")


def _read_file(model: Model) -> None:
    path, options = model.path, model.options
    model.files.add([path])
    shard = read_checkpoint(
        model, path, detect(path, raw_allowed=options.source_format is not None), options
    )
    weights = WeightSet(PurePosixPath(path.name), [shard])
    if LOADER_NAME.fullmatch(family(weights.name).name):
        with suppress(InputError):  # a file that only lies beside a config is read without it
            weights.loader = Loader.of(read_json_object(path.with_name(CONFIG)))
    add_weights(model, weights, path, options.prefix)
    if options.prefix and shard.container.one_array:
        for tensor in shard.tensors:
            tensor.name = model.label


def read_side_files(model: Model, *, left_out: bool) -> list[WeightSet]:
    """Open what can be opened of `model.unread_files`, for a gate. The rest stay listed there."""
    side = replace(model, sets=[])
    options = ReadOptions(flat=False, backend=model.options.backend, drop=model.options.drop)
    for index, item in enumerate(model.unread_files):
        relative = PurePosixPath(item.name.removeprefix(model.options.prefix))
        is_fetched = model.options.only is None or relative in model.options.only
        if model.folder and is_fetched and (left_out or not item.left_out):
            path, prefix = model.folder.root / relative, f"{item.name}/"
            model.files.add([path])
            try:
                shard = read_checkpoint(model, path, detect(path), options._replace(prefix=prefix))
                add_weights(side, WeightSet(relative, [shard]), path, prefix)
            except Error as error:
                cause = str(error).removeprefix(f"{path}: ").partition("; ")[0]
                model.unread_files[index] = item._replace(reason=cause)
    opened = {weights.prefix for weights in side.sets}
    model.unread_files = [item for item in model.unread_files if f"{item.name}/" not in opened]
    model.unread_files += [item for shard in side.shards for item in shard.unread]
    return side.sets


def read_checkpoint(
    model: Model, path: Path, container: Container, options: ReadOptions
) -> Checkpoint:
    shard = container.read(path, options)
    shard.release()
    own = [] if container.is_folder else [path]
    shard.size = sum(model.files.add(dict.fromkeys((*own, *shard.data_files))))
    for tensor in shard.tensors if container.one_array else ():
        tensor.follows_model = True  # a file's name says nothing of what its array is for
    return shard


def add_weights(model: Model, weights: WeightSet, where: Path, prefix: str) -> None:
    """Add a set to the model: pair its scales, give its tensors full names, and apply --drop."""
    decode_scaled(weights, where, model.options)
    add_decoded(model, weights, prefix)


def decode_scaled(weights: WeightSet, where: Path, options: ReadOptions) -> None:
    """Put one tensor in the place of each scaled weight's parts. It may have a name of its own."""
    has_names = not (weights.is_graph or weights.shards[0].container.one_array)
    if has_names and may_hold_scales(weights.tensors, where):
        from fpconv.quant.reading import pair_scales

        pair_scales(weights.shards, where, options.backend)


def add_decoded(model: Model, weights: WeightSet, prefix: str) -> None:
    """Do the rest of `add_weights`, after `decode_scaled`."""
    weights.prefix = prefix
    if prefix:
        for tensor in {part for whole in weights.tensors for part in (whole, *whole.parts)}:
            tensor.name = prefix + tensor.name
    for shard in weights.shards:
        shard.unread = [item._replace(name=prefix + item.name) for item in shard.unread]
        shard.dropped = [prefix + name for name in shard.dropped]
        apply_drop(shard, model.options)
    if len(weights.shards) > 1 and any(tensor.parts for tensor in weights.tensors):
        releases = [shard.release for shard in weights.shards]

        def release_all() -> None:
            for release in releases:
                release()

        for shard in weights.shards:  # a weight's scales may lie in any of the shards
            shard.release = release_all
        release_all()
    model.sets.append(weights)


def apply_drop(shard: Checkpoint, options: ReadOptions) -> None:
    if not options.drop:
        return
    gone = {tensor for tensor in shard.tensors if options.drops(*tensor.names)}
    shard.dropped += [tensor.name for tensor in shard.tensors if tensor in gone]
    shard.dropped += [item.name for item in shard.unread if options.drops(item.name)]
    shard.tensors = [tensor for tensor in shard.tensors if tensor not in gone]
    shard.unread = [item for item in shard.unread if not options.drops(item.name)]
    # Of tied tensors whose first name went, the next takes its place.
    heirs: dict[Tensor | None, Tensor] = {}
    for tensor in shard.tensors:
        if tensor.tied_to in gone:
            heir = heirs.setdefault(tensor.tied_to, tensor)
            tensor.tied_to = None if heir is tensor else heir
