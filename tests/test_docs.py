"""The manual's examples run as written, on the fixture."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
