"""What a cast was asked to do to values, checked once and then passed around as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fpconv.errors import UsageError
from fpconv.formats import Format, get_format
from fpconv.kernels.backends import check_backend
from fpconv.kernels.conversion import carrier_of
from fpconv.kernels.stats import EVENTS, Stats
from fpconv.kernels.threads import thread_count
from fpconv.pipeline.gates import Gate
from fpconv.rounding import Rounding

Strings = str | Iterable[str]
Rules = Strings | Mapping[str, object]
Progress = Callable[[int, int], None]  # bytes done, bytes in all
Flags = Mapping[str, Any]  # a public function's arguments, by name


@dataclass(frozen=True)
class CastOptions:
    target: Format
    _: KW_ONLY
    rules: tuple[tuple[str, Format], ...] = ()
    keep: tuple[str, ...] = ()
    narrow_fragile: bool = False
    keep_on: tuple[Gate, ...] = ()
    fail_on: tuple[Gate, ...] = ()
    rounding: Rounding = field(default_factory=Rounding)
    seed: int = 0
    backend: str = "auto"
    threads: int | None = None
    profile: bool = False  # also count exponents

    @staticmethod
    def parse(flags: Flags) -> "CastOptions":
        """It takes the flags that it knows, and leaves the rest to other records."""
        return CastOptions(
            get_format(flags["to"]),
            rules=parse_rules(flags["rule"]),
            keep=as_tuple(flags["keep"]),
            narrow_fragile=flags["all"] or flags.get("rescale", False),
            keep_on=parse_gates(flags["keep_on"]),
            fail_on=parse_gates(flags["fail_on"]),
            rounding=Rounding.of(flags["rounding"], flags["saturate"], flags["flush_subnormals"]),
            seed=flags["seed"],
            backend=flags["backend"],
            threads=flags["threads"],
            profile=flags.get("html") is not None,
        )

    @property
    def scaling(self) -> None:
        return None

    @property
    def name(self) -> str:
        """Of the target."""
        return self.target.name

    @property
    def short_name(self) -> str:
        return self.target.short_name

    def keeps(self, stats: Stats) -> str | None:
        """Why `--keep-on` keeps a tensor whose cast would cost this, if it does."""
        return next((f"--keep-on {gate}" for gate in self.keep_on if gate.is_met(stats)), None)

    def __post_init__(self) -> None:
        for target in (self.target, *(fmt for _, fmt in self.rules)):
            self.rounding.check(target)
            carrier_of(target)
        check_backend(self.backend)
        thread_count(self.threads)


def as_tuple(strings: Strings | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def parse_gates(conditions: Strings | None) -> tuple[Gate, ...]:
    """They are given as a list, or separated by commas."""
    texts = [text for item in as_tuple(conditions) for text in item.split(",") if text.strip()]
    gates = dict.fromkeys(map(Gate.parse, texts))
    return tuple(sorted(gates, key=lambda gate: EVENTS.index(gate.event)))


def parse_rules(rules: Rules | None) -> tuple[tuple[str, Format], ...]:
    """Rules, given as "GLOB=FORMAT" strings or as a mapping."""
    if isinstance(rules, Mapping):
        return tuple((pattern, get_format(name)) for pattern, name in rules.items())
    parsed = []
    for rule in as_tuple(rules):
        pattern, _, name = rule.rpartition("=")
        if not (pattern and name):
            raise UsageError(f"the rule {rule!r} is not GLOB=FORMAT; write it like '*.bias=fp32'")
        parsed.append((pattern.strip(), get_format(name)))
    return tuple(parsed)
