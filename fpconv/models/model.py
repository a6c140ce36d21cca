"""Opening a source, be it one file or a folder, as one list of logical tensors."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.containers.detect import UnknownContentError, detect
from fpconv.containers.registry import CONTAINERS
from fpconv.errors import InputError, UsageError, some_of
from fpconv.models.folder import Folder, Index, scan_folder
from fpconv.models.folder_files import is_index
from fpconv.models.scaled.pairing import pair_scales


@dataclass
class Model:
    path: Path
    shards: list[Checkpoint]
    folder: Folder | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def warnings(self) -> list[str]:
        own = (warning for shard in self.shards for warning in shard.warnings)
        return list(dict.fromkeys((*self.notices, *own)))

    def __post_init__(self) -> None:
        self.size = sum(shard.path.stat().st_size for shard in self.shards)

    def merged(self) -> "Model":
        """All the shards as one, in which tensors go by their full names."""
        if not self.shards:
            raise InputError(f"{self.path}: it holds only ONNX models; name one, or write a folder")
        local = Counter(
            (shard.path.parent, t.local_name) for shard in self.shards for t in shard.tensors
        )
        if max(local.values(), default=0) > 1:
            raise InputError(
                f"{self.path}: it holds several sets of the same weights; name one file or index"
            )
        for tensor in self.tensors:
            for part in (tensor, *tensor.parts):
                part.local_name = part.name
        metadata = {key: value for shard in self.shards for key, value in shard.metadata.items()}
        whole = Checkpoint(self.path, "safetensors", self.tensors, metadata, release=self.release)
        model = Model(self.path, [whole], notices=self.warnings)
        model.size = self.size
        return model

    def release(self) -> None:
        for shard in self.shards:
            shard.release()


def is_folder(path: Path) -> bool:
    return path.is_dir() or (is_index(path) and path.is_file())


def open_model(path: Path, options: ReadOptions, *, with_onnx: bool = False) -> Model:
    """`with_onnx`: in a folder with no other weights, read those of the ONNX files."""
    model = _open_folder(path, options, with_onnx) if is_folder(path) else _open_file(path, options)
    model.release()
    if not options.flat and any(tensor.parts for tensor in model.tensors):
        return open_model(path, replace(options, flat=True))  # the tree holds the encoded tensors
    return model


def _open_file(path: Path, options: ReadOptions) -> Model:
    container = detect(path, raw_allowed=options.source_format is not None)
    checkpoint = CONTAINERS[container].read(path, options)
    if container != "onnx":
        pair_scales([checkpoint], path.parent, path, options.backend)
    return Model(path, [checkpoint])


def _open_folder(path: Path, options: ReadOptions, with_onnx: bool) -> Model:
    if options.source_format or options.key is not None:
        raise UsageError(f"{path}: --from and --key are for single files; leave them out")
    folder = scan_folder(path, options.only)
    files = folder.files
    opened = {}
    for relative in files.weights:
        if checkpoint := _open_shard(folder, relative, options):
            opened[relative] = checkpoint
        else:
            files.copied.append(relative)
    files.weights = list(opened)
    if not (opened or files.onnx):
        raise InputError(
            f"{path}: it holds no safetensors, PyTorch or ONNX weights; "
            "name a model's folder, or one file"
        )
    model = Model(path, list(opened.values()), folder)
    for index in folder.indexes:
        model.notices += _index_mismatches(index, [opened[shard] for shard in index.shards])

    taken: set[str] = set()
    # Of a model and its variants, the plain one has the shortest name and goes first.
    for name, members in sorted(folder.families().items(), key=lambda item: len(item[0].name)):
        shards = [opened[member] for member in members]
        _check_unique(folder.root / name, shards)
        pair_scales(shards, folder.root / name.parent, folder.root / name.parent, options.backend)
        _name_apart(shards, name, taken)
    if with_onnx and not opened:
        for relative in files.onnx:
            model.shards.append(CONTAINERS["onnx"].read(folder.root / relative, options))
            _name_apart(model.shards[-1:], relative, taken)
    return model


def _open_shard(folder: Folder, relative: PurePosixPath, options: ReadOptions) -> Checkpoint | None:
    path = folder.root / relative
    try:
        container = detect(path)
    except UnknownContentError:
        # Many things are called .bin. Those named as a model's weights must be readable.
        indexed = any(relative in index.shards for index in folder.indexes)
        if indexed or path.suffix != ".bin" or "model" in path.name:
            raise
        return None
    if container not in ("safetensors", "torch"):
        raise InputError(f"{path}: it is {container}, whatever its name says; rename it")
    return CONTAINERS[container].read(path, options)


def _index_mismatches(index: Index, shards: list[Checkpoint]) -> list[str]:
    present = {tensor.name: None for shard in shards for tensor in shard.tensors}
    listed = index.document["weight_map"]
    faults = {
        "lists tensors that no shard has": [name for name in listed if name not in present],
        "misses tensors that the shards have": [name for name in present if name not in listed],
    }
    return [
        f"{index.path} {fault} ({some_of(names)}); the shards were trusted"
        for fault, names in faults.items()
        if names
    ]


def _check_unique(where: Path, shards: list[Checkpoint]) -> None:
    counts = Counter(tensor.name for shard in shards for tensor in shard.tensors)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"{where}: several shards hold {some_of(repeated)}; download the model again"
        )


def _name_apart(shards: list[Checkpoint], family: PurePosixPath, taken: set[str]) -> None:
    """Prefix names with their subfolder, and with their file's name where that is not enough."""
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    prefix = f"{family.parent}/" if family.parent.name else ""
    if any(prefix + tensor.name in taken for tensor in tensors):
        prefix = f"{family}/"
    for tensor in {part for whole in tensors for part in (whole, *whole.parts)}:
        tensor.name = prefix + tensor.name
        taken.add(tensor.name)
