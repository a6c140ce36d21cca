"""What becomes of each file of a model's folder, going by names alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath, PurePosixPath

from fpconv.containers.registry import container_by_extension
from fpconv.errors import some_of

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
_SHARD_NUMBER = re.compile(r"[-.]\d+-of-\d+")


@dataclass
class Files:
    """Paths are relative to the folder."""

    weights: list[PurePosixPath] = field(default_factory=list)
    indexes: list[PurePosixPath] = field(default_factory=list)
    onnx: list[PurePosixPath] = field(default_factory=list)
    copied: list[PurePosixPath] = field(default_factory=list)
    left_out: dict[PurePosixPath, str] = field(default_factory=dict)  # with the reason


def is_index(path: PurePath) -> bool:
    return re.search(r"\.index(\.\w+)?\.json$", path.name) is not None


def may_hold_numbers(path: PurePath) -> bool:
    return container_by_extension(path) is not None or path.suffix in (".pkl", ".joblib")


def family(path: PurePosixPath) -> PurePosixPath:
    """The name that the shards of one set of weights have in common."""
    return path.with_name(_SHARD_NUMBER.sub("", path.name))


def sort_files(paths: Iterable[PurePosixPath]) -> Files:
    files = Files()
    paths = sorted(paths)
    present = {family(path) for path in paths}
    for path in paths:
        # An index shares the fate of the weights that it is named after.
        weights = path.with_name(
            re.sub(r"(\.\w+)\.index(\.\w+)?\.json$", r"\2\1", path.name) or "_"
        )
        container = container_by_extension(weights)
        if _is_foreign(weights):
            files.left_out[path] = "fpconv does not convert their format"
        elif weights.suffix == ".bin" and _safetensors_twin(family(weights)) in present:
            files.left_out[path] = "loaders take the safetensors files of that name instead"
        elif is_index(path) and container in ("safetensors", "torch"):
            files.indexes.append(path)
        elif container in ("safetensors", "torch") and not _TRAINER_STATE.match(path.name):
            files.weights.append(path)
        else:
            (files.onnx if container == "onnx" else files.copied).append(path)
    return files


def left_out_warnings(left_out: dict[PurePosixPath, str]) -> list[str]:
    return [
        f"left out, as {reason}: {some_of((str(p) for p in left_out if left_out[p] == reason), 6)}"
        for reason in dict.fromkeys(left_out.values())
    ]


def _is_foreign(path: PurePosixPath) -> bool:
    return (
        path.suffix.lower() in _FOREIGN_SUFFIXES
        or path.name.startswith("openvino_")
        or ".data-0" in path.name  # TensorFlow's
        or any(part.endswith(_FOREIGN_FOLDERS) for part in path.parts)
    )


def _safetensors_twin(path: PurePosixPath) -> PurePosixPath:
    return path.with_name(path.name.removeprefix("pytorch_")).with_suffix(".safetensors")
