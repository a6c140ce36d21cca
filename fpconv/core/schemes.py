"""The arithmetic of each way to scale a weight, for reading and for writing.

A weight is a matrix [N, K], or a stack of them. How a file names its parts is a layout's business.
The mx schemes follow the OCP Microscaling Formats (MX) Specification, version 1.0, and nvfp4
follows "Pretraining Large Language Models with NVFP4" (NVIDIA, 2025, arXiv:2509.25149).
"""

import re
from dataclasses import dataclass

from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import BY_NAME, FLOAT16, FLOAT32, Format, Specials, get_format

Block = tuple[int | None, int | None]  # the rows and columns under one scale; None is all of them
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)
PER_COLUMN: Block = (None, 1)

E4M3, E2M1, E8M0 = map(get_format, ("e4m3", "e2m1", "e8m0"))
# The whole numbers from -127 to 127 are the values of this format, so our kernels round to them.
INT8 = Format("int8", 1, 6, -5, Specials.NONE)


@dataclass(frozen=True)
class Scheme:
    """A value is an element times its block's scale, under one global scale if there is one."""

    name: str
    element: Format
    block: Block
    scale: Format  # float32 stands for any float of 16 bits or more
    has_global_scale: bool = False  # one float32 for the whole weight

    def __str__(self) -> str:
        return self.name

    @property
    def short_name(self) -> str:
        return self.name

    @property
    def per_byte(self) -> int:
        """Elements are packed along a row, the first in the lowest bits."""
        return 8 // self.element.bits

    @property
    def bits(self) -> float:
        """The cost of a value with its share of a scale, in a large matrix."""
        rows, columns = self.block
        return self.element.bits + (self.scale.bits / (rows * columns) if rows and columns else 0)

    @property
    def group(self) -> str:
        """What shares a scale, in words."""
        rows, columns = self.block
        if columns is None:
            return "a row" if rows else "the tensor"
        return f"{columns} values" if rows == 1 else f"{rows}x{columns} values"


def extents(block: Block, rows: int, columns: int) -> tuple[int, int]:
    """The height and width of a whole block in a matrix of this size."""
    rows, columns = max(rows, 1), max(columns, 1)
    return min(block[0] or rows, rows), min(block[1] or columns, columns)


def grid(block: Block, rows: int, columns: int) -> tuple[int, int]:
    """The shape of a matrix's scales. The last block each way may be partial."""
    height, width = extents(block, rows, columns)
    return -(-rows // height), -(-columns // width)


FP8_TENSOR = Scheme("fp8-tensor", E4M3, PER_TENSOR, FLOAT32)
FP8_CHANNEL = Scheme("fp8-channel", E4M3, PER_ROW, FLOAT32)
FP8_BLOCK = Scheme("fp8-block", E4M3, (128, 128), FLOAT32)
MXFP8 = Scheme("mxfp8", E4M3, (1, 32), E8M0)
MXFP4 = Scheme("mxfp4", E2M1, (1, 32), E8M0)
NVFP4 = Scheme("nvfp4", E2M1, (1, 16), E4M3, has_global_scale=True)

SCHEMES = {s.name: s for s in (FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, MXFP8, MXFP4, NVFP4)}
Q8_0 = Scheme("q8_0", INT8, (1, 32), FLOAT16)  # ggml's 8 bits, which only a GGUF file holds
ALL_SCHEMES = SCHEMES | {Q8_0.name: Q8_0}

Target = Format | Scheme  # what a tensor can be cast to


def get_target(name: object) -> Target:
    """Look up the scheme or the format of this name."""
    key = str(name).strip().lower()
    if key in ALL_SCHEMES:
        return ALL_SCHEMES[key]
    if re.fullmatch(r"gguf|i?q\d(_\w+)?", key):
        raise UsageError(
            f"fpconv has no {key} type; use --to nvfp4, q8_0 or bf16 with -o NAME.gguf, "
            "and llama-quantize for llama.cpp's other types"
        )
    try:
        return get_format(name)
    except UsageError:
        hint = did_you_mean(key, (*BY_NAME, *ALL_SCHEMES))
        if hint == did_you_mean(key, BY_NAME):
            raise
        raise UsageError(f"unknown format {key!r}{hint}; `fpconv formats` lists them") from None
