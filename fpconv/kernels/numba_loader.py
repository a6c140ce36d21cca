"""Making a compiled loop callable, through llvmlite alone."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from fpconv.core.errors import Error, first_line, needs_extra
from fpconv.kernels import numba_cache, numba_target
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_compiler import ENTRY, compile_object

Loop = Callable[..., None]  # takes addresses and integers, and releases the GIL


_loaded: dict[LoopSpec, Loop] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a DataLoader may fork while another thread loads
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def available() -> bool:
    return bool(find_spec("numba") and find_spec("llvmlite"))


def is_loaded(spec: LoopSpec) -> bool:
    return spec in _loaded


def load(spec: LoopSpec, *, may_compile: bool) -> Loop | None:
    """The loop, from memory or the cache, or else compiled if the caller can wait."""
    with _lock, needs_extra("numba", "the numba back end"):
        if spec not in _loaded:
            if not available():
                raise ImportError("numba is not installed")
            code = numba_cache.read(spec)
            if code is None:
                if not may_compile:
                    return None
                code = _compiled(spec)
            _loaded[spec] = _link(code, spec.parameters)
        return _loaded[spec]


def _compiled(spec: LoopSpec) -> bytes:
    try:
        code = compile_object(spec)
    except ImportError:
        raise
    except Exception as error:
        raise Error(
            f"could not compile a kernel ({first_line(error)}); use --backend numpy"
        ) from error
    numba_cache.store(spec, code)
    return code


def _link(code: bytes, parameters: int) -> Loop:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), numba_target.host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameters)
    loop = signature(engine.get_function_address(ENTRY))
    vars(loop)["engine"] = engine  # which owns the code's memory
    return loop
