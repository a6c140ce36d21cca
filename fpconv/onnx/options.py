"""What is asked of an ONNX conversion, beyond the options of every cast."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

from fpconv.errors import UsageError, did_you_mean

ENGINES = ("fpconv", "onnxconverter-common")

Sample = str | PathLike[str] | Mapping[str, Any]  # a .npz file, or arrays by input name


@dataclass(frozen=True)
class OnnxOptions:
    """`keep_op` and `inputs` also take a single item, and `keep_op` names joined by commas."""

    convert_io: bool = False
    keep_op: tuple[str, ...] = ()
    weights_only: bool = False
    engine: str = "fpconv"
    inputs: tuple[Sample, ...] = ()
    tolerance: float = 0.01
    verify: bool = True

    def __post_init__(self) -> None:
        listed = self.keep_op if isinstance(self.keep_op, str) else ",".join(self.keep_op or ())
        operators = map(str.strip, listed.split(","))
        object.__setattr__(self, "keep_op", tuple(filter(None, operators)))
        object.__setattr__(self, "inputs", as_samples(self.inputs))
        if self.engine not in ENGINES:
            raise UsageError(
                f"unknown engine {self.engine!r}{did_you_mean(str(self.engine), ENGINES)}; "
                f"choose from {', '.join(ENGINES)}"
            )
        tolerance: object = self.tolerance
        if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < float("inf")):
            raise UsageError(
                f"the tolerance {tolerance!r} is not a relative error; give a number such as 0.01"
            )
        object.__setattr__(self, "tolerance", float(tolerance))
        if self.inputs and not self.verify:
            raise UsageError("--no-verify runs nothing, so --inputs has no use; leave one out")
        if self.weights_only and self.convert_io:
            raise UsageError(
                "--weights-only computes in float32, so --convert-io has no use; leave one out"
            )
        if self.weights_only and self.engine != "fpconv":
            raise UsageError(f"{self.engine} has no --weights-only; leave out --engine")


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
