"""Convert checkpoints, arrays and ONNX models between float formats, and see what it cost.

The names in `__all__`, and `fpconv.onnx.cast_model`, are the public interface. Each is imported
on first use, so that `import fpconv` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fpconv.errors import Error, GateError, InputError, MissingExtraError, OutputError, UsageError

if TYPE_CHECKING:
    from ml_dtypes import bfloat16

    from fpconv.api.arrays import cast, cast_with_stats
    from fpconv.api.cast_file import cast_file, save
    from fpconv.api.check import check
    from fpconv.api.reading import diff, load, stats
    from fpconv.api.rescale import rescale
    from fpconv.arrays.bridge import numpy_support, to_numpy, to_torch
    from fpconv.formats import Format, get_format
    from fpconv.jobs.check.report import CheckReport
    from fpconv.jobs.diff.report import DiffReport
    from fpconv.jobs.stats.report import StatsReport
    from fpconv.kernels.stats import Stats
    from fpconv.pipeline.report import Report, TensorReport
    from fpconv.scalar.describe import Inspection, inspect
    from fpconv.shifts.report import RescaleReport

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
    "Format": "fpconv.formats",
    "get_format": "fpconv.formats",
    "Inspection": "fpconv.scalar.describe",
    "inspect": "fpconv.scalar.describe",
    "Stats": "fpconv.kernels.stats",
    "cast": "fpconv.api.arrays",
    "cast_with_stats": "fpconv.api.arrays",
    "numpy_support": "fpconv.arrays.bridge",
    "to_numpy": "fpconv.arrays.bridge",
    "to_torch": "fpconv.arrays.bridge",
    "Report": "fpconv.pipeline.report",
    "TensorReport": "fpconv.pipeline.report",
    "StatsReport": "fpconv.jobs.stats.report",
    "DiffReport": "fpconv.jobs.diff.report",
    "check": "fpconv.api.check",
    "rescale": "fpconv.api.rescale",
    "CheckReport": "fpconv.jobs.check.report",
    "RescaleReport": "fpconv.shifts.report",
    "cast_file": "fpconv.api.cast_file",
    "save": "fpconv.api.cast_file",
    "diff": "fpconv.api.reading",
    "load": "fpconv.api.reading",
    "stats": "fpconv.api.reading",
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
