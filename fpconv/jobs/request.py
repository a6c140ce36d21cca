"""A cast's options that are about files, and where its output goes."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fpconv.containers.registry import CONTAINERS, container_by_extension
from fpconv.errors import OutputError, UsageError
from fpconv.models.source import STREAM, Source
from fpconv.onnx.options import OnnxOptions
from fpconv.pipeline.options import CastOptions, Progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

_UNWRITABLE = (".gguf", ".h5", ".hdf5", ".keras", ".msgpack", ".tflite", ".pkl", ".zip", ".json")


@dataclass(frozen=True)
class Request:
    options: CastOptions
    output: str | None = None
    force: bool = False
    dry_run: bool = False
    resume: bool = False
    scheduler: "str | Executor | None" = None
    onnx: OnnxOptions = field(default_factory=OnnxOptions)
    progress: Progress | None = None


def file_destination(request: Request, source: Source, container: str) -> tuple[Path | None, str]:
    """The output's path, or None for standard output, and its container."""
    if request.output == STREAM or (request.output is None and source.namesake is None):
        if request.output is None and container != "raw":
            raise UsageError(
                f"a piped {container} file has no name to give its output; add -o FILE"
            )
        return None, "raw"
    if request.output is None and source.namesake:
        name = source.namesake
        known = container_by_extension(name) is not None or container == "raw"
        suffix = (
            name.suffix
            if container_by_extension(name) == container or container == "raw"
            else CONTAINERS[container].extensions[0]
        )
        stem = name.stem if known else name.name
        return name.with_name(f"{stem}.{request.options.target.short_name}{suffix}"), container
    assert request.output is not None
    path = Path(request.output)
    if request.output.endswith(("/", os.sep)) or not path.name:
        raise OutputError(f"{request.output}: the output of a file is a file; give its name")
    if path.suffix.lower() in _UNWRITABLE:
        raise UsageError(
            f"{path}: fpconv does not write {path.suffix} files; use .safetensors, .pt, "
            ".npz or .npy"
        )
    if container == "raw" and path.suffix.lower() == ".bin":
        return path, "raw"
    if container_by_extension(path) is None and path.suffix != source.path.suffix and path.suffix:
        source.warnings.append(f"{path.suffix} names no container, so the output is {container}")
    return path, container_by_extension(path) or container


def folder_destination(request: Request, source: Source) -> Path:
    if request.output is None:
        assert source.namesake, "a stream is never a folder"
        return source.namesake.with_name(
            f"{source.namesake.name}-{request.options.target.short_name}"
        )
    path = Path(request.output)
    return path.resolve() if path.name in ("", "..") else path


def wants_one_file(request: Request) -> bool:
    """Whether a folder is to be gathered into a single file."""
    output = request.output
    if output is None or output.endswith(("/", os.sep)):
        return False
    return (
        output == STREAM
        or container_by_extension(Path(output)) is not None
        or Path(output).suffix in _UNWRITABLE
    )
