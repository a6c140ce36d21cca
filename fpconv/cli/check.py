"""`fpconv check`"""

from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.options import Use


@click.command("check", short_help="Run a model in another format, and see if it is still good.")
@click.argument("src", type=options.PATH)
@click.argument("other", type=options.PATH, nargs=-1)
@options.format_option("--to", help="fp16, bf16 or fp32. Without OTHER, fp16 is the default.")
@options.flags_of(Use.CHECK)
@options.report_options
def command(src: str, as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Run SRC on the CPU beside another form of it, and exit 3 if that breaks or predicts worse.

    SRC is a transformers, diffusers, sentence-transformers, timm or PEFT folder, hf://org/model,
    or an ONNX model. With --to, every tensor is in that format, as after .half(). Each OTHER runs
    as its loader loads it, and several are ranked. A language model runs a layer at a time, so it
    need not fit in memory. A model's own code is never run.

    \b
    Examples:
      fpconv check hf://google/flan-t5-small --to fp16
      fpconv check my-model/ my-model-nvfp4/ --text notes.txt --max-kl 0.1
      fpconv check my-model/ my-model-fp8/ my-model-nvfp4/ --html check.html
    """
    from fpconv.checking.api import check

    flags["generate"] |= verbose

    def job(progress: object) -> Any:
        report = check(src, **flags, progress=progress)
        report.enforce()
        return report

    run_and_report("Checking", job, as_json=as_json, quiet=quiet, verbose=verbose)
