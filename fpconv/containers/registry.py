"""The containers, by name and by extension. Each is imported only when a file needs it."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path, PurePath

from fpconv.containers.base import Checkpoint, ReadOptions, Writer
from fpconv.errors import InputError, UsageError, first_line, needs_extra

EXTENSIONS = {
    "safetensors": (".safetensors", ".sft"),
    "torch": (".pt", ".pth", ".bin", ".ckpt"),
    "npy": (".npy",),
    "npz": (".npz",),
    "raw": (".raw", ".dat"),
    "onnx": (".onnx",),
}
_EXTRAS = {"torch": "a PyTorch file", "onnx": "an ONNX model"}


def container_by_extension(path: PurePath) -> str | None:
    suffix = path.suffix.lower()
    return next((name for name, suffixes in EXTENSIONS.items() if suffix in suffixes), None)


def read_checkpoint(path: Path, container: str, options: ReadOptions) -> Checkpoint:
    if options.key is not None and container != "torch":
        raise UsageError(f"{path}: only PyTorch files have subtrees; leave out --key")
    if options.source_format and container not in ("raw", "npy", "npz"):
        raise UsageError(f"{path}: a {container} file states its own formats; leave out --from")
    with _importing(container, path):
        read = import_module(f"fpconv.containers.{container}").read
        try:
            checkpoint: Checkpoint = read(path, options)
        except OSError as error:
            raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
    return checkpoint


def writer_of(container: str, path: Path) -> type[Writer]:
    with _importing(container, path):
        writer: type[Writer] = import_module(f"fpconv.containers.{container}").Output
    return writer


def _importing(container: str, path: Path) -> AbstractContextManager[None]:
    if container not in _EXTRAS:
        return nullcontext()
    return needs_extra(container, f"{path}: {_EXTRAS[container]}")
