"""`fpconv cast`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report, warn
from fpconv.containers.registry import GGUF, WRITABLE
from fpconv.core.errors import some_of
from fpconv.options import Use
from fpconv.quant import RUNTIME_NAMES, WRITTEN_LAYOUTS


class _Cast(options.GroupedCommand):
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
@options.target_option(
    required=True,
    help="bf16, fp16, fp32, a scaled scheme such as nvfp4, or any other of `fpconv formats`.",
)
@click.option(
    "--output",
    "-o",
    "dst",
    cls=options.Flag,
    type=options.PATH,
    metavar="DST",
    help="A file, whose extension picks its container; FOLDER/; or - for standard output.",
)
@options.report_options
@options.flags_of(
    Use.CAST, container=WRITABLE, layout=WRITTEN_LAYOUTS, for_=(*RUNTIME_NAMES, str(GGUF.runtime))
)
@click.option("--convert-io-names", multiple=True, hidden=True)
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

    flags["generate"] |= verbose and flags["check"]
    flags["convert_io"] = flags["convert_io"] or convert_io_names or False
    piped = flags["dst"] == "-" or (
        flags["dst"] is None and (src[0] == "-" or Path(src[0]).is_fifo())
    )
    job = partial(cast_file, src, **flags)
    on_stdout = piped and not flags["dry_run"]
    report = run_and_report(
        "Casting", job, as_json=as_json, quiet=quiet, verbose=verbose, data_on_stdout=on_stdout
    )
    if quiet:
        if names := some_of(t.name for t in report.tensors if t.stats.overflow and not t.kept):
            warn(f"values overflowed in {names}")
        if names := some_of(t.name for t in report.tensors if t.kept and t.stats.inexact):
            warn(f"values would have overflowed or vanished in {names}, which kept their types")
