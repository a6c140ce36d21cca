"""What a loop for Numba is written with. Only builders import this, as it imports Numba."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fpconv.kernels import formulas


def _reinterpret(pairs: dict[Any, Any]) -> Any:
    def typer(context: Any, value: Any) -> Any:
        result = pairs[value]

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(result))

        return result(value), emit

    return intrinsic(typer)


def _instruction(emit: Callable[..., Any]) -> Any:
    """One LLVM instruction of three operands, whose result has the last one's type."""

    def typer(context: Any, a: Any, b: Any, c: Any) -> Any:
        return c(a, b, c), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typer)


def _add_product(builder: ir.IRBuilder, a: Any, b: Any, total: Any) -> Any:
    # Only these sums may be reordered, which is what lets them be vectorised.
    flags = ("reassoc", "contract", "nsz")
    return builder.fadd(builder.fmul(a, b, flags=flags), total, flags=flags)


where = _instruction(ir.IRBuilder.select)
add_product = _instruction(_add_product)
as_float = _reinterpret({types.uint32: types.float32, types.uint64: types.float64})
as_word = _reinterpret({types.float32: types.uint32, types.float64: types.uint64})
define = numba.njit(
    error_model="numpy",
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
SCALARS = formulas.Dialect(where, as_float, as_word, define)


def c_function(loop: Callable[..., None], *parameters: Any) -> tuple[str, str]:
    """What a builder returns: LLVM IR, and the name of the loop in it.

    Each parameter is `int`, or the dtype that it points to.
    """
    signature = [
        types.int64 if kind is int else types.CPointer(numba.from_dtype(np.dtype(kind)))
        for kind in parameters
    ]
    function = numba.cfunc(types.void(*signature), error_model="numpy")(loop)
    return function.inspect_llvm(), function.native_name
