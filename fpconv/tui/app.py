"""The converter's screen: keys and clicks go to a `Converter`, and the panels draw it."""

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Input

from fpconv.core.errors import Error
from fpconv.core.formats import Format
from fpconv.report.text import shortened
from fpconv.tui.dialogs import CopyDialog, FormatsDialog, ValuesDialog
from fpconv.tui.panels import BitsPanel, DetailsPanel
from fpconv.tui.state import Converter


class _TwoRowFooter(Footer):
    """Keeps every key in view at 80 columns."""

    def compose(self) -> ComposeResult:
        keys = list(super().compose())
        self.styles.grid_size_columns = max(-(-len(keys) // 2), 1)
        yield from keys


class ConverterScreen(Screen[None]):
    AUTO_FOCUS = "Input"
    # The plain letters work wherever they would not be typed into the value.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "Bits/value", priority=True),
        Binding("up,k", "change('select_next', -1)", "Format", key_display="↑↓", priority=True),
        Binding("down,j", "change('select_next', 1)", show=False, priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
        Binding("ctrl+o,o", "change('toggle_source')", "From"),
        Binding("ctrl+r,r", "change('next_mode')", "Rounding"),
        Binding("ctrl+s,s", "change('next_saturation')", "Saturate"),
        Binding("ctrl+z,z", "change('toggle_flushing')", "Flush"),
        Binding("ctrl+n,n,plus", "change('step', 1)", "Next/Previous", key_display="^n^p"),
        Binding("ctrl+p,p,minus", "change('step', -1)", show=False),
        Binding("ctrl+f", "formats", "Formats", priority=True),
        Binding("f", "formats", show=False),
        Binding("ctrl+y,y,c", "copy", "Copy"),
        # The screen offers each of these where it applies.
        Binding("ctrl+t,t", "change('toggle_steps')", show=False),
        Binding("ctrl+e", "change('toggle_byte_order')", show=False, priority=True),
        Binding("e", "change('toggle_byte_order')", show=False),
        Binding("ctrl+g,g", "change('next_packed')", show=False),
        Binding("ctrl+l,v", "values", show=False),
        Binding("escape,q", "app.quit", "Quit"),
    ]

    def __init__(self, converter: Converter) -> None:
        super().__init__()
        self.converter = converter
        self.entry = Input()
        self._last_text: str | None = None  # the last text that the box and the converter agreed on
        self.bits = BitsPanel(converter)
        self.details = DetailsPanel(converter)

    def compose(self) -> ComposeResult:
        yield from (self.entry, self.bits, self.details, _TwoRowFooter())

    def on_input_changed(self) -> None:
        # The box also reports the text that `_redraw` put there, which is not news.
        if self.entry.value != self._last_text:
            self.on_input_submitted()

    def on_input_submitted(self) -> None:
        self._last_text = self.entry.value
        self.converter.enter(self.entry.value)
        self._redraw()

    def on_mount(self) -> None:
        self._redraw()

    def on_descendant_focus(self) -> None:
        self._redraw()

    def on_bits_panel_changed(self) -> None:
        self._redraw()

    def action_change(self, method: str, *arguments: int) -> None:
        """Call a method of the converter, and show what came of it."""
        getattr(self.converter, method)(*arguments)
        self._redraw()

    def action_page(self, step: int) -> None:
        self.details.scroll_relative(y=step * (self.details.size.height - 1), animate=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Otherwise Ctrl-E goes to the end of the value, as in a shell.
        return parameters != ("toggle_byte_order",) or self.converter.has_byte_order

    def action_values(self) -> None:
        state = self.converter
        try:
            dialog = ValuesDialog(state.selected, state.current.bits if state.current else 0)
        except Error as error:
            self.notify(str(error), severity="warning")
        else:
            self.app.push_screen(dialog, self._set_bits)

    def action_formats(self) -> None:
        self.app.push_screen(FormatsDialog(self.converter.formats), self._show)

    def action_copy(self) -> None:
        if self.converter.current and not self.converter.problem:
            self.app.push_screen(CopyDialog(self.converter.current), self._copy)
        else:
            self.notify("There is no value to copy.", severity="warning")

    def _show(self, formats: list[Format] | None) -> None:
        if formats:
            self.converter.show(formats)
            self._redraw()

    def _set_bits(self, bits: int | None) -> None:
        if bits is not None:
            self.converter.set_bits(bits)
            self._redraw()

    def _copy(self, text: str | None) -> None:
        if text:
            self.app.copy_to_clipboard(text)
            self.notify(f"Copied {shortened(text, 30)}", timeout=2)

    def _redraw(self) -> None:
        state = self.converter
        if state.text != self._last_text:
            self.entry.value = self._last_text = state.text
            self.entry.select_all()  # so that typing replaces it
        self.entry.border_title = Text(
            shortened(state.describe_input(self.focused is self.entry), 72)
        )
        self.entry.border_subtitle = self._settings()
        self.bits.redraw()
        self.details.redraw()

    def _settings(self) -> str:
        rounding = self.converter.rounding
        saturation = {None: [], True: ["saturate"], False: ["no saturate"]}[rounding.saturate]
        flushing = ["flush subnormals"] * rounding.flush_subnormals
        steps = ["each step"] * self.converter.steps
        return ", ".join([rounding.mode, *saturation, *flushing, *steps])


class ConverterApp(App[None]):
    TITLE = "fpconv inspect"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(self, converter: Converter) -> None:
        super().__init__()
        self.converter = converter

    def get_default_screen(self) -> ConverterScreen:
        return ConverterScreen(self.converter)
