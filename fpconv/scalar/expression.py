"""Exact arithmetic on typed numbers: 0.1, 1/3, 2^-24, 0x1.8p3, 1 + eps, or a whole formula.

A result is a Fraction. Only one that is far outside every format, such as 1e999999999, is a
rounded Decimal, since its digits would not fit in memory. Along the way -0 is a Decimal too, as
a Fraction cannot say it.
"""

import re
from decimal import Decimal, DecimalException
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from fpconv.errors import UsageError, did_you_mean
from fpconv.formats import Format
from fpconv.scalar.digits import Real, decimal_context, to_decimal
from fpconv.scalar.limits import named_values

MAX_DECIMAL_EXPONENT = (
    6000  # no format reaches 10^MAX_DECIMAL_EXPONENT, or down to 10^-MAX_DECIMAL_EXPONENT
)
_MOST_BITS = 140_000
_MOST_TOKENS = 100
_CONSTANT_DIGITS = 200
_ZERO = Fraction(0)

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
_TOO_LONG = "too many digits to work out exactly; use smaller exponents"


class Result(NamedTuple):
    number: Real
    negative: bool  # apart from the number, for -0
    irrational: bool  # pi or e took part, so only the leading digits are right


def evaluate(text: str, fmt: Format) -> Result:
    """The value of normalised text. The format gives `max`, `min` and `eps` their meaning."""
    try:
        parser = _Parser(text, fmt)
        number = parser.sum()
    except ZeroDivisionError:
        raise UsageError("division by zero; write inf or nan if you mean one of them") from None
    except DecimalException:
        raise UsageError(_TOO_LONG) from None
    if parser.tokens:
        several = not isinstance(parser.tokens[-1], str) and len(text.split()) > 1
        raise UsageError("several values; give them one at a time" if several else _NOT_A_NUMBER)
    return Result(number or _ZERO, _is_negative(number), parser.irrational)


class _Parser:
    """Recursive descent, with one method for each level of precedence."""

    def __init__(self, text: str, fmt: Format) -> None:
        self.fmt = fmt
        self.irrational = False
        self.tokens: list[Real | str] = []  # last first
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
            self.tokens.insert(0, self._read_token(token))
            position = token.end()

    def sum(self) -> Real:
        total = self._product()
        while sign := self._take("+", "-"):
            total, term = total or _ZERO, self._product() or _ZERO
            if isinstance(total, Decimal) or isinstance(term, Decimal):
                raise UsageError(_TOO_LONG)
            total = _bounded(total + term if sign == "+" else total - term)
        return total

    def _product(self) -> Real:
        product = self._signed()
        while sign := self._take("*", "/"):
            factor = self._signed()
            product = _times(product, factor if sign == "*" else _power(factor, Fraction(-1)))
        return product

    def _signed(self) -> Real:
        if sign := self._take("+", "-"):
            return _times(Fraction(f"{sign}1"), self._signed())
        base = self._atom()
        if not self._take("^"):
            return base
        return _power(base, self._signed(), may_round=self.irrational)

    def _atom(self) -> Real:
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

    def _read_token(self, token: re.Match[str]) -> Real | str:
        if token["operator"]:
            return _SPELLINGS.get(token["operator"], token["operator"])
        if token["name"]:
            return self._named(token["name"])
        if token["decimal"]:
            tens = _literal(token["tens"] or "0") - (2 if token["percent"] else 0)
            return _times(_literal(token["decimal"]), _power(Fraction(10), tens))
        radix = 16 if token["hex"] else 2
        whole, _, places = (token["hex"] or token["binary"]).partition(".")
        significand = Fraction(int(whole + places, radix), radix ** len(places))
        return _times(significand, _power(Fraction(2), _literal(token["twos"] or "0")))

    def _named(self, name: str) -> Fraction:
        constants = {"pi": _pi, "e": _e}
        if name in constants:
            self.irrational = True
            return constants[name]()
        limits = named_values(self.fmt)
        limits["min"] = limits["smallest_normal"]
        if name in limits:
            return limits[name]
        if name in ("inf", "nan"):
            raise UsageError(f"{name} takes no arithmetic; give it alone")
        near = [known for known in (*limits, "inf", "nan") if known[0] == name[0]]
        raise UsageError(_NOT_A_NUMBER.replace(";", did_you_mean(name, near) + ";"))


def _literal(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # int() and Fraction() stop at 4,300 digits


def _is_negative(number: Real) -> bool:
    return number.is_signed() if isinstance(number, Decimal) else number < 0


def _size(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _bounded(number: Fraction) -> Real:
    return number if _size(number) <= _MOST_BITS else _check_out_of_range(to_decimal(number))


def _check_out_of_range(number: Decimal) -> Decimal:
    """Accept a rounded result only where its digits cannot change what a format stores."""
    if not number or abs(number.adjusted()) <= MAX_DECIMAL_EXPONENT:
        raise UsageError(_TOO_LONG)
    return number


def _times(left: Real, right: Real) -> Real:
    if not (left and right):
        return Decimal("-0") if _is_negative(left) != _is_negative(right) else _ZERO
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return _bounded(left * right)
    return _check_out_of_range(decimal_context().multiply(to_decimal(left), to_decimal(right)))


def _power(base: Real, exponent: Real, may_round: bool = False) -> Real:
    base, exponent = base or _ZERO, exponent or _ZERO
    if isinstance(exponent, Decimal) or abs(exponent) >= 10**17:
        raise UsageError("the exponent has more than 17 digits; use a smaller one")
    if exponent.denominator != 1:
        raise UsageError("the power is not a whole number, so it has no exact value; use one")
    count = exponent.numerator
    if isinstance(base, Fraction) and (
        base in (-1, 0, 1) or _size(base) * abs(count) <= _MOST_BITS
    ):
        return base**count
    rounded = decimal_context(_CONSTANT_DIGITS).power(to_decimal(base, _CONSTANT_DIGITS), count)
    if (
        may_round and abs(rounded.adjusted()) <= MAX_DECIMAL_EXPONENT
    ):  # e^709 was never going to be exact
        return Fraction(rounded)
    return _check_out_of_range(rounded)


@cache
def _e() -> Fraction:
    return Fraction(decimal_context(_CONSTANT_DIGITS).exp(1))


@cache
def _pi() -> Fraction:
    """Euler's series, pi = 2 + 1/3 (2 + 2/5 (2 + 3/7 (...))), which gains a bit a term."""
    unit = total = 10**_CONSTANT_DIGITS
    for n in range(4 * _CONSTANT_DIGITS, 0, -1):
        total = 2 * unit + total * n // (2 * n + 1)
    return Fraction(total, unit)
