"""What fpconv raises. A message is one line: the file, the cause, and the way out."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from math import inf
from numbers import Real
from typing import Any


class Error(Exception):
    """The base of every error that fpconv raises on purpose."""

    exit_code = 1


class UsageError(Error, ValueError):
    """The request makes no sense, whatever the data."""

    exit_code = 2


class InputError(Error):
    """The source is missing, damaged, or not something that fpconv converts."""


class UnscalableWeightError(InputError):
    """A weight holds a value, such as NaN, for which a scheme has no scale."""


class OutputError(Error):
    """The output could not be written."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is needed."""


class GateError(Error):
    """A gate such as `fail_on` or `tolerance` failed. `report` holds the evidence."""

    exit_code = 3

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({first_line(error)}): "
            f"run pip install 'fpconv[{extra}]'"
        ) from error


def check_tolerance(tolerance: Any) -> float | None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < inf):
        raise UsageError(
            f"the tolerance {tolerance!r} is not a relative error; give a number such as 0.01"
        )
    return None if tolerance is None else float(tolerance)


def check_choice(noun: str, given: str, choices: Collection[str]) -> str:
    """Return `given`, or raise UsageError with the nearest of `choices` and the rest."""
    if given not in choices:
        raise UsageError(
            f"unknown {noun} {given!r}{did_you_mean(str(given), choices)}; "
            f"choose from {', '.join(choices)}"
        )
    return given


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut down to fit inside one of our messages."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    line = text.strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return line if len(line) <= 160 else line[:157] + "..."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """' (did you mean X?)' for the nearest choice, or nothing if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def some_of(names: Iterable[str], most: int = 3) -> str:
    """'a, b, c and 4 more', for messages that must stay short."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def counted(count: int, noun: str) -> str:
    """'1 tensor' or '1,200 tensors'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shell_words(*words: str) -> str:
    """Quote words for the user's shell, as part of a command that a message suggests."""
    return " ".join(map(_quote_for_windows, words)) if os.name == "nt" else shlex.join(words)


def _quote_for_windows(word: str) -> str:
    """Use double quotes, the only kind that both cmd and PowerShell take.

    No escape suits both, so what either would act on inside them becomes a wildcard.
    """
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    inert = re.sub(r'["$`\u201c-\u201e\r\n]|%(?=.*%)', "?", word)
    return '"' + re.sub(r"(\\+)$", r"\1\1", inert) + '"'
