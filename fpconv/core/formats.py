"""Float formats as data: one record each, the catalogue, and the parsing of names.

A bit pattern is a sign bit followed by a *code*, the exponent and mantissa fields read as one
integer. Codes grow with magnitude, so the next value up is always the next code.
"""

import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction

from fpconv.core.errors import UsageError, did_you_mean

MAX_EXPONENT_BITS = 15
MAX_MANTISSA_BITS = 112


class Specials(StrEnum):
    """Which patterns a format gives up for values that are not finite."""

    IEEE = "ieee"  # the top exponent holds the infinities and the NaNs
    TOP_NAN = "top-nan"  # the top code is NaN
    SIGN_NAN = "sign-nan"  # what would be -0 is NaN
    NONE = "none"


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. Its limits follow from its fields."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE
    signed: bool = True
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "specials", Specials(self.specials))  # its value will do too

    def __hash__(self) -> int:
        return hash(self.name)  # it keys caches once for every tensor

    def __str__(self) -> str:
        return self.name

    @property
    def short_name(self) -> str:
        return self.aliases[0] if self.aliases else self.name

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def has_infinity(self) -> bool:
        return self.specials is Specials.IEEE

    @property
    def has_nan(self) -> bool:
        return self.specials is not Specials.NONE

    @property
    def has_zero(self) -> bool:
        """False for a pure power of two, whose lowest exponent is an ordinary one."""
        return self.mantissa_bits > 0

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials is not Specials.SIGN_NAN

    @property
    def code_mask(self) -> int:
        return (1 << self.exponent_bits + self.mantissa_bits) - 1

    @property
    def sign_mask(self) -> int:
        return self.code_mask + 1 if self.signed else 0

    @property
    def min_normal_code(self) -> int:
        return 1 << self.mantissa_bits if self.has_zero else 0

    @property
    def max_code(self) -> int:
        """The code of the largest finite value. Infinity, if there is one, comes next."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.TOP_NAN: 1}
        return self.code_mask - reserved.get(self.specials, 0)

    @property
    def nan_bits(self) -> int:
        """The usual quiet NaN, for a format that has one."""
        if self.specials is Specials.IEEE:
            return self.max_code + 1 | 1 << self.mantissa_bits - 1
        return self.sign_mask if self.specials is Specials.SIGN_NAN else self.code_mask

    @property
    def min_exponent(self) -> int:
        return self.has_zero - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    def magnitude(self, code: int) -> Fraction:
        """The exact value of a code, as if the format had no special values."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if code >= self.min_normal_code:
            mantissa += 1 << self.mantissa_bits
        power = max(exponent - self.bias, self.min_exponent) - self.mantissa_bits
        return mantissa * Fraction(2) ** power

    # The four limits that numpy.finfo also has. They are exact for formats within float64.

    @property
    def max(self) -> float:
        return self._limit(self.max_code)

    @property
    def smallest_normal(self) -> float:
        return self._limit(self.min_normal_code)

    @property
    def smallest_subnormal(self) -> float:
        return self._limit(int(self.has_zero))

    @property
    def eps(self) -> float:
        return 2.0**-self.mantissa_bits

    def _limit(self, code: int) -> float:
        value = self.magnitude(code)
        return float(value) if value <= FLOAT64.magnitude(FLOAT64.max_code) else float("inf")

    def holds(self, other: "Format") -> bool:
        """Whether every finite value of `other` is a value of this format."""
        return (
            self.signed >= other.signed
            and self.mantissa_bits >= other.mantissa_bits
            and self.min_exponent - self.mantissa_bits <= other.min_exponent - other.mantissa_bits
            and self.magnitude(self.max_code) >= other.magnitude(other.max_code)
        )


FLOAT64 = Format("float64", 11, 52, 1023, aliases=("fp64", "f64", "double"))
FLOAT32 = Format("float32", 8, 23, 127, aliases=("fp32", "f32", "float", "single"))
FLOAT16 = Format("float16", 5, 10, 15, aliases=("fp16", "f16", "half"))
BFLOAT16 = Format("bfloat16", 8, 7, 127, aliases=("bf16",))

