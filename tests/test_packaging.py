"""A wheel and a git URL each install into a fresh environment, with no extras, and run there."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout(here, kind):
    requirement = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", here, ROOT], check=True)
        (requirement,) = here.glob("*.whl")
    venv.create(here / "env", with_pip=True)
    subprocess.run([here / "env/bin/pip", "install", "--quiet", requirement], check=True)
    shutil.copy(ROOT / "fixtures/tiny.safetensors", here)

    def fpconv(*args):
        return subprocess.run([here / "env/bin/fpconv", *args], capture_output=True, text=True)

    assert list(here.glob("env/lib/*/site-packages/fpconv/py.typed"))
    assert "2 would overflow" in fpconv("cast", "tiny.safetensors", "--to", "fp16").stdout
    assert fpconv("stats", "tiny.safetensors", "--html", "r.html").returncode == 0
    assert "0x4049" in fpconv("inspect", "3.14", "--format", "bf16").stdout
    assert fpconv("cast", "tiny.safetensors", "--to", "bf16", "-o", "m.pt").returncode == 0
    assert "exactly the rounding" in fpconv("diff", "tiny.safetensors", "m.pt").stdout
    with_numba = fpconv("cast", "tiny.safetensors", "--to", "bf16", "--backend", "numba")
    assert "fpconv[numba]" in with_numba.stderr
    for table in ("source/float32_modules.json", "quant/architectures.json"):
        assert list(here.glob(f"env/lib/*/site-packages/fpconv/{table}"))
    assert "fpconv[hub]" in fpconv("stats", "hf://org/model").stderr
