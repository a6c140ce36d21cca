"""Typed numbers and formulas, such as 0.1, 2^-24, 0x1.8p3 or 1 + eps, and their exact values.

A value is a Fraction. Only one that is far outside every format, such as 1e999999999, is a
rounded Decimal, since its digits would not fit in memory. Along the way -0 is a Decimal too, as
a Fraction cannot say it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal, DecimalException
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import Format
from fpconv.scalar.digits import Real, decimal_context, to_decimal
from fpconv.scalar.limits import named_values

_MOST_TOKENS = 100
_MINUS_ONE = Fraction(-1)

_TOKEN = re.compile(
    r"""\s*(?:
        (?: 0x(?P<hex>[\da-f]+\.?[\da-f]*|\.[\da-f]+) | 0b(?P<binary>[01]+\.?[01]*)(?=p) )
            (?:p(?P<twos>[-+]?\d+)[fl]?)?
      | (?P<decimal>\d+\.?\d*|\.\d+) (?:[ed](?P<tens>[-+]?\d+))?
            (?: (?P<percent>\ ?%) | b?f(?:16|32|64|128) | [fd] | u?l{0,2} )
      | (?P<operator>\*\*|[-+*/^()]|[x·](?=\ ?(?:10|2)\ ?(?:\^|\*\*)))
      | (?:(?:np|numpy|math|torch|jnp)\.)? (?P<name>[a-z]\w*)
    )""",
    re.VERBOSE,
)
_SPELLINGS = {"**": "^", "x": "*", "·": "*"}
_NOT_A_NUMBER = "not a number; write one like 3.14, 1e-5, 1/3, 2^-24, max or 0x4049"

MAX_DECIMAL_EXPONENT = 6000  # no format reaches this power of ten, or its reciprocal
_TOO_LONG = "too many digits to work out exactly; use smaller exponents"
ZERO = Fraction(0)
_MOST_BITS = 140_000
_CONSTANT_DIGITS = 200


class Atom(NamedTuple):
    text: str
    number: Real | None  # None for inf and nan
    irrational: bool = False  # only its leading digits are right


class Negation(NamedTuple):
    operand: "Expression"


class Operation(NamedTuple):
    operator: str  # + - * / or ^
    left: "Expression"
    right: "Expression"


Expression = Atom | Negation | Operation


def parse_expression(text: str, fmt: Format) -> Expression:
    """Parse normalised text. The format gives `max`, `min` and `eps` their meaning."""
    parser = _ExpressionParser(text, fmt)
    expression = parser.sum()
    if parser.tokens:
        several = not isinstance(parser.tokens[-1], str) and len(text.split()) > 1
        raise UsageError("several values; give them one at a time" if several else _NOT_A_NUMBER)
    return expression


def evaluate(expression: Expression) -> Real:
    if isinstance(expression, Atom):
        if expression.number is None:
            raise UsageError(
                f"{expression.text} takes no arithmetic unless each step is rounded; "
                "give it alone, or add --steps"
            )
        return expression.number
    with _arithmetic_errors():
        if isinstance(expression, Negation):
            return times(_MINUS_ONE, evaluate(expression.operand))
        left, right = evaluate(expression.left), evaluate(expression.right)
        match expression.operator:
            case "+":
                return plus(left, right)
            case "-":
                return plus(left, times(_MINUS_ONE, right))
            case "*":
                return times(left, right)
            case "/":
                return times(left, power(right, _MINUS_ONE))
        return power(left, right, may_round=is_irrational(expression))


def is_irrational(expression: Expression) -> bool:
    if isinstance(expression, Atom):
        return expression.irrational
    return any(is_irrational(part) for part in expression if not isinstance(part, str))


@contextmanager
def _arithmetic_errors() -> Iterator[None]:
    try:
        yield
    except ZeroDivisionError:
        raise UsageError(
            "division by zero; write inf or nan, or add --steps to divide as hardware does"
        ) from None
    except DecimalException:
        raise UsageError(_TOO_LONG) from None


class _ExpressionParser:
    """Recursive descent, with one method for each level of precedence."""

    def __init__(self, text: str, fmt: Format) -> None:
        self.fmt = fmt
        self.tokens: list[Atom | str] = []  # last first
        position = 0
        while position < len(text):
            if not (token := _TOKEN.match(text, position)):
                several = re.search(r"[,;].*\d", text)
                raise UsageError(
                    "a comma or semicolon out of place; give one value at a time, such as 1234.5"
                    if several
                    else _NOT_A_NUMBER
                )
            if len(self.tokens) == _MOST_TOKENS:
                raise UsageError(f"more than {_MOST_TOKENS} numbers and operators; shorten it")
            with _arithmetic_errors():
                self.tokens.insert(0, self._read_token(token))
            position = token.end()

    def sum(self) -> Expression:
        total = self._product()
        while operator := self._take("+", "-"):
            total = Operation(operator, total, self._product())
        return total

    def _product(self) -> Expression:
        product = self._signed()
        while operator := self._take("*", "/"):
            product = Operation(operator, product, self._signed())
        return product

    def _signed(self) -> Expression:
        if sign := self._take("+", "-"):
            return Negation(self._signed()) if sign == "-" else self._signed()
        base = self._atom()
        return Operation("^", base, self._signed()) if self._take("^") else base

    def _atom(self) -> Expression:
        if self._take("("):
            inner = self.sum()
            if self._take(")"):
                return inner
        elif self.tokens and not isinstance(number := self.tokens.pop(), str):
            return number
        raise UsageError(_NOT_A_NUMBER)

    def _take(self, *operators: str) -> str | None:
        if self.tokens and isinstance(top := self.tokens[-1], str) and top in operators:
            self.tokens.pop()
            return top
        return None

    def _read_token(self, token: re.Match[str]) -> Atom | str:
        if token["operator"]:
            return _SPELLINGS.get(token["operator"], token["operator"])
        if token["name"]:
            return self._read_name(token["name"])
        if token["decimal"]:
            tens = _literal(token["tens"] or "0") - (2 if token["percent"] else 0)
            significand, scale = _literal(token["decimal"]), power(Fraction(10), tens)
        else:
            radix = 16 if token["hex"] else 2
            whole, _, places = (token["hex"] or token["binary"]).partition(".")
            significand = Fraction(int(whole + places, radix), radix ** len(places))
            scale = power(Fraction(2), _literal(token["twos"] or "0"))
        return Atom(token[0].strip(), times(significand, scale))

    def _read_name(self, name: str) -> Atom:
        constants = {"pi": pi, "e": euler}
        if name in constants:
            return Atom(name, constants[name](), irrational=True)
        limits = named_values(self.fmt)
        known = {**limits, "min": limits["smallest_normal"], "inf": None, "nan": None}
        if name in known:
            return Atom(name, known[name])
        near = [other for other in known if other[0] == name[0]]
        raise UsageError(_NOT_A_NUMBER.replace(";", did_you_mean(name, near) + ";"))


def _literal(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # int() and Fraction() stop at 4,300 digits


def is_negative(number: Real) -> bool:
    return number.is_signed() if isinstance(number, Decimal) else number < 0


def _size(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _limit_size(number: Fraction) -> Real:
    return number if _size(number) <= _MOST_BITS else _check_out_of_range(to_decimal(number))


def _check_out_of_range(number: Decimal) -> Decimal:
    """Accept a rounded result only where its digits cannot change what a format stores."""
    if not number or abs(number.adjusted()) <= MAX_DECIMAL_EXPONENT:
        raise UsageError(_TOO_LONG)
    return number


def plus(left: Real, right: Real) -> Real:
    left, right = left or ZERO, right or ZERO
    if isinstance(left, Decimal) or isinstance(right, Decimal):
        raise UsageError(_TOO_LONG)
    return _limit_size(left + right)


def times(left: Real, right: Real) -> Real:
    if not (left and right):
        return Decimal("-0") if is_negative(left) != is_negative(right) else ZERO
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return _limit_size(left * right)
    return _check_out_of_range(decimal_context().multiply(to_decimal(left), to_decimal(right)))


def power(base: Real, exponent: Real, may_round: bool = False) -> Real:
    base, exponent = base or ZERO, exponent or ZERO
    if isinstance(exponent, Decimal) or abs(exponent) >= 10**17:
        raise UsageError("the exponent has more than 17 digits; use a smaller one")
    if exponent.denominator != 1:
        raise UsageError("the power is not a whole number, so the result cannot be exact")
    count = exponent.numerator
    if isinstance(base, Fraction) and (
        base in (-1, 0, 1) or _size(base) * abs(count) <= _MOST_BITS
    ):
        return base**count
    rounded = decimal_context(_CONSTANT_DIGITS).power(to_decimal(base, _CONSTANT_DIGITS), count)
    if may_round and abs(rounded.adjusted()) <= MAX_DECIMAL_EXPONENT:
        return Fraction(rounded)  # e^709 was never going to be exact
    return _check_out_of_range(rounded)


@cache
def euler() -> Fraction:
    return Fraction(decimal_context(_CONSTANT_DIGITS).exp(1))


@cache
def pi() -> Fraction:
    """Sum Euler's series, pi = 2 + 1/3 (2 + 2/5 (2 + 3/7 (...))), which gains a bit a term."""
    unit = total = 10**_CONSTANT_DIGITS
    for n in range(4 * _CONSTANT_DIGITS, 0, -1):
        total = 2 * unit + total * n // (2 * n + 1)
    return Fraction(total, unit)
