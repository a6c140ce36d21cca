"""Converting and verifying ONNX models. `cast_model` is the public part."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fpconv.casting.api import cast_model

__all__ = ["cast_model"]


def __getattr__(name: str) -> Any:
    if name != "cast_model":
        raise AttributeError(f"module 'fpconv.onnx' has no attribute {name!r}")
    from fpconv.casting.api import cast_model

    return cast_model
