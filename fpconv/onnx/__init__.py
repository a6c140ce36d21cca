"""ONNX models: analysis, rewriting and verification. `cast_model` is the public part."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import ModelProto

    from fpconv.casting.options import Rules, Strings
    from fpconv.casting.report import Report
    from fpconv.onnx.options import Sample

__all__ = ["cast_model"]


def cast_model(
    model: "ModelProto | str | os.PathLike[str]",
    to: object,
    *,
    inputs: "Sample | Sequence[Sample]" = (),
    tolerance: float | None = 0.01,
    verify: bool = True,
    convert_io: "bool | Strings" = False,
    rescale: bool = False,
    weights_only: bool = False,
    engine: str = "fpconv",
    keep: "Strings" = (),
    keep_op: "Strings" = (),
    rule: "Rules" = (),
    all: bool = False,
    keep_on: "Strings" = (),
    fail_on: "Strings" = (),
    rounding: str = "nearest-even",
    seed: int = 0,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> "tuple[ModelProto, Report]":
    """Convert a model, or the model at a path, to "fp16", "bf16" or "fp32".

    The result is a new model, with all its weights in memory. Unless `verify` is false, it is
    calibrated and compared with the source on `inputs`: dicts of arrays or paths of .npz files.
    `convert_io` is true for all inputs and outputs, or patterns for some. The other keywords are
    those of `fpconv cast`, too.

    Raises GateError, which holds the report, if `tolerance` or a gate cannot be met; InputError
    if the model or a sample is unsound; and UsageError if the options make no sense.
    """
    from pathlib import Path

    from fpconv.casting.options import CastOptions, as_tuple
    from fpconv.onnx.files import cast_in_memory
    from fpconv.onnx.options import OnnxOptions, as_samples

    options = CastOptions.parse(locals())
    onnx_options = OnnxOptions(
        convert_io=convert_io if isinstance(convert_io, bool) else as_tuple(convert_io),
        rescale=rescale,
        keep_op=as_tuple(keep_op),
        weights_only=weights_only,
        engine=engine,
        inputs=as_samples(inputs),
        tolerance=tolerance,
        verify=verify,
    )
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    return cast_in_memory(source, options, onnx_options)
