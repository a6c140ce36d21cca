"""Reading a text file that the user gave a language model. This imports no torch."""

from pathlib import Path

from fpconv.core.errors import InputError, first_line
from fpconv.source.source import StrPath

_MOST_TEXT = 8_000_000  # characters


def read_text(path: StrPath) -> str:
    """Read UTF-8 text, with or without a byte order mark, and with any line endings."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_TEXT + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)}); check the path") from error
    except UnicodeError as error:
        raise InputError(f"{path}: it is not UTF-8 text; save it as that") from error
    if len(text) > _MOST_TEXT:
        raise InputError(f"{path}: it has over {_MOST_TEXT:,} characters; 50,000 are plenty")
    return text
