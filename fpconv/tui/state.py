"""What the converter holds, and what each action does to it. Nothing here draws."""

from collections.abc import Sequence
from dataclasses import replace

from fpconv.errors import Error, UsageError
from fpconv.formats import Format
from fpconv.rounding import Rounding
from fpconv.scalar.describe import MODES, Inspection, describe, inspect_text, neighbour, number_in
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.parse import Pattern, find_pattern, parse

_PROMPT = "Type a number such as 3.14, 1/3 or 2^-24, or a bit pattern such as 0x4049."


class Converter:
    """A number goes to every format. A pattern belongs to one, and its value goes to the rest."""

    def __init__(self, formats: Sequence[Format], rounding: Rounding, text: str = "3.14") -> None:
        self.formats = list(formats)
        self.rounding = rounding
        self.selected = self.formats[-1]
        self.bit = self.selected.mantissa_bits - 1 if self.selected.mantissa_bits else 0
        self.text = text
        self.pattern_format: Format | None = None  # whose bits the text is, if it is a pattern
        self.problem: str | None = None  # why the text cannot be read; `results` are then stale
        self.results: dict[Format, Inspection | Error] = {}
        self.enter(text)

    @property
    def current(self) -> Inspection | None:
        found = self.results.get(self.selected)
        return found if isinstance(found, Inspection) else None

    def enter(self, text: str) -> None:
        """Take typed text. A pattern that outgrows the selected format moves to one it fits."""
        self.text = text
        try:
            pattern = find_pattern(text)
        except UsageError:
            pattern = None  # `_update` meets the same error, and reports it
        if (
            pattern
            and not pattern.fits(self.selected)
            and (fit := pattern.matching_formats(self.formats))
        ):
            self.select(fit[-1])
        self.pattern_format = self.selected if pattern else None
        self._update()

    def select(self, fmt: Format, bit: int | None = None) -> None:
        """Without `bit`, the cursor keeps its distance from the binary point."""
        if bit is None:
            on_sign = self.selected.signed and self.bit == self.selected.bits - 1
            shifted = self.bit + fmt.mantissa_bits - self.selected.mantissa_bits
            bit = fmt.bits - 1 if on_sign else min(shifted, fmt.code_mask.bit_length() - 1)
        self.selected = fmt
        self.bit = min(max(bit, 0), fmt.bits - 1)

    def select_next(self, step: int) -> None:
        self.select(self.formats[(self.formats.index(self.selected) + step) % len(self.formats)])

    def flip(self) -> None:
        self._set_bits((self.current.bits if self.current else 0) ^ 1 << self.bit)

    def step(self, direction: int) -> None:
        if self.current:
            bits = neighbour(self.current.bits, self.selected, direction)
            if bits is not None:
                self._set_bits(bits)

    def next_mode(self) -> None:
        following = MODES[(MODES.index(self.rounding.mode) + 1) % len(MODES)]
        self._round(replace(self.rounding, mode=following))

    def next_saturation(self) -> None:
        following = {None: True, True: False, False: None}[self.rounding.saturate]
        self._round(replace(self.rounding, saturate=following))

    def toggle_flushing(self) -> None:
        self._round(replace(self.rounding, flush_subnormals=not self.rounding.flush_subnormals))

    def show(self, formats: Sequence[Format]) -> None:
        added = [fmt for fmt in formats if fmt not in self.formats]
        self.formats = list(formats)
        if added or self.selected not in formats:
            self.select((added or formats)[-1])
        if self.problem:
            self.enter(self.text)  # a pattern that was too wide may fit now
        else:
            self._update()

    def _round(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self._update()

    def _set_bits(self, bits: int) -> None:
        self.enter(hex_bits(bits, self.selected))

    def _update(self) -> None:
        try:
            source = parse(self.text, self.pattern_format or self._most_precise())
        except Error as error:
            self.problem = str(error) if self.text.strip() else _PROMPT
            return
        self.problem = None
        pattern = source if isinstance(source, Pattern) else None
        self.results = {fmt: self._inspect(fmt, pattern) for fmt in self.formats}

    def _most_precise(self) -> Format:
        return max(self.formats, key=lambda fmt: fmt.mantissa_bits)

    def _inspect(self, fmt: Format, pattern: Pattern | None) -> Inspection | Error:
        try:
            if pattern and self.pattern_format and fmt != self.pattern_format:
                return describe(
                    self.text, number_in(pattern.bits, self.pattern_format), fmt, self.rounding
                )
            return inspect_text(self.text, fmt, self.rounding)
        except Error as error:
            return error
