"""A model's folder: finding its files, telling what each is for, and grouping its shards.

Private files are kept out of an output, as its owner may well go on to publish it.
"""

import glob
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from fpconv.containers.base import ReadOptions
from fpconv.containers.detect import METADATA, SLICE_FILE, head_of, is_text
from fpconv.containers.registry import container_by_extension, may_hold_numbers
from fpconv.core.errors import InputError, first_line, shell_words, some_of
from fpconv.source.loaders import LOADER_NAME, family, is_index, safetensors_twin, weights_of
from fpconv.storage.jsonfile import read_json_object

_TRAINER_STATE = re.compile(
    r"training_args|optimizer|scheduler|scaler|rng_state|random_states|(optim|extra_state)_world_"
)
_FOREIGN_SUFFIX = re.compile(
    r"(?i)\.(h5|hdf5|keras|msgpack|ot|gguf|ggml|tflite|ort|mlmodel|pb|pdparams|nemo|engine|pte"
    r"|onnx_data)"
)
_FOREIGN_FOLDERS = (".mlpackage", ".mlmodelc")
# Binary files that hold no weights: tokenizers, pictures, sound, documents and logs.
_NO_WEIGHTS = re.compile(
    r"(?i).*\.(spm|png|jpe?g|gif|webp|bmp|ico|wav|mp3|flac|ogg|mp4|webm|pdf|docx?|pyc|ds_store)"
    r"|(tokenizer|spiece)\.model(\.v\d.*)?|events\.out\.tfevents.*"
)
# A .npy file that `sort_files` may leave out, as private or foreign, has one of these in its path.
_UNUSUAL_ARRAY = re.compile(r"^\.|/\.|openvino_|\.data-0|\.ml")
_PLAIN_SUFFIXES = ("", ".json", ".txt", ".md", ".py", ".jinja", ".model", ".yaml", ".tiktoken")
_LOG = re.compile(r"(.*/)?(wandb/.*|.*\.log)")
MAX_DEPTH = 32
MAX_VISITS = 16  # links that fork and join can lead to one folder in billions of ways
_HOUSEKEEPING = re.compile(r"\.git|\.cache|\..*\.fpconv-.*|\._.*|\.DS_Store")
_ZERO = re.compile(r"(\w+_)?zero_pp_rank_\d+_mp_rank_\d+_?(optim|model)_states\.pt")
_PER_RANK = re.compile(r"(?P<stem>(.*[-_.])?rank[-_]?)(?P<rank>\d+)([-_.].+)?\.(pt|pth|bin|ckpt)")
_SURELY_SHARDED = re.compile(r"fsdp|world_size|-of-")
_ONLY_RANK = re.compile(r".*(world_size_1_rank_0|rank[-_]?0+-of-0*1)\.\w+")  # so it is whole
_DCP = re.compile(r".*\.distcp|(__\d+)?\.metadata")
_NOT_THE_MODEL = re.compile(
    r"training_args|optim|scheduler|scaler|rng|random_states|sampler|extra_state|custom_checkpoint"
    r"|data(loader)?[._]"
)
PRIVATE = "they are hidden, or may hold secrets"
OUTSIDE = "they are links that lead out of the folder"
DANGLING = "they are links whose targets are missing"
WITHHELD = (PRIVATE, OUTSIDE, DANGLING)
# Every hidden name is private, but for those of git, distributed checkpoints, the hub and Zarr.
_PRIVATE_NAME = re.compile(
    r"(?i)\.(?!(git(attributes|ignore|keep)|(hf_)?metadata|eval_results|z(array|attrs|group"
    r"|metadata))$).*|.*\.(env|pem|key|p12|pfx|ppk|kdbx)|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|_netrc"
    r"|(hf_|access_)?token(\.txt|\.json)?|stored_tokens|wandb|mlruns|kaggle\.json|service[-_]account.*\.json"
    r"|([^.]*[-_])?(credentials?|secrets|client_secret[^.]*|api_keys?)(\.(json|ya?ml|toml|txt|ini))?"
)
# A Trainer pickles its hub_token into training_args.bin, and scripts and logs hold tokens too.
_HUB_TOKEN = re.compile(rb"hf_(?=[A-Za-z]*[A-Z])(?=[A-Za-z]*[a-z])[A-Za-z]{34}")
_SEARCHED_SUFFIXES = (*_PLAIN_SUFFIXES, ".bin", ".yml", ".toml", ".sh", ".log", ".ipynb")
_MOST_SEARCHED = 1 << 20  # bytes
# What a model cannot be loaded without, besides its weights.
_NEEDED_NAME = re.compile(
    r"(.*_)?config(_.*)?\.json|(model_index|modules|special_tokens_map|added_tokens)\.json"
    r"|(tokenizer|tekken|vocab|merges|spiece|sentencepiece|chat_template|normalizer)\..*"
    r"|.*\.(spm|tiktoken)|(modeling|configuration|tokenization|(image_)?processing)_.*\.py"
)
# Stores in which the hub, git-annex and DVC keep a folder's own files under their hashes.
_CONTENT_STORE = re.compile(
    r"/((models|datasets|spaces)--[^/]+/blobs|\.git/annex/objects|\.dvc/cache)/|/blobs/[0-9a-f]+$"
)
_MOST_SEEN = 10_000  # names in a private folder; any more are taken to hold numbers
_MAX_HOPS = 40  # of links, as in Linux


