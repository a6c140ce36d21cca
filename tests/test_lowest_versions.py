"""The README's install line is enough, and the lowest declared versions work.

One environment grows through the tests, in their order. It has the pinned build of torch, as the
index offers older ones only with gigabytes of CUDA.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.installs

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
README = (ROOT / "README.md").read_text(encoding="utf-8")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
TEST_TOOLS = ("pytest", "hypothesis", "gfloat", "gmpy2", "dill")  # no browser, so no test of a page
# Between them, these use each of the libraries.
SELECTION = (
    "tests/arrays/test_casting.py",
    "tests/cli/test_inspect_command.py",
    "tests/containers/test_numpy_and_raw.py",
    "tests/containers/test_torch.py",
    "tests/kernels/test_compiled_loops.py",
    "tests/casting/test_resume_and_cluster.py",
    "tests/checking/test_command.py",
    "tests/onnx/test_command.py",
    "tests/onnx/test_options.py",
    "tests/source/test_hub.py",
    "tests/tui",
)


def lowest(requirements):
    """Pin each at its floor, through the extras that it names."""
    for requirement in requirements:
        if extras := re.fullmatch(r"fpconv\[(.*)\]", requirement):
            yield from lowest(each for name in extras[1].split(",") for each in EXTRAS[name])
        elif requirement.startswith("torch>"):
            yield next(each for each in EXTRAS["dev"] if each.startswith("torch=="))
        else:
            yield requirement.replace(">=", "==")


def pins(extras):
    """transformers needs a newer hub than fpconv does, so that floor is tried by itself."""
    wanted = lowest([*PROJECT["dependencies"], f"fpconv[{extras}]"])
    return [pin for pin in wanted if not pin.startswith("huggingface_hub")]


def call(*command, cwd=ROOT, codes=(0,), **variables):
    env = ENVIRONMENT | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode in codes, f"{command}\n{done.stdout[-9000:]}{done.stderr[-3000:]}"


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowest")
    venv.create(folder / "env", with_pip=True)
    scripts = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    # pip builds inside the folder that it is given.
    shutil.copytree(ROOT / "fpconv", folder / "clone/fpconv")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "clone")
    extras = re.search(r'pip install "\.\[(.*?)\]"', README)[1]
    install = ("install", "--quiet", "--no-compile", f".[{extras}]", *pins(extras))
    call(scripts / "pip", *install, cwd=folder / "clone")
    return scripts


def test_the_install_line_is_enough_for_the_readmes_commands(scripts, here):
    from tests.checking import zoo

    shutil.copy(ROOT / "fixtures/tiny.safetensors", "model.safetensors")
    zoo.save(zoo.overflowing_t5(), here / "from-the-hub")
    zoo.save(zoo.language_model("llama", hidden_size=64, intermediate_size=64), here / "my-llm")
    graph = "<ir_version: 8, opset_import: ['': 17]> g (float[2] x) => (float[2] y) {y = Relu(x)}"
    code = (
        "import onnx, onnx.parser, sys; onnx.save(onnx.parser.parse_model(sys.argv[1]), 'm.onnx')"
    )
    call(scripts / "python", "-c", code, graph.replace("'", '"'), cwd=here)
    lines = re.findall(r"(?m)^fpconv (?:cast|stats|diff|check|inspect) .*", README)
    assert len(lines) > 5
    for line in (*lines, "fpconv cast m.onnx --to fp16"):
        words = shlex.split(re.sub(r"hf://\S+", "from-the-hub", line), comments=True)[1:]
        codes = (0, 3) if words[0] == "check" else (0,)
        call(scripts / "fpconv", *words, cwd=here, codes=codes, HF_HUB_OFFLINE="1")
    call(scripts / "hf", "auth", "--help")


def test_every_extra_at_its_lowest(scripts):
    call(scripts / "pip", "install", "--no-compile", *pins("all"), *TEST_TOOLS)
    call(scripts / "python", "-m", "pytest", "-q", "--tb=short", "-k", "not page", *SELECTION)


def test_the_lowest_hub(scripts):
    call(scripts / "pip", "install", "--no-compile", *lowest(EXTRAS["hub"]), "pytest")
    call(scripts / "hf", "auth", "--help")  # which messages suggest
    # Its bars for single files cannot be told to leave the terminal.
    selection = ("tests/source/test_hub.py", "-k", "not progress_bar")
    call(scripts / "python", "-m", "pytest", "-q", "--tb=short", *selection)
