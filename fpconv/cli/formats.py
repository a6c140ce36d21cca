"""`fpconv formats`"""

import click

from fpconv.cli.options import completing, json_option
from fpconv.core.formats import BY_NAME, CATALOGUE, get_format
from fpconv.core.schemes import SCHEMES


@click.command("formats", short_help="List the float formats and their limits.")
@click.argument(
    "names", metavar="[FMT]...", nargs=-1, shell_complete=completing((*BY_NAME, *SCHEMES))
)
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the float formats with their limits, and the scaled schemes, or just those named.

    e4m3 means float8_e4m3fn. Any other eXmY is an IEEE-style format with X exponent bits and Y
    mantissa bits.

    \b
    Examples:
      fpconv formats
      fpconv formats fp16 bf16 e6m9
      fpconv formats nvfp4 --json
    """
    from fpconv.render.formats import report, scheme_as_json
    from fpconv.report.columns import Page
    from fpconv.report.json import print_json
    from fpconv.scalar import limits

    schemes = [SCHEMES[name.lower()] for name in names if name.lower() in SCHEMES]
    formats = [get_format(name) for name in names if name.lower() not in SCHEMES]
    if not names:
        # Readers of the JSON list expect a format's keys in every object.
        formats, schemes = list(CATALOGUE), [] if as_json else list(SCHEMES.values())
    if as_json:
        print_json([*map(limits.as_json, formats), *map(scheme_as_json, schemes)])
    else:
        page = Page()
        page.show(report(formats, schemes, page.width))
