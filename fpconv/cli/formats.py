"""`fpconv formats`"""

import click

from fpconv.cli.options import completing, json_option
from fpconv.formats import BY_NAME, CATALOGUE, get_format


@click.command("formats", short_help="List the float formats and their limits.")
@click.argument("names", metavar="[FMT]...", nargs=-1, shell_complete=completing(*BY_NAME))
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the float formats and their limits, or just those named.

    \b
    s/e/m        sign, exponent and mantissa bits
    eps          the gap between 1 and the next value
    digits       significant decimal digits that always survive
    integers to  every integer up to this one is exact

    e4m3 means float8_e4m3fn. Any other eXmY is an IEEE-style format with X exponent bits and Y
    mantissa bits.

    \b
    Examples:
      fpconv formats
      fpconv formats fp16 bf16 e6m9
    """
    formats = [get_format(name) for name in names] or list(CATALOGUE)
    if as_json:
        from fpconv.render.json import print_json
        from fpconv.scalar import limits

        print_json([limits.as_json(fmt) for fmt in formats])
    else:
        from fpconv.render.columns import Page
        from fpconv.render.formats import report

        page = Page()
        page.show(report(formats, page.width))
