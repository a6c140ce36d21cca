"""Set up .venv if need be, then cast a fixture (`demo`), run the tests (`test`) or lint (`lint`).

Further arguments go to pytest. Only the standard library is needed to start.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts" if os.name == "nt" else "bin") / "python"
DEMO = ("cast", "fixtures/tiny.safetensors", "--to", "fp16", "--force")


def run(*args):
    if code := subprocess.run([PYTHON, "-m", *args], cwd=ROOT).returncode:
        sys.exit(code)


def install(requirement):
    """Once for each state of pyproject.toml."""
    digest = hashlib.sha256(requirement.encode() + (ROOT / "pyproject.toml").read_bytes())
    stamp = VENV / f"installed-{digest.hexdigest()[:16]}"
    if not stamp.exists():
        if not (VENV / "pyvenv.cfg").exists():
            venv.create(VENV, with_pip=True)
        print(f"Installing {requirement} into .venv", flush=True)
        run("pip", "install", "--quiet", "--editable", requirement)
        stamp.touch()


def main(task="", *rest):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("fpconv needs Python 3.11 or later")
    if task == "demo":
        install(".")
        run("fpconv", *DEMO)
    elif task == "test":
        install(".[dev]")
        run("pytest", "-q", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *rest)
    elif task == "lint":
        install(".[dev]")
        run("ruff", "check")
        run("ruff", "format", "--check")
        run("mypy")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
