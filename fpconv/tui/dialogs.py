"""The converter's pop-ups: choosing formats, a value from a list, and what to copy."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Footer, Input, OptionList, SelectionList, Static

from fpconv.core.errors import Error
from fpconv.core.formats import CATALOGUE, Format, get_format
from fpconv.report.text import printable, shortened
from fpconv.scalar.describe import Inspector
from fpconv.scalar.inspection import Inspection
from fpconv.scalar.view import binary, value_table

Choice = TypeVar("Choice")


class _Dialog(ModalScreen[Choice]):
    """A titled box of widgets, above a footer of its keys."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, title: str, *widgets: Widget) -> None:
        super().__init__()
        self._box = Vertical(*widgets)
        self._box.border_title = title

    def compose(self) -> ComposeResult:
        yield from (self._box, Footer())


class FormatsDialog(_Dialog[list[Format]]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "List or custom format"),
        Binding("escape", "done", "Done"),
    ]

    def __init__(self, shown: Sequence[Format]) -> None:
        self._known = list(dict.fromkeys([*CATALOGUE, *shown]))
        self._list = SelectionList[Format](*((_label(f), f, f in shown) for f in self._known))
        self._message = Static("Space shows or hides a format.")
        custom = Input(placeholder="add a custom format, such as e6m9", max_length=40)
        super().__init__("Formats", self._list, custom, self._message)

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


class ValuesDialog(_Dialog[int]):
    """Every value of a small format. It answers with the bits of the one chosen."""

    def __init__(self, fmt: Format, bits: int) -> None:
        heading, *rows = value_table(Inspector().every_value(fmt), 56)
        self._list = OptionList(*(row.plain.rstrip() for row in rows))
        self._list.highlighted = bits
        super().__init__(f"Every value of {fmt}", Static(heading), self._list)

    def on_mount(self) -> None:
        self.call_after_refresh(self._list.scroll_to_highlight)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class CopyDialog(_Dialog[str]):
    def __init__(self, found: Inspection) -> None:
        self._forms = {
            "exact": found.exact,
            "shortest": found.shortest,
            "hex": found.hex_bits,
            "binary": binary(found.bits, found.fmt),
            "hex float": found.hex_float,
        }
        rows = (f"{name:<11}{shortened(text, 44)}" for name, text in self._forms.items())
        super().__init__(f"Copy from {found.fmt}", OptionList(*rows))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(self._forms.values())[event.option_index])
