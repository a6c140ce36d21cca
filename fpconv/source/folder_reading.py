"""Reading the headers of a folder: its shards, graphs or arrays, and what stays unread."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.detect import NoTensorsError, UnknownContentError, detect
from fpconv.containers.registry import CONTAINERS, container_by_extension
from fpconv.core.errors import Error, InputError, UsageError, first_line, some_of
from fpconv.core.gates import Unread
from fpconv.source.folder import Folder, Index, scan_folder
from fpconv.source.folder_files import (
    LOADER_NAME,
    Files,
    is_dropped,
    is_index,
    is_plain,
    weights_of,
    why_unread,
)
from fpconv.source.loaders import PIPELINE_INDEX, Loader
from fpconv.source.model import Model, WeightSet
from fpconv.source.weight_sets import add_weights, read_checkpoint
from fpconv.storage.jsonfile import CONFIG, read_json_object


def read_distributed(model: Model, found: list[PurePosixPath]) -> None:
    """Its shards make one set of weights. Its other files are a folder's like any other."""
    root, options = model.path, model.options
    model.watch(*(root / path for path in found))
    shard = read_checkpoint(model, root, "dcp", options)
    own = set(shard.data_files)
    others = [path for path in found if root / path not in own]
    dropped = [path for path in others if is_dropped(path, options)]
    files = Files(copied=[path for path in others if path not in dropped])
    model.folder = Folder(root, files, [], dropped)
    has_config = PurePosixPath(CONFIG) in files.copied
    loader = Loader.of(read_json_object(root / CONFIG)) if has_config else Loader()
    stem = "diffusion_pytorch_model" if loader.library == "diffusers" else "model"
    weights = WeightSet(PurePosixPath(f"{stem}.safetensors"), [shard], loader=loader)
    add_weights(model, weights, root, options.prefix)
    _list_unread(model, model.folder)


def read_folder(model: Model, found: list[PurePosixPath]) -> None:
    options = model.options
    folder = model.folder = scan_folder(model.path, found, options)
    files = folder.files
    model.watch(*(folder.root / path for path in files.read))
    _read_shards(model, folder)
    _read_graphs(model, folder)
    if not (model.sets or model.broken_graphs):
        _read_arrays(model, folder)
    elif options.source_format or options.key is not None:
        raise UsageError(f"{model.label}: --from and --key are for single files; leave them out")
    if not model.sets:
        raise next(iter(model.broken_graphs.values()), None) or InputError(
            f"{model.label}: it holds no safetensors, PyTorch, NumPy or ONNX files; "
            "name a model's folder, or one file"
        )
    _list_unread(model, folder)


def _list_unread(model: Model, folder: Folder) -> None:
    files, options = folder.files, model.options
    dropped = (options.prefix + str(path) for path in folder.dropped)
    model.dropped_files = list(dict.fromkeys((*model.dropped_files, *dropped)))
    unread = [
        *((p, first_line(e), False) for p, e in model.broken_graphs.items()),
        *((p, why_unread(folder.root / p), False) for p in files.copied),
        *((p, why, True) for p, why in files.left_out.items() if p not in folder.unlisted),
    ]
    listed = (
        Unread(options.prefix + str(p), why, out)
        for p, why, out in unread
        if why and not is_index(p)
    )
    model.unread_files = list(dict.fromkeys((*model.unread_files, *listed)))


def _read_shards(model: Model, folder: Folder) -> None:
    files, opened = folder.files, {}
    for relative in files.weights:
        if shard := _read_shard(model, folder, relative, _subfolder(model, relative)):
            opened[relative] = shard
        else:
            files.copied.append(relative)
    files.weights = list(opened)
    in_pipeline = PurePosixPath(PIPELINE_INDEX) in files.copied
    configs = {path.parent for path in files.copied if path.name == CONFIG}
    taken: set[str] = set()
    families = dict(_sets_of(folder, opened))
    # Where names clash, the weights that a loader takes keep theirs.
    for key in sorted(families, key=lambda key: (not is_plain(key), len(key.name))):
        members = families[key]
        indexes = tuple(index for index in folder.indexes if index.shards == members)
        name = key if key in opened else weights_of(key)
        weights = WeightSet(name, [opened[member] for member in members], "", indexes)
        if repeated := _repeated(weights.shards):
            raise InputError(
                f"{folder.root / key}: several shards hold {some_of(repeated)}; "
                "download the model again"
            )
        for index in indexes:
            _compare_with_index(model, index, weights)
        if key.parent in configs:
            weights.loader = Loader.of(
                read_json_object(folder.root / key.with_name(CONFIG)), in_pipeline
            )
        prefix = _subfolder(model, key)
        if any(prefix + tensor.name in taken for tensor in weights.tensors):
            prefix = f"{model.options.prefix}{key}/"
            if model.options.drop:  # a tree is pruned as it is read, which takes the full names
                weights.shards = [
                    _read_shard(model, folder, path, prefix) or opened[path] for path in members
                ]
        add_weights(model, weights, folder.root / key.parent, prefix)
        taken.update(tensor.name for tensor in weights.tensors)
    model.sets.sort(key=lambda weights: weights.shards[0].path)


