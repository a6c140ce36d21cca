"""Compiled loops: their cache on disk, and their loading through llvmlite alone."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.errors import Error, first_line, needs_extra

ENTRY = "fpconv_loop"
Loop = Callable[[int, int, int, Any], None]

# ctypes releases the GIL around the call.
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)
_SOURCES = (
    "loops.py",
    "formulas.py",
    "conversion.py",
    "compiler.py",
    "../formats.py",
    "../rounding.py",
)
_RETRY_SECONDS = 600


class Request(NamedTuple):
    """A function of `loops`, and what to specialise it by."""

    loop: str
    arguments: tuple[Any, ...]


_loaded: dict[Request, tuple[Loop, object]] = {}  # each with the engine that owns its memory
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a DataLoader may fork while another thread loads
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def available() -> bool:
    return bool(find_spec("numba") and find_spec("llvmlite"))


def is_loaded(request: Request) -> bool:
    return request in _loaded


def load(request: Request, *, compile_now: bool) -> Loop | None:
    """The loop, from memory or the cache, or else compiled if the caller can wait."""
    with _lock, needs_extra("numba", "the numba back end"):
        if request not in _loaded:
            if not available():
                raise ImportError("numba is not installed")
            code = _cached(request)
            if code is None:
                if not compile_now:
                    return None
                code = _compiled(request)
            _loaded[request] = _link(code)
        return _loaded[request][0]


def compile_later(request: Request) -> None:
    """Have another process fill the cache for the next job. It may outlive this one."""
    import pickle
    import subprocess

    path = _path(request)
    if path is None:
        return
    with suppress(OSError):
        marker = path.with_suffix(".pending")
        if marker.exists() and time.time() - marker.stat().st_mtime < _RETRY_SECONDS:
            return
        marker.touch()
        # -P: the working folder may be a downloaded model, with Python files in it.
        command = [
            sys.executable,
            "-P",
            "-m",
            "fpconv.kernels.compiler",
            pickle.dumps(request).hex(),
        ]
        quiet = subprocess.DEVNULL
        child = subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )
        threading.Thread(target=child.wait, daemon=True).start()


def store(request: Request, code: bytes) -> None:
    if path := _path(request):
        with suppress(OSError):  # a cache that cannot be written only costs time
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(_seal(path, code) + code)
            partial.replace(path)
            path.with_suffix(".pending").unlink(missing_ok=True)


def host_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    cpu, features = _host_cpu()
    return target.create_target_machine(cpu, features, opt=3, codemodel="jitdefault", jit=True)


def _host_cpu() -> tuple[str, str]:
    import llvmlite.binding as llvm

    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list their features
        return llvm.get_host_cpu_name(), ""


def _compiled(request: Request) -> bytes:
    from fpconv.kernels.compiler import compile_object

    try:
        code = compile_object(request)
    except ImportError:
        raise
    except Exception as error:
        raise Error(
            f"Numba could not compile a kernel ({first_line(error)}); use --backend numpy"
        ) from error
    store(request, code)
    return code


def _link(code: bytes) -> tuple[Loop, object]:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _SIGNATURE(engine.get_function_address(ENTRY)), engine


def _cached(request: Request) -> bytes | None:
    if path := _path(request):
        with suppress(OSError):
            content = path.read_bytes()
            if content[:32] == _seal(path, content[32:]):
                return content[32:]
    return None


def _seal(path: Path, code: bytes) -> bytes:
    return sha256(path.name.encode() + code).digest()


def _path(request: Request) -> Path | None:
    folder = _private_folder()
    return (
        folder and folder / f"{sha256(repr((_toolchain(), request)).encode()).hexdigest()[:32]}.o"
    )


@cache
def _toolchain() -> tuple[object, ...]:
    """All that the code depends on, besides the request."""
    import llvmlite
    import llvmlite.binding as llvm

    # Asking for Numba's version would import it. Any new install has a new time.
    numba = find_spec("numba")
    installed = numba and numba.origin and Path(numba.origin).stat().st_mtime_ns
    sources = sha256(b"".join((Path(__file__).parent / name).read_bytes() for name in _SOURCES))
    return llvm.get_process_triple(), _host_cpu(), llvmlite.__version__, installed, sources.digest()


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
