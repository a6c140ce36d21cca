"""What a check compares: a saved model, the candidates to judge against it, and in which types."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.core.errors import InputError
from fpconv.core.formats import FLOAT32, Format
from fpconv.inference.saved import SavedModel
from fpconv.options import Options
from fpconv.report.progress import Progress


@dataclass(frozen=True)
class Comparison:
    """A candidate may be the source itself.

    With `target`, all of a candidate is cast to it. Without, it runs as its loader loads it.
    A cast's output keeps in float32 what both the cast and the loader do, unless it was rescaled.
    """

    source: SavedModel
    candidates: Sequence[SavedModel]
    target: Format | None
    options: Options
    is_cast: bool = False

    @property
    def forced(self) -> Format | None:
        """The format that every tensor of a candidate runs in, if there is one."""
        return None if self.is_cast and not self.options.rescale else self.target

    @property
    def loaded_in(self) -> Format | None:
        """What a candidate's loader is asked for. Only float32 leaves every value to be cast."""
        return FLOAT32 if self.forced else self.target

    def tolerance(self, candidate: SavedModel, bits: int | None = None) -> Tolerance:
        """Choose a candidate's limits. `bits` is its narrowest weights', if its files say so."""
        scaled = [] if candidate is self.source else [candidate.quantised_bits, bits]
        # What the source of a cast had lost is in the reference too, so it earns no allowance.
        if scaled and not self.is_cast:
            scaled.append(self.source.quantised_bits)
        return replace(Tolerance.of(self.options, scaled), as_loaded=self.target is None)

    def judge_unloadable(self, candidate: SavedModel, error: InputError) -> ModelCheck:
        """Fail a cast's output that does not load. For any other model, that is an error."""
        if not self.is_cast:
            raise error
        cause = str(error).removeprefix(f"{candidate.label}: ").rpartition("; ")[0]
        return ModelCheck("", self.source.class_name, problem=cause)

    def say(self, stage: str) -> None:
        Progress.of(self.options.progress).stage(self.source.about(stage))
