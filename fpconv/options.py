"""Every option, declared once.

From a field of `Options` follow its command-line flag, its keyword in the public functions, its
part in the stamp of `--resume` and, if it has `needs`, the warning that it did nothing.
"""

import inspect
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, Flag, StrEnum, auto
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from fpconv.core.errors import UsageError, check_choice, check_tolerance
from fpconv.core.formats import BFLOAT16, Format, get_format
from fpconv.core.gates import Gate
from fpconv.core.rounding import Mode, Rounding, draw_seed, get_mode
from fpconv.core.schemes import Scheme, Target, get_target
from fpconv.core.stats import EVENTS, Stats

if TYPE_CHECKING:
    from concurrent.futures import Executor

Strings = str | Iterable[str]
Rules = Strings | Mapping[str, object]
Sample = str | os.PathLike[str] | Mapping[str, Any]  # a file of arrays, or arrays by input name
ProgressCallback = Callable[[int, int], None]  # bytes done, bytes in all
Function = TypeVar("Function", bound=Callable[..., Any])

BACKENDS = ("auto", "numpy", "numba")
ENGINES = ("fpconv", "onnxconverter-common")
MAX_THREADS = 256

_SIZE = re.compile(r"(?i)(?P<number>\d*\.?\d+)\s*((?P<unit>[kmgt])(?P<binary>i)?)?b?")


class Use(Flag):
    """The commands and public functions that take an option."""

    CAST = auto()  # also `cast_file` and `save`
    CAST_MODEL = auto()
    STATS = auto()
    DIFF = auto()
    CHECK = auto()
    LOAD = auto()


class Group(StrEnum):
    """The headings of `fpconv cast --help`, in order."""

    COMMON = "Common"
    TENSORS = "Which tensors are cast"
    GATES = "Gates, which exit 3 and write nothing"
    FILES = "Files"
    SCHEMES = "Scaled schemes"
    RUNNING = "Running a model (--check, --rescale, ONNX)"
    ONNX = "ONNX"
    ROUNDING = "Rounding"
    REPORT = "The report"
    LARGE = "Large jobs"


class Need(Enum):
    """What an option needs to have any effect. The value says that it is missing."""

    GRAPH = "there is no ONNX model here"
    RUN = "no model is run without --check"
    FOLDER = "the output is not a folder"
    EVENT = "it names no event"
    WRITING = "this is a dry run"
    SCHEME = "no scheme is written"
    STOCHASTIC = "the rounding is not stochastic"
    PAGE = "there is no --html page to replace"


class Option(NamedTuple):
    """How the user gives a field of `Options`."""

    default: Any  # as a user would give it, before `parse`
    uses: Use
    help: str | Mapping[Use, str] | None = None  # None if only Python has it
    group: Group = Group.COMMON
    metavar: str | None = None  # None for a switch; N is read as an int, and X as a float
    parse: Callable[[Any], Any] | None = None  # from what was given to the field; it may refuse
    keyword: str = ""  # if it is not the field's name
    needs: tuple[Need, ...] = ()  # without one of these, a warning says that it did nothing
    changes_bytes: bool = True  # so a cast cannot be resumed with another value

    @property
    def flag(self) -> str:
        return "--" + self.keyword.rstrip("_").replace("_", "-")


def option(*args: Any, **settings: Any) -> Any:
    """Declare a field of `Options`. The arguments are those of `Option`."""
    declared = Option(*args, **settings)
    default = declared.parse(declared.default) if declared.parse else declared.default
    return field(default=default, metadata={"option": declared})


