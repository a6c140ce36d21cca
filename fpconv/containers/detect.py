"""Telling a file by its content. Its extension only breaks ties."""

import re
from pathlib import Path

from fpconv.containers.registry import (
    CONTAINERS,
    ONNX,
    RAW,
    READABLE,
    SAFETENSORS,
    Container,
    container_by_extension,
)
from fpconv.core.errors import InputError, first_line

# The files of a distributed checkpoint: one index, or one for each rank, or else slices that
# `HuggingFaceStorageWriter` saved with no index.
METADATA = re.compile(r"(?:__(\d+))?\.metadata")
SLICE_FILE = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")

_RESAVE = "load it with its own library and save the weights as safetensors"
_UNPACK = "unpack it first"
_AS_NPY = "load its numbers with its own library and save them with np.save"

# Files that are not ours: how they start, what they are, and the way out.
_FAILED_DOWNLOADS = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the weights", "run `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)",
        "an HTML page, not the weights",
        "download the file from its raw link",
    ),
)
_OTHER_FORMATS = (
    (rb"lmgg|fmgg|tjgg", "a GGML file", "use the original checkpoint"),
    (rb"\x89HDF\r\n", "an HDF5 (Keras or TensorFlow) file", _RESAVE),
    (rb".{4}TFL3", "a TensorFlow Lite model", _RESAVE),
    (rb".{4}ORTM", "an ONNX Runtime (.ort) model", "cast the .onnx file that it came from"),
    (rb"PAR1\x15|ARROW1", "a Parquet or Arrow table", _AS_NPY),
    (
        rb"(?=\./@PaxHeader|sys_info\0).{257}ustar",
        "a tar archive, perhaps from torch before 0.2",
        "unpack it, or load it with torch and save it again",
    ),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\xfd7zXZ\x00|7z\xbc\xaf\x27\x1c|\x28\xb5\x2f\xfd", "a compressed archive", _UNPACK),
)
# Raw numbers might start like these by chance.
_LIKELY_OTHER_FORMATS = (
    (rb"\x1f\x8b\x08|BZh[1-9]", "a compressed archive", _UNPACK),
    (
        rb"\x80[\x02-\x05][\x28\x5d\x63\x7d\x95]",
        "a plain pickle, which fpconv never runs",
        "save it with torch.save",
    ),
    (rb"[\x81-\x8f][\xa1-\xbf][a-zA-Z_]{3}", "a Flax (msgpack) checkpoint", _RESAVE),
    (
        rb"(\xef\xbb\xbf)?\s*[{\[]\s*[\"{\[\d]",
        "JSON text",
        "name the model's folder, index or weights",
    ),
)
# These have no start to tell them by, and --from would misread them.
_OTHER_EXTENSIONS = {
    **dict.fromkeys((".fvecs", ".ivecs", ".bvecs"), "a file of vectors, each after its length"),
    **dict.fromkeys((".fbin", ".u8bin", ".i8bin"), "a file of vectors after a header"),
    **dict.fromkeys((".csv", ".tsv"), "a table in text"),
    **dict.fromkeys((".parquet", ".feather", ".arrow"), "a Parquet or Arrow table"),
}


class UnknownContentError(InputError):
    """A file is in no container of ours, which may be fine if it merely lies in a folder."""


class NoTensorsError(InputError):
    """A PyTorch file holds only other things, such as a trainer's arguments."""


def head_of(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(512)
    except FileNotFoundError as error:
        cause = "a link whose target is missing" if path.is_symlink() else "no such file or folder"
        raise InputError(f"{path}: {cause}; check the path") from error
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error


def is_text(head: bytes) -> bool:
    return not re.search(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]", head)


def detect(path: Path, *, raw_allowed: bool = False) -> Container:
    """Find a file's container. If it is none of ours, the error says what it is instead."""
    head = head_of(path)
    if path.suffix == ".distcp" or METADATA.fullmatch(path.name):
        raise InputError(
            f"{path}: this is one part of a distributed checkpoint; name its folder, {path.parent}"
        )
    if not head and not raw_allowed:
        raise InputError(f"{path}: the file is empty; download or save it again")
    if head.startswith(b"PK\x03\x04"):
        return _detect_zip(path)
    likely = next(
        (c for c in CONTAINERS.values() if c.magic and re.match(c.magic, head, re.S)), None
    )
    if likely and likely.magic_is_proof:
        return likely
    _refuse(path, head, _FAILED_DOWNLOADS, InputError)
    _refuse(path, head, _OTHER_FORMATS)
    if what := _OTHER_EXTENSIONS.get(path.suffix.lower()):
        raise InputError(f"{path}: this is {what}; {_AS_NPY}")
    if raw_allowed:
        return RAW
    if likely:
        return likely
    _refuse(path, head, _LIKELY_OTHER_FORMATS)
    if (claimed := container_by_extension(path)) in (SAFETENSORS, ONNX) and claimed:
        return claimed  # its reader can say best what is wrong
    if len(head) > 15 and head.isascii() and is_text(head):
        raise UnknownContentError(f"{path}: this is text; if it lists numbers, {_AS_NPY}")
    raise UnknownContentError(
        f"{path}: not a {READABLE} file; "
        "if it is nothing but numbers, with no header, give their format with --from"
    )


def _refuse(
    path: Path,
    head: bytes,
    formats: tuple[tuple[bytes, str, str], ...],
    error: type[InputError] = UnknownContentError,
) -> None:
    for start, what, way_out in formats:
        if re.match(start, head, re.S):
            raise error(f"{path}: this is {what}; {way_out}")


def _detect_zip(path: Path) -> Container:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if not names:
            raise ValueError("its list of members is lost")
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        raise InputError(
            f"{path}: a broken or truncated zip archive; download or save it again"
        ) from error
    for container in CONTAINERS.values():
        if container.zip_member and any(re.fullmatch(container.zip_member, n, re.S) for n in names):
            return container
    if any(
        name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names
    ):
        raise InputError(
            f"{path}: this is a torch.export program; if you trust it, get its weights with "
            "torch.save(torch.export.load(FILE).state_dict, 'weights.pt')"
        )
    if "model.weights.h5" in names:
        raise InputError(f"{path}: this is a Keras model; {_RESAVE}")
    raise InputError(f"{path}: this zip archive is not a PyTorch or NumPy file; {_UNPACK}")
