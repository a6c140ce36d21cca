"""The manual's examples run as written, on the fixture."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.rescaling.planted import language_model, planted

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.fixture
def model(here):
    shutil.copy(ROOT / "fixtures/tiny.safetensors", "model.safetensors")


def test_commands(run, model):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if re.match(r"fpconv \w+ model\.safetensors", line)]
    assert len(commands) > 5
    for line in commands:
        _, name, *args = shlex.split(line, comments=True)
        assert run(name, *args, *(["--force"] if name == "cast" else [])).code == 0, line


def test_recipes(run, here):
    model = language_model("llama")
    model.save_pretrained("my-model")
    planted("tied embeddings").save_pretrained("broken")
    model.config.save_pretrained("last-step")
    torch.save(model.state_dict() | {"ema.w": torch.ones(3)}, "last-step/pytorch_model.bin")
    torch.save({"state": {0: torch.ones(3)}}, "last-step/optimizer.pt")
    (here / "features").mkdir()
    for name in ("train-0", "train-1", "test-0"):
        np.save(f"features/{name}.npy", np.linspace(0, 1, 9))
    script = "".join(blocks(ROOT / "docs/recipes.md", "sh")).replace("\\\n", "")
    for line in script.splitlines():
        words = shlex.split(line, comments=True)[1:]
        words = [str(p) for w in words for p in ("*" in w and sorted(Path().glob(w))) or [w]]
        outcome = run(*words)
        assert outcome.code == (3 if "# exits 3" in line else 0), (line, outcome.err)
        assert "matches no" not in outcome.err and "did nothing" not in outcome.err
    assert sorted(path.name for path in (here / "train").iterdir()) == [
        "train-0.npy",
        "train-1.npy",
    ]


def test_python(model, here):
    (here / "examples.py").write_text("\n".join(blocks(ROOT / "docs/python.md", "python")))
    done = subprocess.run([sys.executable, "examples.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_readme_shows_the_real_report(run, here):
    shutil.copytree(ROOT / "fixtures", "fixtures")
    shown = run("cast", "fixtures/tiny.safetensors", "--to", "fp16", "--force").out
    timeless = [re.sub(r"[\d.]+ s\b", "", text) for text in (shown, *blocks(PAGES[0], "text"))]
    assert timeless[0] == timeless[1]


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
