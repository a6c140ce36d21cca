"""What the converter holds, what each action does to it, and how it reads. Nothing here draws."""

from collections.abc import Sequence

from fpconv.core.errors import Error, UsageError
from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.scalar.describe import MODES, Inspector
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.dumps import Packing, find_bytes
from fpconv.scalar.hints import as_bits, is_calculation
from fpconv.scalar.inspection import Inspection, inspect_text, neighbour
from fpconv.scalar.parse import ambiguity, find_pattern

_PROMPT = "Type a number such as 3.14, 1/3 or 2^-24, or a bit pattern such as 0x4049."


class Converter:
    """The converter's text, formats and settings, with each format's result.

    A number goes to every format. A pattern belongs to one, and its value goes to the rest.
    With a `source`, as with --from, any text is read in that format first.
    """

    def __init__(
        self,
        formats: Sequence[Format],
        rounding: Rounding,
        text: str = "3.14",
        *,
        source: Packing | None = None,
        steps: bool = False,
    ) -> None:
        self.formats = [source.format] if source and source.format not in formats else []
        self.formats += formats
        self.rounding, self.source, self.steps = rounding, source, steps
        self.selected = self.formats[-1]
        self.bit = self.selected.mantissa_bits - 1 if self.selected.mantissa_bits else 0
        self.text = text
        self.pattern_format: Format | None = None  # of text that is a pattern, with no source
        self.values: list[Inspection] = []  # what the text holds in the source or that format
        self.index = 0  # which of those is shown
        self.problem: str | None = None  # why the text cannot be read; `results` are then stale
        self.results: dict[Format, Inspection | Error] = {}
        self.enter(text)

    @property
    def current(self) -> Inspection | None:
        found = self.results.get(self.selected)
        return found if isinstance(found, Inspection) else None

    def enter(self, text: str) -> None:
        """Take typed text. A pattern that outgrows the selected format moves to one it fits."""
        self.text, self.index = text, 0
        try:
            pattern = None if self.source else find_pattern(text)
        except UsageError:
            pattern = None  # `_update` meets the same error, and reports it
        if pattern and not pattern.fits(self.selected):
            self.select((pattern.matching_formats(self.formats) or [self.selected])[-1])
        self.pattern_format = self.selected if pattern else None
        self._update()

    def select(self, fmt: Format, bit: int | None = None) -> None:
        """Move the cursor to a format. Without `bit`, keep its distance from the binary point."""
        if bit is None:
            on_sign = self.selected.signed and self.bit == self.selected.bits - 1
            shifted = self.bit + fmt.mantissa_bits - self.selected.mantissa_bits
            bit = fmt.bits - 1 if on_sign else min(shifted, fmt.code_mask.bit_length() - 1)
        self.selected = fmt
        self.bit = min(max(bit, 0), fmt.bits - 1)

    def select_next(self, step: int) -> None:
        self.select(self.formats[(self.formats.index(self.selected) + step) % len(self.formats)])

    def flip(self) -> None:
        self.set_bits((self.current.bits if self.current else 0) ^ 1 << self.bit)

    def step(self, direction: int) -> None:
        if self.current:
            bits = neighbour(self.current.bits, self.selected, direction)
            if bits is not None:
                self.set_bits(bits)

    def next_mode(self) -> None:
        following = MODES[(MODES.index(self.rounding.mode) + 1) % len(MODES)]
        self._round(self.rounding._replace(mode=following))

    def next_saturation(self) -> None:
        following = {None: True, True: False, False: None}[self.rounding.saturate]
        self._round(self.rounding._replace(saturate=following))

    def toggle_flushing(self) -> None:
        self._round(self.rounding._replace(flush_subnormals=not self.rounding.flush_subnormals))

    def toggle_source(self) -> None:
        """Read the text in the selected format, or stop doing so."""
        is_on = self.source and self.source.format == self.selected
        self.source = None if is_on else Packing(self.selected)
        self.enter(self.text)

    def toggle_byte_order(self) -> None:
        if self.source:
            self.source = self.source._replace(big_endian=not self.source.big_endian)
            self._update()

    def toggle_steps(self) -> None:
        self.steps = not self.steps
        self._update()

    def next_packed(self) -> None:
        self.index = (self.index + 1) % max(len(self.values), 1)
        self._update()

    def show(self, formats: Sequence[Format]) -> None:
        added = [fmt for fmt in formats if fmt not in self.formats]
        self.formats = list(formats)
        if added or self.selected not in formats:
            self.select((added or formats)[-1])
        if self.problem:
            self.enter(self.text)  # a pattern that was too wide may fit now
        else:
            self._update()

    def set_bits(self, bits: int) -> None:
        """Set the selected format's bits. If there is a source, that format becomes it."""
        self.source = self.source and Packing(self.selected, big_endian=self.source.big_endian)
        self.enter(hex_bits(bits, self.selected))

    def _round(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self._update()

    def _update(self) -> None:
        inspector = Inspector(self.formats, self.rounding, self.source, self.steps)
        try:
            self.values = self._read(inspector)
        except Error as error:
            self.values, self.problem = [], str(error) if self.text.strip() else _PROMPT
            return
        results = {fmt: self._inspect(inspector, fmt) for fmt in self.formats}
        if self.values or any(isinstance(found, Inspection) for found in results.values()):
            self.results, self.problem = results, None
        else:
            self.problem = str(results[self.selected]) if self.text.strip() else _PROMPT

    def _read(self, inspector: Inspector) -> list[Inspection]:
        if self.source:
            return inspector.in_source(self.text, self.source)
        fmt = self.pattern_format
        return [inspect_text(self.text, fmt, self.rounding)] if fmt else []

    def _inspect(self, inspector: Inspector, fmt: Format) -> Inspection | Error:
        try:
            if not self.values:
                return inspector.in_format(self.text, fmt)
            found = self.values[self.index]
            return found if found.format == fmt.name else inspector.convert(found, fmt)
        except Error as error:
            return error

    def describe_input(self, is_typing: bool) -> str:
        """Say how the text was read, and which keys read it another way."""
        if self.source:
            return self._describe_source(self.source.format.short_name)
        if self.pattern_format and not self.problem:
            offer = is_typing and self.pattern_format != self.selected
            return (
                f"bits of {self.pattern_format}" + f" (enter reads them as {self.selected})" * offer
            )
        found = as_bits(self.text, [self.selected, *self.formats])
        if found and (fmt := found.fmt) in self.formats:
            keys = "press ^o" if fmt == self.selected else f"select {fmt.short_name} and press ^o"
            return f"value (as {fmt.short_name} bits it is {found.shortest}: {keys})"
        if is_calculation(self.text, self.selected):
            if self.steps:
                return "each step is rounded (^t rounds once, at the end)"
            return "worked out exactly, then rounded (^t rounds each step)"
        return (not self.problem and ambiguity(self.text)) or "value"

    @property
    def has_byte_order(self) -> bool:
        return bool(self.source and self.source.format.bits > 8 and find_bytes(self.text))

    def _describe_source(self, name: str) -> str:
        parts = [f"from {name}"]
        if self.values and (place := self.values[self.index].reading):
            parts.append(place + " (^e swaps)" * self.has_byte_order)
        if len(self.values) > 1:
            parts.append(f"{self.index + 1} of {len(self.values)} (^g next)")
        return ", ".join(parts)
