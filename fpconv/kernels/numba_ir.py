"""Loops written straight in LLVM's vector instructions, with NumPy's operators.

An `Operand` computes nothing: each operation on it adds an instruction to its `Function`. This uses
Numba's LLVM but not its front end, which needs seconds for what takes a tenth of one here, and it
leaves nothing to a vectoriser's judgement. What is not in the tables below is not supported.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin

from fpconv.kernels import compiled

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_LANE, _BYTE = ir.IntType(32), ir.IntType(8)

# For unsigned integers, signed ones and floats.
_INSTRUCTIONS: dict[np.ufunc, tuple[str, ...]] = {
    np.add: ("add", "add", "fadd"),
    np.subtract: ("sub", "sub", "fsub"),
    np.multiply: ("mul", "mul", "fmul"),
    np.divide: ("", "", "fdiv"),
    np.floor_divide: ("udiv", "sdiv"),  # only for what is not negative
    np.bitwise_and: ("and_", "and_"),
    np.bitwise_or: ("or_", "or_"),
    np.bitwise_xor: ("xor", "xor"),
    np.left_shift: ("shl", "shl"),
    np.right_shift: ("lshr", "ashr"),
}
_INTRINSICS: dict[np.ufunc, tuple[str, ...]] = {
    np.minimum: ("umin", "smin", "minnum"),
    np.maximum: ("umax", "smax", "maxnum"),
    np.absolute: ("", "", "fabs"),
}
_COMPARISONS: dict[np.ufunc, str] = {
    np.equal: "==",
    np.not_equal: "!=",
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
}


@cache
def _ir_type(dtype: np.dtype[Any], lanes: int = 1) -> Any:
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return ir.VectorType(element, lanes) if lanes > 1 else element


@cache  # llvmlite is slow to make and to print one
def _constant(dtype: np.dtype[Any], data: bytes) -> Any:
    items = np.frombuffer(data, dtype).tolist()
    return _ir_type(dtype, len(items))(items if len(items) > 1 else items[0])


class Operand(NDArrayOperatorsMixin):
    """A scalar or a vector. Operands must share a dtype; constants and scalars are broadcast."""

    def __init__(self, function: "Function", code: Any, dtype: Any) -> None:
        self.function, self.code, self.dtype = function, code, np.dtype(dtype)
        self.lanes: int = getattr(code.type, "count", 1)
        self.itemsize = self.dtype.itemsize
        self._column = {"b": 0, "u": 0, "i": 1, "f": 2}[self.dtype.kind]

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the loop runs; use np.where or `when`")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **unused: Any
    ) -> "Operand":
        function, builder, column = self.function, self.function.builder, self._column
        operands = function.operands(inputs, self.dtype)
        if ufunc in _COMPARISONS:
            compare = (builder.icmp_unsigned, builder.icmp_signed, builder.fcmp_ordered)[column]
            return Operand(function, compare(_COMPARISONS[ufunc], *operands), np.bool_)
        if ufunc in _INTRINSICS:
            code = function.intrinsic(_INTRINSICS[ufunc][column], operands[0].type, operands)
        else:
            code = getattr(builder, _INSTRUCTIONS[ufunc][column])(*operands)
        return Operand(function, code, self.dtype)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is not np.where:
            return NotImplemented
        dtype = np.result_type(*(getattr(choice, "dtype", choice) for choice in args[1:]))
        operands = self.function.operands(args, dtype)
        return Operand(self.function, self.function.builder.select(*operands), dtype)

    def view(self, dtype: Any) -> "Operand":
        wanted = _ir_type(np.dtype(dtype), self.lanes)
        return Operand(self.function, self.function.builder.bitcast(self.code, wanted), dtype)

    def astype(self, dtype: Any) -> "Operand":
        to = np.dtype(dtype)
        narrower = to.itemsize < self.itemsize
        if to.kind == "f":
            name = ("uitofp", "sitofp", "fptrunc" if narrower else "fpext")[self._column]
        else:
            name = (*(("trunc", "trunc") if narrower else ("zext", "sext")), "fptosi")[self._column]
        convert = getattr(self.function.builder, name)  # each does nothing between equal types
        return Operand(self.function, convert(self.code, _ir_type(to, self.lanes)), to)

    def sum(self) -> "Operand":
        return self._reduce(np.add)

    def min(self) -> "Operand":
        return self._reduce(np.minimum)

    def max(self) -> "Operand":
        return self._reduce(np.maximum)

    def _reduce(self, ufunc: np.ufunc) -> "Operand":
        builder, value = self.function.builder, self
        while value.lanes > 1:
            half, code = value.lanes // 2, value.code
            picks = ir.VectorType(_LANE, half)
            parts = (
                builder.shuffle_vector(code, code, picks([*range(n, n + half)]))
                if half > 1
                else builder.extract_element(code, _LANE(n))
                for n in (0, half)
            )
            value = ufunc(*(Operand(self.function, part, self.dtype) for part in parts))
        return value


class Pointer:
    """An array in memory, whose items are loaded and stored by index."""

    def __init__(self, function: "Function", code: Any, dtype: Any) -> None:
        self.function, self.code, self.dtype = function, code, np.dtype(dtype)

    def _at(self, index: Any, pointee: Any) -> Any:
        builder = self.function.builder
        address = builder.gep(self.code, self.function.operands([index], np.dtype(np.int64)))
        return builder.bitcast(address, pointee.as_pointer())

    def __getitem__(self, index: Any) -> Any:
        return self.load(index, 1)

    def load(self, index: Any, lanes: int) -> Any:
        address = self._at(index, _ir_type(self.dtype, lanes))
        return Operand(self.function, self.function.builder.load(address, align=1), self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Store all of the value's lanes, converted to this pointer's dtype."""
        value = value.astype(self.dtype) if isinstance(value, Operand) else value
        (code,) = self.function.operands([value], self.dtype)
        self.function.builder.store(code, self._at(index, code.type), align=1)

    def prefetch(self, index: Any) -> None:
        """Ask for a line of memory early. The index may lie past the end."""
        address, (reading, keep, data) = self._at(index, _BYTE), map(_LANE, (0, 3, 1))
        self.function.intrinsic("prefetch", ir.VoidType(), [address, reading, keep, data])


