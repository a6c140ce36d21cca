"""Draw docs/converter.svg from the running converter: python scripts/screenshot_converter.py"""

import asyncio
import os
import re
from pathlib import Path

from fpconv.core.rounding import Rounding
from fpconv.scalar.parse import USUAL_FORMATS
from fpconv.tui.app import ConverterApp
from fpconv.tui.state import Converter

PICTURE = Path(__file__).parent.parent / "docs" / "converter.svg"


async def screenshot() -> str:
    app = ConverterApp(Converter(USUAL_FORMATS, Rounding()))
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press(*"0.1", "up", "tab", "right", "right")
        await pilot.pause()
        return app.export_screenshot()


if __name__ == "__main__":
    os.environ.pop("NO_COLOR", None)
    # Without its web fonts, the picture loads nothing from elsewhere.
    svg = re.sub(r"@font-face \{.*?\}", "", asyncio.run(screenshot()), flags=re.DOTALL)
    PICTURE.write_text(svg, encoding="utf-8")
    print(PICTURE)
