"""`fpconv inspect`"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import click

from fpconv.cli.options import format_option, json_option, rounding_options
from fpconv.errors import Error, UsageError
from fpconv.formats import Format, get_format
from fpconv.render.json import print_json
from fpconv.render.text import printable
from fpconv.rounding import Rounding
from fpconv.scalar.describe import MODES, Inspection, deterministic_rounding, inspect_text
from fpconv.scalar.parse import MAX_LENGTH, USUAL_FORMATS, ambiguity, formats_for

Results = dict[Format, Inspection]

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
    "format_names",
    multiple=True,
    help="Repeat it to compare formats. Default: fp64, fp32, tf32, fp16 and bf16. "
    "eXmY is a custom shape, but e4m3 means e4m3fn.",
)
@rounding_options(*MODES)
@json_option
@click.option("--interactive", "-i", is_flag=True, help="Open the interactive converter.")
def command(
    values: tuple[str, ...],
    format_names: tuple[str, ...],
    rounding: str,
    saturate: bool | None,
    flush_subnormals: bool,
    as_json: bool,
    interactive: bool,
) -> None:
    """Show what a number becomes: its bits, the value stored, and the error.

    A VALUE is read exactly. It is a number (-1.5e-7, 1/3, 2^-24, 0x1.8p3, pi, inf, nan), a limit
    of the format (max, min, eps) or a bit pattern (0x4049, 0b0_10000000_1001001).

    With no VALUE, a terminal gets the interactive converter, and a pipe is read one value a line.
    Given a file or a folder, this is `fpconv stats`.

    \b
    Examples:
      fpconv inspect 3.14 --format bfloat16
      fpconv inspect 0.1
      fpconv inspect 0x7e -f e4m3 -f e5m2
      fpconv inspect 70000 -f fp16 --saturate --json
    """
    names = [name for listed in format_names for name in listed.split(",")]
    formats = list(dict.fromkeys(map(get_format, names)))
    rules = deterministic_rounding(rounding, saturate, flush_subnormals)
    values = tuple(value.strip() for value in values)
    if len(values) == 1 and not interactive and _names_a_model(values[0]):
        if rules != Rounding():
            raise UsageError(
                f"{values[0]}: to try a rounding on a file, use `fpconv cast --dry-run`"
            )
        from fpconv.cli import stats

        targets = {"to": tuple(names)} if names else {}
        click.get_current_context().invoke(stats.command, src=values[0], as_json=as_json, **targets)
        return
    if interactive or (not values and not as_json and _on_terminal()):
        _converter(values, formats, rules, as_json)
        return
    if not values and sys.stdin and sys.stdin.isatty():
        raise UsageError(_NO_VALUE)
    results = _inspect_all(values or ("-",), formats, rules)
    if as_json:
        print_json([found.to_dict() for result in results for found in result.values()])
    else:
        _show(results, rules)


def _names_a_model(value: str) -> bool:
    """A number wins over a file of the same name, which `./` in front reaches."""
    if value == "-":
        return False
    try:
        inspect_text(value, formats_for(value)[0], Rounding())
    except Error:
        looks_like_one = re.search(r"^hf://|\.(safetensors|pth?|bin|ckpt|np[yz]|onnx)$", value)
        return bool(looks_like_one) or os.path.lexists(value)
    return False


def _on_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _converter(
    values: Sequence[str], formats: Sequence[Format], rounding: Rounding, as_json: bool
) -> None:
    if as_json:
        raise UsageError("--interactive prints no JSON; leave out one of the two")
    if len(values) > 1:
        raise UsageError("--interactive starts from one value; leave out the others")
    if not _on_terminal():
        raise UsageError("--interactive needs a terminal; leave it out in a pipe or script")
    from fpconv.tui.app import ConverterApp
    from fpconv.tui.state import Converter

    app = ConverterApp(Converter(formats or USUAL_FORMATS, rounding, *map(printable, values)))
    app.run()
    sys.exit(app.return_code)


def _inspect_all(
    values: Iterable[str], formats: Sequence[Format], rounding: Rounding
) -> Iterator[Results]:
    for value in values:
        for place, text in _standard_input() if value == "-" else [("", value)]:
            try:
                chosen = formats or formats_for(text)
                results = {fmt: inspect_text(text, fmt, rounding) for fmt in chosen}
            except Error as error:
                raise type(error)(f"{place}{error}") from None
            if warning := ambiguity(text):
                print(f"fpconv: warning: {place}{printable(warning)}", file=sys.stderr)
            yield results


def _standard_input() -> Iterator[tuple[str, str]]:
    """Each value and where it stood, as it arrives."""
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


def _show(results: Iterable[Results], rounding: Rounding) -> None:
    from fpconv.render.columns import Page
    from fpconv.render.inspection import report

    page = Page()
    for count, result in enumerate(results):
        if count:
            print()
        page.show(report(result, rounding, page.width))
