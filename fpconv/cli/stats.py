"""`fpconv stats`"""

from functools import partial
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.survey.columns import SORT_COLUMNS


@click.command("stats", short_help="Show what a model holds, and what a cast would cost.")
@click.argument("src", type=options.PATH, nargs=-1, required=True)
@options.target_option(
    multiple=True,
    default=("fp16", "bf16"),
    help="A format to try; repeat it. Default: fp16 and bf16.",
)
@click.option("--select", metavar="GLOB", multiple=True, help="Read only the tensors that match.")
@click.option(
    "--sort",
    metavar="COLUMN",
    shell_complete=options.completing(*SORT_COLUMNS),
    help=f"One of {', '.join(SORT_COLUMNS)}. fp16:overflow sorts by one format's.",
)
@click.option(
    "--top", type=click.IntRange(0), default=5, metavar="N", help="List N tensors (default 5)."
)
@options.drop_option
@options.gates_option("--fail-on", "Exit 3 if this happens: nan,inf or 'underflow>0.1%', say.")
@options.source_options
@options.report_options
@options.html_option
@click.option("--force", is_flag=True, help="Replace an existing page.")
@options.speed_options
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
    from fpconv.render.stats import stats_lines
    from fpconv.survey.api import stats

    lines = partial(stats_lines, top=None if verbose else top, sort=flags["sort"])
    job = partial(stats, to=",".join(to), **flags)
    run_and_report("Reading", job, lines, as_json=as_json, quiet=quiet)
