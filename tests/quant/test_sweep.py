"""Each scaled output loads, runs and generates in transformers, or its cast is refused."""

import json
from collections import Counter

import pytest

from fpconv.core.schemes import SCHEMES
from fpconv.quant import RUNTIME_NAMES, runtimes
from tests.quant.architectures import MODEL_TYPES, build
from tests.quant.sweep import CELLS, REFUSED, RIGHT, Subject


@pytest.mark.parametrize(
    ("kind", "verdicts"),
    [
        ("t5", {"nvfp4": RIGHT, "mixed": REFUSED}),
        ("whisper", {"fp8-channel": RIGHT}),
        ("mixtral", {"fp8-block": RIGHT, "mxfp8": RIGHT, "mxfp4": RIGHT, "nvfp4": REFUSED}),
        ("llama4_text", {"nvfp4": RIGHT}),
        ("granitemoe", {"mxfp4": RIGHT, "fp8-channel": REFUSED}),
        ("dinov2", {"fp8-channel": REFUSED}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_few_cells(tmp_path, kind, verdicts):
    subject = Subject(build(kind), tmp_path)
    assert {cell: subject.judge(cell) for cell in verdicts} == verdicts


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_every_cell_is_right_or_refused(tmp_path, kind):
    subject = Subject(build(kind), tmp_path)
    verdicts = {cell: subject.judge(cell) for cell in CELLS}
    refused = runtimes.read_table().get(kind, {"refused": CELLS}).get("refused", ())
    assert verdicts == {cell: REFUSED if cell in refused else RIGHT for cell in CELLS}


def test_nine_cells_in_ten_are_right():
    """By the table, to which the test above holds every cell."""
    table = json.loads(runtimes.TABLE.read_text())["architectures"]
    assert table.keys() <= set(MODEL_TYPES) and len(table) >= 90
    refused = (table[kind].get("refused", ()) if kind in table else CELLS for kind in MODEL_TYPES)
    counts = Counter(scheme in cells for cells in refused for scheme in SCHEMES)
    assert counts[False] >= 0.9 * counts.total()


def test_the_flag_offers_every_runtime():
    assert tuple(runtimes.RUNTIMES) == RUNTIME_NAMES