@dataclass
class Files:
    """A folder's files by what a cast does with them. Paths are relative to the folder."""

    weights: list[PurePosixPath] = field(default_factory=list)
    indexes: list[PurePosixPath] = field(default_factory=list)
    graphs: list[PurePosixPath] = field(default_factory=list)
    copied: list[PurePosixPath] = field(default_factory=list)
    left_out: dict[PurePosixPath, str] = field(default_factory=dict)  # with the reason

    @property
    def read(self) -> list[PurePosixPath]:
        return [*self.weights, *self.indexes, *self.graphs, *self.copied]

    def unread(self, root: Path) -> list[PurePosixPath]:
        """List those left out that may hold weights, and the private folders with such files."""
        return [
            path
            for path, why in self.left_out.items()
            if why not in WITHHELD or may_hold_numbers(path) or _may_have_numbers_in(root / path)
        ]

    def withhold(self, root: Path) -> None:
        """Leave out the copies that could leak what is private, or that have nothing to copy."""
        real_root = root.resolve()
        for path in self.copied:
            why = why_withheld(real_root, path)
            if why or _holds_token(root / path):
                self.left_out[path] = why or PRIVATE
        self.copied = [path for path in self.copied if path not in self.left_out]

    def forget(self, paths: Iterable[PurePosixPath]) -> None:
        """Stop copying or leaving out files that turned out to belong to some weights."""
        gone = set(paths)
        self.copied = [path for path in self.copied if path not in gone]
        self.left_out = {path: why for path, why in self.left_out.items() if path not in gone}


def _may_have_numbers_in(folder: Path) -> bool:
    names = (name for _, folders, files in os.walk(folder) for name in (*folders, *files))
    return any(
        seen == _MOST_SEEN or may_hold_numbers(PurePath(name)) for seen, name in enumerate(names)
    )


def why_unread(path: Path) -> str | None:
    """Say why a file that is only copied must not count as fine. None if it holds no weights."""
    if _TRAINER_STATE.match(path.name) and may_hold_numbers(path):
        return "it is a trainer's state"
    if may_hold_numbers(path) or path.suffix == ".distcp":
        return "it is no part of the weights that were read"
    if _NO_WEIGHTS.fullmatch(path.name) or is_text(head := head_of(path)):
        return None
    if path.suffix == ".model" and head.startswith(b"\n"):  # SentencePiece's; weights go by it too
        return None
    return "fpconv does not know its format"


def sort_files(paths: Iterable[PurePosixPath]) -> Files:
    files = Files()
    paths = sorted(paths, key=lambda path: path.parts)
    present = {family(path) for path in paths}
    trainer_state = rank_files(paths) | {path for path in paths if _TRAINER_STATE.match(path.name)}
    for path in paths:
        weights = weights_of(path)  # an index goes the way of the weights that it is named after
        container = container_by_extension(weights)
        is_weights = container and container.holds_weights
        if is_private(path):
            files.left_out[path] = PRIVATE
        elif _is_foreign(weights):
            files.left_out[path] = "fpconv does not convert their format"
        elif weights.suffix == ".bin" and safetensors_twin(weights) in present:
            files.left_out[path] = "loaders take the safetensors files of that name instead"
        elif is_index(path) and is_weights:
            files.indexes.append(path)
        elif is_weights and path not in trainer_state:
            files.weights.append(path)
        else:
            (files.graphs if container and container.holds_graph else files.copied).append(path)
    return files


def left_out_warnings(left_out: dict[PurePosixPath, str], what: str = "left out") -> list[str]:
    return [
        f"{what}, as {reason}: {some_of((str(p) for p in left_out if left_out[p] == reason), 6)}"
        for reason in dict.fromkeys(left_out.values())
    ]


def _is_foreign(path: PurePosixPath) -> bool:
    return (
        bool(_FOREIGN_SUFFIX.fullmatch(path.suffix))
        or path.name.startswith("openvino_")
        or ".data-0" in path.name  # TensorFlow's
        or path.parts[-2:] == ("metal", "model.bin")  # gpt-oss, for Apple's GPUs
        or any(part.endswith(_FOREIGN_FOLDERS) for part in path.parts)
    )


