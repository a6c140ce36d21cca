"""Where Windows differs, with its rules played by stand-ins."""

import io
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from fpconv.cli.reporting import warn
from fpconv.core.errors import shell_words
from tests.checkpoints import contents, saved, weights


def test_sources_are_expanded_and_patterns_are_not(run, here, monkeypatch):
    monkeypatch.setattr("fpconv.cli._WINDOWS", True)
    monkeypatch.setattr("click.core._expand_args", lambda args: pytest.fail("click expanded"))
    for name in ("a", "b"):
        saved(here / f"{name}.safetensors", {"w": weights(2), "x.json": weights(2)})
    (here / "notes.json").touch()
    report = run("stats", "--json", "*.safetensors", "--drop", "*.json").json
    assert [t["name"] for t in report["tensors"]] == ["a.safetensors/w", "b.safetensors/w"]


@pytest.mark.parametrize("output", ["out/model.safetensors", "out"])
def test_a_read_only_output_is_replaced(run, here, monkeypatch, output):
    def refusing(function, position, applies=lambda *args: True):
        def call(*args, **named):
            path, folder = args[position], named.get("dir_fd")
            if applies(*args) and os.access(path, os.F_OK, dir_fd=folder):
                mode = os.stat(path, dir_fd=folder).st_mode
                if not mode & stat.S_IWUSR:
                    raise PermissionError(13, "Access is denied")
            return function(*args, **named)

        return call

    saved(here / "m/model.safetensors", {"w": weights(2)})
    (here / "m/config.json").write_text("{}")
    old = saved(here / "out/model.safetensors", {"w": weights(2)})
    old.chmod(0o444)
    monkeypatch.setattr("fpconv.storage.transaction._WINDOWS", True)
    monkeypatch.setattr(os, "replace", refusing(os.replace, 1))
    monkeypatch.setattr(os, "unlink", refusing(os.unlink, 0))
    monkeypatch.setattr(os, "open", refusing(os.open, 0, lambda _, flags, *rest: flags & os.O_RDWR))
    assert run("cast", "m", "--to", "bf16", "-o", output, "--force").code == 0
    assert load_file(old)["w"].dtype == torch.bfloat16 and stat.S_IMODE(old.stat().st_mode) == 0o444
    assert not any("fpconv" in name for name in contents(Path()))


def test_a_warning_to_nul_which_claims_to_be_a_terminal(monkeypatch):
    class Nul(io.TextIOWrapper):
        def isatty(self):
            return True

    with Nul(Path(os.devnull).open("wb")) as nul:
        monkeypatch.setattr("sys.stderr", nul)
        monkeypatch.setattr(nul, "write", (written := []).append)
        warn("careful")
    assert "careful" in written[0]


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\models\m.pt", r"C:\models\m.pt"),
        ("underflow>0.1%", '"underflow>0.1%"'),
        ("my models\\", '"my models\\\\"'),
        ('a"$(b)`%PATH%', '"a??(b)??PATH%"'),
    ],
)
def test_a_suggested_command_is_quoted_for_cmd_and_powershell(monkeypatch, word, quoted):
    monkeypatch.setattr("fpconv.core.errors.os", SimpleNamespace(name="nt"))
    assert shell_words("--drop", word) == f"--drop {quoted}"
