"""Telling a file by its content. Its extension only breaks ties."""

import re
from pathlib import Path

from fpconv.containers.registry import container_by_extension
from fpconv.errors import InputError, first_line

_RESAVE = "load it with its own library and save the weights as safetensors"
_UNPACK = "unpack it first"

# Starts that no raw numbers would have, what they show, and the way out.
_STRANGERS = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the weights", "run `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)",
        "an HTML page, not the weights",
        "download the file from its raw link",
    ),
    (rb"GGUF", "a GGUF file", "convert it with llama.cpp's tools, or use the original checkpoint"),
    (rb"lmgg|fmgg|tjgg", "a GGML file", "use the original checkpoint"),
    (rb"\x89HDF\r\n", "an HDF5 (Keras or TensorFlow) file", _RESAVE),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model", _RESAVE),
    (rb"(?s).{4}ORTM", "an ONNX Runtime (.ort) model", "cast the .onnx file that it came from"),
    (rb"(?s).{257}ustar", "a tar archive", _UNPACK),
    (rb"\xfd7zXZ\x00|7z\xbc\xaf\x27\x1c|\x28\xb5\x2f\xfd", "a compressed archive", _UNPACK),
)
# Starts that raw numbers might have by chance.
_LIKELY_STRANGERS = (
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
_LEGACY_TORCH = rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_SAFETENSORS = rb"(?s).{4}\x00{4}\s*\{\s*[\"}]"
_ONNX = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"


class UnknownContentError(InputError):
    """It is nothing that we know, which may be fine for a file that merely lies in a folder."""


def detect(path: Path, *, raw_allowed: bool = False) -> str:
    """The name of the file's container. Whatever it is instead, the error says so."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except FileNotFoundError as error:
        cause = "a link whose target is missing" if path.is_symlink() else "no such file or folder"
        raise InputError(f"{path}: {cause}; check the path") from error
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)})") from error
    if not head and not raw_allowed:
        raise InputError(f"{path}: the file is empty; download or save it again")

    if re.match(_SAFETENSORS, head):
        return "safetensors"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if re.match(_LEGACY_TORCH, head):
        return "torch"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _kind_of_zip(path)
    _refuse(path, head, _STRANGERS)
    if raw_allowed:
        return "raw"
    if re.match(_ONNX, head):
        return "onnx"
    _refuse(path, head, _LIKELY_STRANGERS)
    if (claimed := container_by_extension(path)) in ("safetensors", "onnx"):
        return claimed  # its reader can say best what is wrong
    raise UnknownContentError(
        f"{path}: not a safetensors, PyTorch, NumPy or ONNX file; "
        "if it holds raw numbers, give their format with --from"
    )


def _refuse(path: Path, head: bytes, strangers: tuple[tuple[bytes, str, str], ...]) -> None:
    for start, what, way_out in strangers:
        if re.match(start, head):
            raise InputError(f"{path}: this is {what}; {way_out}")


def _kind_of_zip(path: Path) -> str:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        raise InputError(
            f"{path}: a broken or truncated zip archive; download or save it again"
        ) from error
    inner = {name.partition("/")[2] for name in names}
    if "constants.pkl" in inner:
        raise InputError(
            f"{path}: this is a TorchScript archive, which holds code; if you trust it, get its "
            "weights with torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')"
        )
    if "data.pkl" in inner:
        return "torch"
    if not names or any(name.endswith(".npy") for name in names):
        return "npz"
    if "model.weights.h5" in names:
        raise InputError(f"{path}: this is a Keras model; {_RESAVE}")
    raise InputError(f"{path}: this zip archive is not a PyTorch or NumPy file; {_UNPACK}")