CATALOGUE = (
    FLOAT64,
    FLOAT32,
    Format("tfloat32", 8, 10, 127, aliases=("tf32",)),
    FLOAT16,
    BFLOAT16,
    Format("float16_arm", 5, 10, 15, Specials.NONE, aliases=("ahp",)),
    Format("float8_e4m3fn", 4, 3, 7, Specials.TOP_NAN, aliases=("e4m3", "e4m3fn", "fp8")),
    Format("float8_e5m2", 5, 2, 15, aliases=("e5m2",)),
    Format("float8_e4m3fnuz", 4, 3, 8, Specials.SIGN_NAN, aliases=("e4m3fnuz",)),
    Format("float8_e5m2fnuz", 5, 2, 16, Specials.SIGN_NAN, aliases=("e5m2fnuz",)),
    Format("float8_e8m0fnu", 8, 0, 127, Specials.TOP_NAN, signed=False, aliases=("e8m0",)),
    Format("float6_e2m3fn", 2, 3, 1, Specials.NONE, aliases=("e2m3",)),
    Format("float6_e3m2fn", 3, 2, 3, Specials.NONE, aliases=("e3m2",)),
    Format("float4_e2m1fn", 2, 1, 1, Specials.NONE, aliases=("e2m1", "fp4")),
)

BY_NAME = {name: fmt for fmt in CATALOGUE for name in (fmt.name, *fmt.aliases)}


def get_format(name: object) -> Format:
    """The format for a name such as "bf16" or "e6m9", a NumPy or torch dtype, or a Format.

    A Format counts by its fields: one that has another format's name comes back renamed.
    Raises UsageError for an unknown name.
    """
    if isinstance(name, Format):
        return _named_truly(name)
    if name is float:
        return FLOAT64
    spelled = str(getattr(name, "name", None) or getattr(name, "__name__", name))
    key = re.sub(r"^(torch|np|numpy|jnp|ml_dtypes)\.", "", spelled.strip().lower())
    if key in BY_NAME:
        return BY_NAME[key]
    if shape := re.fullmatch(r"e([0-9]{1,6})m([0-9]{1,6})", key):
        return _ieee_shape(int(shape[1]), int(shape[2]))
    if re.fullmatch(r"(mx|nv)fp[48]|fp8-(tensor|channel|block)", key):
        raise UsageError(
            f"{key} is a scaled scheme, which is for a checkpoint's weights; "
            "use it with `fpconv cast FILE`, or name a plain format such as e4m3"
        )
    raise UsageError(
        f"unknown format {spelled!r}{did_you_mean(key, BY_NAME)}; `fpconv formats` lists them"
    )


def _named_truly(fmt: Format) -> Format:
    """Files and reports know a format by its name alone, so that must not mean another one."""
    try:
        meant = get_format(fmt.name)
    except UsageError:
        return fmt
    shape = f"e{fmt.exponent_bits}m{fmt.mantissa_bits}"
    usual = Format(shape, fmt.exponent_bits, fmt.mantissa_bits, (1 << fmt.exponent_bits - 1) - 1)
    for known in (meant, *CATALOGUE, usual):
        if replace(fmt, name=known.name) == known:
            return known
    return replace(fmt, name=f"custom_{fmt.name}", aliases=())


def _ieee_shape(exponent_bits: int, mantissa_bits: int) -> Format:
    name = f"e{exponent_bits}m{mantissa_bits}"
    if not (2 <= exponent_bits <= MAX_EXPONENT_BITS and 1 <= mantissa_bits <= MAX_MANTISSA_BITS):
        raise UsageError(
            f"no format {name}: use 2 to {MAX_EXPONENT_BITS} exponent bits "
            f"and 1 to {MAX_MANTISSA_BITS} mantissa bits"
        )
    for fmt in CATALOGUE:
        same_fields = (fmt.exponent_bits, fmt.mantissa_bits) == (exponent_bits, mantissa_bits)
        if same_fields and fmt.has_infinity:
            return fmt
    return Format(name, exponent_bits, mantissa_bits, (1 << exponent_bits - 1) - 1)
