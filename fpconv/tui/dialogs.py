"""The converter's pop-ups: choosing formats, a value from a list, and what to copy."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, Input, OptionList, SelectionList, Static

from fpconv.core.errors import Error
from fpconv.core.formats import CATALOGUE, Format, get_format
from fpconv.render.bits import binary
from fpconv.render.values import value_table
from fpconv.report.text import printable, shortened
from fpconv.scalar.describe import Inspector
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.inspection import Inspection


class FormatsDialog(ModalScreen[list[Format]]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "List or custom format"),
        Binding("escape", "done", "Done"),
    ]

    def __init__(self, shown: Sequence[Format]) -> None:
        super().__init__()
        self._known = list(dict.fromkeys([*CATALOGUE, *shown]))
        self._list = SelectionList[Format](*((_label(f), f, f in shown) for f in self._known))
        self._message = Static("Space shows or hides a format.")

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = "Formats"
            yield self._list
            yield Input(placeholder="add a custom format, such as e6m9", max_length=40)
            yield self._message
        yield Footer()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            fmt = get_format(event.value)
        except Error as error:
            self._message.update(Text(printable(str(error)), "yellow"))
            return
        if fmt not in self._known:
            self._known.append(fmt)
            self._list.add_option((_label(fmt), fmt))
        self._list.select(fmt)
        self.action_done()

    def action_done(self) -> None:
        if chosen := [fmt for fmt in self._known if fmt in self._list.selected]:
            self.dismiss(chosen)
        else:
            self._message.update(Text("Choose at least one format.", "yellow"))


def _label(fmt: Format) -> str:
    return f"{fmt.name:<17}{fmt.exponent_bits:>2} exponent, {fmt.mantissa_bits:>2} mantissa bits"


class ValuesDialog(ModalScreen[int]):
    """Every value of a small format. It answers with the bits of the one chosen."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, fmt: Format, bits: int) -> None:
        super().__init__()
        self._title = f"Every value of {fmt}"
        self._heading, *rows = value_table(Inspector().every_value(fmt), 56)
        self._list = OptionList(*(row.plain.rstrip() for row in rows))
        self._list.highlighted = bits

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = self._title
            yield from (Static(self._heading), self._list)
        yield Footer()

    def on_mount(self) -> None:
        self.call_after_refresh(self._list.scroll_to_highlight)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class CopyDialog(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, found: Inspection, fmt: Format) -> None:
        super().__init__()
        self._title = f"Copy from {fmt}"
        self._forms = {
            "exact": found.exact,
            "shortest": found.shortest,
            "hex": hex_bits(found.bits, fmt),
            "binary": binary(found.bits, fmt),
            "hex float": found.hex_float,
        }

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = self._title
            yield OptionList(*(f"{n:<11}{shortened(text, 44)}" for n, text in self._forms.items()))
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(self._forms.values())[event.option_index])