def as_tuple(strings: Strings | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def split_commas(strings: Strings | None) -> tuple[str, ...]:
    """List the names that were given one by one, joined by commas, or both."""
    return tuple(filter(None, map(str.strip, ",".join(as_tuple(strings)).split(","))))


def parse_gates(conditions: Strings | None) -> tuple[Gate, ...]:
    gates = dict.fromkeys(map(Gate.parse, split_commas(conditions)))
    return tuple(sorted(gates, key=lambda gate: EVENTS.index(gate.event)))


def parse_rules(rules: Rules | None) -> tuple[tuple[str, Target], ...]:
    """Read rules given as "GLOB=FORMAT" strings or as a mapping."""
    if isinstance(rules, Mapping):
        return tuple((pattern, get_target(name)) for pattern, name in rules.items())
    parsed = []
    for rule in as_tuple(rules):
        pattern, _, name = rule.rpartition("=")
        if not (pattern and name):
            raise UsageError(f"the rule {rule!r} is not GLOB=FORMAT; write it like '*.bias=fp32'")
        parsed.append((pattern.strip(), get_target(name)))
    return tuple(parsed)


def parse_size(size: str | int | None) -> int | None:
    """Read a number of bytes, such as 5GB or 500MiB."""
    if size is None:
        return None
    if parts := _SIZE.fullmatch(str(size).strip()):
        from decimal import Decimal

        power = " kmgt".index((parts["unit"] or " ").lower())
        if count := int(Decimal(parts["number"]) * (1024 if parts["binary"] else 1000) ** power):
            return count
    raise UsageError(f"cannot read the size {size!r}; write it like 5GB or 500MiB")


def parse_samples(inputs: Any) -> tuple[Sample, ...]:
    many = isinstance(inputs, list | tuple)
    samples = tuple(inputs) if many else () if inputs is None else (inputs,)
    for sample in samples:
        if not isinstance(sample, str | os.PathLike | Mapping):
            raise UsageError(
                f"a sample input cannot be of type {type(sample).__name__}; "
                "give the path of a .npz file, or a dict of arrays by input name"
            )
    return samples


def check_backend(backend: str) -> str:
    return check_choice("back end", backend, BACKENDS)


def check_threads(threads: int | None) -> int | None:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise UsageError(f"cannot run on {threads} threads; give a number from 1 to {MAX_THREADS}")
    return threads


def _parse_format(name: object) -> Format | None:
    return None if name is None else get_format(name)


def _parse_variant(variant: str | None) -> str | None:
    if variant is not None and not re.fullmatch(r"[\w-]+", variant):
        raise UsageError(f"the variant {variant!r} cannot be part of a name; try fp16")
    return variant


def _parse_prompts(given: Strings | None) -> tuple[str, ...]:
    prompts = as_tuple(given)
    if not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
        raise UsageError("a prompt is empty, or is not text; give some words")
    return prompts


def _check_divergence(limit: Any) -> float | None:
    if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < float("inf")):
        raise UsageError(f"--max-kl {limit!r} is not a divergence; give a number such as 0.1")
    return None if limit is None else float(limit)


def _parse_convert_io(given: Any) -> bool | tuple[str, ...]:
    return (split_commas(given) or False) if isinstance(given, Iterable) else bool(given)


_CASTS = Use.CAST | Use.CAST_MODEL
_READS = Use.CAST | Use.STATS | Use.LOAD
_PASSES = _CASTS | Use.STATS | Use.DIFF  # over every value
_PAGES = Use.CAST | Use.STATS | Use.CHECK


