"""Convert checkpoints, arrays and ONNX models between float formats, and see what it cost.

The names in `__all__`, and `fpconv.onnx.cast_model`, are the public interface. Each is imported
on first use, so that `import fpconv` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fpconv.core.errors import (
    Error,
    GateError,
    InputError,
    MissingExtraError,
    OutputError,
    UsageError,
)

if TYPE_CHECKING:
    from ml_dtypes import bfloat16

    from fpconv.arrays.bridge import numpy_support, to_numpy, to_torch
    from fpconv.casting.api import cast_file, save
    from fpconv.casting.arrays import cast, cast_with_stats
    from fpconv.casting.report import Report
    from fpconv.checking.api import check
    from fpconv.checking.report import CheckReport
    from fpconv.compare.api import diff
    from fpconv.compare.report import DiffReport
    from fpconv.core.formats import Format, get_format
    from fpconv.core.stats import Stats
    from fpconv.rescaling.api import rescale
    from fpconv.rescaling.report import RescaleReport
    from fpconv.scalar.describe import Inspection, inspect
    from fpconv.source.load import load
    from fpconv.source.memory import ScaledArray
    from fpconv.stream.report import TensorReport
    from fpconv.survey.api import stats
    from fpconv.survey.report import StatsReport

__version__ = "0.2.0"

__all__ = [
    "CheckReport",
    "DiffReport",
    "Error",
    "Format",
    "GateError",
    "InputError",
    "Inspection",
    "MissingExtraError",
    "OutputError",
    "Report",
    "RescaleReport",
    "ScaledArray",
    "Stats",
    "StatsReport",
    "TensorReport",
    "UsageError",
    "bfloat16",
    "cast",
    "cast_file",
    "cast_with_stats",
    "check",
    "diff",
    "get_format",
    "inspect",
    "load",
    "numpy_support",
    "rescale",
    "save",
    "stats",
    "to_numpy",
    "to_torch",
]

_HOMES = {
    "bfloat16": "ml_dtypes",
    "Format": "fpconv.core.formats",
    "get_format": "fpconv.core.formats",
    "Inspection": "fpconv.scalar.describe",
    "inspect": "fpconv.scalar.describe",
    "Stats": "fpconv.core.stats",
    "cast": "fpconv.casting.arrays",
    "cast_with_stats": "fpconv.casting.arrays",
    "numpy_support": "fpconv.arrays.bridge",
    "to_numpy": "fpconv.arrays.bridge",
    "to_torch": "fpconv.arrays.bridge",
    "Report": "fpconv.casting.report",
    "TensorReport": "fpconv.stream.report",
    "StatsReport": "fpconv.survey.report",
    "DiffReport": "fpconv.compare.report",
    "check": "fpconv.checking.api",
    "rescale": "fpconv.rescaling.api",
    "CheckReport": "fpconv.checking.report",
    "RescaleReport": "fpconv.rescaling.report",
    "cast_file": "fpconv.casting.api",
    "save": "fpconv.casting.api",
    "diff": "fpconv.compare.api",
    "load": "fpconv.source.load",
    "ScaledArray": "fpconv.source.memory",
    "stats": "fpconv.survey.api",
}


def __getattr__(name: str) -> Any:
    if name == "onnx":
        return import_module("fpconv.onnx")
    if name not in _HOMES:
        raise AttributeError(f"module 'fpconv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "onnx", "__version__"]
