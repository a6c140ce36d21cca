"""`fpconv stats`"""

from functools import partial
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.options import Use
from fpconv.survey.columns import SORT_COLUMNS


@click.command("stats", short_help="Show what a model holds, and what a cast would cost.")
@click.argument("src", type=options.PATH, nargs=-1, required=True)
@options.target_option(
    multiple=True,
    default=("fp16", "bf16"),
    help="A format to try; repeat it. Default: fp16 and bf16.",
)
@click.option(
    "--top", type=click.IntRange(0), default=5, metavar="N", help="List N tensors (default 5)."
)
@options.flags_of(Use.STATS, sort=SORT_COLUMNS)
@options.report_options
def command(
    to: tuple[str, ...], top: int, as_json: bool, quiet: bool, verbose: bool, **flags: Any
) -> None:
    """Read each SRC once: what it holds, what each format would cost, and which to choose.

    SRC is anything that `fpconv cast` reads.

    \b
    Examples:
      fpconv stats model.safetensors
      fpconv stats my-model/ --to bf16 --to e4m3 --html report.html
      fpconv stats last.ckpt --fail-on nan,inf --quiet
      fpconv stats model.onnx --select '*attention*' --sort max_abs
    """
    from fpconv.survey.api import stats

    job = partial(stats, to=",".join(to), **flags)
    run_and_report("Reading", job, as_json=as_json, quiet=quiet, verbose=verbose, top=top)
