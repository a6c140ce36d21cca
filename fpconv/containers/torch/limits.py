"""What a PyTorch file may ask of its reader, and the words for one that cannot be read."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from fpconv.core.errors import Error, InputError, first_line

MAX_PICKLE_BYTES = 1_000_000_000  # also the most that it may ask a loader to allocate
MAX_INFLATION = 50  # of a compressed pickle, past its first megabyte
MAX_OPCODES = 100_000_000
MAX_OBJECTS = 10_000_000
MAX_STACK = 2_000_000  # values that wait to be put in a container
MAX_CLASS_NAME = 1000
MAX_DEPTH = 100
MAX_PICKLE_DEPTH = 20 * MAX_DEPTH  # of opcodes, several of which may make one level of objects
MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 256
MAX_NAME_CHARACTERS = 100_000_000  # of all the tensors together
MAX_SAME_NAME = 100
MAX_EXPANSION = 1000  # values that views show for each byte stored, past the first 2^32


class LimitError(Exception):
    def __init__(self, limit: int, unit: str) -> None:
        super().__init__(f"it is past the limit of {limit:,} {unit}")


class UnsupportedError(Exception):
    """A file uses what fpconv does not read, though it may well be sound."""


# What malformed structure raises, in our parsers and in the standard library's.
_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    NotImplementedError,
    struct.error,
    zipfile.BadZipFile,
)


def damaged(where: object, cause: str) -> InputError:
    return InputError(f"{where}: it is damaged or cut short ({cause}); download or save it again")


@contextmanager
def explain_errors(where: object) -> Iterator[None]:
    """Turn whatever is wrong with a file's structure into one line."""
    try:
        try:
            yield
        except RecursionError:
            raise LimitError(MAX_DEPTH, "levels of nesting") from None
    except Error:
        raise
    except (LimitError, UnsupportedError) as error:
        raise InputError(
            f"{where}: {error}; if you trust it, load it with torch and save a plain state_dict"
        ) from None
    except _MALFORMED as error:
        raise damaged(where, first_line(error)) from error
