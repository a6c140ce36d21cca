import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the ONNX oracles import onnxruntime themselves
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    for pool in ("OMP", "MKL", "OPENBLAS", "RAYON"):
        os.environ.setdefault(f"{pool}_NUM_THREADS", "1")

collect_ignore = [] if os.environ.get("FPCONV_VECTORS") else ["test_public_vectors.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Keep compiled loops out of the user's cache, in a folder that the run's workers share."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["FPCONV_CACHE_DIR"] = str(shared / "kernels")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"bare {word}"))

    def refused(self, *words, code=1):
        """Assert that the command failed with one clear line that holds each of the words."""
        assert self.code == code, self.err
        assert self.err.count("\n") == 1, self.err
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def run(capsys, monkeypatch):
    """Run the command in this process, which is quick."""
    from fpconv.cli import main

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["fpconv", *map(str, args)])
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr("signal.signal", lambda number, handler: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def spawn():
    """Run the command in a process of its own."""

    def call(*args, **popen):
        command = [sys.executable, "-m", "fpconv", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **popen)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return call


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, so that commands and their messages have short paths."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
