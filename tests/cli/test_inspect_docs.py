"""The examples in the pages on `inspect` and `formats` print what the pages say."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fpconv import inspect

PAGES = ["inspect.md", "formats.md", "fp16-or-bf16.md"]


def read(page):
    return (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_commands(run, page):
    examples = re.findall(r"```console\n\$ fpconv (.*?)\n(.*?)```", read(page), re.DOTALL)
    assert examples
    for arguments, output in examples:
        assert run(*shlex.split(arguments)).out == output


@pytest.mark.parametrize("page", PAGES)
def test_python(page):
    session = "\n".join(re.findall(r"```pycon\n(.*?)```", read(page), re.DOTALL))
    outcome = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(session, {}, page, page, 0)
    )
    assert outcome.attempted
    assert not outcome.failed


def test_every_listed_spelling_is_accepted():
    table = re.search(r"\| Kind \| Examples \|.*?\n\n", read("inspect.md"), re.DOTALL)[0]
    spellings = re.findall(r"`(.*?)`", table)
    assert len(spellings) > 20
    assert [inspect(text, "bf16").input for text in spellings] == spellings


def test_every_json_key_is_described():
    page = read("inspect.md")
    found = inspect("1", "fp16", steps=True), inspect("00 3c", "fp32", from_="fp16")
    assert [key for one in found for key in one.to_dict() if f"`{key}`" not in page] == []


def test_every_listed_way_to_write_bits_starts_with_the_same_value(run):
    rows = re.findall(r"\| `(.*?)` \| `(--from .*?)` \|", read("inspect.md"))
    assert len(rows) > 5
    for text, options in rows:
        assert run("inspect", text, *options.split(), "--json").json[0]["exact"] == "1.5", text


def test_every_task_in_the_table_runs(run, here):
    save_file({"embed.weight": np.ones((4, 8), np.float32)}, "model.safetensors")
    commands = re.findall(r"\| `fpconv (inspect .*?)`", read("inspect.md"))
    assert len(commands) > 4
    for command in commands:
        outcome = run(*shlex.split(command))
        assert (outcome.code, outcome.err) == (0, "") and outcome.out, command
