"""Convert checkpoints, arrays and ONNX models between float formats, and see what it cost.

The names in `__all__`, and `fpconv.onnx.cast_model`, are the public interface. Each is imported
on first use, so that `import fpconv` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fpconv.errors import Error, GateError, InputError, MissingExtraError, OutputError, UsageError

if TYPE_CHECKING:
    from fpconv.arrays.casting import cast, cast_with_stats
    from fpconv.formats import Format, get_format
    from fpconv.jobs.cast import cast_file
    from fpconv.kernels.stats import Stats
    from fpconv.pipeline.report import Report, TensorReport
    from fpconv.scalar.describe import Inspection, inspect

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Format",
    "GateError",
    "InputError",
    "Inspection",
    "MissingExtraError",
    "OutputError",
    "Report",
    "Stats",
    "TensorReport",
    "UsageError",
    "cast",
    "cast_file",
    "cast_with_stats",
    "get_format",
    "inspect",
]

_HOMES = {
    "Format": "formats",
    "get_format": "formats",
    "inspect": "scalar.describe",
    "Inspection": "scalar.describe",
    "Stats": "kernels.stats",
    "cast": "arrays.casting",
    "cast_with_stats": "arrays.casting",
    "Report": "pipeline.report",
    "TensorReport": "pipeline.report",
    "cast_file": "jobs.cast",
}


def __getattr__(name: str) -> Any:
    if name == "onnx":
        return import_module("fpconv.onnx")
    if name not in _HOMES:
        raise AttributeError(f"module 'fpconv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fpconv.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "onnx", "__version__"]
