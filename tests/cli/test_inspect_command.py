import io
import os
import sys

import pytest

import fpconv


@pytest.fixture
def piped(run, monkeypatch):
    def call(data, *args):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
        return run("inspect", *args)

    return call


def test_json_has_the_librarys_facts_for_each_value_and_format(run):
    listed = run("inspect", "3.14", "nan", "-f", "bf16", "--format", "e6m9,fp16", "--json").json
    assert listed == [
        fpconv.inspect(text, name).to_dict()
        for text in ("3.14", "nan")
        for name in ("bf16", "e6m9", "fp16")
    ]


def test_the_default_formats(run):
    names = [found["format"] for found in run("inspect", "1", "--json").json]
    assert names == ["float64", "float32", "tfloat32", "float16", "bfloat16"]


def test_negative_numbers_need_no_double_dash(run):
    values = ["-1.5", "-inf", "-nan", "-0", "-1e-3", "-.5", "-1/3", "-pi", "-e", "-max", "-0x1.fp0"]
    for args in ([*values, "-ffp16"], ["-f", "fp16", "--", *values]):
        listed = run("inspect", "--json", *args).json
        assert [(found["input"], found["sign"]) for found in listed] == [(v, 1) for v in values]


@pytest.mark.parametrize(
    ("args", "stored"),
    [
        (["2049", "--rounding", "nearest-away"], "2050"),
        (["-2051", "--rounding", "truncate"], "-2050"),
        (["-2049", "--rounding", "down"], "-2050"),
        (["1e5", "--saturate"], "65504"),
        (["1e-6", "--flush-subnormals"], "0"),
    ],
)
def test_rounding_options(run, args, stored):
    assert run("inspect", *args, "-f", "fp16", "--json").json[0]["exact"] == stored


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["1,5"], "ambiguous"),
        (["0x40490fdb", "-f", "bf16"], "too wide for bfloat16"),
        (["0x" + "f" * 20], "too wide for float64"),
        (["1", "-f", "bf17"], "did you mean bf16"),
        (["1", "--rounding", "stochastic"], "no single result"),
        (["1", "--fromat", "bf16"], "--format"),
        (["--interactive"], "needs a terminal"),
        (["-i", "--json"], "no JSON"),
        (["-i", "1", "2"], "one value"),
        (["\x1b[31m[bold]"], r"'\x1b[31m[bold]': not a number"),
    ],
)
def test_refusals(run, args, cause):
    run("inspect", *args).refused(cause, code=2)


def test_nan_in_a_format_without_one_is_an_error(run):
    run("inspect", "nan", "-f", "fp4").refused("float4_e2m1fn has no NaN")


def test_a_guessed_separator_is_reported(run):
    outcome = run("inspect", "65,504", "-f", "fp16", "--json")
    assert outcome.json[0]["exact"] == "65504"
    assert "warning: read '65,504' as 65504" in outcome.err


@pytest.mark.parametrize("args", [[], ["-"]])
def test_values_come_from_standard_input(piped, args):
    data = "\ufeff1.5\r\n\r\n# a note\r\n  −2 \r0x3c00".encode()
    listed = piped(data, *args, "-f", "fp16", "--json").json
    assert [found["exact"] for found in listed] == ["1.5", "-2", "1"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"1\n\n1,5\n", "line 3: '1,5'"),
        (b"", "no value"),
        ("1.5\n".encode("utf-16"), "not UTF-8"),
        pytest.param(b"1" * 10**6, "longer than", id="long"),
        pytest.param(b" " * 20_000 + b"12345", "longer than", id="cut in the number"),
    ],
)
def test_bad_standard_input(piped, data, cause):
    outcome = piped(data, "--json")
    outcome.refused(cause, code=2)
    assert not outcome.out


def test_closed_standard_input(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    run("inspect").refused("no value", code=2)


def test_input_is_shown_as_text(run):
    out = run("inspect", "[1.5]", "\u202e2", "-f", "fp16").out
    assert "[1.5] in float16" in out
    assert r"\u202e2 in float16" in out


def test_colour_is_for_terminals_that_want_it(run, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b" not in run("inspect", "1").out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[32m" in run("inspect", "1").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[32m" not in run("inspect", "1").out


@pytest.mark.parametrize("args", [["inspect", "pi"], ["inspect", "--help"], ["formats"]])
def test_nothing_heavy_is_imported(spawn, args):
    outcome = spawn(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in outcome.err.splitlines()}
    assert outcome.code == 0
    assert "click" in imported
    assert not imported & {"numpy", "textual"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("fpconv ins", ["inspect"]),
        ("fpconv inspect -1.5 --format bf", ["bfloat16", "bf16"]),
        ("fpconv inspect --rounding nearest", ["nearest-even", "nearest-away"]),
        ("fpconv inspect --sat", ["--saturate"]),
        ("fpconv formats tf", ["tfloat32", "tf32"]),
    ],
)
def test_shell_completion(run, monkeypatch, line, offered):
    monkeypatch.setenv("_FPCONV_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    assert run().out.split() == [f"plain,{word}" for word in offered]
