"""`fpconv.rescale`, and the shifts of `cast --rescale`."""

from typing import Any

from fpconv.core.errors import UsageError, check_tolerance, needs_extra
from fpconv.core.formats import BFLOAT16, FLOAT16, Format, get_format
from fpconv.core.gates import enforce
from fpconv.inference.saved import find_models_of
from fpconv.options import Options
from fpconv.report.progress import Progress
from fpconv.rescaling.report import RescaleReport
from fpconv.source.model import Model


def rescale(
    module: Any, inputs: Any, to: object = "fp16", *, tolerance: float | None = None
) -> RescaleReport:
    """Multiply some of a module's weights by powers of two, so that it can run in float16.

    The module computes the same function with smaller activations. It is changed in place and
    keeps its dtype, so call `.half()` afterwards. One that is in range already is not changed.

    Args:
        module: Any `torch.nn.Module`.
        inputs: What its `forward` takes: a tensor, a tuple or a dict. Use realistic values, as
            the shifts are fitted to the activations that they cause.
        to: The format that it is to run in.
        tolerance: The relative error that an output may then have. By default that is 0.01, or
            the error in bfloat16 if that is more.

    Raises:
        GateError: It would fail in spite of any shift. The module is left as it was, and the
            error's `report` names the operator and the tensors to keep in float32.
        UsageError: The arguments make no sense.
        InputError: The module does not take the inputs.
        MissingExtraError: The `check` extra is not installed.
    """
    with needs_extra("check", "rescaling"):
        from torch import nn

        from fpconv.rescaling.repair import rescale_in_place

    if not isinstance(module, nn.Module):
        raise UsageError(
            f"cannot rescale {type(module).__name__} in place; give a torch module, or call "
            'fpconv.cast_file(folder, to="fp16", rescale=True)'
        )
    options = Options(to=get_format(to), inputs=(inputs,), tolerance=check_tolerance(tolerance))
    _check_target(options.target)
    models = [rescale_in_place(module, options)]
    report = RescaleReport(type(module).__name__, options.target.name, models)
    enforce([report.verdict], report)
    return report


def find_shifts(source: Model, options: Options) -> RescaleReport:
    """Find the shifts of a folder's tensors. The report's verdict fails where none can help."""
    _check_target(options.target)
    saved = find_models_of(source)
    if options.inputs and len(saved) > 1:
        raise UsageError(
            f"{source.label}: each model of a pipeline takes other --inputs; "
            f"rescale them one by one, such as {saved[0].label}"
        )
    Progress.of(options.progress).stage("importing torch")
    with needs_extra("check", f"{source.label}: rescaling it"):
        from fpconv.rescaling.repair import rescale_saved

    models = [rescale_saved(source, model, options) for model in saved]
    return RescaleReport(source.label, options.target.name, models)


def _check_target(target: Format) -> None:
    if target not in (FLOAT16, BFLOAT16):
        raise UsageError(
            f"rescaling brings activations into the range of a 16-bit format, not {target}; "
            "give --to fp16, or leave out --rescale"
        )
