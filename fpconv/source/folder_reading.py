"""Reading the headers of a folder's files into a `Model`: a model's weights, or a data set."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePosixPath

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.detect import NoTensorsError, UnknownContentError, detect
from fpconv.containers.registry import DCP, ONNX, READABLE, container_by_extension
from fpconv.core.errors import Error, InputError, UsageError, first_line, some_of
from fpconv.core.gates import Unread
from fpconv.source.folder import (
    Files,
    Folder,
    Index,
    files_in,
    is_data_set,
    is_distributed,
    is_dropped,
    leads_outside,
    scan_folder,
    split_off_arrays,
    why_unread,
)
from fpconv.source.loaders import (
    LOADER_NAME,
    PIPELINE_INDEX,
    Loader,
    is_index,
    is_plain,
    weights_of,
)
from fpconv.source.model import Model, WeightSet
from fpconv.source.reading import add_decoded, add_weights, decode_scaled, read_checkpoint
from fpconv.storage.jsonfile import CONFIG, read_json_object


def read_folder(model: Model) -> None:
    """Read the folder, or the index, that is the model's path."""
    path = model.path
    root = path if path.is_dir() else path.parent
    names, linked = files_in(root, model.options)
    is_data = path.is_dir() and is_data_set(root, names, model.options)
    arrays, names = split_off_arrays(names, model.options) if is_data else ([], names)
    found = list(map(PurePosixPath, names))
    if path.is_dir() and is_distributed(path, found):
        _read_distributed(model, sorted([*found, *map(PurePosixPath, arrays)]))
    else:
        _read_files(model, found, arrays, is_data=is_data)
    weights = (file for file in model.weight_files if str(file) in linked) if linked else ()
    if outside := some_of(str(file) for file in weights if leads_outside(root, file)):
        model.notices.append(f"read through links that lead out of the folder: {outside}")


def _read_distributed(model: Model, found: list[PurePosixPath]) -> None:
    """Read a distributed checkpoint as one set of weights, among a folder's other files."""
    root, options = model.path, model.options
    model.files.add(root / path for path in found)
    has_config = PurePosixPath(CONFIG) in found and not is_dropped(PurePosixPath(CONFIG), options)
    loader = Loader.of(read_json_object(root / CONFIG)) if has_config else Loader()
    shard = read_checkpoint(model, root, DCP, options._replace(unwrap=bool(loader.library)))
    own = set(shard.data_files)
    others = [path for path in found if root / path not in own]
    dropped = [path for path in others if is_dropped(path, options)]
    files = Files(copied=[path for path in others if path not in dropped])
    model.folder = Folder(root, files, [], dropped)
    stem = "diffusion_pytorch_model" if loader.library == "diffusers" else "model"
    weights = WeightSet(PurePosixPath(f"{stem}.safetensors"), [shard], loader=loader)
    add_weights(model, weights, root, options.prefix)
    _list_unread(model, model.folder)


def _read_files(
    model: Model, found: list[PurePosixPath], arrays: list[str], *, is_data: bool
) -> None:
    options = model.options
    folder = model.folder = scan_folder(model.path, found, options)
    files = folder.files
    model.files.add(folder.root / path for path in files.read)
    _read_shards(model, folder, is_data=is_data)
    _read_graphs(model, folder)
    is_data = is_data or not (model.sets or model.broken_graphs)  # any weights held no tensors
    if options.key is not None or (options.source_format and not is_data):
        raise UsageError(f"{model.label}: --from and --key are for single files; leave them out")
    if is_data:
        _read_arrays(model, folder, arrays)
    kinds = {path: container_by_extension(path) for path in folder.files.left_out}
    whole = [str(path) for path, kind in kinds.items() if kind and kind.holds_model]
    if whole and not model.sets:
        raise InputError(f"{model.label}: each of its files is a model; name one: {some_of(whole)}")
    if not model.sets:
        raise next(iter(model.broken_graphs.values()), None) or InputError(
            f"{model.label}: it holds no {READABLE} files; name a model's folder, or one file"
        )
    _list_unread(model, folder)


def _list_unread(model: Model, folder: Folder) -> None:
    files, options = folder.files, model.options
    files.withhold(folder.root)
    dropped = (options.prefix + str(path) for path in folder.dropped)
    model.dropped_files = list(dict.fromkeys((*model.dropped_files, *dropped)))
    unread = [
        *((p, first_line(e), False) for p, e in model.broken_graphs.items()),
        *((p, why_unread(folder.root / p), False) for p in files.copied),
        *(
            (p, files.left_out[p], True)
            for p in files.unread(folder.root)
            if p not in folder.unlisted
        ),
    ]
    listed = (
        Unread(options.prefix + str(p), why, out)
        for p, why, out in unread
        if why and not is_index(p)
    )
    model.unread_files = list(dict.fromkeys((*model.unread_files, *listed)))


