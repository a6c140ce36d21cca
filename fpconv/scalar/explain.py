"""An inspection in words: what the fields mean, and what rounding did."""

from decimal import Decimal
from fractions import Fraction

from fpconv.core.formats import Format, Specials
from fpconv.core.rounding import Mode, Rounding
from fpconv.scalar.digits import all_digits, hex_bits, to_digits
from fpconv.scalar.encode import floor_log2
from fpconv.scalar.inspection import Inspection, neighbour, ulp_exponent

_TIE_RULES = {
    Mode.NEAREST_EVEN: "the one whose last bit is 0",
    Mode.NEAREST_AWAY: "the one farther from zero",
}


def facts(found: Inspection, rounding: Rounding) -> list[tuple[str, str]]:
    """Describe an inspection as labelled rows, leaving out those that do not apply."""
    fmt, is_number = found.fmt, found.ulp is not None
    rows = {
        "hex": f"{found.hex_bits}  ({found.bits} as an integer)",
        "class": _class(found, fmt),
        "formula": _formula(found, fmt),
        "exact": found.exact,
        "shortest": is_number and found.shortest,
        "hex float": is_number and found.hex_float,
        "rounded": not found.steps and what_rounding_did(found, rounding),
        "error": _error(found),
        "previous": _neighbour(found.previous, neighbour(found.bits, fmt, -1), fmt),
        "next": _neighbour(found.next, neighbour(found.bits, fmt, 1), fmt),
        "gap": is_number and _gap(found, fmt),
    }
    return [(label, text) for label, text in rows.items() if text]


def outcome(found: Inspection) -> str:
    """Say in a word what rounding did."""
    if found.overflow or found.underflow:
        return "overflow" if found.overflow else "underflow"
    return found.rounded or "-"


def class_name(found: Inspection) -> str:
    return {None: found.class_, True: "quiet nan", False: "signalling nan"}[found.quiet]


def signed_figure(number: str | None) -> str:
    if number is None:
        return "-"
    return ("+" if Decimal(number) > 0 else "") + to_digits(Decimal(number), 3)


def abridged(value: str, fmt: Format, room: int) -> str:
    """Fit an exact value in `room`, keeping enough digits to tell it from its neighbours."""
    if len(value) <= room:
        return value
    if not fmt.mantissa_bits:  # it takes only exact powers of two back
        return f"2^{floor_log2(Fraction(value))}"
    for digits in range(fmt.mantissa_bits // 3 + 5, 1, -1):
        if len(shown := "≈" + to_digits(Decimal(value), digits)) <= room:
            break
    return shown


def _class(found: Inspection, fmt: Format) -> str:
    code = found.bits & fmt.code_mask
    match found.class_:
        case "nan":
            return _nan(found, fmt)
        case "infinity":
            return "infinity: the exponent is all ones and the mantissa is zero"
        case "zero" if found.sign:
            return "negative zero: only the sign bit is set. It equals 0, but 1/-0 is -inf"
        case "zero":
            return "zero: every bit is clear"
        case "subnormal":
            return (
                f"subnormal: the exponent field is zero, so there is no leading 1 and the power "
                f"stays at 2^{fmt.min_exponent}. That leaves {found.mantissa.bit_length()} of "
                f"{fmt.mantissa_bits + 1} significant bits"
            )
    landmarks = {fmt.max_code: ", the largest", fmt.min_normal_code: ", the smallest"}
    return "normal" + landmarks.get(code, "")


def _nan(found: Inspection, fmt: Format) -> str:
    if fmt.specials is Specials.SIGN_NAN:
        return "NaN: the only one in this format, in place of negative zero"
    if found.payload is None:
        return "NaN: every bit after the sign is set. This format's NaN has no payload"
    kind, top_bit = ("quiet", "set") if found.quiet else ("signalling", "clear")
    return (
        f"{kind} NaN with payload {found.payload:#x}: the exponent is all ones and the mantissa "
        f"is not zero. Its top bit is {top_bit}, which means {kind}; the rest is the payload"
    )


def _formula(found: Inspection, fmt: Format) -> str | None:
    sign = f"(-1)^{found.sign} × " if fmt.signed else ""
    fraction = f"{found.mantissa}/2^{fmt.mantissa_bits}"
    if found.class_ == "subnormal":
        return f"{sign}2^{fmt.min_exponent} × {fraction}"
    if found.class_ != "normal":
        return None
    power = f"{sign}2^({found.exponent} - {fmt.bias})"
    if not fmt.mantissa_bits:
        return power
    formula = f"{power} × (1 + {fraction})"
    significand = all_digits(1 + Fraction(found.mantissa, 1 << fmt.mantissa_bits))
    worked = f"{formula} = {'-' * found.sign}2^{found.exponent - fmt.bias} × {significand}"
    return worked if len(significand) <= 12 else formula


def what_rounding_did(found: Inspection, rounding: Rounding, verb: bool = False) -> str | None:
    """Say in a sentence what rounding did. With `verb`, start it with "rounded"."""
    fmt, start = found.fmt, "rounded " * verb
    if found.overflow:
        largest = to_digits(fmt.magnitude(fmt.max_code), 6)
        if found.ulp is None:
            became = f"it became {found.exact}"
        elif rounding.saturates(fmt):
            became = "it saturated (stopped at that value)"
        else:
            became = f"rounding {rounding.mode} stopped there"
        return f"overflow: past the largest value, {largest}, so {became}"
    if found.underflow:
        cause = "with subnormals flushed" if rounding.flush_subnormals else rounding.mode
        return f"underflow: not zero, but rounded {found.rounded} to zero ({cause})"
    if found.rounded == "exact":
        return "no: the format holds it exactly"
    if found.error in ("inf", "-inf"):
        return f"{start}{found.rounded}: the format has no infinity, so it got its largest value"
    if found.rounded is None:
        return None
    if not found.tie or rounding.mode not in _TIE_RULES:
        return f"{start}{found.rounded} ({rounding.mode})"
    pair = (found.previous, found.exact) if found.rounded == "up" else (found.exact, found.next)
    below, above = (abridged(value or "", fmt, 24) for value in pair)
    return (
        f"{start}{found.rounded}, from a tie: it is halfway between {below} and {above}, "
        f"and {rounding.mode} takes {_TIE_RULES[rounding.mode]}"
    )


def _error(found: Inspection) -> str | None:
    if found.error is None or found.relative_error is None or found.rounded == "exact":
        return found.error
    absolute = found.error if len(found.error) <= 12 else to_digits(Decimal(found.error), 6)
    return (
        f"{'+' * (found.rounded == 'up')}{absolute} absolute, "
        f"{signed_figure(found.relative_error)} relative, {signed_figure(found.ulp_error)} ULP"
    )


def _neighbour(value: str | None, bits: int | None, fmt: Format) -> str | None:
    if value is None or bits is None:
        return None
    return f"{abridged(value, fmt, 45)}  ({hex_bits(bits, fmt)})"


def _gap(found: Inspection, fmt: Format) -> str:
    outward = ulp_exponent(found.exponent, fmt)
    inward = ulp_exponent(found.exponent - 1, fmt) if found.mantissa == 0 else outward
    if inward == outward:
        return _power_of_two(outward)
    below, above = (outward, inward) if found.sign else (inward, outward)
    return f"{_power_of_two(below)} below, {_power_of_two(above)} above"


def _power_of_two(exponent: int) -> str:
    gap = Fraction(2) ** exponent
    digits = all_digits(gap)
    return (
        f"2^{exponent} = {digits}" if len(digits) <= 12 else f"2^{exponent} ≈ {to_digits(gap, 3)}"
    )
