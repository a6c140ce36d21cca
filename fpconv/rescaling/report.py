"""What rescaling found and did, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fpconv.core.errors import counted, some_of
from fpconv.core.gates import Verdict
from fpconv.report.document import Document
from fpconv.report.result import Documented
from fpconv.shifts.constraints import Site
from fpconv.shifts.solve import Stuck
from fpconv.shifts.tensors import Shift

ConfigKey = tuple[str, ...]


@dataclass
class Cost:
    """What the shifted weights lose in the target format."""

    values: int = 0
    subnormals: int = 0  # that were not so before
    worst_tensor: str | None = None
    worst_error: float = 0.0  # relative


@dataclass
class RescaledModel:
    """What rescaling found for one model."""

    name: str  # its subfolder in a pipeline, or else empty
    samples: list[str]
    shifts: dict[str, Shift] = field(default_factory=dict)
    peak: float = 0.0  # the largest activation in 16 bits
    peak_site: Site | None = None
    shifted_peak: float = 0.0
    cost: Cost = field(default_factory=Cost)
    epsilons: dict[ConfigKey, tuple[float, float]] = field(default_factory=dict)  # old and new
    drift: float | None = None  # the outputs' relative change in float32, if it was measured
    error: float | None = None  # and their error in the target
    stuck: list[Stuck] = field(default_factory=list)
    problem: str | None = None  # how it fails in spite of the shifts
    warnings: list[str] = field(default_factory=list)

    @property
    def keep(self) -> list[str]:
        """The tensors that make or take the values which still overflow."""
        return list(dict.fromkeys(name for value in self.stuck for name in value.weights))

    @property
    def way_out(self) -> str:
        """What to do about the first value that is stuck."""
        keep = f"keep {some_of(self.keep, 2)} in float32, or " if self.keep else ""
        return f"{why_stuck(self.stuck[0])}; {keep}use bfloat16"

    def about(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "samples": self.samples,
            "peak": self.peak,
            "peak_in": self.peak_site and self.peak_site.place,
            "shifted_peak": self.shifted_peak,
            "cost": asdict(self.cost),
            "epsilons": {
                ".".join(key): {"from": old, "to": new} for key, (old, new) in self.epsilons.items()
            },
            "float32_change": self.drift,
            "relative_error": self.error,
            "problem": self.problem,
            "stuck": [
                {
                    **value.site._asdict(),
                    "peak": value.peak,
                    "pinned_by": value.pinned_by and value.pinned_by._asdict(),
                }
                for value in self.stuck
            ],
            "keep_in_float32": self.keep,
        }


def why_stuck(value: Stuck) -> str:
    reason = f"{value.pinned_by} needs it unscaled" if value.pinned_by else "no shift can lower it"
    return f"{value.site} reaches {value.peak:,.0f}, and {reason}"


@dataclass(repr=False)
class RescaleReport(Documented):
    """What rescaling found. `models` has an entry for each model of the source."""

    source: str
    target: str
    models: list[RescaledModel]

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def failure(self) -> str | None:
        """Why it failed, in one line."""
        model = next((model for model in self.models if model.problem), None)
        if model is None:
            return None
        cause = (
            f"no shift helps: {model.way_out}" if model.stuck else f"{model.problem}; try bfloat16"
        )
        return f"{self.source}: {model.about(cause)}"

    @property
    def verdict(self) -> Verdict:
        return Verdict("--rescale", [], self.failure)

    @property
    def ways_out(self) -> dict[str, str]:
        """By model, what to do if it overflows on a sample that the trace did not see."""
        trace_more = "trace more with --prompt or --inputs"
        return {model.name: model.way_out if model.stuck else trace_more for model in self.models}

    @property
    def shifts(self) -> dict[str, Shift]:
        """The shifts, by tensor name."""
        return {name: shift for model in self.models for name, shift in model.shifts.items()}

    @property
    def config_edits(self) -> dict[str, dict[ConfigKey, float]]:
        """The new epsilons, by the path of their config within the source."""
        return {
            f"{model.name}/config.json".lstrip("/"): {k: new for k, (_, new) in edits.items()}
            for model in self.models
            if (edits := model.epsilons)
        }

    def edit_config(self, path: str, config: dict[str, Any]) -> None:
        for (*parents, key), value in self.config_edits.get(path, {}).items():
            section = config
            for parent in parents:
                section = section[parent]
            section[key] = value

    @property
    def warnings(self) -> list[str]:
        own = [model.about(text) for model in self.models for text in model.warnings]
        scale = "the original's LoRAs and hidden states do not fit the rescaled model"
        return [scale, *own] if self.shifts and self.ok else own

    def document(self) -> Document:
        from fpconv.rescaling.document import rescale_document

        return rescale_document(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "ok": self.ok,
            "failure": self.failure,
            "shifts": {name: shift.to_dict() for name, shift in self.shifts.items()},
            "models": [model.to_dict() for model in self.models],
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        shifted = f"{self.source}: {counted(len(self.shifts), 'tensor')} shifted"
        return f"<RescaleReport: {self.failure or shifted}>"