def _sets_of(
    folder: Folder, opened: dict[PurePosixPath, Checkpoint]
) -> Iterator[tuple[PurePosixPath, list[PurePosixPath]]]:
    """Numbered files that repeat their names are the parts of a data set, and not of a model."""
    for key, members in folder.families().items():
        is_model = is_index(key) or LOADER_NAME.fullmatch(key.name)
        if not is_model and _repeated([opened[member] for member in members]):
            yield from ((member, [member]) for member in members)
        else:
            yield key, members


def _subfolder(model: Model, path: PurePosixPath) -> str:
    return model.options.prefix + (f"{path.parent}/" if path.parent.name else "")


def _read_shard(
    model: Model, folder: Folder, relative: PurePosixPath, prefix: str
) -> Checkpoint | None:
    """None for what only has such an extension, unless it is named or listed as weights."""
    path = folder.root / relative
    needed = "_model" in path.name or any(relative in index.shards for index in folder.indexes)
    try:
        container = detect(path)
    except UnknownContentError:
        if needed or path.suffix != ".bin":  # many things are called .bin
            raise
        return None
    if container not in ("safetensors", "torch"):
        raise InputError(f"{path}: it is {container}, whatever its name says; rename it")
    options = replace(model.options, source_format=None, key=None, prefix=prefix)
    try:
        shard = read_checkpoint(model, path, container, options)
    except NoTensorsError:
        if needed:
            raise
        return None
    return shard if needed or shard.tensors or shard.dropped or container != "torch" else None


def _read_graphs(model: Model, folder: Folder) -> None:
    files = folder.files
    for relative in files.onnx:
        path = folder.root / relative
        try:
            shard = read_checkpoint(model, path, "onnx", ReadOptions())
        except Error as error:  # only a cast of the graph itself has to stop
            model.broken_graphs[relative] = error
            continue
        add_weights(model, WeightSet(relative, [shard]), path, f"{model.options.prefix}{relative}/")
        data = {file.resolve() for file in shard.data_files}
        files.forget(
            p
            for p in (*files.copied, *files.left_out)
            if data and (folder.root / p).resolve() in data
        )


def _read_arrays(model: Model, folder: Folder) -> None:
    """A folder with no model in it is a data set, whose arrays are each cast on their own."""
    from fpconv.containers.npy_header import PickledArrayError

    files = folder.files
    arrays = [path for path in files.copied if container_by_extension(path) in ("npy", "npz")]
    files.forget(arrays)
    for relative in arrays:
        path = folder.root / relative
        container, options = detect(path), model.options
        if CONTAINERS[container].one_array:
            prefix = _subfolder(model, relative)
        else:
            options = replace(options, prefix=(prefix := f"{options.prefix}{relative}/"))
        try:
            shard = read_checkpoint(model, path, container, options)
        except PickledArrayError:
            files.copied.append(relative)
            continue
        files.weights.append(relative)
        add_weights(model, WeightSet(relative, [shard]), path, prefix)


def _compare_with_index(model: Model, index: Index, weights: WeightSet) -> None:
    present = {tensor.name: None for tensor in weights.tensors}
    prefix, dropped = _subfolder(model, index.path), model.folder.dropped if model.folder else ()
    listed = {
        name: None
        for name, shard in index.document["weight_map"].items()
        if not (model.options.drops(name, prefix + name) or index.path.parent / shard in dropped)
    }
    missing = [name for name in listed if name not in present]
    faults = {
        "lists tensors that no shard has": missing,
        "misses tensors that the shards have": [
            n for n in present if n not in index.document["weight_map"]
        ],
    }
    model.missing += (Unread(prefix + n, "an index lists it, but no shard has it") for n in missing)
    model.index_faults += (
        f"{index.path} {f} ({some_of(names)})" for f, names in faults.items() if names
    )


def _repeated(shards: list[Checkpoint]) -> list[str]:
    counts = Counter(tensor.name for shard in shards for tensor in shard.tensors)
    return [name for name, count in counts.items() if count > 1]
