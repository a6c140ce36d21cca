"""Compiled loops: deciding when one pays, then compiling, caching and loading it.

Only llvmlite is used, and only once a loop is wanted, as importing it takes longer than a small
cast. A loop is kept on disk as an object file, which needs no Python to run.
"""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpconv.core.errors import Error, first_line, needs_extra
from fpconv.kernels.conversion import Words
from fpconv.options import check_backend

CompiledLoop = Callable[..., None]  # takes addresses and integers, and releases the GIL
ENTRY = "fpconv_loop"  # a loop's symbol in its object file
_pointer_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


class LoopSpec(NamedTuple):
    """Names a compiled loop by its builder, a function that returns the loop's LLVM IR."""

    builder: str  # "module.function", in this package
    arguments: tuple[Any, ...]  # for the builder; their repr must tell them apart
    parameters: int = 4  # how many addresses and integers the loop takes


# Only their ratios to the callers' savings matter, and those change little between machines.
_LOAD_SECONDS, _COMPILE_SECONDS = 0.05, 0.1
_seconds_lost: defaultdict[LoopSpec, float] = defaultdict(float)
_loaded: dict[LoopSpec, CompiledLoop] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a DataLoader may fork while another thread loads
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled_loop(spec: LoopSpec, backend: str, saving: float) -> CompiledLoop | None:
    """Return the loop, or None if the job should use NumPy. A loop would save `saving` seconds.

    `auto` loads or compiles a loop once that costs less than this process has lost for want of
    it, the present job included. So a large job gets it at once, and a stream of small ones soon.
    """
    if check_backend(backend) == "numpy":
        return None
    if backend == "numba" or spec in _loaded:
        return _load(spec, may_compile=True)
    before = _seconds_lost[spec]
    lost = _seconds_lost[spec] = before + saving
    # A look at the disk costs more than a small cast, so most of those take none.
    if lost // _LOAD_SECONDS <= max(before, 0) // _LOAD_SECONDS or not _is_installed():
        return None
    may_compile = lost > _LOAD_SECONDS + _COMPILE_SECONDS
    try:
        if may_compile or _may_be_cached(spec):
            return _load(spec, may_compile=may_compile)
    except (Error, OSError):  # a broken Numba must not stop a job that never asked for it
        _seconds_lost[spec] = -1e9
    return None


def address_of(words: Words) -> int:
    """Return the address of an array's values, for a loop. The caller checks their layout."""
    assert isinstance(words, np.ndarray)
    # It is an array's first field in NumPy's C ABI. `words.ctypes.data` is four times slower.
    return _pointer_at(id(words) + _OBJECT_HEADER).value


class Cpu(NamedTuple):
    """The processor that loops are compiled for. All that depends on its features is here."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The size of a loop's vectors. Narrower CPUs use two registers, which hides latency."""
        return 64 if "+avx512bw" in self.features else 32

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def prefetches(self) -> bool:
        """Whether to fetch input early. Zen 4 is a quarter faster with its own prefetcher."""
        return self.name != "znver4"

    @property
    def cached_values(self) -> int:
        """Fewer values than this come from a quick cache: Zen's shared one, or a core's own."""
        return 1 << (21 if self.name.startswith("znver") else 19)

    @property
    def prefetches_output(self) -> bool:
        """Whether to fetch output lines before writing. It helps Ice Lake, and slows Zen."""
        return not self.name.startswith("znver")

    def machine(self) -> Any:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.name, self.features, opt=2, codemodel="jitdefault", jit=True
        )


@cache
def host_cpu() -> Cpu:
    """Describe this CPU, or the one that Numba's own settings name."""
    import llvmlite.binding as llvm

    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems do not list their features
            features = ""
    return Cpu(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


@cache
def _is_installed() -> bool:
    return bool(find_spec("numba") and find_spec("llvmlite"))


def _load(spec: LoopSpec, *, may_compile: bool) -> CompiledLoop | None:
    """Take the loop from memory or the cache, or else compile it if the caller can wait."""
    with _lock, needs_extra("numba", "the numba back end"):
        if spec not in _loaded:
            if not _is_installed():
                raise ImportError("numba is not installed")
            folder = _cache_folder()
            path = folder and folder / f"{_cache_key(spec)}-{_digest(host_cpu())}.o"
            code = _read_cached(path) if path else None
            if code is None:
                if not may_compile:
                    return None
                code = _compile(spec)
                if path:
                    _write_cached(path, code)
            _loaded[spec] = _link(code, spec.parameters)
        return _loaded[spec]


def _compile(spec: LoopSpec) -> bytes:
    try:
        return bytes(host_cpu().machine().emit_object(build_module(spec)))
    except ImportError:
        raise
    except Exception as error:
        raise Error(
            f"could not compile a kernel ({first_line(error)}); use --backend numpy"
        ) from error


def build_module(spec: LoopSpec) -> Any:
    """Run a builder, and return an optimised LLVM module with its loop as ENTRY."""
    import llvmlite.binding as llvm

    home, builder = spec.builder.split(".")
    text = getattr(import_module(f"fpconv.kernels.{home}"), builder)(*spec.arguments)
    module = llvm.parse_assembly(text)
    module.verify()  # or LLVM would abort the process
    # A builder has done the vectorising, so LLVM's whole pipeline would only double the wait.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    tuning = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(host_cpu().machine(), tuning))
    return module


def _link(code: bytes, parameters: int) -> CompiledLoop:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_cpu().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * parameters)
    loop = signature(engine.get_function_address(ENTRY))
    vars(loop)["engine"] = engine  # which owns the code's memory
    return loop


def _write_cached(path: Path, code: bytes) -> None:
    with suppress(OSError):  # a cache that cannot be written only costs time
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(_checksum(path, code) + code)
        partial.replace(path)


def _read_cached(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(path, content[32:]):
            return content[32:]
    return None


def _checksum(path: Path, code: bytes) -> bytes:
    return _sha256(path.name.encode() + code)


def _may_be_cached(spec: LoopSpec) -> bool:
    """Say whether the loop is cached for some CPU. Telling which would import llvmlite."""
    folder = _cache_folder()
    return folder is not None and any(folder.glob(f"{_cache_key(spec)}-*.o"))


def _cache_key(spec: LoopSpec) -> str:
    return _digest(_toolchain_stamp(), spec)


def _digest(*parts: object) -> str:
    return _sha256(repr(parts).encode()).hex()[:24]


def _sha256(content: bytes) -> bytes:
    from hashlib import sha256  # it loads OpenSSL, which a small cast has no use for

    return sha256(content).digest()


def source_files() -> list[Path]:
    """List the files of ours that a loop's code may depend on."""
    here = Path(__file__).parent
    return [
        *sorted(here.glob("*.py")),
        *(here / f"../core/{n}.py" for n in ("formats", "rounding")),
    ]


@cache
def _toolchain_stamp() -> tuple[object, ...]:
    """Identify all that a loop's code depends on, besides its spec and the CPU."""
    # Asking for the tools' versions would import them. Any new install has a new time.
    tools = [find_spec(name) for name in ("numba", "llvmlite")]
    installed = [Path(tool.origin).stat().st_mtime_ns for tool in tools if tool and tool.origin]
    return installed, _sha256(b"".join(map(Path.read_bytes, source_files())))


def _cache_folder() -> Path | None:
    """Find or make the cache. It holds code that we run, so it is None if others can write it."""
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
