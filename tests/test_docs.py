"""The manual is true: its examples run as written, and what it names exists."""

import ast
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import fpconv
from fpconv.cli import COMMANDS
from tests.rescaling.planted import language_model, planted

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]  # that names what is gone, too


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.S)


def commands_in(block):
    """Yield each line that runs fpconv, with its arguments and the exit code that it shows."""
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("fpconv "):
            alone = re.split(r" (?:\|+|&&|\d?>|<) ", line)[0]
            yield line, shlex.split(alone, comments=True)[1:], 3 if "# exits 3" in line else 0


def flags_of(command):
    options = import_module(f"fpconv.cli.{command}").command.params
    return {"--help", *(flag for o in options for flag in (*o.opts, *o.secondary_opts))}


@pytest.fixture
def model(here):
    shutil.copy(ROOT / "fixtures/tiny.safetensors", "model.safetensors")


def test_every_flag_exists():
    every = {"--version"}.union(*map(flags_of, COMMANDS))
    unknown = []
    for page in MANUAL:
        unknown += [
            (page.name, f) for f in re.findall(r"`(--[\w-]+)", read(page)) if f not in every
        ]
        for line, (command, *words), _ in commands_in("".join(blocks(page, "sh"))):
            flags = {word.partition("=")[0] for word in words if word.startswith("--")}
            unknown += [line] if flags and flags - flags_of(command) else []
    assert unknown == []


def test_every_call_fits_its_function():
    calls = [
        node
        for page in MANUAL
        for block in blocks(page, "python")
        for node in ast.walk(ast.parse(block))
        if isinstance(node, ast.Call) and re.fullmatch(r"fpconv\.[\w.]+", ast.unparse(node.func))
    ]
    assert len(calls) > 10
    for call in calls:
        function = reduce(getattr, ast.unparse(call.func).split(".")[1:], fpconv)
        keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
        inspect.signature(function).bind(*call.args, **keywords)


def test_commands_on_the_fixture(run, model):
    shown = commands_in("".join(block for page in MANUAL for block in blocks(page, "sh")))
    commands = [command for command in shown if command[1][1:2] == ["model.safetensors"]]
    assert len(commands) > 5
    for line, words, code in commands:
        outcome = run(*words, *["--force"] * (words[0] == "cast"))
        assert outcome.code == code, (line, outcome.err)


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
    np.save("embeddings.npy", np.random.default_rng(0).normal(0, 0.05, (20, 384)))
    offline = [block for block in blocks(ROOT / "docs/recipes.md", "sh") if "hf://" not in block]
    commands = list(commands_in("".join(offline)))
    assert len(commands) > 5
    for line, words, code in commands:
        words = [str(p) for w in words for p in ("*" in w and sorted(Path().glob(w))) or [w]]
        outcome = run(*words)
        assert outcome.code == code, (line, outcome.err)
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
    printed = run(*runpy.run_path(ROOT / "scripts/dev.py")["DEMO"]).out
    timeless = [
        re.sub(r"[\d.]+ s\b", "", t) for t in (printed, *blocks(ROOT / "README.md", "text"))
    ]
    assert timeless[0] in timeless[1:], printed


def test_links():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", read(page)))
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
