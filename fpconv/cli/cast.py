"""`fpconv cast`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.help import GroupedCommand, group
from fpconv.cli.reporting import run_and_report
from fpconv.containers.registry import WRITABLE
from fpconv.core.rounding import Mode
from fpconv.quant.layouts import WRITTEN_PRODUCERS


class _Cast(GroupedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """--convert-io is a bare flag too, so what follows it is names only if it is no source."""
        words = list(args)
        for at, word in enumerate(words[: words.index("--") if "--" in words else None]):
            if word.startswith("--convert-io="):
                words[at] = word.replace("=", "-names=", 1)
            elif word == "--convert-io" and words[at + 1 :]:
                after = words[at + 1]
                if not (
                    after.startswith(("-", "hf://"))
                    or after.endswith(".onnx")
                    or Path(after[:255]).exists()
                ):
                    words[at] = "--convert-io-names"
        return super().parse_args(ctx, words)


@click.command("cast", cls=_Cast, short_help="Convert a checkpoint, folder, array or ONNX model.")
@click.argument("src", type=options.PATH, nargs=-1, required=True)
@group(
    "Common",
    options.target_option(
        required=True,
        help="bf16, fp16, fp32, a scaled scheme such as nvfp4, or any other of `fpconv formats`.",
    ),
    click.option(
        "--output",
        "-o",
        "dst",
        type=options.PATH,
        metavar="DST",
        help="A file, whose extension picks its container; FOLDER/; or - for standard output.",
    ),
    click.option("--force", is_flag=True, help="Replace an existing output."),
    click.option("--dry-run", is_flag=True, help="Measure and report, but write nothing."),
    click.option("--check", is_flag=True, help="Run the result, and write it only if it works."),
    click.option(
        "--rescale",
        is_flag=True,
        help="Repair a model whose activations overflow fp16, then check it.",
    ),
)
@group(
    "Which tensors are cast",
    click.option(
        "--keep", metavar="GLOB", multiple=True, help="Leave the tensors that match as they are."
    ),
    click.option(
        "--rule",
        metavar="GLOB=FMT",
        multiple=True,
        help="Another format for the tensors that match.",
    ),
    options.drop_option,
    options.gates_option("--keep-on", "Leave a tensor as it is if this would happen in it."),
    click.option(
        "--all",
        is_flag=True,
        help="Also narrow the fragile tensors that are kept by default, such as RoPE's.",
    ),
)
@group(
    "Gates, which exit 3 and write nothing",
    options.gates_option("--fail-on", "Fail if this happens."),
    click.option(
        "--tolerance",
        type=float,
        metavar="X",
        help="The relative error allowed in each tensor or, where a model is run, "
        "in its outputs (there 0.01 by default).",
    ),
)
@group(
    "Files",
    click.option(
        "--container",
        metavar="NAME",
        shell_complete=options.completing(*WRITABLE),
        help="Write safetensors, torch, npz, npy or raw files.",
    ),
    click.option(
        "--max-shard-size", metavar="SIZE", help="Split into shards of up to SIZE, such as 5GB."
    ),
    click.option(
        "--variant",
        metavar="NAME",
        help="Name the weights as from_pretrained(variant=NAME) expects.",
    ),
    options.source_options,
)
@group(
    "Scaled schemes",
    click.option(
        "--layout",
        metavar="NAME",
        default=WRITTEN_PRODUCERS[0],
        shell_complete=options.completing(*WRITTEN_PRODUCERS),
        help="compressed-tensors (the default), deepseek or comfyui.",
    ),
    click.option(
        "--no-scale-search",
        "scale_search",
        flag_value=False,
        default=True,
        help="Take each scale from its block's largest value.",
    ),
)
@group(
    "Running a model (--check, --rescale, ONNX)",
    click.option(
        "--prompt", metavar="TEXT", multiple=True, help="Text in place of the built-in sample."
    ),
    click.option(
        "--inputs",
        type=options.PATH,
        metavar="FILE.npz",
        multiple=True,
        help="Sample inputs, an array for each argument.",
    ),
)
@group(
    "ONNX",
    click.option(
        "--verify/--no-verify", default=True, help="Run the model to check it (the default)."
    ),
    click.option(
        "--convert-io",
        is_flag=True,
        help="Convert its inputs and outputs too; with names, "
        "as in --convert-io 'past*,present*', only those.",
    ),
    click.option("--convert-io-names", multiple=True, hidden=True),
    click.option(
        "--keep-op", metavar="OP", multiple=True, help="Keep nodes of this operator type."
    ),
    click.option("--weights-only", is_flag=True, help="Store 16 bits, but compute in float32."),
    click.option(
        "--engine",
        metavar="NAME",
        default="fpconv",
        shell_complete=options.completing("fpconv", "onnxconverter-common"),
        help="fpconv or onnxconverter-common.",
    ),
)
@group(
    "Rounding",
    options.rounding_options(*Mode),
    click.option("--seed", type=int, default=0, metavar="N", help="For stochastic rounding."),
)
@group("The report", options.report_options, options.html_option)
@group(
    "Large jobs",
    click.option("--resume", is_flag=True, help="Go on with a folder's interrupted cast."),
    click.option("--scheduler", metavar="ADDRESS", help="Cast a folder's files on a Dask cluster."),
    options.speed_options,
)
def command(
    src: tuple[str, ...],
    convert_io_names: tuple[str, ...],
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **flags: Any,
) -> None:
    """Convert each SRC to another float format, and say what it cost.

    SRC is a safetensors, PyTorch, NumPy, ONNX or raw file, a folder, hf://org/model, or - for
    standard input. Without -o, model.safetensors gives model.bf16.safetensors, and the folder m
    gives m-bf16.

    An EVENT is nan or inf, in the source; or overflow, underflow, subnormal or inexact, in the
    cast. It may have a count or a share of a tensor's values, as in 'underflow>0.1%'. Join several
    with commas.

    \b
    Examples:
      fpconv cast model.safetensors --to bf16
      fpconv cast my-model/ --to fp16 --check
      fpconv cast my-model/ --to nvfp4
      fpconv cast last.ckpt --to bf16 -o weights.safetensors --fail-on nan
      fpconv cast *.npy --to fp16 -o small/
    """
    from fpconv.casting.api import cast_file

    def lines(report: Any, width: int) -> Any:
        from fpconv.render.cast import cast_lines

        return cast_lines(report, width, verbose=verbose)

    flags["convert_io"] = flags["convert_io"] or convert_io_names or False
    piped = flags["dst"] == "-" or (
        flags["dst"] is None and (src[0] == "-" or Path(src[0]).is_fifo())
    )
    job = partial(cast_file, src, **flags)
    on_stdout = piped and not flags["dry_run"]
    report = run_and_report(
        "Casting", job, lines, as_json=as_json, quiet=quiet, data_on_stdout=on_stdout
    )
    if quiet and (names := [tensor.name for tensor in report.tensors if tensor.stats.overflow]):
        from fpconv.cli.reporting import warn
        from fpconv.core.errors import counted, some_of

        count = counted(report.totals.overflow, "value")
        warn(f"{count} overflowed in {some_of(names)}; --keep-on overflow spares such tensors")
