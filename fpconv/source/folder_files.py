"""Names that have moved."""

from fpconv.source.folder import left_out_warnings, may_hold_numbers
from fpconv.source.loaders import LOADER_NAME, is_plain, plain_name, safetensors_twin, weights_of

__all__ = [
    "LOADER_NAME",
    "is_plain",
    "left_out_warnings",
    "may_hold_numbers",
    "plain_name",
    "safetensors_twin",
    "weights_of",
]
