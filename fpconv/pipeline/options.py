"""What a cast was asked to do, checked once and then passed around as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fpconv.errors import UsageError, did_you_mean
from fpconv.formats import Format, get_format
from fpconv.kernels.backends import check_backend
from fpconv.kernels.conversion import carrier_of
from fpconv.kernels.stats import EVENTS, Stats
from fpconv.kernels.threads import thread_count
from fpconv.rounding import Rounding

Strings = str | Iterable[str]
Rules = Strings | Mapping[str, object]
Progress = Callable[[int, int], None]  # bytes done, bytes in all


@dataclass(frozen=True)
class CastOptions:
    target: Format
    rules: tuple[tuple[str, Format], ...] = ()
    keep: tuple[str, ...] = ()
    narrow_fragile: bool = False
    keep_on: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    rounding: Rounding = field(default_factory=Rounding)
    seed: int = 0
    backend: str = "auto"
    threads: int | None = None
    profile: bool = False  # also count exponents

    @staticmethod
    def parse(flags: Mapping[str, Any]) -> "CastOptions":
        """From a public function's arguments, of which it takes those that it knows."""
        return CastOptions(
            get_format(flags["to"]),
            rules=parse_rules(flags["rule"]),
            keep=as_tuple(flags["keep"]),
            narrow_fragile=flags["all"],
            keep_on=parse_events(flags["keep_on"]),
            fail_on=parse_events(flags["fail_on"]),
            rounding=Rounding.of(flags["rounding"], flags["saturate"], flags["flush_subnormals"]),
            seed=flags["seed"],
            backend=flags["backend"],
            threads=flags["threads"],
            profile=flags.get("html") is not None,
        )

    def keeps(self, stats: Stats) -> str | None:
        """Why `--keep-on` keeps a tensor whose cast would cost this, if it does."""
        return next((f"--keep-on {event}" for event in self.keep_on if getattr(stats, event)), None)

    def __post_init__(self) -> None:
        for target in (self.target, *(fmt for _, fmt in self.rules)):
            self.rounding.check(target)
            carrier_of(target)
        check_backend(self.backend)
        thread_count(self.threads)


def as_tuple(strings: Strings | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def parse_events(events: Strings | None, allowed: tuple[str, ...] = EVENTS) -> tuple[str, ...]:
    """Event names, given as a list or separated by commas."""
    names = [name.strip().lower() for item in as_tuple(events) for name in item.split(",")]
    for name in filter(None, names):
        if name not in allowed:
            raise UsageError(
                f"unknown event {name!r}{did_you_mean(name, allowed)}; "
                f"choose from {', '.join(allowed)}"
            )
    return tuple(event for event in allowed if event in names)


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
