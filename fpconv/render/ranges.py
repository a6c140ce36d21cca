"""The exponents that a histogram shows, and what each format makes of them."""

from collections.abc import Mapping, Sequence

from fpconv.core.formats import Format

ZONES = ("underflow", "subnormal", "normal", "overflow")


def zone(exponent: int, fmt: Format) -> str:
    """The fate of values in [2^e, 2^(e+1)), but for those at the very edges."""
    if exponent > fmt.max_exponent:
        return "overflow"
    if exponent >= fmt.min_exponent:
        return "normal"
    return "subnormal" if exponent >= fmt.min_exponent - fmt.mantissa_bits - 1 else "underflow"


def columns(exponents: Mapping[int, int], formats: Sequence[Format], most: int) -> dict[int, int]:
    """Counts for a run of at most `most` exponents. Values outside it join the nearer end."""
    low, high = min(exponents), max(exponents)
    while high - low >= most:
        below = sum(count for exponent, count in exponents.items() if exponent <= low)
        above = sum(count for exponent, count in exponents.items() if exponent >= high)
        low, high = (low + 1, high) if below <= above else (low, high - 1)
    edges = [e for f in formats for e in (f.max_exponent + 3, f.min_exponent - f.mantissa_bits - 4)]
    for edge in sorted(edges, key=lambda edge: abs(2 * edge - low - high)):
        if max(high, edge) - min(low, edge) < most:
            low, high = min(low, edge), max(high, edge)
    counts = dict.fromkeys(range(low, high + 1), 0)
    for exponent, count in exponents.items():
        counts[min(max(exponent, low), high)] += count
    return counts
