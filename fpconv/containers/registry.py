"""The containers. A new one is a module beside this, and a line in `CONTAINERS`."""

from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePath
from types import ModuleType
from typing import TYPE_CHECKING

from fpconv.core.errors import InputError, UsageError, did_you_mean, first_line, needs_extra

if TYPE_CHECKING:
    from fpconv.containers.base import Checkpoint, ReadOptions, Writer


@dataclass(frozen=True)
class Container:
    """Its module has `read` and, if it has extensions, `Output`. It is imported on first use."""

    name: str
    extensions: tuple[str, ...]
    start: bytes | None = None  # a regular expression for a file's first bytes
    member: str | None = None  # or for a name in the zip archive that it is
    start_is_proof: bool = True  # raw numbers would never start so
    nameless: bool = False  # it holds one array, which is named after the file
    takes: tuple[str, ...] = ()  # which of --from and --key apply to it
    extra: str | None = None
    module: str | None = None  # if it is not named as the container is

    def read(self, path: Path, options: "ReadOptions") -> "Checkpoint":
        if options.key is not None and "--key" not in self.takes:
            raise UsageError(f"{path}: only PyTorch files have subtrees; leave out --key")
        if options.source_format and "--from" not in self.takes:
            raise UsageError(f"{path}: a {self.name} file states its own formats; leave out --from")
        try:
            checkpoint: Checkpoint = self._module(path).read(path, options)
        except OSError as error:
            raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
        return checkpoint

    def writer(self, path: Path) -> "type[Writer]":
        output: type[Writer] = self._module(path).Output
        return output

    def _module(self, path: Path) -> ModuleType:
        with needs_extra(self.extra, f"{path}: this file") if self.extra else nullcontext():
            return import_module(f"fpconv.containers.{self.module or self.name}")


_TORCH_BEFORE_ZIP = (
    rb"L119547037146038801333356L\n"
    rb"|\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
)
_TORCH_EXTENSIONS = (".pt", ".pth", ".bin", ".ckpt")
_ONNX = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"

CONTAINERS = {
    container.name: container
    for container in (
        Container("safetensors", (".safetensors", ".sft"), rb".{4}\x00{4}\s*\{\s*[\"}]"),
        Container(
            "torch", _TORCH_EXTENSIONS, _TORCH_BEFORE_ZIP, r"[^/]*/data\.pkl", takes=("--key",)
        ),
        Container("dcp", (), takes=("--key",), module="dcp.reader"),
        Container("npy", (".npy",), rb"\x93NUMPY", nameless=True, takes=("--from",)),
        Container("npz", (".npz",), rb"PK\x05\x06", r".*\.npy", takes=("--from",)),
        Container("raw", (".raw", ".dat"), nameless=True, takes=("--from",)),
        Container("onnx", (".onnx",), _ONNX, start_is_proof=False, extra="onnx"),
    )
}
WRITABLE = tuple(name for name, container in CONTAINERS.items() if container.extensions)
_BY_EXTENSION = {suffix: c.name for c in CONTAINERS.values() for suffix in c.extensions}


def container_by_extension(path: PurePath) -> str | None:
    return _BY_EXTENSION.get(path.suffix.lower())


def container_named(name: str) -> str:
    """What `--container` means: a container's name, or one of its extensions."""
    known = name if name in WRITABLE else _BY_EXTENSION.get(f".{name.lower().lstrip('.')}")
    if known is None:
        raise UsageError(
            f"unknown container {name!r}{did_you_mean(name, WRITABLE)}; "
            f"choose from {', '.join(WRITABLE)}"
        )
    return known
