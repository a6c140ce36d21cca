"""`fpconv diff`"""

from functools import partial
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report


@click.command("diff", short_help="Compare the values of two models.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="Exit 3 on a larger relative error in any tensor, a new NaN or infinity, "
    "or names or shapes that do not match.",
)
@options.drop_option
@options.format_option("--from-a", help="The format of A, if it is raw bytes.")
@options.format_option("--from-b", help="The same for B.")
@click.option("--key-a", metavar="PATH", help="The subtree of A, if it is a nested PyTorch file.")
@click.option("--key-b", metavar="PATH", help="The same for B.")
@options.report_options
@options.speed_options
def command(as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Compare the values of A and B, whatever their containers and formats.

    Each is anything that `fpconv cast` reads. Errors are relative to A.

    \b
    Examples:
      fpconv diff model.safetensors model.bf16.safetensors
      fpconv diff last.ckpt my-model-bf16/ --tolerance 0.005
    """
    from fpconv.render.diff import diff_lines
    from fpconv.survey.api import diff

    lines = partial(diff_lines, verbose=verbose)
    run_and_report("Comparing", partial(diff, **flags), lines, as_json=as_json, quiet=quiet)
