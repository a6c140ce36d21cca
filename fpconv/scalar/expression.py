"""Typed numbers and formulas, such as 0.1, 2^-24, 0x1.8p3 or 1 + eps, and their exact values."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal, DecimalException
from fractions import Fraction
from typing import NamedTuple

from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import Format
from fpconv.scalar.arithmetic import TOO_LONG, euler, pi, plus, power, times
from fpconv.scalar.digits import Real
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


class Operand(NamedTuple):
    text: str
    number: Real | None  # None for inf and nan
    irrational: bool = False  # only its leading digits are right


class Negation(NamedTuple):
    operand: "Expression"


class Operation(NamedTuple):
    operator: str  # + - * / or ^
    left: "Expression"
    right: "Expression"


Expression = Operand | Negation | Operation


def parse_expression(text: str, fmt: Format) -> Expression:
    """The text is normalised. The format gives `max`, `min` and `eps` their meaning."""
    parser = _Parser(text, fmt)
    expression = parser.sum()
    if parser.tokens:
        several = not isinstance(parser.tokens[-1], str) and len(text.split()) > 1
        raise UsageError("several values; give them one at a time" if several else _NOT_A_NUMBER)
    return expression


def evaluate(expression: Expression) -> Real:
    if isinstance(expression, Operand):
        if expression.number is None:
            raise UsageError(
                f"{expression.text} takes no arithmetic unless each step is rounded; "
                "give it alone, or add --steps"
            )
        return expression.number
    with _checked():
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
    if isinstance(expression, Operand):
        return expression.irrational
    return any(is_irrational(part) for part in expression if not isinstance(part, str))


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except ZeroDivisionError:
        raise UsageError(
            "division by zero; write inf or nan, or add --steps to divide as hardware does"
        ) from None
    except DecimalException:
        raise UsageError(TOO_LONG) from None


class _Parser:
    """Recursive descent, with one method for each level of precedence."""

    def __init__(self, text: str, fmt: Format) -> None:
        self.fmt = fmt
        self.tokens: list[Operand | str] = []  # last first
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
            with _checked():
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

    def _read_token(self, token: re.Match[str]) -> Operand | str:
        if token["operator"]:
            return _SPELLINGS.get(token["operator"], token["operator"])
        if token["name"]:
            return self._named(token["name"])
        if token["decimal"]:
            tens = _literal(token["tens"] or "0") - (2 if token["percent"] else 0)
            significand, scale = _literal(token["decimal"]), power(Fraction(10), tens)
        else:
            radix = 16 if token["hex"] else 2
            whole, _, places = (token["hex"] or token["binary"]).partition(".")
            significand = Fraction(int(whole + places, radix), radix ** len(places))
            scale = power(Fraction(2), _literal(token["twos"] or "0"))
        return Operand(token[0].strip(), times(significand, scale))

    def _named(self, name: str) -> Operand:
        constants = {"pi": pi, "e": euler}
        if name in constants:
            return Operand(name, constants[name](), irrational=True)
        limits = named_values(self.fmt)
        known = {**limits, "min": limits["smallest_normal"], "inf": None, "nan": None}
        if name in known:
            return Operand(name, known[name])
        near = [other for other in known if other[0] == name[0]]
        raise UsageError(_NOT_A_NUMBER.replace(";", did_you_mean(name, near) + ";"))


def _literal(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # int() and Fraction() stop at 4,300 digits
