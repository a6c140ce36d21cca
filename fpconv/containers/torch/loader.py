"""`torch.load(weights_only=True)`, with a stand-in for every class that torch does not allow."""

import _compat_pickle
import io
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import serialization

from fpconv.containers.torch.scan import Global, NewerProtocolError, globals_in
from fpconv.containers.torch.stand_ins import Recipes, foreign_class
from fpconv.errors import InputError, first_line

MAX_PICKLE_BYTES = 1_000_000_000
_LEGACY_PICKLES = 5  # magic number, version, system, the object, and its storages' keys
_SYSTEM_MODULES = ("os", "sys", "posix", "nt")  # torch allows not even a stand-in for these
_allow_list_lock = threading.Lock()


def load(path: Path) -> tuple[Any, Recipes]:
    recipes: Recipes = {}
    try:
        named, mappable = _scan(path)
        stand_ins = [
            (foreign_class(name, filled_as, recipes), spelling)
            for name, filled_as in named.items()
            for spelling in _spellings(name)
        ]
        # Given a path, torch goes by its extension, and only a path can be mapped.
        mappable = mappable and path.suffix != ".safetensors"
        with _allowing_only(stand_ins), path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.sparse.check_sparse_tensor_invariants():
                tree = torch.load(
                    path if mappable else file, "cpu", weights_only=True, mmap=mappable
                )
    except InputError:
        raise
    except NewerProtocolError:
        raise InputError(
            f"{path}: torch's restricted loader cannot read its pickle protocol; "
            "save it again with torch.save's default"
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("WeightsUnpickler error:")[2].strip()
        raise InputError(
            f"{path}: torch's restricted loader cannot read it "
            f"({first_line(ValueError(cause) if cause else error)}); "
            "download it again, or save a plain state_dict"
        ) from error
    return tree, recipes


def _scan(path: Path) -> tuple[dict[Global, type | None], bool]:
    """The globals that the file names, and whether its storages can be mapped."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                tree = next(m for m in members if m.filename.partition("/")[2] == "data.pkl")
                if tree.file_size > MAX_PICKLE_BYTES:
                    raise InputError(
                        f"{path}: its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes; "
                        "save a plain state_dict"
                    )
                found = list(globals_in(io.BytesIO(archive.read(tree))))
            mappable = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        else:
            file.seek(0)
            found = [item for _ in range(_LEGACY_PICKLES) for item in globals_in(file)]
            mappable = False
    for name, _ in found:
        if name.module in _SYSTEM_MODULES:
            raise InputError(
                f"{path}: it refers to {name}, which torch's restricted loader bars; "
                "nothing was run: if you trust the file, save its state_dict alone"
            )
    return dict(sorted(found, key=lambda item: item[1] is not None)), mappable


def _spellings(name: Global) -> set[str]:
    """Protocol 2 uses Python 2's names, and torch translates some of them."""
    module = _compat_pickle.IMPORT_MAPPING.get(name.module, name.module)
    translated = _compat_pickle.NAME_MAPPING.get(name, name)
    return {str(name), f"{module}.{name.name}", ".".join(translated)}


@contextmanager
def _allowing_only(stand_ins: list[Any]) -> Iterator[None]:
    """Torch's own short list goes first. What the host program allowed must not run for us."""
    with _allow_list_lock:
        theirs = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        try:
            with serialization.safe_globals(stand_ins):
                yield
        finally:
            serialization.add_safe_globals(theirs)
