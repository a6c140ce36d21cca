"""What becomes of each file of a model's folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from fpconv.containers.base import ReadOptions
from fpconv.containers.dcp.layout import rank_files
from fpconv.containers.detect import head_of, is_text
from fpconv.containers.registry import container_by_extension
from fpconv.core.errors import some_of

_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states).*")
_FOREIGN_SUFFIXES = (
    ".h5",
    ".hdf5",
    ".keras",
    ".msgpack",
    ".ot",
    ".gguf",
    ".ggml",
    ".tflite",
    ".ort",
    ".mlmodel",
    ".pb",
    ".pdparams",
    ".nemo",
    ".engine",
    ".pte",
    ".onnx_data",
)
_FOREIGN_FOLDERS = (".mlpackage", ".mlmodelc")
# Binary files that hold no weights: tokenizers, pictures, sound, documents and logs.
_NO_WEIGHTS = re.compile(
    r"(?i).*\.(spm|png|jpe?g|gif|webp|bmp|ico|wav|mp3|flac|ogg|mp4|webm|pdf|docx?|pyc|ds_store)"
    r"|(tokenizer|spiece)\.model(\.v\d.*)?|events\.out\.tfevents.*"
)
# The names that transformers, diffusers and PEFT look for, with a variant such as fp16 or without.
LOADER_NAME = re.compile(
    r"(?P<base>(?:pytorch_|diffusion_pytorch_|adapter_)?model)(?:\.(?P<variant>[^.]+))?"
    r"\.(?:safetensors|bin)"
)
_PLAIN_SUFFIXES = ("", ".json", ".txt", ".md", ".py", ".jinja", ".model", ".yaml", ".tiktoken")
_SHARD_NUMBER = re.compile(r"[-.]\d+-of-\d+")


@dataclass
class Files:
    """Paths are relative to the folder."""

    weights: list[PurePosixPath] = field(default_factory=list)
    indexes: list[PurePosixPath] = field(default_factory=list)
    onnx: list[PurePosixPath] = field(default_factory=list)
    copied: list[PurePosixPath] = field(default_factory=list)
    left_out: dict[PurePosixPath, str] = field(default_factory=dict)  # with the reason

    @property
    def read(self) -> list[PurePosixPath]:
        return [*self.weights, *self.indexes, *self.onnx, *self.copied]

    def forget(self, paths: Iterable[PurePosixPath]) -> None:
        """They turned out to belong to some weights, so are neither copied nor left out."""
        gone = set(paths)
        self.copied = [path for path in self.copied if path not in gone]
        self.left_out = {path: why for path, why in self.left_out.items() if path not in gone}


def is_index(path: PurePath) -> bool:
    return re.search(r"\.index(\.\w+)?\.json$", path.name) is not None


def may_hold_numbers(path: PurePath) -> bool:
    return container_by_extension(path) is not None or path.suffix in (".pkl", ".joblib")


def why_unread(path: Path) -> str | None:
    """Why a file that is only copied must not count as fine. None if it holds no weights."""
    if _TRAINER_STATE.match(path.name) and may_hold_numbers(path):
        return "it is a trainer's state"
    if may_hold_numbers(path) or path.suffix == ".distcp":
        return "it is no part of the weights that were read"
    if _NO_WEIGHTS.fullmatch(path.name) or is_text(head := head_of(path)):
        return None
    if path.suffix == ".model" and head.startswith(b"\n"):  # SentencePiece's; weights go by it too
        return None
    return "fpconv does not know its format"


def weights_of(path: PurePosixPath) -> PurePosixPath:
    """The name of the set of weights that a shard or an index belongs to."""
    name = re.sub(r"(\.\w+)\.index(\.\w+)?\.json$", r"\2\1", path.name)
    return family(path if name == path.name else path.with_name(name))


def family(path: PurePosixPath) -> PurePosixPath:
    """The name that the shards of one set of weights have in common."""
    return path.with_name(_SHARD_NUMBER.sub("", path.name) or "_") if "-of-" in path.name else path


def sort_files(paths: Iterable[PurePosixPath]) -> Files:
    files = Files()
    paths = sorted(paths, key=lambda path: path.parts)
    present = {family(path) for path in paths}
    trainer_state = rank_files(paths) | {path for path in paths if _TRAINER_STATE.match(path.name)}
    for path in paths:
        weights = weights_of(path)  # an index goes the way of the weights that it is named after
        container = container_by_extension(weights)
        if _is_foreign(weights):
            files.left_out[path] = "fpconv does not convert their format"
        elif weights.suffix == ".bin" and safetensors_twin(weights) in present:
            files.left_out[path] = "loaders take the safetensors files of that name instead"
        elif is_index(path) and container in ("safetensors", "torch"):
            files.indexes.append(path)
        elif container in ("safetensors", "torch") and path not in trainer_state:
            files.weights.append(path)
        else:
            (files.onnx if container == "onnx" else files.copied).append(path)
    return files


def left_out_warnings(left_out: dict[PurePosixPath, str], what: str = "left out") -> list[str]:
    return [
        f"{what}, as {reason}: {some_of((str(p) for p in left_out if left_out[p] == reason), 6)}"
        for reason in dict.fromkeys(left_out.values())
    ]


def _is_foreign(path: PurePosixPath) -> bool:
    return (
        path.suffix.lower() in _FOREIGN_SUFFIXES
        or path.name.startswith("openvino_")
        or ".data-0" in path.name  # TensorFlow's
        or path.parts[-2:] == ("metal", "model.bin")  # gpt-oss, for Apple's GPUs
        or any(part.endswith(_FOREIGN_FOLDERS) for part in path.parts)
    )


def is_plain(path: PurePosixPath) -> bool:
    """Whether a loader takes these weights when it is asked for no variant."""
    named = LOADER_NAME.fullmatch(weights_of(path).name)
    return bool(named and not named["variant"])


def plain_name(path: PurePosixPath) -> PurePosixPath:
    """What a loader's weights have in common, in any variant and container."""
    return path.with_name(path.name.removeprefix("pytorch_").partition(".")[0])


def is_dropped(path: PurePosixPath, options: ReadOptions) -> bool:
    """A pattern that is meant for tensors, such as *token*, must not take a tokenizer along."""
    if path.suffix not in _PLAIN_SUFFIXES or is_index(path):
        return bool(options.drop) and options.drops(str(path), str(weights_of(path)))
    named = (glob for glob in options.drop if glob.pattern.endswith(path.suffix or path.name))
    by_name = any(glob.matches(str(path), options.prefix + str(path)) for glob in named)
    return by_name or any(options.drops(str(folder)) for folder in path.parents[:-1])


def safetensors_twin(path: PurePosixPath) -> PurePosixPath:
    return path.with_name(path.name.removeprefix("pytorch_")).with_suffix(".safetensors")
