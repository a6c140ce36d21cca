"""What is asked of an ONNX conversion, beyond the options of every cast."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from fpconv.core.errors import UsageError, check_tolerance, did_you_mean

TOLERANCE = 0.01
ENGINES = ("fpconv", "onnxconverter-common")

Sample = str | PathLike[str] | Mapping[str, Any]  # a .npz file, or arrays by input name


@dataclass(frozen=True)
class OnnxOptions:
    """`keep_op` and `convert_io` also take names joined by commas, and `inputs` a single item."""

    convert_io: bool | tuple[str, ...] = False  # all inputs and outputs, or those that match
    keep_op: tuple[str, ...] = ()
    weights_only: bool = False
    engine: str = "fpconv"
    inputs: tuple[Sample, ...] = ()
    tolerance: float | None = None  # None for TOLERANCE
    verify: bool = True
    rescale: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep_op", _names(self.keep_op))
        if not isinstance(self.convert_io, bool):
            given: Any = self.convert_io
            convert_io = (_names(given) or False) if isinstance(given, Iterable) else bool(given)
            object.__setattr__(self, "convert_io", convert_io)
        object.__setattr__(self, "inputs", as_samples(self.inputs))
        if self.engine not in ENGINES:
            raise UsageError(
                f"unknown engine {self.engine!r}{did_you_mean(str(self.engine), ENGINES)}; "
                f"choose from {', '.join(ENGINES)}"
            )
        check_tolerance(self.tolerance)
        if self.inputs and not self.verify:
            raise UsageError("--no-verify runs nothing, so --inputs has no use; leave one out")
        if self.rescale and not self.verify:
            raise UsageError("--rescale runs the model, which --no-verify forbids; leave one out")
        if self.weights_only and self.convert_io:
            raise UsageError(
                "--weights-only computes in float32, so --convert-io has no use; leave one out"
            )
        if self.weights_only and self.engine != "fpconv":
            raise UsageError(f"{self.engine} has no --weights-only; leave out --engine")


def _names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    listed = names if isinstance(names, str) else ",".join(names or ())
    return tuple(filter(None, map(str.strip, listed.split(","))))


def as_samples(inputs: Any) -> tuple[Sample, ...]:
    many = isinstance(inputs, list | tuple)
    samples = tuple(inputs) if many else () if inputs is None else (inputs,)
    for sample in samples:
        if not isinstance(sample, str | PathLike | Mapping):
            raise UsageError(
                f"a sample input cannot be of type {type(sample).__name__}; "
                "give the path of a .npz file, or a dict of arrays by input name"
            )
    return samples