def is_dropped(path: PurePosixPath, options: ReadOptions) -> bool:
    """Whether --drop takes a file. A pattern for tensors, such as *token*, spares a tokenizer."""
    if path.suffix not in _PLAIN_SUFFIXES or is_index(path):
        return bool(options.drop) and options.drops(str(path), str(weights_of(path)))
    named = (glob for glob in options.drop if glob.pattern.endswith(path.suffix or path.name))
    by_name = any(glob.matches(str(path), options.prefix + str(path)) for glob in named)
    return by_name or any(options.drops(str(folder)) for folder in path.parents[:-1])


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
        """Group the shards that make one model, under their index or their common name."""
        by_shards = {tuple(index.shards): index for index in reversed(self.indexes) if index.shards}
        sets = {index.path: index.shards for index in reversed(by_shards.values())}
        indexed = {shard for shards in sets.values() for shard in shards}
        for path in self.files.weights:
            if path not in indexed:
                sets.setdefault(family(path), []).append(path)
        return sets


def files_in(root: Path, options: ReadOptions) -> tuple[list[str], set[str]]:
    """Find a folder's files at any depth, in order, and those of them reached through a link.

    A private subfolder counts as one file, and is not entered. The relative paths are strings,
    which for a data set's many files take a fraction of pathlib's time and memory.
    """
    found, linked = [], set()
    for name, is_linked in _walk(root, "", (), Counter(), options):
        if options.only is None or PurePosixPath(name) in options.only:
            found.append(name)
            if is_linked:
                linked.add(name)
    return found, linked


def is_data_set(root: Path, found: list[str], options: ReadOptions) -> bool:
    """Whether a folder's NumPy files are what it is for.

    Labels or statistics may lie among them in a .pt file. That is no model if no loader would take
    it, and if the arrays are far more and take more room.
    """
    arrays: list[str] = []
    models: list[PurePosixPath] = []
    for name in found:
        if options.drop and is_dropped(PurePosixPath(name), options):
            continue
        if name.endswith((".npy", ".npz")):
            arrays.append(name)
        elif _is_model_file(path := PurePosixPath(name)) and not is_private(path):
            models.append(path)
    if not models:
        return True
    kinds = filter(None, map(container_by_extension, models))
    is_loaded = any(LOADER_NAME.fullmatch(family(path).name) for path in models)
    if is_loaded or len(arrays) <= len(models) + 1 or not all(k.holds_weights for k in kinds):
        return False
    with suppress(OSError):  # reading it will say what is wrong
        weights = sum((root / path).stat().st_size for path in models)
        return any(size > weights for size in accumulate((root / a).stat().st_size for a in arrays))
    return False


def split_off_arrays(found: list[str], options: ReadOptions) -> tuple[list[str], list[str]]:
    """Part a data set's ordinary .npy files from the rest."""
    arrays: list[str] = []
    others: list[str] = []
    for name in found:
        is_array = name.endswith(".npy") and not _UNUSUAL_ARRAY.search(name)
        is_kept = not (options.drop and is_dropped(PurePosixPath(name), options))
        (arrays if is_array and is_kept else others).append(name)
    return arrays, others


def scan_folder(path: Path, found: list[PurePosixPath], options: ReadOptions) -> Folder:
    """Sort the files and read the indexes. `path` is the folder, or the one index that counts."""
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
    others = (*files.weights, *files.indexes, *files.graphs) if only_index else ()
    if only_index:
        files.left_out |= dict.fromkeys(others, f"{only_index} does not list them")
        files.weights, files.indexes, files.graphs = [], chosen, []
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
    folder: Path,
    relative: str,
    above: tuple[Path, ...],
    visits: Counter[Path],
    options: ReadOptions,
) -> Iterator[tuple[str, bool]]:
    real = folder.resolve()
    is_linked = bool(above) and real != above[0] / relative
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
        name = relative + entry.name
        if entry.is_file(follow_symlinks=False):
            yield name, is_linked
            continue
        path = PurePosixPath(name)
        if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110 (it never raises)
            if not (is_dropped(path, options) or is_private(path) or _LOG.fullmatch(name)):
                raise InputError(
                    f"{entry.path}: a link whose target is missing; download the model again, or "
                    f"add --drop {shell_words(glob.escape(name))}"
                )
            yield name, True
        elif entry.is_dir() and not is_private(path / "_"):  # as all that is in it would be
            with suppress(InputError) if options.drops(name) else nullcontext():
                yield from _walk(Path(entry), f"{name}/", (*above, real), visits, options)
        elif entry.is_file() or entry.is_dir():
            yield name, is_linked or entry.is_symlink()


