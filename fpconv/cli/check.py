"""`fpconv check`"""

from typing import Any

import click

from fpconv.cli import options
from fpconv.cli.reporting import run_and_report
from fpconv.options import Use


@click.command("check", short_help="Run a model in fp16 or bf16, and see if it still works.")
@click.argument("src", type=options.PATH)
@click.argument("other", type=options.PATH, required=False)
@options.format_option("--to", help="fp16, bf16 or fp32. Without OTHER, fp16 is the default.")
@options.flags_of(Use.CHECK)
@options.report_options
def command(src: str, as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Run SRC on the CPU in float32 and in 16 bits, and exit 3 if its outputs break.

    SRC is a transformers or diffusers folder, a pipeline, hf://org/model, or an ONNX model. With
    --to, every tensor is in that format, as after .half(). With OTHER, two saved models are
    compared, each as its loader loads it. A model's own code is never run.

    \b
    Examples:
      fpconv check hf://google/flan-t5-small --to fp16
      fpconv check my-model/ --to fp16 --prompt 'Dear Sir,' --html check.html
      fpconv check my-model/ my-model-fp16/ --tolerance 0.005
    """
    from fpconv.checking.api import check

    def job(progress: object) -> Any:
        report = check(src, **flags, progress=progress)
        report.enforce()
        return report

    run_and_report("Checking", job, as_json=as_json, quiet=quiet, verbose=verbose)
