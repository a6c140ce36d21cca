"""`fpconv.check`"""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from fpconv.checking.advice import advise
from fpconv.checking.findings import Tolerance
from fpconv.checking.report import CheckReport
from fpconv.checking.sources import RUNNABLE, check_sources
from fpconv.core.errors import UsageError, check_choice
from fpconv.core.formats import FLOAT16, Format, get_format
from fpconv.inference.text import read_text
from fpconv.options import Options, Use, takes
from fpconv.quant import RUNTIME_NAMES
from fpconv.report.progress import Progress
from fpconv.source.page import with_page
from fpconv.source.source import is_path, open_source


@takes(Use.CHECK)
def check(
    module: Any, inputs: Any = None, to: object = None, *, other: Any = None, **flags: Any
) -> CheckReport:
    """Run a model on the CPU in float32 and in 16 bits. The report's `ok` is the verdict.

    Args:
        module: Any `torch.nn.Module`, which is left as it was; or what `fpconv check` takes.
        inputs: What `forward` takes: a tensor, a tuple or a dict; or the paths of files that hold
            it. A saved model needs none, as it has built-in samples.
        to: "fp16", "bf16" or "fp32". Without `other`, the default is "fp16".
        other: A second module, or saved model, to compare with the first; or a list of saved
            models, which the report's `ranking` orders by size.
        text: The path of a text, on which a language model is judged in place of the built-in one.
        max_kl: The mean KL divergence that predictions may have. The default goes by their bits.
        for_: The runtime that a scaled model is for, if transformers need not load it.
        generate: Also let each language model continue a prompt. `html` implies it.
        prompt: Text for a saved model, in place of the built-in sample.
        tolerance: The relative error that an output may have. By default that is 0.01, or the
            error in bfloat16 if that is more.
        html: Where to write the report as a page. `force` replaces one that exists.
        progress: Called with a few words on each stage as it starts.

    Raises:
        UsageError: The arguments make no sense.
        InputError: The model does not load, needs its own code, or does not take the inputs.
        MissingExtraError: The `check` extra is not installed.
        OutputError: The page cannot be written.
    """
    others = list(other) if isinstance(other, list | tuple) else [] if other is None else [other]
    target = get_format(to) if to is not None else None if others else FLOAT16
    if target and target not in RUNNABLE:
        raise UsageError(
            f"models do not compute in {target}; give --to fp16 or bf16, or cast the weights "
            "first and compare the two with `fpconv check SRC OTHER`"
        )
    are_files = isinstance(inputs, list | tuple) and all(map(is_path, inputs))
    samples = tuple(inputs) if are_files else () if inputs is None else (inputs,)
    progress = Progress.of_stages(flags.get("progress"))
    options = Options.parse(Use.CHECK, flags, inputs=samples, progress=progress)
    models = [module, *others]
    files = filter(is_path, (*options.inputs, options.text))
    if options.runtime:
        check_choice("runtime", options.runtime, RUNTIME_NAMES)
    if options.text:
        read_text(options.text)  # so that a bad file is refused before a model is fetched
    with ExitStack() as stack:
        opened = []
        if all(map(is_path, models)):
            opened = [stack.enter_context(open_source(path, side_files=True)) for path in models]
            job = partial(check_sources, opened[0], opened[1:], target, options)
        elif not all(map(_is_module, models)):
            kinds = " and ".join(type(model).__name__ for model in models)
            raise UsageError(f"cannot check {kinds}; give torch modules, or paths of saved models")
        elif others[1:] or options.text:
            raise UsageError("several candidates and text= are for saved models; give their paths")
        elif not options.inputs:
            raise UsageError("a module has no built-in sample; give the inputs that it takes")
        else:
            job = partial(_check_modules, module, others[0] if others else None, target, options)
        return with_page(options.html, options.force, job, opened, *files)


def _check_modules(module: Any, other: Any, target: Format | None, options: Options) -> CheckReport:
    from fpconv.checking.torch_models import check_modules

    checks = check_modules(module, other, target, options)
    names = type(module).__name__, None if other is None else type(other).__name__
    report = CheckReport(*names, target.name if target else None, Tolerance.of(options), checks)
    advise(report, options, is_saved=False)
    return report


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # without it, nothing is a module
    return torch is not None and isinstance(value, torch.nn.Module)
