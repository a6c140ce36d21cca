"""The `inspect` command: what a number, a dump or an element of a tensor becomes."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import click

from fpconv.cli.options import format_option, json_option, rounding_options
from fpconv.core.errors import Error, UsageError
from fpconv.core.formats import get_format
from fpconv.core.rounding import Rounding
from fpconv.core.schemes import ALL_SCHEMES
from fpconv.report.text import print_json, printable
from fpconv.scalar.describe import MODES, Inspector, Result, deterministic_rounding
from fpconv.scalar.dumps import Packing, find_bytes, get_packing
from fpconv.scalar.hints import Hint, other_readings, refusal
from fpconv.scalar.parse import MAX_LENGTH, USUAL_FORMATS, ambiguity

Answer = tuple[list[Result], list[Hint]]  # to one value that was given

_NO_VALUE = "no value to inspect; give one, as in `fpconv inspect 3.14`, or pipe some in"


class _TakesNegativeNumbers(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A leading space hides -1.5 or -inf from the option parser.
        option = re.compile(r"--.*|-[ih]*(f.*)?")
        hidden = [
            f" {arg}" if arg[:1] == "-" and not option.fullmatch(arg) else arg for arg in args
        ]
        return super().parse_args(ctx, hidden)


@click.command("inspect", cls=_TakesNegativeNumbers, short_help="Show what a number becomes.")
@click.argument("values", metavar="[VALUE]...", nargs=-1)
@format_option(
    "--format",
    "-f",
    "--to",
    "format_names",
    multiple=True,
    help="Repeat it to compare formats. Default: fp64, fp32, tf32, fp16 and bf16. "
    "`fpconv formats` lists them.",
)
@format_option(
    "--from",
    "from_",
    help="Read the value in this format, then convert it. It may be a packed type, such as half2.",
)
@click.option("--big-endian", is_flag=True, help="A byte dump starts with its highest byte.")
@click.option("--steps", is_flag=True, help="Round each step of an expression, as hardware does.")
@click.option(
    "--list", "listing", is_flag=True, help="List every value of a format of 8 bits or fewer."
)
@rounding_options(*MODES)
@json_option
@click.option("--interactive", "-i", is_flag=True, help="Open the interactive converter.")
def command(
    values: tuple[str, ...],
    format_names: tuple[str, ...],
    from_: str | None,
    big_endian: bool,
    steps: bool,
    listing: bool,
    rounding: str,
    saturate: bool | None,
    flush_subnormals: bool,
    as_json: bool,
    interactive: bool,
) -> None:
    """Show what a number becomes: its bits, the value stored, and the error.

    A VALUE is read exactly. It is a number (-1.5e-7, 1/3, 2^-24, 0x1.8p3, pi, inf, nan), a limit
    of the format (max, min, eps) or a bit pattern (0x4049, 0b0_10000000_1001001). With --from,
    bits need no 0x or 0b, and may be a byte dump or several packed values.

    With no VALUE, a terminal gets the interactive converter, and a pipe is read one value a line.
    After a file or a folder, a VALUE is an element of a tensor; with none, this is `fpconv stats`.

    \b
    Examples:
      fpconv inspect 3.14 --format bfloat16
      fpconv inspect 0x3fc00000 --from fp32 --to fp16
      fpconv inspect '00 00 c0 3f' --from fp32
      fpconv inspect 3c004000 --from half2
      fpconv inspect '2048 + 1 + 1' -f fp16 --steps
      fpconv inspect --list -f fp4
      fpconv inspect model.safetensors 'embed.weight[3, 7]' --to bf16
    """
    names = [name for listed in format_names for name in listed.split(",")]
    rules = deterministic_rounding(rounding, saturate, flush_subnormals)
    _refuse_schemes([from_ or ""])
    source = None if from_ is None else get_packing(from_, big_endian)
    values = tuple(value.strip() for value in values)
    in_a_file = bool(values) and _names_a_model(values[0], source)
    if big_endian and (in_a_file or listing or not source):
        raise UsageError("--big-endian is for a byte dump, such as '3f c0 00 00' --from fp32")
    if listing and (values or interactive or steps):
        raise UsageError("--list takes only formats, as in `fpconv inspect --list -f e4m3`")
    if in_a_file and steps:
        raise UsageError("--steps is for an expression, such as '2048 + 1'; leave it out")
    if in_a_file and len(values) == 1 and not interactive:
        _run_stats(values[0], names, from_, rules, as_json)
        return
    _refuse_schemes(names)
    inspector = Inspector(list(dict.fromkeys(map(get_format, names))), rules, source, steps)
    if listing:
        _list_values(inspector, as_json)
    elif interactive or (not values and not as_json and _on_terminal()):
        if in_a_file:
            found = _inspect_elements(values, inspector)[0][0][0]
            inspector = replace(inspector, source=Packing(found.fmt))
            values = (found.hex_bits, *values[2:])
        _open_converter(values, inspector, as_json)
    elif not values and sys.stdin and sys.stdin.isatty():
        raise UsageError(_NO_VALUE)
    elif in_a_file:
        _print(((results, []) for results in _inspect_elements(values, inspector)), rules, as_json)
    else:
        _print(_inspect_all(_join_bytes(values, source) or ("-",), inspector), rules, as_json)


def _refuse_schemes(names: Iterable[str]) -> None:
    for scheme in filter(None, (ALL_SCHEMES.get(name.strip().lower()) for name in names)):
        raise UsageError(
            f"{scheme} scales whole blocks of values, so one number has no form in it; "
            f"inspect the format of its values, {scheme.element.short_name}"
        )


def _names_a_model(value: str, source: Packing | None) -> bool:
    """Say whether a value is a path. A number wins over a file of its name, which `./` reaches."""
    if value == "-":
        return False
    try:
        Inspector(source=source).inspect(value)
    except Error:
        looks_like_one = re.search(r"^hf://|\.(safetensors|pth?|bin|ckpt|np[yz]|onnx)$", value)
        return bool(looks_like_one) or os.path.lexists(value)
    return False


def _run_stats(
    path: str, names: list[str], from_: str | None, rules: Rounding, as_json: bool
) -> None:
    if rules != Rounding():
        raise UsageError(f"{path}: to try a rounding on a file, use `fpconv cast --dry-run`")
    from fpconv.cli import stats

    # As a command line, so that this needs no knowledge of its parameters.
    options = [*(f"--to={name}" for name in names), *[f"--from={from_}"] * bool(from_)]
    arguments = [*options, *["--json"] * as_json, "--", path]
    with stats.command.make_context("stats", arguments, click.get_current_context().parent) as ctx:
        stats.command.invoke(ctx)


def _inspect_elements(values: Sequence[str], inspector: Inspector) -> list[list[Result]]:
    from fpconv.source.element import read_elements

    raw_format = inspector.source.format if inspector.source else None
    elements = read_elements(values[0], values[1:] or [""], raw_format)
    return [[inspector.with_conversions(found)] for found in elements]


def _list_values(inspector: Inspector, as_json: bool) -> None:
    if inspector.source:
        tables = [inspector.every_value(inspector.source.format)]
    elif inspector.formats:
        tables = [Inspector().every_value(fmt) for fmt in inspector.formats]
    else:
        raise UsageError("--list needs a format, as in `fpconv inspect --list -f e4m3`")
    _print(((results, []) for results in tables), inspector.rounding, as_json)


def _join_bytes(values: Sequence[str], source: Packing | None) -> Sequence[str]:
    """Join a dump that was pasted without quotes. Plain numbers, such as 10 20, stay apart."""
    dump = " ".join(values)
    if source and source.format.bits > 8 and all(len(value) == 2 for value in values):
        return [dump] if find_bytes(dump) and re.search(r"(?i)[a-f]|\b0", dump) else values
    return values


def _on_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _open_converter(values: Sequence[str], inspector: Inspector, as_json: bool) -> None:
    if as_json:
        raise UsageError("--interactive prints no JSON; leave out one of the two")
    if len(values) > 1:
        raise UsageError("--interactive starts from one value; leave out the others")
    if not _on_terminal():
        raise UsageError("--interactive needs a terminal; leave it out in a pipe or script")
    from fpconv.tui.app import ConverterApp
    from fpconv.tui.state import Converter

    formats, source = inspector.formats or USUAL_FORMATS, inspector.source
    converter = Converter(
        formats, inspector.rounding, *map(printable, values), source=source, steps=inspector.steps
    )
    app = ConverterApp(converter)
    app.run()
    sys.exit(app.return_code)


def _inspect_all(values: Iterable[str], inspector: Inspector) -> Iterator[Answer]:
    has_dump = False
    for value in values:
        for place, text in _standard_input() if value == "-" else [("", value)]:
            try:
                results = inspector.inspect(text)
            except Error as error:
                raise type(error)(place + refusal(text, inspector, error)) from None
            if warning := not results[0][0].reading and ambiguity(text):
                _warn(place + warning)
            has_dump |= find_bytes(text) is not None
            yield results, list(other_readings(text, results[0], inspector))
    if inspector.source and inspector.source.big_endian and not has_dump:
        _warn("--big-endian did nothing: it is for a byte dump, such as '3f c0 00 00'")


def _warn(message: str) -> None:
    print(f"fpconv: warning: {printable(message)}", file=sys.stderr)


def _standard_input() -> Iterator[tuple[str, str]]:
    """Yield each value's place and text, as it arrives."""
    if sys.stdin is None:  # it was closed
        raise UsageError(_NO_VALUE)
    stream = click.open_file("-", encoding="utf-8-sig", errors="replace")
    empty = True
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LENGTH + 2), ""), start=1):
        # A line that was cut short keeps its length, so that the parser refuses it.
        text = line if len(line) == MAX_LENGTH + 2 else line.strip()
        if text and (len(text) > MAX_LENGTH or not re.match(r"#(\s|#|$)", text)):
            empty = False
            yield f"standard input, line {number}: ", text
    if empty:
        raise UsageError(_NO_VALUE)


def _print(answers: Iterable[Answer], rounding: Rounding, as_json: bool) -> None:
    if as_json:
        rows = []
        for results, hints in answers:
            rows += [found.to_dict() for result in results for found in result]
            for hint in hints:
                if hint.doubtful:
                    _warn(f"{hint.text} {hint.command}")
        print_json(rows)
        return
    from rich.text import Text

    from fpconv.report.columns import Page, folded
    from fpconv.scalar.view import draw_result, value_table

    page = Page()
    for count, (results, hints) in enumerate(answers):
        if len(results) == 1:
            lines = draw_result(results[0], rounding, page.width)
        else:
            lines = value_table(results, page.width)
        for hint in hints:
            words = (Text(line, "yellow") for line in folded(printable(hint.text), page.width))
            lines += [Text(), *words, Text(f"  {printable(hint.command)}", "bold")]
        page.show([Text()] * bool(count) + lines)
