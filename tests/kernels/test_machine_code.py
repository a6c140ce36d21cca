import re
import subprocess
import sys
import time

import pytest

from fpconv.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.kernels import numba_loops
from fpconv.kernels.conversion import Conversion

CAST = """
import sys, numpy as np, fpconv
x = np.full({size}, 3.14, np.float32)
y = fpconv.cast(x, "fp16", backend="{backend}")
assert (y.view(np.uint16) == 0x4248).all()
print(*(name for name in ("numba", "llvmlite") if name in sys.modules))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FPCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def imported(backend, size=10, first=""):
    script = first + CAST.format(backend=backend, size=size)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return done.stdout.split() if done.returncode == 0 else done.stderr.splitlines()[-1]


def test_auto_never_waits_for_the_compiler_and_the_cache_spares_numba(cache):
    assert imported("auto") == []
    assert imported("auto", 40_000_000) == ["llvmlite"]
    deadline = time.monotonic() + 100
    while not (objects := list(cache.glob("*.o"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert cache.stat().st_mode & 0o777 == 0o700
    assert imported("numba") == ["llvmlite"]

    whole = objects[0].read_bytes()
    assert not re.search(rb"numba_|Py[A-Z_]", whole)
    objects[0].write_bytes(whole[:200] + bytes(len(whole) - 200))
    assert imported("numba") == ["numba", "llvmlite"]
    assert imported("numba") == ["llvmlite"]

    cache.chmod(0o777)
    assert imported("numba") == ["numba", "llvmlite"]


def test_numba_is_optional(cache):
    hidden = "import sys; sys.modules['numba'] = None"
    assert "llvmlite" not in imported("auto", 40_000_000, hidden)
    assert "pip install 'fpconv[numba]'" in imported("numba", first=hidden)


@pytest.mark.parametrize("target", [BFLOAT16, FLOAT16], ids=str)
def test_both_passes_of_the_loop_are_vectorised(target):
    code = numba_loops.conversion_loop(Conversion(FLOAT32, target, target), True)[0]
    summing = [
        block for block in code.split("\n\n") if re.search(r"fadd reassoc.* x float>", block)
    ]
    storing = [block for block in summing if re.search(r"store <\d+ x i16>", block)]
    # Only the careful pass takes a signed maximum.
    assert {"@llvm.smax.v" in block for block in storing} == {True, False}
