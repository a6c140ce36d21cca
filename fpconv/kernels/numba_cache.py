"""Compiled loops on disk."""

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.kernels import numba_target


class LoopSpec(NamedTuple):
    """Names a compiled loop."""

    builder: str  # "module.function", in this package
    arguments: tuple[Any, ...]  # for the builder; their repr must tell them apart
    parameters: int = 4  # how many addresses and integers the loop takes


def store(spec: LoopSpec, code: bytes) -> None:
    if path := _path(spec):
        with suppress(OSError):  # a cache that cannot be written only costs time
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(_seal(path, code) + code)
            partial.replace(path)


def read(spec: LoopSpec) -> bytes | None:
    if path := _path(spec):
        with suppress(OSError):
            content = path.read_bytes()
            if content[:32] == _seal(path, content[32:]):
                return content[32:]
    return None


def _seal(path: Path, code: bytes) -> bytes:
    return sha256(path.name.encode() + code).digest()


def may_hold(spec: LoopSpec) -> bool:
    """Whether the loop is there for some CPU. Telling which would take the import of llvmlite."""
    folder = _private_folder()
    return folder is not None and any(folder.glob(f"{_digest(_sources(), spec)}-*.o"))


def _path(spec: LoopSpec) -> Path | None:
    folder = _private_folder()
    return folder and folder / f"{_digest(_sources(), spec)}-{_digest(numba_target.host())}.o"


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:24]


def source_files() -> list[Path]:
    """Every file of ours that a builder may import."""
    here = Path(__file__).parent
    return [
        *sorted(here.glob("*.py")),
        *(here.parent / "core" / name for name in ("formats.py", "rounding.py")),
    ]


@cache
def _sources() -> tuple[object, ...]:
    """All that the code depends on, besides the spec and the CPU."""
    # Asking for the tools' versions would import them. Any new install has a new time.
    tools = [find_spec(name) for name in ("numba", "llvmlite")]
    installed = [Path(tool.origin).stat().st_mtime_ns for tool in tools if tool and tool.origin]
    return installed, sha256(b"".join(map(Path.read_bytes, source_files()))).digest()


def _private_folder() -> Path | None:
    """The cache holds code that we run, so nobody else may be able to write there."""
    try:
        shared = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
        folder = Path(os.environ.get("FPCONV_CACHE_DIR") or f"{shared}/fpconv").expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder
