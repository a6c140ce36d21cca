"""ONNX models: analysis, rewriting and verification. `cast_model` is the public part."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpconv.core.schemes import get_target
from fpconv.options import Options, Use, takes

if TYPE_CHECKING:
    from onnx import ModelProto

    from fpconv.casting.report import Report

__all__ = ["cast_model"]


@takes(Use.CAST_MODEL)
def cast_model(
    model: "ModelProto | str | os.PathLike[str]", to: object, **flags: Any
) -> "tuple[ModelProto, Report]":
    """Convert a model, or the model at a path, to "fp16", "bf16" or "fp32".

    The result is a new model, with all its weights in memory. Unless `verify` is false, it is
    calibrated and compared with the source on `inputs`: dicts of arrays or paths of .npz files.
    `convert_io` is true for all inputs and outputs, or patterns for some. The other keywords are
    those of `fpconv cast`, too.

    Raises GateError, which holds the report, if `tolerance` or a gate cannot be met; InputError
    if the model or a sample is unsound; and UsageError if the options make no sense.
    """
    from fpconv.onnx.files import cast_in_memory

    options = Options.parse(Use.CAST_MODEL, flags, to=get_target(to))
    return cast_in_memory(Path(model) if isinstance(model, str | os.PathLike) else model, options)
