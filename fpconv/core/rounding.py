"""How values are rounded: the mode, and what happens at the two ends of the range."""

import os
from enum import StrEnum
from typing import NamedTuple

from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import Format


class Mode(StrEnum):
    NEAREST_EVEN = "nearest-even"
    NEAREST_AWAY = "nearest-away"
    TOWARD_ZERO = "toward-zero"
    UP = "up"
    DOWN = "down"
    STOCHASTIC = "stochastic"


MODE_NAMES = {mode.value: mode for mode in Mode} | {"truncate": Mode.TOWARD_ZERO}


def get_mode(name: str) -> Mode:
    key = str(name).strip().lower().replace("_", "-")
    if key not in MODE_NAMES:
        raise UsageError(
            f"unknown rounding mode {name!r}{did_you_mean(key, MODE_NAMES)}; "
            f"choose from {', '.join(Mode)}"
        )
    return MODE_NAMES[key]


class Rounding(NamedTuple):
    mode: Mode = Mode.NEAREST_EVEN
    saturate: bool | None = None  # None: only where the target has no infinity
    flush_subnormals: bool = False

    @staticmethod
    def of(mode: str, saturate: bool | None, flush_subnormals: bool) -> "Rounding":
        """From the keyword arguments that the public functions share."""
        return Rounding(get_mode(mode), saturate, flush_subnormals)

    def saturates(self, target: Format) -> bool:
        return not target.has_infinity if self.saturate is None else self.saturate

    def check(self, target: Format) -> None:
        """Refuse a target that cannot be rounded to in this way."""
        if not target.has_zero:
            raise UsageError(
                f"{target} is decoded only, as libraries disagree on rounding to it; "
                "choose another format"
            )
        if not target.signed:
            raise UsageError(f"{target} has no sign, so it is decoded only; choose another format")
        if not self.saturates(target) and not target.has_nan:
            raise UsageError(
                f"{target} has no infinity or NaN to overflow to; leave out --no-saturate"
            )


def draw_seed() -> int:
    """Draw a seed for stochastic rounding. It differs between forked processes too."""
    return int.from_bytes(os.urandom(6))  # small enough for any reader of JSON to keep exact