def listed_shards(path: Path, document: dict[str, Any], at: PurePosixPath) -> list[PurePosixPath]:
    """Return the shards of the index at `at`, relative to the model's folder."""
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


def rank_files(paths: Iterable[PurePosixPath]) -> set[PurePosixPath]:
    """Pick, by name, the files that hold just one rank's part of a checkpoint."""
    paths = list(paths)
    with_zero = {path.parent for path in paths if _ZERO.fullmatch(path.name)}
    parts = set()
    numbered: dict[tuple[PurePosixPath, str], dict[PurePosixPath, int]] = defaultdict(dict)
    for path in paths:
        if _DCP.fullmatch(path.name) or SLICE_FILE.fullmatch(path.name):
            parts.add(path)
        elif _ONLY_RANK.fullmatch(path.name):
            continue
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


def is_distributed(folder: Path, found: Iterable[PurePosixPath]) -> bool:
    """Whether torch.distributed.checkpoint wrote it. `found` are the relative paths of its files.

    Raises if it has no whole weights, but only parts of them that fpconv cannot put together.
    """
    paths = set(found)
    if not (parts := rank_files(paths)):
        return False
    weights = [path for path in paths - parts if _is_model_file(path)]
    top = [path.name for path in parts if not path.parent.name]
    has_shards = any(name.endswith(".distcp") for name in top)
    if any(map(METADATA.fullmatch, top)) and (has_shards or not weights):
        return True
    if any(not _NOT_THE_MODEL.match(path.name) for path in weights):
        return False
    if any(map(SLICE_FILE.fullmatch, top)):
        return True
    raise InputError(f"{folder}: {_why_not(folder, sorted(parts))}")


def _is_model_file(path: PurePosixPath) -> bool:
    container = container_by_extension(path)
    return container is not None and (container.holds_weights or container.holds_graph)


def _why_not(folder: Path, parts: list[PurePosixPath]) -> str:
    if inner := [p.parent for p in parts if METADATA.fullmatch(p.name) or SLICE_FILE.match(p.name)]:
        model = min(inner, key=lambda path: bool(_NOT_THE_MODEL.match(path.name)))
        return f"its distributed checkpoint is in a subfolder; name that, {folder / model}"
    if any(_DCP.fullmatch(path.name) for path in parts):
        return (
            "it has the shards of a distributed checkpoint but no .metadata, which is written "
            "last; copy it here, or save the checkpoint again"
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


def is_private(path: PurePath) -> bool:
    """Whether the file, or a folder on this path to it, is hidden or is named as secrets are."""
    folders = (name for name in path.parts[:-1] if name.lower() != "token")  # it holds data
    return any(map(_PRIVATE_NAME.fullmatch, (*folders, path.name)))


def _holds_token(path: Path) -> bool:
    """Whether a small file that the model does not need has a Hugging Face token in it."""
    if path.suffix not in _SEARCHED_SUFFIXES or _NEEDED_NAME.fullmatch(path.name):
        return False
    with suppress(OSError):  # copying it will say what is wrong
        return path.stat().st_size <= _MOST_SEARCHED and bool(_HUB_TOKEN.search(path.read_bytes()))
    return False


def why_withheld(root: Path, relative: PurePosixPath) -> str | None:
    """Say why a file must not be copied from `root`, which is resolved. None if it may be.

    A config or a tokenizer may link to another model's, as the output needs it. Where such a link
    leads to anything else, neither copying nor leaving it out is right, and InputError is raised.
    """
    path = root / relative
    if is_private(relative):
        return PRIVATE
    if (target := Path(os.path.realpath(path))) == path:
        return None
    if not os.path.exists(target):  # noqa: PTH110 (it never raises)
        return DANGLING
    shared = len(set(target.parents).intersection((root, *root.parents)))
    hidden = is_private(PurePath(*target.parts[shared:]))
    if (target.is_relative_to(root) and not hidden) or _leads_into_a_store(path):
        return None
    if not _NEEDED_NAME.fullmatch(path.name):
        return PRIVATE if target.is_relative_to(root) else OUTSIDE
    if hidden or target.name != path.name:
        raise InputError(
            f"{path}: it links to {target}, which may be private; put a copy in its place, or add "
            f"--drop {shell_words(glob.escape(str(relative)))}"
        )
    return None


def leads_outside(root: Path, relative: PurePosixPath) -> bool:
    path = root / relative
    return not (path.resolve().is_relative_to(root.resolve()) or _leads_into_a_store(path))


def _leads_into_a_store(path: Path) -> bool:
    """Follow one link at a time, as a store's own files may be links to somewhere else."""
    for _ in range(_MAX_HOPS):
        path = path.parent.resolve() / path.name
        if _CONTENT_STORE.search(path.as_posix()):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False
