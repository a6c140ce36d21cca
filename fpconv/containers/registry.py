"""The containers and their abilities. A new one is a module beside this and a line in `CONTAINERS`.

Code outside this package asks what a container can do, and never what it is called.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path, PurePath
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from fpconv.core.errors import InputError, UsageError, did_you_mean, first_line, needs_extra

if TYPE_CHECKING:
    from fpconv.containers.base import Checkpoint, ReadOptions, Writer


class Container(NamedTuple):
    """A file format that holds tensors.

    Its module, which is imported on first use, has `read(path, options) -> Checkpoint` and, if
    the container has extensions, a `Writer` named after it, such as `NpyWriter`.
    """

    name: str
    extensions: tuple[str, ...] = ()  # a new file gets the first
    title: str | None = None  # what messages call it, if that is not its name

    holds_trees: bool = False  # tensors may lie in nested dicts and lists, among other objects
    holds_graph: bool = False  # it is a program as well, so weights alone cannot make one
    holds_metadata: bool = False  # free text by key, where a cast can record what it did
    holds_scales: bool = False  # runtimes load scaled weights from it
    # It is a whole model for this runtime, with the runtime's names, its settings and its tokens.
    runtime: str | None = None
    targets: tuple[str, ...] = ()  # all that a tensor can be cast to in it, if those are few
    omits_ties: bool = False  # loaders expect tied weights under one of their names only
    one_array: bool = False  # it holds a single array, which is named after the file
    is_data: bool = False  # a folder of these is a data set, and not a model
    headerless: bool = False  # bare values, which only --from can explain; any name suits it
    is_folder: bool = False  # a checkpoint is a folder of files
    on_disk: bool = True
    loader_name: str | None = None  # the file that transformers looks for in a model's folder

    magic: bytes | None = None  # a regular expression for a file's first bytes
    magic_is_proof: bool = True  # bare values would never start so
    zip_member: str | None = None  # a regular expression for a name in its zip archive
    extra: str | None = None  # of the package, that it needs

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    @property
    def writable(self) -> bool:
        return bool(self.extensions)

    @property
    def holds_weights(self) -> bool:
        """Whether such a file in a folder is a model's weights."""
        is_other = self.is_data or self.headerless or self.holds_graph or self.holds_model
        return self.writable and not is_other

    @property
    def holds_model(self) -> bool:
        """Whether a runtime needs nothing besides such a file."""
        return self.runtime is not None

    @property
    def holds_shards(self) -> bool:
        """Whether loaders read a model from several such files and an index."""
        return self.loader_name is not None

    def check_targets(self, targets: Iterable[object]) -> None:
        """Raise UsageError unless tensors in such a file can have each format or scheme."""
        for target in targets if self.targets else ():
            if str(target) not in self.targets:
                *most, last = self.targets
                raise UsageError(f"{self.runtime} has no {target}; use {', '.join(most)} or {last}")

    def read(self, path: Path, options: "ReadOptions") -> "Checkpoint":
        """Read a file's headers. Its values are read when a tensor is asked for them."""
        if options.key is not None and not self.holds_trees:
            raise UsageError(f"{path}: only PyTorch files have subtrees; leave out --key")
        if options.source_format and not (self.is_data or self.headerless):
            raise UsageError(f"{path}: a {self} file states its own formats; leave out --from")
        try:
            checkpoint: Checkpoint = self._import(path).read(path, options)
        except OSError as error:
            raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
        return checkpoint

    def writer(self, path: Path, *, bundled: bool = False) -> "type[Writer]":
        """Return the class that writes such files. `path` is what an error would name."""
        if bundled:
            from fpconv.containers.bundle import BundleWriter

            return BundleWriter
        writer: type[Writer] = getattr(self._import(path), f"{self.name.capitalize()}Writer")
        return writer

    def _import(self, path: Path) -> ModuleType:
        with needs_extra(self.extra, f"{path}: this file") if self.extra else nullcontext():
            return import_module(f"fpconv.containers.{self.name}")


