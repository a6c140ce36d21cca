"""What is asked of a check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from fpconv.core.errors import UsageError, check_tolerance
from fpconv.core.gates import TOLERANCE

Inputs = str | PathLike[str] | Mapping[str, Any] | Any  # a file, or what `forward` takes


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    inputs: tuple[Inputs, ...] = ()  # each is one forward pass
    prompts: tuple[str, ...] = ()  # together they are one batch
    tolerance: float | None = None  # as the user gave it
    default_tolerance: float = TOLERANCE
    default_kl: float | None = None  # the limit for logits, unless a tolerance is given
    rescaled: bool = False  # then a cast is judged in its target alone, and on the second sample
    say: Callable[[str], None] = lambda stage: None

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)
        if self.inputs and self.prompts:
            raise UsageError("--inputs are all that the model is given; leave out --prompt")
        if not all(isinstance(prompt, str) and prompt.strip() for prompt in self.prompts):
            raise UsageError("a prompt is empty, or is not text; give some words")

    @property
    def allowed_error(self) -> float:
        return self.default_tolerance if self.tolerance is None else float(self.tolerance)
