"""`fpconv.rescale`"""

from typing import Any

from fpconv.checking.options import CheckOptions
from fpconv.core.errors import UsageError, needs_extra
from fpconv.core.formats import get_format
from fpconv.rescaling import rescale_module
from fpconv.shifts.report import RescaleReport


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

    if not isinstance(module, nn.Module):
        raise UsageError(
            f"cannot rescale {type(module).__name__} in place; give a torch module, or call "
            'fpconv.cast_file(folder, to="fp16", rescale=True)'
        )
    options = CheckOptions(inputs=(inputs,), tolerance=tolerance)
    return rescale_module(module, get_format(to), options)
