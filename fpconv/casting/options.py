"""What a cast was asked to do to values, checked once and then passed around as plain data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fpconv.core.errors import UsageError, did_you_mean, some_of
from fpconv.core.formats import BY_NAME, Format, get_format
from fpconv.core.gates import Gate
from fpconv.core.rounding import Rounding
from fpconv.core.schemes import SCHEMES, Scheme
from fpconv.kernels.backends import check_backend
from fpconv.kernels.conversion import carrier_of
from fpconv.kernels.stats import EVENTS, Stats
from fpconv.kernels.threads import thread_count
from fpconv.quant.layouts import WRITTEN_PRODUCERS, written_layout

Target = Format | Scheme
Strings = str | Iterable[str]
Rules = Strings | Mapping[str, object]
Progress = Callable[[int, int], None]  # bytes done, bytes in all
Flags = Mapping[str, Any]  # a public function's arguments, by name


@dataclass(frozen=True)
class CastOptions:
    target: Format  # with a scheme, that of its elements
    _: KW_ONLY
    scheme: Scheme | None = None
    layout: str = WRITTEN_PRODUCERS[0]
    scale_search: bool = True
    rules: tuple[tuple[str, Target], ...] = ()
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
        return CastOptions.to(
            get_target(flags["to"]),
            layout=flags.get("layout", WRITTEN_PRODUCERS[0]),
            scale_search=flags.get("scale_search", True),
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

    @staticmethod
    def to(target: Target, **settings: Any) -> "CastOptions":
        if isinstance(target, Scheme):
            return CastOptions(target.element, scheme=target, **settings)
        return CastOptions(target, **settings)

    @property
    def scaling(self) -> list[Scheme]:
        """The schemes that --to and --rule name."""
        targets = (self.scheme, *(target for _, target in self.rules))
        return [target for target in targets if isinstance(target, Scheme)]

    @property
    def name(self) -> str:
        """Of the target."""
        return (self.scheme or self.target).name

    @property
    def short_name(self) -> str:
        return self.scheme.name if self.scheme else self.target.short_name

    def keeps(self, stats: Stats) -> str | None:
        """Why `--keep-on` keeps a tensor whose cast would cost this, if it does."""
        return next((f"--keep-on {gate}" for gate in self.keep_on if gate.is_met(stats)), None)

    def __post_init__(self) -> None:
        for target in (self.target, *(fmt for _, fmt in self.rules)):
            if isinstance(target, Format):
                self.rounding.check(target)
                carrier_of(target)
        check_backend(self.backend)
        thread_count(self.threads)
        self._check_scaling()

    def _check_scaling(self) -> None:
        layout = self.layout
        if layout not in WRITTEN_PRODUCERS:
            raise UsageError(
                f"unknown layout {layout!r}{did_you_mean(str(layout), WRITTEN_PRODUCERS)}; "
                f"choose from {', '.join(WRITTEN_PRODUCERS)}"
            )
        plain = [] if layout == WRITTEN_PRODUCERS[0] else [self.target]
        targets: Sequence[Target] = self.scaling or plain
        held = [scheme for scheme in SCHEMES.values() if written_layout(layout, scheme)]
        if misfit := next((target for target in targets if target not in held), None):
            raise UsageError(
                f"fpconv writes no {misfit} in the {layout} layout; "
                f"use the scheme --to {some_of(map(str, held))}, or leave out --layout"
            )
        if self.scaling and self.rounding != Rounding():
            raise UsageError(
                f"{self.scaling[0]} always rounds to nearest and saturates; "
                "leave out the flags for rounding"
            )


def get_target(name: object) -> Target:
    """The scheme or the format of this name."""
    key = str(name).strip().lower()
    if key in SCHEMES:
        return SCHEMES[key]
    try:
        return get_format(name)
    except UsageError:
        hint = did_you_mean(key, (*BY_NAME, *SCHEMES))
        if hint == did_you_mean(key, BY_NAME):
            raise
        raise UsageError(f"unknown format {key!r}{hint}; `fpconv formats` lists them") from None


def as_tuple(strings: Strings | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def parse_gates(conditions: Strings | None) -> tuple[Gate, ...]:
    """They are given as a list, or separated by commas."""
    texts = [text for item in as_tuple(conditions) for text in item.split(",") if text.strip()]
    gates = dict.fromkeys(map(Gate.parse, texts))
    return tuple(sorted(gates, key=lambda gate: EVENTS.index(gate.event)))


def parse_rules(rules: Rules | None) -> tuple[tuple[str, Target], ...]:
    """Rules, given as "GLOB=FORMAT" strings or as a mapping."""
    if isinstance(rules, Mapping):
        return tuple((pattern, get_target(name)) for pattern, name in rules.items())
    parsed = []
    for rule in as_tuple(rules):
        pattern, _, name = rule.rpartition("=")
        if not (pattern and name):
            raise UsageError(f"the rule {rule!r} is not GLOB=FORMAT; write it like '*.bias=fp32'")
        parsed.append((pattern.strip(), get_target(name)))
    return tuple(parsed)
