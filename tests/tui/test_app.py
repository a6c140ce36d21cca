import asyncio
import functools
import random

from textual import events

from fpconv import get_format
from fpconv.core.formats import BFLOAT16, CATALOGUE, FLOAT16, FLOAT32
from fpconv.core.rounding import Rounding
from fpconv.scalar.dumps import get_packing
from fpconv.scalar.parse import USUAL_FORMATS
from fpconv.tui.app import ConverterApp
from fpconv.tui.state import Converter


def driven(formats=USUAL_FORMATS, text="3.14", **settings):
    """Run a coroutine as a test, with a pilot of the converter at 80x24."""

    def decorate(script):
        async def session():
            app = ConverterApp(Converter(formats, Rounding(), text, **settings))
            app.animation_level = "none"
            async with app.run_test(size=(80, 24)) as pilot:
                await script(pilot)

        return lambda: asyncio.run(session())

    return decorate


async def seen(pilot):
    """The screen's text."""
    await pilot.pause()
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def paste(pilot, text):
    await pilot.press("ctrl+u")
    pilot.app.post_message(events.Paste(text))
    return await seen(pilot)


@driven()
async def test_everything_fits_the_first_screen(pilot):
    screen = await seen(pilot)
    for text in ("0x40091eb851eb851f", "0x4048f5c3", "0x4049", "▼ input", "3.15625", "gap"):
        assert text in screen
    assert "page down" not in screen
    await pilot.press("tab")
    footer = "".join((await seen(pilot)).splitlines()[-2:])
    for key in ("Bit", "Flip", "Next", "Previous", "Rounding", "Saturate", "Flush", "Formats"):
        assert key in footer
    assert "Copy" in footer and "Quit" in footer


@driven()
async def test_typing_updates_every_format(pilot):
    await pilot.press(*"1e")
    assert "not a number" in await seen(pilot)
    await pilot.press("5")
    screen = await seen(pilot)
    for text in ("0x47c35000", "0x47c3", "inf overflow"):
        assert text in screen


@driven()
async def test_a_pattern_belongs_to_one_format(pilot):
    screen = await paste(pilot, "0x4049")
    assert "bits of bfloat16" in screen and "0x40490000" in screen
    await pilot.press("up", "enter")
    screen = await seen(pilot)
    assert "bits of float16" in screen and "2.142578125" in screen
    assert "bits of float32" in await paste(pilot, "0x40490fdb")


@driven()
async def test_bits_flip_by_key_and_by_mouse(pilot):
    entry = pilot.app.screen.entry
    await pilot.press("tab", "right", "space")
    assert entry.value == "0x4069"
    await pilot.press("home", "space")
    assert "-3.640625" in await seen(pilot)

    lines = (await seen(pilot)).splitlines()
    row = next(y for y, line in enumerate(lines) if line.startswith(" fp16"))
    await pilot.click(offset=(lines[row].index("1101001000") + 9, row))
    await pilot.pause()
    assert (entry.value, pilot.app.converter.selected) == ("0xc349", FLOAT16)
    await pilot.click(offset=(2, row - 2))
    await pilot.pause()
    assert (entry.value, pilot.app.converter.selected) == ("0xc349", FLOAT32)


@driven(text="256")
async def test_stepping(pilot):
    await pilot.press("ctrl+n")
    assert "exact     258" in await seen(pilot)
    await pilot.press("tab", "p", "p")
    assert "exact     255" in await seen(pilot)


@driven([FLOAT16], "65520")
async def test_rounding_saturation_and_flushing(pilot):
    assert "0x7c00" in await seen(pilot)
    await pilot.press("ctrl+s")
    assert "it saturated" in await seen(pilot)
    assert "0x6800" in await paste(pilot, "2049")
    await pilot.press("ctrl+r")
    screen = await seen(pilot)
    assert "0x6801" in screen and "nearest-away, saturate" in screen
    assert "0x0011" in await paste(pilot, "1e-6")
    await pilot.press("ctrl+z")
    assert "0 underflow" in await seen(pilot)


