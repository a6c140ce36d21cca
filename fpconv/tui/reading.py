"""The title of the value's box: how the text was read, and the keys that read it another way."""

from fpconv.scalar.dumps import find_bytes
from fpconv.scalar.hints import as_bits, is_calculation
from fpconv.scalar.inspection import format_of
from fpconv.scalar.parse import ambiguity
from fpconv.tui.state import Converter


def reading(state: Converter, is_typing: bool) -> str:
    if state.source:
        return _in_source(state, state.source.format.short_name)
    if state.pattern_format and not state.problem:
        offer = is_typing and state.pattern_format != state.selected
        return (
            f"bits of {state.pattern_format}" + f" (enter reads them as {state.selected})" * offer
        )
    found = as_bits(state.text, [state.selected, *state.formats])
    if found and (fmt := format_of(found)) in state.formats:
        keys = "press ^o" if fmt == state.selected else f"select {fmt.short_name} and press ^o"
        return f"value (as {fmt.short_name} bits it is {found.shortest}: {keys})"
    if is_calculation(state.text, state.selected):
        if state.steps:
            return "each step is rounded (^t rounds once, at the end)"
        return "worked out exactly, then rounded (^t rounds each step)"
    return (not state.problem and ambiguity(state.text)) or "value"


def has_byte_order(state: Converter) -> bool:
    return bool(state.source and state.source.format.bits > 8 and find_bytes(state.text))


def _in_source(state: Converter, name: str) -> str:
    parts = [f"from {name}"]
    if state.values and (place := state.values[state.index].reading):
        parts.append(place + " (^e swaps)" * has_byte_order(state))
    if len(state.values) > 1:
        parts.append(f"{state.index + 1} of {len(state.values)} (^g next)")
    return ", ".join(parts)
