"""An expression worked out as hardware does it: each number is rounded, and then each result."""

import math
import operator
from dataclasses import replace
from fractions import Fraction

from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.rounding import Mode, Rounding
from fpconv.scalar.digits import ROUNDED_DIGITS, all_digits, exact, to_digits
from fpconv.scalar.encode import QUIET, Category, ExactValue, StoredBits
from fpconv.scalar.expression import Atom, Expression, Negation, Operation, evaluate
from fpconv.scalar.inspection import (
    Inspection,
    RoundingStep,
    describe_bits,
    inspect_number,
    inspect_text,
    number_in,
)
from fpconv.scalar.parse import Number, errors_about, find_expression, value_of

_NAN = Number(ExactValue(False, QUIET, Category.NAN))
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_MOST_DIGITS = 24


def inspect_steps(text: str, fmt: Format, rounding: Rounding) -> Inspection:
    """Inspect an expression, rounding each step.

    The error is from the exact value of the whole expression, and the events are any step's.
    """
    with errors_about(text):
        expression = find_expression(text, fmt)
    if expression is None:
        return replace(inspect_text(text, fmt, rounding), steps=())
    calculator = _Calculator(fmt, rounding)
    with errors_about(text):
        bits = calculator.run(expression).bits
    results = [step.result for step in calculator.steps]
    encoded = StoredBits(
        bits,
        overflow=any(result.overflow for result in results),
        underflow=any(result.underflow for result in results),
    )
    try:
        found = describe_bits(text, value_of(expression), encoded, fmt)
    except UsageError:  # 1/0 has a result here, but no exact value to measure it from
        found = describe_bits(text, number_in(bits, fmt), encoded, fmt)
        found = replace(found, rounded=None, error=None, relative_error=None, ulp_error=None)
    return replace(found, tie=any(result.tie for result in results), steps=tuple(calculator.steps))


class _Calculator:
    def __init__(self, fmt: Format, rounding: Rounding) -> None:
        self.fmt, self.rounding = fmt, rounding
        self.steps: list[RoundingStep] = []

    def run(self, expression: Expression) -> Inspection:
        match expression:
            case Atom(text):
                return self._round(text, _constant(expression))
            case Negation(Atom(text) as operand):
                return self._round(f"-{text}", _negate(_constant(operand)))
            case Negation(operand):
                found = self.run(operand)
                return self._round(f"-{_as_operand(found)}", _negate(self._number(found)))
        assert isinstance(expression, Operation)
        sign, left = expression.operator, self.run(expression.left)
        if sign == "^":  # the power counts multiplications, so it is not rounded
            count = evaluate(expression.right)
            text = f"{_as_operand(left)}^{to_digits(count, ROUNDED_DIGITS)}"
            result = _power(self._number(left), Atom("", count))
        else:
            right = self.run(expression.right)
            text = f"{_as_operand(left)} {sign} {_as_operand(right)}"
            result = _apply(sign, self._number(left), self._number(right), self.rounding.mode)
        return self._round(text, result, is_operation=True)

    def _number(self, found: Inspection) -> Number:
        return number_in(found.bits, self.fmt)

    def _round(self, text: str, number: Number, is_operation: bool = False) -> Inspection:
        found = inspect_number(text, number, self.fmt, self.rounding)
        if is_operation or found.overflow or found.rounded in ("up", "down"):
            self.steps.append(RoundingStep(_exact_text(number), found))
        return found


def _constant(operand: Atom) -> Number:
    if operand.number is None:
        return _NAN if operand.text == "nan" else _from_float(math.inf)
    return value_of(operand)


def _negate(number: Number) -> Number:
    value = replace(number.value, negative=not number.value.negative)
    real = None if number.real is None else evaluate(Negation(Atom("", number.real))) or Fraction(0)
    return Number(value, real, number.irrational)


def _apply(sign: str, left: Number, right: Number, mode: Mode) -> Number:
    """Compute one operation exactly, with IEEE 754's rules for zeros, infinities and NaNs."""
    if left.real is not None and right.real is not None and (right.real or sign != "/"):
        result = value_of(Operation(sign, Atom("", left.real), Atom("", right.real)))
        if result.real:
            return result
        if sign in "+-":
            signs = (left.value.negative, right.value.negative != (sign == "-"))
            return _from_float(-0.0 if (any(signs) if mode is Mode.DOWN else all(signs)) else 0.0)
    a, b = _sign_and_class(left), _sign_and_class(right)
    if sign == "/" and not b:  # where Python raises an error
        return _from_float(a * math.copysign(math.inf, b))
    return _from_float(_OPERATORS[sign](a, b))


def _power(base: Number, count: Atom) -> Number:
    result = value_of(Operation("^", Atom("", base.real or Fraction(1)), count))
    if base.real:
        return result
    special, times = _sign_and_class(base), int(count.number or 0)
    if times < 0:
        special = 1 / special if special else math.copysign(math.inf, special)
    return _from_float((special if times % 2 else abs(special)) if times else 1.0)


def _sign_and_class(number: Number) -> float:
    """Reduce a number to a signed zero, one, infinity or NaN, which decide special results."""
    value = number.value
    size = {Category.NAN: math.nan, Category.INFINITY: math.inf}.get(
        value.kind, float(value.magnitude > 0)
    )
    return -size if value.negative else size


def _from_float(number: float) -> Number:
    negative = math.copysign(1, number) < 0
    if math.isfinite(number):
        return Number(ExactValue(negative, abs(Fraction(number))), Fraction(number))
    return _NAN if math.isnan(number) else Number(ExactValue(negative, kind=Category.INFINITY))


def _exact_text(number: Number) -> str:
    if not number.real:
        return exact(number.value)
    if isinstance(number.real, Fraction) and not number.irrational:
        return all_digits(number.real)
    return to_digits(number.real, ROUNDED_DIGITS)


def _as_operand(found: Inspection) -> str:
    text = found.exact if len(found.exact) <= _MOST_DIGITS else found.shortest
    return f"({text})" if text[0] == "-" else text