@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """All that a command was asked to do, parsed and checked. Make one with `parse`."""

    to: Target = BFLOAT16
    output: str | None = None
    # The options that are not at their defaults, by keyword and as they were given.
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)

    force: bool = option(
        False,
        _PAGES,
        {Use.CAST: "Replace an existing output.", _PAGES: "Replace an existing page."},
        needs=(Need.PAGE,),
        changes_bytes=False,
    )
    dry_run: bool = option(
        False, Use.CAST, "Measure and report, but write nothing.", changes_bytes=False
    )
    check: bool = option(
        False, Use.CAST, "Run the result, and write it only if it works.", changes_bytes=False
    )
    rescale: bool = option(
        False, _CASTS, "Repair a model whose activations overflow fp16, then check it."
    )
    select: tuple[str, ...] = option(
        (), Use.STATS, "Read only the tensors that match.", metavar="GLOB", parse=as_tuple
    )
    sort: str | None = option(
        None,
        Use.STATS,
        "Sort by a column, such as max_abs, nan or overflow. fp16:overflow is one format's.",
        metavar="COLUMN",
    )

    keep: tuple[str, ...] = option(
        (), _CASTS, "Leave the tensors that match as they are.", Group.TENSORS, "GLOB", as_tuple
    )
    rules: tuple[tuple[str, Target], ...] = option(
        (),
        _CASTS,
        "Another format for the tensors that match.",
        Group.TENSORS,
        "GLOB=FMT",
        parse_rules,
        keyword="rule",
    )
    drop: tuple[str, ...] = option(
        (),
        Use.CAST | Use.STATS | Use.DIFF,
        "Leave out the tensors, subtrees or files that match.",
        Group.TENSORS,
        "GLOB",
        as_tuple,
    )
    keep_on: tuple[Gate, ...] = option(
        (),
        _CASTS,
        "Leave a tensor as it is if this would happen in it.",
        Group.TENSORS,
        "EVENT",
        parse_gates,
    )
    all: bool = option(
        False,
        _CASTS,
        "Cast even what is kept by default: fragile tensors, "
        "and those that would overflow or vanish.",
        Group.TENSORS,
    )

    fail_on: tuple[Gate, ...] = option(
        (),
        _CASTS | Use.STATS,
        {
            Use.CAST: "Fail if this happens.",
            Use.STATS: "Exit 3 if this happens: nan,inf or 'underflow>0.1%', say.",
        },
        Group.GATES,
        "EVENT",
        parse_gates,
        needs=(Need.EVENT,),
        changes_bytes=False,
    )
    tolerance: float | None = option(
        None,
        _CASTS | Use.DIFF | Use.CHECK,
        {
            Use.CAST: "The relative error allowed in each tensor or, where a model is run, "
            "in its outputs (there 0.01 by default).",
            Use.DIFF: "Exit 3 on a larger relative error in any tensor, a new NaN or infinity, "
            "or names or shapes that do not match.",
            Use.CHECK: "The outputs' relative error. Default: 0.01, or bfloat16's if that is more.",
        },
        Group.GATES,
        "X",
        check_tolerance,
        changes_bytes=False,
    )
    max_kl: float | None = option(
        None,
        Use.CAST | Use.CHECK,
        {
            Use.CAST: "Run the result, as --check does, and allow its predictions this mean KL "
            "divergence.",
            Use.CHECK: "The mean KL divergence allowed in predictions. The default goes by bits.",
        },
        Group.GATES,
        "X",
        _check_divergence,
        changes_bytes=False,
    )

    container: str | None = option(
        None, Use.CAST, "The kind of file to write: {choices}.", Group.FILES, "NAME"
    )
    max_shard_size: int | None = option(
        None,
        Use.CAST,
        "Split into shards of up to SIZE, such as 5GB.",
        Group.FILES,
        "SIZE",
        parse_size,
    )
    variant: str | None = option(
        None,
        Use.CAST,
        "Name the weights as from_pretrained(variant=NAME) expects.",
        Group.FILES,
        "NAME",
        _parse_variant,
    )
    source_format: Format | None = option(
        None,
        _READS,
        "The format of raw bytes, or of a NumPy file that cannot say.",
        Group.FILES,
        "FMT",
        _parse_format,
        keyword="from_",
    )
    key: str | None = option(
        None, _READS, "The subtree of a nested PyTorch file to use.", Group.FILES, "KEY"
    )
    from_a: Format | None = option(
        None, Use.DIFF, "The format of A, if it is raw bytes.", metavar="FMT", parse=_parse_format
    )
    from_b: Format | None = option(
        None, Use.DIFF, "The same for B.", metavar="FMT", parse=_parse_format
    )
    key_a: str | None = option(
        None, Use.DIFF, "The subtree of A, if it is a nested PyTorch file.", metavar="KEY"
    )
    key_b: str | None = option(None, Use.DIFF, "The same for B.", metavar="KEY")

    runtime: str | None = option(
        None,
        Use.CAST | Use.CHECK,
        {
            Use.CAST: "One of {choices}. By default, transformers and each server that can load "
            "the same.",
            Use.CHECK: "The runtime that a scaled OTHER is for, if transformers need not load it.",
        },
        Group.SCHEMES,
        "RUNTIME",
        keyword="for_",
    )
    layout: str | None = option(
        None,
        Use.CAST,
        "One of {choices}. By default, the one that works.",
        Group.SCHEMES,
        "NAME",
    )
    scale_search: bool = option(
        True,
        Use.CAST,
        "Search for each block's scale (the default), or take it from its largest value.",
        Group.SCHEMES,
        needs=(Need.SCHEME,),
    )
    calibrate: bool = option(
        False,
        Use.CAST,
        "Round a language model so that its predictions move least, on text that it writes.",
        Group.SCHEMES,
    )
    calibrate_on: str | os.PathLike[str] | None = option(
        None, Use.CAST, "Calibrate on this text instead, which is quicker.", Group.SCHEMES, "FILE"
    )
    fit: int | None = option(
        None,
        Use.CAST,
        "Calibrate, and widen the weights that matter most until they take SIZE, such as 300MB.",
        Group.SCHEMES,
        "SIZE",
        parse_size,
    )

    inputs: tuple[Sample, ...] = option(
        (),
        _CASTS | Use.CHECK,
        "Sample inputs: a .npz or .safetensors file with an array for each argument.",
        Group.RUNNING,
        "FILE",
        parse_samples,
        needs=(Need.RUN,),
    )
    prompts: tuple[str, ...] = option(
        (),
        Use.CAST | Use.CHECK,
        "Text in place of the built-in sample.",
        Group.RUNNING,
        "TEXT",
        _parse_prompts,
        keyword="prompt",
        needs=(Need.RUN,),
    )

    text: str | os.PathLike[str] | None = option(
        None,
        Use.CAST | Use.CHECK,
        "Judge a language model on this text, in place of the built-in one.",
        Group.RUNNING,
        "FILE",
        needs=(Need.RUN,),
        changes_bytes=False,
    )
    generate: bool = option(
        False,
        Use.CAST | Use.CHECK,
        "Show how each language model continues a prompt, as --verbose and --html do.",
        Group.RUNNING,
        needs=(Need.RUN,),
        changes_bytes=False,
    )

    # True for all inputs and outputs, or patterns for some.
    convert_io: bool | tuple[str, ...] = option(
        False,
        _CASTS,
        "Convert its inputs and outputs too; with names, as in --convert-io 'past*,present*', "
        "only those.",
        Group.ONNX,
        parse=_parse_convert_io,
        needs=(Need.GRAPH,),
    )
    keep_op: tuple[str, ...] = option(
        (),
        _CASTS,
        "Keep nodes of this operator type.",
        Group.ONNX,
        "OP",
        split_commas,
        needs=(Need.GRAPH,),
    )
    weights_only: bool = option(
        False, _CASTS, "Store 16 bits, but compute in float32.", Group.ONNX, needs=(Need.GRAPH,)
    )
    engine: str = option(
        ENGINES[0],
        _CASTS,
        f"{' or '.join(ENGINES)}.",
        Group.ONNX,
        "NAME",
        lambda name: check_choice("engine", name, ENGINES),
        needs=(Need.GRAPH,),
    )
    verify: bool = option(
        True, _CASTS, "Run the model to check it (the default).", Group.ONNX, needs=(Need.GRAPH,)
    )

    mode: Mode = option(
        Mode.NEAREST_EVEN.value,
        _CASTS,
        f"One of {', '.join(Mode)}. The first is the default.",
        Group.ROUNDING,
        "MODE",
        get_mode,
        keyword="rounding",
    )
    saturate: bool | None = option(
        None,
        _CASTS,
        "Overflow gives the largest finite value. On for formats with no infinity.",
        Group.ROUNDING,
    )
    flush_subnormals: bool = option(
        False, _CASTS, "Turn subnormal results into zeros.", Group.ROUNDING
    )
    seed: int | None = option(
        None,
        _CASTS,
        "For stochastic rounding, where by default a new one is drawn and reported, "
        "or for the text of --calibrate.",
        Group.ROUNDING,
        "N",
        needs=(Need.STOCHASTIC,),
    )

    html: str | os.PathLike[str] | None = option(
        None, _PAGES, "Also write the report as a self-contained page.", Group.REPORT, "FILE"
    )

    resume: bool = option(
        False,
        Use.CAST,
        "Go on with a folder's interrupted cast.",
        Group.LARGE,
        needs=(Need.FOLDER, Need.WRITING),
        changes_bytes=False,
    )
    scheduler: str | None = option(
        None,
        Use.CAST,
        "Cast a folder's files on a Dask cluster.",
        Group.LARGE,
        "ADDRESS",
        needs=(Need.FOLDER,),
        changes_bytes=False,
    )
    executor: "Executor | None" = option(None, Use.CAST, needs=(Need.FOLDER,), changes_bytes=False)
    backend: str = option(
        BACKENDS[0],
        _PASSES,
        "auto (the default), numpy or numba. The results are the same.",
        Group.LARGE,
        "NAME",
        check_backend,
        changes_bytes=False,
    )
    threads: int | None = option(
        None,
        _PASSES,
        "Default: one for each core, up to 8.",
        Group.LARGE,
        "N",
        check_threads,
        changes_bytes=False,
    )
    progress: ProgressCallback | None = option(None, _PAGES | Use.DIFF, changes_bytes=False)

    @staticmethod
    def parse(use: Use, flags: Mapping[str, Any], **arguments: Any) -> "Options":
        """Parse a public function's keywords. `arguments` are fields that it parsed itself."""
        known = {declared.keyword: name for name, declared in options_of(use).items()}
        if unknown := flags.keys() - known.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given, values = {}, {}
        for name, declared in options_of(use).items():
            value = flags.get(declared.keyword, declared.default)
            values[name] = declared.parse(value) if declared.parse else value
            is_default = not value if declared.default == () else value == declared.default
            if value is not None and not is_default:
                given[declared.keyword] = value
        return Options(given=given, **values | arguments)

    def __post_init__(self) -> None:
        for target in self.targets:
            if isinstance(target, Format):
                self.rounding.check(target)
        if self.output == "":
            raise UsageError("the output's name is empty; name a file or a folder")
        if not isinstance(self.scheduler, str | None):
            raise UsageError("scheduler= takes a Dask scheduler's address; pass it as executor=")
        if self.scheduler and self.executor:
            raise UsageError("give a scheduler or an executor, not both")
        for scheme in self.schemes:
            if self.rounding != Rounding():
                raise UsageError(
                    f"{scheme} always rounds to nearest and saturates; "
                    "leave out the flags for rounding"
                )
            if self.rescale:
                raise UsageError(f"--rescale is for fp16, not for {scheme}; use --check alone")
        if self.inputs and self.prompts:
            raise UsageError("--inputs are all that the model is given; leave out --prompt")
        if self.inputs and not self.verify:
            raise UsageError("--no-verify runs nothing, so --inputs has no use; leave one out")
        if self.rescale and not self.verify:
            raise UsageError("--rescale runs the model, which --no-verify forbids; leave one out")
        if self.weights_only and self.convert_io:
            raise UsageError(
                "--weights-only computes in float32, so --convert-io has no use; leave one out"
            )
        if self.weights_only and self.engine != ENGINES[0]:
            raise UsageError(f"{self.engine} has no --weights-only; leave out --engine")

    @property
    def target(self) -> Format:
        """The format that --to names, or that of its scheme's elements."""
        return self.to.element if isinstance(self.to, Scheme) else self.to

    @property
    def scheme(self) -> Scheme | None:
        """The scheme that --to names, if it names one."""
        return self.to if isinstance(self.to, Scheme) else None

    @property
    def targets(self) -> tuple[Target, ...]:
        """What --to and each --rule name."""
        return self.to, *(target for _, target in self.rules)

    @property
    def schemes(self) -> list[Scheme]:
        return [target for target in self.targets if isinstance(target, Scheme)]

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.mode, self.saturate, self.flush_subnormals)

    @property
    def narrows_fragile(self) -> bool:
        """Whether fragile tensors are cast too, as a rescaled model needs none of them wide."""
        return self.all or self.rescale

    def ruins(self, stats: Stats) -> bool:
        """Whether a cast that costs `stats` destroys values that the user has not given up."""
        return not self.all and (stats.vanishes if self.saturate else stats.is_ruined)

    @property
    def runs_model(self) -> bool:
        return self.check or self.rescale or self.max_kl is not None

    @property
    def calibrates(self) -> bool:
        return self.calibrate or self.calibrate_on is not None or self.fit is not None

    @property
    def uncalibrated(self) -> str:
        """The way out of a calibration that cannot be done."""
        flags = {
            "--calibrate": self.calibrate,
            "--calibrate-on": self.calibrate_on,
            "--fit": self.fit,
        }
        return f"leave out {' and '.join(flag for flag, given in flags.items() if given)}"

    @property
    def stamp(self) -> str:
        """Spell out the options that decide what a cast writes."""
        deciding = (name for name, each in options_of(Use.CAST).items() if each.changes_bytes)
        return repr({name: getattr(self, name) for name in ("to", *deciding)})

    def seeded(self) -> "Options":
        """Return these options with a fresh seed, if rounding needs one and none was given."""
        if self.seed is None and self.mode is Mode.STOCHASTIC:
            return replace(self, seed=draw_seed())
        return self

    def idle_flags(self, missing: Collection[Need]) -> Iterator[str]:
        """Warn of each option that was given, and has no effect for want of something.

        `missing` is what the caller knows to be so. What the options alone show is added.
        """
        met = {
            Need.EVENT: self.fail_on,
            Need.WRITING: not self.dry_run or Need.FOLDER in missing,
            Need.SCHEME: self.schemes,
            Need.STOCHASTIC: self.mode is Mode.STOCHASTIC
            or (self.calibrates and not self.calibrate_on),
        }
        given = [each for each in options_of(~Use(0)).values() if each.keyword in self.given]
        for need in Need:
            flags = [
                each.flag.replace("--", "--no-") if self.given[each.keyword] is False else each.flag
                for each in given
                if need in each.needs
            ]
            if flags and (need in missing or not met.get(need, True)):
                yield f"{need.value}, so {' and '.join(flags)} did nothing"


@cache
def options_of(use: Use) -> dict[str, Option]:
    """List the options that a command takes, by the names of their fields."""
    declared = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}
    return {
        name: each._replace(keyword=each.keyword or name)
        for name, each in declared.items()
        if each.uses & use
    }


def takes(use: Use) -> Callable[[Function], Function]:
    """Show a command's options in place of its function's `**flags`, for `help` and editors."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        keywords = (
            inspect.Parameter(each.keyword, inspect.Parameter.KEYWORD_ONLY, default=each.default)
            for each in options_of(use).values()
            if each.keyword not in own
        )
        vars(function)["__signature__"] = signature.replace(parameters=[*own.values(), *keywords])
        return function

    return decorate
