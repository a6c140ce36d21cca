"""Why a tensor was left as it is, and what a job has to tell its user, as data.

Code branches on a `kind`, and only people read a `detail`.
"""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    """Why a tensor is not cast, or not scaled."""

    NOT_FLOAT = auto()  # it has no values that we could round
    FIXED = auto()  # its file or its neighbours depend on its type
    ASKED = auto()  # a flag says so
    FRAGILE = auto()  # models are known to break if it is narrowed
    RANGE = auto()  # its values would not survive the target's range
    LAYER = auto()  # no scheme is for its kind of layer, as with a norm
    VOCABULARY = auto()  # it is an embedding or an output head, which stay dense in any model
    SHAPE = auto()  # the scheme's blocks do not fit it
    RUNTIME = auto()  # a runtime would not load it scaled, or run it narrowed
    ARITHMETIC = auto()  # a graph's node computes in float32, though its weights may be narrowed


class Reason(NamedTuple):
    kind: Kind
    detail: str  # as a report prints it

    def __str__(self) -> str:
        return self.detail


class Notice(NamedTuple):
    """A line of a report. It is a warning, unless it has a `topic` to be listed under."""

    detail: str
    topic: str | None = None
