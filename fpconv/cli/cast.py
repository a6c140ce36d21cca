"""`fpconv cast`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.rounding import Mode


@click.command("cast", short_help="Convert a checkpoint, folder, array or ONNX model.")
@click.argument("src", type=options.PATH)
@options.format_option(
    "--to", required=True, help="bf16, fp16, fp32, or any of `fpconv formats`. e4m3 means e4m3fn."
)
@click.option(
    "--output",
    "-o",
    "dst",
    type=options.PATH,
    metavar="DST",
    help="Its extension picks the container; - is standard output.",
)
@click.option("--force", is_flag=True, help="Replace an existing output.")
@click.option("--dry-run", is_flag=True, help="Measure and report, but write nothing.")
@click.option(
    "--rule", metavar="GLOB=FMT", multiple=True, help="Another format for the tensors that match."
)
@click.option(
    "--keep", metavar="GLOB", multiple=True, help="Leave the tensors that match as they are."
)
@click.option("--all", is_flag=True, help="Narrow fragile tensors too, such as RoPE's.")
@options.events_option("--keep-on", "Leave a tensor as it is if one of these occurs.")
@options.events_option("--fail-on", "Write nothing and exit 3 if one of these occurs.")
@options.source_options
@options.rounding_options(*Mode)
@click.option("--seed", type=int, default=0, metavar="N", help="For stochastic rounding.")
@options.report_options
@options.html_option
@options.speed_options
@click.option("--resume", is_flag=True, help="Folders: go on with an interrupted cast.")
@click.option("--scheduler", metavar="ADDRESS", help="Folders: cast the shards on a Dask cluster.")
@click.option(
    "--inputs",
    type=options.PATH,
    metavar="FILE.npz",
    multiple=True,
    help="ONNX: sample inputs to calibrate and verify on.",
)
@click.option(
    "--tolerance",
    type=float,
    default=0.01,
    metavar="X",
    help="ONNX: the outputs' relative error (default 0.01).",
)
@click.option(
    "--verify/--no-verify", default=True, help="ONNX: run the model to check it (the default)."
)
@click.option(
    "--keep-op", metavar="OP", multiple=True, help="ONNX: keep nodes of this operator type."
)
@click.option("--convert-io", is_flag=True, help="ONNX: convert inputs and outputs too.")
@click.option("--weights-only", is_flag=True, help="ONNX: store 16 bits, but compute in float32.")
@click.option(
    "--engine",
    metavar="NAME",
    default="fpconv",
    shell_complete=options.completing("fpconv", "onnxconverter-common"),
    help="ONNX: fpconv or onnxconverter-common.",
)
def command(as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Convert SRC to another float format, and say what it cost.

    SRC is a safetensors, PyTorch, NumPy, ONNX or raw file, a model's folder, hf://org/model, or -
    for standard input. Without -o, model.safetensors gives model.bf16.safetensors, and the folder
    m gives m-bf16.

    EVENTS are any of nan, inf, overflow, underflow, subnormal and inexact, joined by commas.

    \b
    Examples:
      fpconv cast model.safetensors --to bf16
      fpconv cast my-model/ --to fp16 --rule '*.bias=fp32' --fail-on overflow
      fpconv cast last.ckpt --to bf16 -o weights.safetensors
      fpconv cast model.onnx --to fp16 --inputs sample.npz
    """
    from fpconv.api.files import cast_file

    def lines(report: Any, width: int) -> Any:
        from fpconv.render.cast import cast_lines

        return cast_lines(report, width, verbose=verbose, dry_run=flags["dry_run"])

    piped = flags["dst"] == "-" or (
        flags["dst"] is None and (flags["src"] == "-" or Path(flags["src"]).is_fifo())
    )
    job = partial(cast_file, **flags)
    run_and_report(
        "Casting",
        job,
        lines,
        as_json=as_json,
        quiet=quiet,
        data_on_stdout=piped and not flags["dry_run"],
    )