SAFETENSORS = Container(
    "safetensors",
    (".safetensors", ".sft"),
    holds_metadata=True,
    holds_scales=True,
    omits_ties=True,
    loader_name="model.safetensors",
    magic=rb".{4}\x00{4}\s*\{\s*[\"}]",
)
TORCH = Container(
    "torch",
    (".pt", ".pth", ".bin", ".ckpt"),
    title="PyTorch",
    holds_trees=True,
    loader_name="pytorch_model.bin",
    # Before the zip format, a file began with a pickle of torch's magic number.
    magic=rb"L119547037146038801333356L\n"
    rb"|\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    zip_member=r"[^/]*/data\.pkl",
)
DCP = Container("dcp", holds_trees=True, is_folder=True)
NPY = Container("npy", (".npy",), title="NumPy", one_array=True, is_data=True, magic=rb"\x93NUMPY")
NPZ = Container(
    "npz", (".npz",), title="NumPy", is_data=True, magic=rb"PK\x05\x06", zip_member=r".*\.npy"
)
RAW = Container("raw", (".raw", ".dat"), one_array=True, headerless=True)
ONNX = Container(
    "onnx",
    (".onnx",),
    title="ONNX",
    holds_graph=True,
    magic=rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
    magic_is_proof=False,
    extra="onnx",
)
GGUF = Container(
    "gguf",
    (".gguf",),
    title="GGUF",
    holds_scales=True,
    runtime="llama.cpp",
    targets=("bfloat16", "float16", "float32", "mxfp4", "nvfp4", "q8_0"),
    magic=rb"GGUF",
    extra="gguf",
)
MEMORY = Container("memory", on_disk=False)  # a state dict that a program passed in

CONTAINERS = {each.name: each for each in (SAFETENSORS, TORCH, DCP, NPY, NPZ, RAW, ONNX, GGUF)}
DEFAULT = SAFETENSORS  # for an output, where the source's own container will not do
WRITABLE = tuple(name for name, container in CONTAINERS.items() if container.writable)
_BY_EXTENSION = {suffix: each for each in CONTAINERS.values() for suffix in each.extensions}
_FOREIGN = (".h5", ".hdf5", ".keras", ".msgpack", ".tflite", ".pkl", ".zip", ".json")


def _one_of(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} or {last}"


READABLE = _one_of(each.title or each.name for each in CONTAINERS.values() if each.magic)


def container_by_extension(path: PurePath) -> Container | None:
    return _BY_EXTENSION.get(path.suffix.lower())


def may_hold_numbers(path: PurePath) -> bool:
    return container_by_extension(path) is not None or path.suffix in (".pkl", ".joblib")


def container_for_output(path: PurePath) -> Container | None:
    """Pick a container by an output's extension. Refuse one that promises another format."""
    container, suffix = container_by_extension(path), path.suffix.lower()
    if not container and suffix in _FOREIGN:
        usual = (each for each in CONTAINERS.values() if each.holds_weights or each.is_data)
        choices = _one_of(each.extensions[0] for each in usual)
        raise UsageError(f"{path}: fpconv does not write {suffix} files; use {choices}")
    return container


def container_for_runtime(runtime: str | None, targets: Iterable[object]) -> Container | None:
    """Find the container that --for names, or the only one that holds one of the targets."""
    is_asked = runtime == GGUF.runtime or GGUF.targets[-1] in map(str, targets)
    return GGUF if is_asked else None


def container_named(name: str) -> Container:
    """Parse `--container`, which takes a container's name or one of its extensions."""
    if name in WRITABLE:
        return CONTAINERS[name]
    if container := _BY_EXTENSION.get(f".{name.lower().lstrip('.')}"):
        return container
    raise UsageError(
        f"unknown container {name!r}{did_you_mean(name, WRITABLE)}; "
        f"choose from {', '.join(WRITABLE)}"
    )