class Loop:
    """One turn of a loop. Its totals are kept lane by lane, and are whole after the loop."""

    def __init__(self, function: "Function") -> None:
        self.function, self._before = function, function.builder.block
        self.top = function.builder.append_basic_block()
        self.carried: list[tuple[Any, Any]] = []
        self.index: Any = None

    def outside(self) -> Any:
        """Open a `with` block whose instructions run once, before the loop."""
        return self.function.builder.goto_block(self._before)

    def carry(self, initial: Any, like: Operand, step: Callable[[Any], Any]) -> Any:
        """Carry a value from turn to turn: start at `initial`, and apply `step` in each."""
        builder, here = self.function.builder, self.function.builder.block
        with self.outside():
            (first,) = self.function.operands([initial], like.dtype, like.lanes)
        builder.position_at_start(self.top)
        previous = builder.phi(first.type)
        previous.add_incoming(first, self._before)
        builder.position_at_end(here)
        result = step(Operand(self.function, previous, like.dtype))
        self.carried.append((previous, result.code))
        return result

    def sum(self, value: Operand) -> Any:
        return self.carry(0, value, lambda total: total + value)

    def count(self, flags: Operand, dtype: Any) -> Any:
        return self.sum(flags.astype(dtype))

    def min(self, value: Operand) -> Any:
        return self.carry(np.iinfo(value.dtype).max, value, partial(np.minimum, value))

    def max(self, value: Operand) -> Any:
        return self.carry(np.iinfo(value.dtype).min, value, partial(np.maximum, value))

    def sum_of_squares(self, value: Operand) -> Any:
        def step(total: Operand) -> Operand:
            operands = [value.code, value.code, total.code]
            code = self.function.intrinsic("fmuladd", total.code.type, operands)
            return Operand(self.function, code, value.dtype)

        return self.carry(0, value, step)


class Function:
    """A function under construction. Each parameter is `int`, or the dtype that it points to."""

    def __init__(self, *parameters: Any) -> None:
        self.cpu = compiled.host_cpu()
        types = [
            ir.IntType(64) if kind is int else _ir_type(np.dtype(kind)).as_pointer()
            for kind in parameters
        ]
        self._module = ir.Module()
        self._module.triple = self.cpu.triple
        self._code = ir.Function(
            self._module, ir.FunctionType(ir.VoidType(), types), compiled.ENTRY
        )
        self._code.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self._code.append_basic_block())
        self.arguments: list[Any] = [
            Operand(self, code, np.int64) if kind is int else Pointer(self, code, kind)
            for code, kind in zip(self._code.args, parameters, strict=True)
        ]

    def finish(self) -> str:
        """End the function and return its LLVM IR, which is what a builder returns."""
        self.builder.ret_void()
        return str(self._module)

    def local(self, dtype: Any, count: int = 1) -> Pointer:
        """Reserve room on the stack. Do so before any loop."""
        return Pointer(self, self.builder.alloca(_ir_type(np.dtype(dtype)), count), dtype)

    def constant(self, values: Any) -> Any:
        """Make a constant of a NumPy scalar, or of a row of them."""
        return Operand(self, _constant(values.dtype, values.tobytes()), values.dtype)

    def when(self, condition: Operand) -> Any:
        return self.builder.if_then(condition.code)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any) -> Iterator[Loop]:
        """Open a loop over `range(start, stop, step)`, which always takes its first turn."""
        loop = Loop(self)
        self.builder.branch(loop.top)
        self.builder.position_at_end(loop.top)
        following = loop.carry(start, self.constant(np.int64(0)), lambda index: index + step)
        loop.index = following - step
        yield loop
        more, after = following < stop, self.builder.append_basic_block()
        for previous, result in loop.carried:
            previous.add_incoming(result, self.builder.block)
        self.builder.cbranch(more.code, loop.top, after)
        self.builder.position_at_end(after)

    def operands(self, values: Any, dtype: np.dtype[Any], lanes: int = 1) -> list[Any]:
        """Return the values' LLVM operands, each broadcast to the lanes of the widest."""
        lanes = max(lanes, *(getattr(value, "lanes", 1) for value in values))
        codes = []
        for value in values:
            if not isinstance(value, Operand):
                value = self.constant(np.full(lanes, value, dtype))
            code = value.code
            if value.lanes < lanes:
                empty = _ir_type(value.dtype, lanes)(None)
                code = self.builder.insert_element(empty, code, _LANE(0))
                code = self.builder.shuffle_vector(code, code, ir.VectorType(_LANE, lanes)(None))
            codes.append(code)
        return codes

    def intrinsic(self, name: str, result: Any, operands: list[Any]) -> Any:
        kind = operands[0].type
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        name = f"llvm.{name}.{lanes}{(kind.element if lanes else kind).intrinsic_name}"
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        declared = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self.builder.call(declared, operands)