@driven([BFLOAT16])
async def test_choosing_and_adding_formats(pilot):
    await pilot.press("ctrl+f", "down", "space", "tab")
    await paste(pilot, "e1m1")
    await pilot.press("enter")
    assert "no format e1m1" in await seen(pilot)
    await paste(pilot, "e6m9")
    await pilot.press("enter")
    assert "0x4124" in await seen(pilot)
    assert pilot.app.converter.formats == [FLOAT32, BFLOAT16, get_format("e6m9")]


@driven([get_format("fp64")])
async def test_one_format_must_stay(pilot):
    await pilot.press("ctrl+f", "space", "escape")
    assert "at least one" in await seen(pilot)


@driven()
async def test_copying_and_quitting(pilot):
    await pilot.press("ctrl+y", "enter")
    assert pilot.app.clipboard == "3.140625"
    await pilot.press("ctrl+y", "down", "down", "enter")
    assert pilot.app.clipboard == "0x4049"
    await pilot.press("escape")
    assert pilot.app.return_code == 0


@driven(CATALOGUE, "[bold")
async def test_what_a_format_cannot_hold_spoils_only_its_row(pilot):
    assert "'[bold': not a number" in await seen(pilot)
    screen = await paste(pilot, "nan")
    assert "float4_e2m1fn has no NaN" in screen and "0x7f" in screen
    await pilot.press("down")
    assert "0x7ff8000000000000" in await seen(pilot)


@driven([*USUAL_FORMATS, *map(get_format, ("e8m0", "e4m3fnuz", "fp4"))])
async def test_no_half_typed_value_or_action_breaks_it(pilot):
    screen, state = pilot.app.screen, pilot.app.converter
    draw = random.Random(0)
    actions = [state.flip, state.next_mode, state.next_saturation, state.toggle_flushing]
    actions += [state.toggle_source, state.toggle_steps, state.toggle_byte_order, state.next_packed]
    actions += [lambda: state.step(-1), lambda: state.step(1)]
    numbers = ("-1.5e-999999999", "0x1.8p+3", "(2^-24)/0", "-snan(0x1)", "1,000.5")
    for text in (*numbers, "0b1_01_1", "ff ff c0 7f", "7e00fc00"):
        for end in range(len(text) + 1):
            state.select_next(1)
            for action in (functools.partial(state.enter, text[:end]), draw.choice(actions)):
                action()
                assert state.describe_input(is_typing=True)
                for panel in (screen.bits, screen.details):
                    assert not [line.plain for line in panel.lines(78) if len(line) > 78]
    await pilot.resize_terminal(30, 8)
    await pilot.press("tab", "space")
    assert pilot.app.is_running


@driven()
async def test_a_byte_dump_is_read_in_the_format_that_is_chosen(pilot):
    assert "select fp32 and press ^o" in await paste(pilot, "00 00 c0 3f")
    await pilot.press("up", "up", "up", "ctrl+o")
    screen = await seen(pilot)
    assert "from fp32, little-endian" in screen and "0x3fc00000" in screen and "0x3e00" in screen
    await pilot.press("ctrl+e")
    assert "0x0000c03f" in await seen(pilot)
    await pilot.press("ctrl+o")
    assert "press ^o" in await seen(pilot)


@driven([FLOAT32], "3c004000", source=get_packing("half2"))
async def test_packed_values_take_turns(pilot):
    screen = await seen(pilot)
    assert "low half, 1 of 2" in screen and "0x40000000" in screen
    await pilot.press("ctrl+g")
    assert "0x3f800000" in await seen(pilot)
    await pilot.press("tab", "space")
    screen = await seen(pilot)
    assert "from fp32" in screen and "0x3e00" in screen


@driven([FLOAT16], "2048 + 1 + 1")
async def test_each_step_can_be_rounded(pilot):
    assert "exact     2050" in await seen(pilot)
    await pilot.press("ctrl+t")
    screen = await seen(pilot)
    assert "exact     2048" in screen and "2.  2048 + 1 = 2049, stored as 2048" in screen


@driven([FLOAT16, get_format("e4m3")], "448")
async def test_a_value_is_picked_from_the_list(pilot):
    await pilot.press("ctrl+l")
    assert "0 1111 101  416" in await seen(pilot)
    await pilot.press("up", "enter")
    assert "0x5e80" in await seen(pilot)
    await pilot.press("up", "ctrl+l")
    assert "Every value" not in await seen(pilot)
