"""`fpconv diff`"""

from functools import partial
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.options import Use


@click.command("diff", short_help="Compare the values of two models.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@options.flags_of(Use.DIFF)
@options.report_options
def command(as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Compare the values of A and B, whatever their containers and formats.

    Each is anything that `fpconv cast` reads. Errors are relative to A.

    \b
    Examples:
      fpconv diff model.safetensors model.bf16.safetensors
      fpconv diff last.ckpt my-model-bf16/ --tolerance 0.005
    """
    from fpconv.compare.api import diff

    run_and_report(
        "Comparing", partial(diff, **flags), as_json=as_json, quiet=quiet, verbose=verbose
    )
