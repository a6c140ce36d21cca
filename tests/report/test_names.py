"""Long names in a narrow table."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpconv.report.document import Document, Table
from fpconv.report.terminal import terminal_text
from fpconv.report.text import printable, shortened_apart

UNET = [
    f"model.diffusion_model.{side}_blocks.{block}.1.transformer_blocks.0.{attn}.to_{part}.weight"
    for side, block, attn, part in product(("input", "output"), (4, 11), ("attn1", "attn2"), "qkv")
]
EXPERTS = [
    f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.{leaf}"
    for layer, expert, part, leaf in product(
        (1, 11, 60), (1, 11, 255), ("up", "down", "gate"), ("weight", "weight_scale_inv")
    )
]
UNBROKEN = ["a" * 70 + middle + "z" * 70 for middle in "bcd"]


@pytest.mark.parametrize("width", [20, 27, 40])
@pytest.mark.parametrize("names", [UNET, EXPERTS, UNBROKEN], ids=["unet", "experts", "unbroken"])
def test_names_stay_apart(names, width):
    short = shortened_apart(names, width)
    assert len(set(short)) == len(names)
    assert max(map(len, short)) <= width


def test_a_table_keeps_the_words_that_differ():
    names = [f"model.{side}.layers.10.self_attn.q_proj.weight" for side in ("encoder", "decoder")]
    table = Table.of_text(["tensor", "largest error"], [[name, "0.1"] for name in names])
    lines = terminal_text(Document("cast", "m", [table]), 41).splitlines()
    assert [line.split()[0] for line in lines[1:]] == [
        "…encoder…10…q_proj.weight",
        "…decoder…10…q_proj.weight",
    ]


@given(st.lists(st.text("ab01._/ \n…", max_size=60), max_size=8), st.integers(1, 40))
def test_any_name_fits_and_a_short_one_is_whole(names, width):
    for name, short in zip(map(printable, names), shortened_apart(names, width), strict=True):
        assert len(short) <= width
        assert short == name if len(name) <= width else "…" in short