def _read_shards(model: Model, folder: Folder, *, is_data: bool) -> None:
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
        if repeated := _repeated_names(weights.shards):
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
        prefix, where = _subfolder(model, key), folder.root / key.parent
        decode_scaled(weights, where, model.options)
        if is_data or any(prefix + name in taken for name in _all_names(weights)):
            prefix = f"{model.options.prefix}{key}/"
            if model.options.drop:  # a tree is pruned as it is read, which takes the full names
                weights.shards = [
                    _read_shard(model, folder, p, prefix) or opened[p] for p in members
                ]
                decode_scaled(weights, where, model.options)
        add_decoded(model, weights, prefix)
        taken.update(_all_names(weights))
    model.sets.sort(key=lambda weights: weights.shards[0].path)


def _all_names(weights: WeightSet) -> Iterator[str]:
    return (part.name for tensor in weights.tensors for part in (tensor, *tensor.parts))


def _sets_of(
    folder: Folder, opened: dict[PurePosixPath, Checkpoint]
) -> Iterator[tuple[PurePosixPath, list[PurePosixPath]]]:
    """Yield each set of weights. Numbered files that repeat their names are each a set."""
    for key, members in folder.families().items():
        is_model = is_index(key) or LOADER_NAME.fullmatch(key.name)
        if not is_model and _repeated_names([opened[member] for member in members]):
            yield from ((member, [member]) for member in members)
        else:
            yield key, members


def _subfolder(model: Model, path: PurePosixPath) -> str:
    return model.options.prefix + (f"{path.parent}/" if path.parent.name else "")


def _read_shard(
    model: Model, folder: Folder, relative: PurePosixPath, prefix: str
) -> Checkpoint | None:
    """Read a file of weights. None if it only has such an extension, and nothing says it is one."""
    path = folder.root / relative
    needed = "_model" in path.name or any(relative in index.shards for index in folder.indexes)
    try:
        container = detect(path)
    except UnknownContentError:
        if needed or path.suffix != ".bin":  # many things are called .bin
            raise
        return None
    if not container.holds_weights:
        raise InputError(f"{path}: it is {container}, whatever its name says; rename it")
    options = model.options._replace(source_format=None, key=None, prefix=prefix)
    try:
        shard = read_checkpoint(model, path, container, options)
    except NoTensorsError:
        if needed:
            raise
        return None
    return shard if needed or shard.tensors or shard.dropped or not container.holds_trees else None


def _read_graphs(model: Model, folder: Folder) -> None:
    files = folder.files
    for relative in files.graphs:
        path = folder.root / relative
        try:
            shard = read_checkpoint(model, path, ONNX, ReadOptions())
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


def _read_arrays(model: Model, folder: Folder, names: list[str]) -> None:
    """Read a data set's NumPy files. `names` are the arrays that it set apart."""
    from fpconv.containers.bundle import gather_bundles

    files, options = folder.files, model.options
    others = [p for p in files.copied if (kind := container_by_extension(p)) and kind.is_data]
    files.forget(others)
    names = sorted([*names, *map(str, others)], key=lambda n: n.split("/")) if others else names
    if options.drop:  # a file goes with its one array
        gone = {name: None for name in names if _drops_array(name, options)}
        folder.dropped += map(PurePosixPath, gone)
        names = [name for name in names if name not in gone]
    for subfolder, members in groupby(names, lambda name: name.rpartition("/")[0]):
        own = (name.rpartition("/")[2] for name in members)
        for first, shard in gather_bundles(
            folder.root / subfolder, own, len(names), model.files.add, options.source_format
        ):
            relative = PurePosixPath(subfolder, first)
            if shard:
                weights = WeightSet(relative, [shard])
                add_weights(model, weights, shard.path, _subfolder(model, relative))
            else:
                _read_array_file(model, folder, relative)


def _drops_array(name: str, options: ReadOptions) -> bool:
    stem = name.removesuffix(".npy")
    return stem != name and options.drops(stem, stem.rpartition("/")[2])


def _read_array_file(model: Model, folder: Folder, relative: PurePosixPath) -> None:
    from fpconv.containers.npy import PickledArrayError

    path = folder.root / relative
    container, options = detect(path), model.options
    if container.one_array:
        prefix = _subfolder(model, relative)
    else:
        options = options._replace(prefix=(prefix := f"{options.prefix}{relative}/"))
    try:
        shard = read_checkpoint(model, path, container, options)
    except PickledArrayError:
        folder.files.copied.append(relative)
        return
    folder.files.weights.append(relative)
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


def _repeated_names(shards: list[Checkpoint]) -> list[str]:
    counts = Counter(tensor.name for shard in shards for tensor in shard.tensors)
    return [name for name, count in counts.items() if count > 1]
