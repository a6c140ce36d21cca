"""When loops are compiled, how they are kept, and what instructions they get."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import fpconv
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.kernels import compiled
from fpconv.kernels.compiled import Cpu, LoopSpec, address_of
from fpconv.kernels.conversion import Conversion

CAST = """
import sys, numpy as np, fpconv
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.conversion import Conversion
f32, f16 = map(fpconv.get_format, ("f32", "f16"))
kernel = Kernel(Conversion(f32, f16, f16), "{backend}", {size}, measure=False)
out = np.empty(100, np.uint16)
kernel.convert(np.full(100, 3.14, np.float32).view(np.uint32), out)
assert (out == 0x4248).all()
names = ("llvmlite", "numba", "fpconv.kernels.numba_convert")
print(*(name for name in names if sys.modules.get(name)))
"""
NUMPY, LOADED, COMPILED = [], ["llvmlite"], ["llvmlite", "fpconv.kernels.numba_convert"]
AVX2 = Cpu("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c,+fma")
AVX512 = AVX2._replace(name="icelake-server", features="+avx512bw,+f16c")
ARM = Cpu("aarch64-unknown-linux-gnu", "generic", "+neon")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FPCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def imported(backend, size=10, first="", **env):
    command = [sys.executable, "-c", first + CAST.format(backend=backend, size=size)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    return done.stdout.split() if done.returncode == 0 else done.stderr.splitlines()[-1]


def test_auto_loads_or_compiles_only_what_pays(cache):
    assert imported("auto", 70_000_000) == NUMPY
    assert imported("auto", 400_000_000) == COMPILED
    assert imported("auto", 70_000_000) == LOADED
    assert imported("auto", 1_000_000) == NUMPY


def test_the_cache_is_private_checked_and_kept_by_cpu(cache):
    assert imported("numba") == COMPILED
    assert cache.stat().st_mode & 0o777 == 0o700
    (kept,) = cache.iterdir()
    whole = kept.read_bytes()
    kept.write_bytes(whole[:200] + bytes(len(whole) - 200))
    assert imported("numba") == COMPILED
    assert imported("numba") == LOADED
    assert imported("numba", NUMBA_CPU_NAME="generic") == COMPILED
    cache.chmod(0o777)
    assert imported("numba") == COMPILED


def test_numba_is_optional(cache):
    hidden = "import sys; sys.modules['numba'] = None"
    assert imported("auto", 400_000_000, hidden) == NUMPY
    assert "pip install 'fpconv[numba]'" in imported("numba", first=hidden)


def test_a_stream_of_small_casts_ends_up_on_the_compiled_loop(cache, monkeypatch):
    x, calls, link = np.linspace(0, 9, 100_000), [], compiled._link

    def link_counting(*code):
        loop = link(*code)
        return lambda *arguments: calls.append(1) or loop(*arguments)

    monkeypatch.setattr(compiled, "_link", link_counting)
    first = fpconv.cast(x, "e7m6")
    assert not calls
    last = next(y for y in (fpconv.cast(x, "e7m6") for _ in range(5000)) if calls)
    assert last.tobytes() == fpconv.cast(x, "e7m6").tobytes() == first.tobytes()
    assert len(calls) == 2


def test_a_broken_compiler_stops_only_those_who_asked_for_it(cache, monkeypatch):
    spec, attempts = LoopSpec("numba_convert.no_such_loop", ()), []
    build = compiled._compile
    monkeypatch.setattr(compiled, "_compile", lambda s: attempts.append(s) or build(s))
    assert [compiled.compiled_loop(spec, "auto", 100) for _ in range(3)] == [None] * 3
    assert len(attempts) == 1
    with pytest.raises(fpconv.Error, match="--backend numpy"):
        compiled.compiled_loop(spec, "numba", 0)


def test_the_key_covers_every_file_that_a_builder_can_import():
    keyed = {path.resolve() for path in compiled.source_files()}
    root = Path(fpconv.__file__).resolve().parents[1]
    assert keyed >= set((root / "fpconv/kernels").rglob("*.py"))
    modules = {
        node.module
        for path in keyed
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fpconv.")
    }
    files = {root / f"{name.replace('.', '/')}.py" for name in modules - {"fpconv.kernels"}}
    # These serve only the code that calls a loop.
    assert {path.stem for path in files - keyed} == {"errors", "options", "stats"}


def test_an_arrays_address_is_the_one_that_numpy_gives():
    whole = np.arange(12, dtype=np.float32)
    for array in (whole, whole[5:], whole[:0], np.frombuffer(bytes(8)), np.ma.array(whole[1:])):
        assert address_of(array) == array.ctypes.data


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize(
    ("cpu", "target", "instruction"),
    [
        (AVX2, FLOAT16, r"vcvtps2ph\s+\$4, %ymm"),
        (AVX2, BFLOAT16, r"vpsrld\s+\$16, %ymm"),
        (AVX512, FLOAT16, r"vcvtps2ph\s+\$4, %zmm"),
        (ARM, FLOAT16, r"fcvtn2?\s+v\d+\.[48]h, v\d+\.4s"),
        (ARM, BFLOAT16, r"ushr\s+v\d+\.4s, v\d+\.4s, #16"),
    ],
)
def test_each_cpu_gets_its_vector_instructions(cpu, target, instruction, measure, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(compiled, "host_cpu", lambda: cpu)
    spec = LoopSpec("numba_convert.conversion_loop", (Conversion(FLOAT32, target, target), measure))
    assembly = cpu.machine().emit_assembly(compiled.build_module(spec))
    assert re.search(instruction, assembly)
    assert not re.search(r"\n\t(callq?|bl)\t", assembly)
