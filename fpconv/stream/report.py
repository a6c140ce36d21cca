"""What a cast did to one tensor."""

from dataclasses import dataclass
from typing import Any

from fpconv.core.reasons import Reason
from fpconv.core.stats import Stats


@dataclass(slots=True)
class TensorReport:
    """One tensor's row. If it was kept for its range, `stats` are those of the averted cast."""

    name: str
    shape: tuple[int, ...]
    source: str  # a format's name, or a type such as "int64"
    target: str
    reason: Reason | None  # why it was left as it is
    stats: Stats
    scaled: bool = False  # it was decoded from `source` elements and their scales
    loaded_as: str | None = None  # a narrower format that its loader will cast it to
    on_load: Stats | None = None  # what that will cost

    @property
    def kept(self) -> str | None:
        """Why it was left as it is, in words."""
        return self.reason.detail if self.reason else None

    @property
    def was_cast(self) -> bool:
        return not self.reason and (self.source != self.target or bool(self.stats.inexact))

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": list(self.shape),
            "from": self.source,
            "to": self.target,
            "kept": self.kept,
            **({"scaled": True} if self.scaled else {}),
            **({"loaded_as": self.loaded_as} if self.loaded_as else {}),
            **self.stats.to_dict(),
        }
