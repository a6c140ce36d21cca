"""Choosing among the formats that `stats` tried: one line that decides, and the command for it."""

import glob
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from fpconv.arrays.dtypes import stored_as
from fpconv.casting.summary import copied_bytes
from fpconv.containers.base import DType
from fpconv.containers.registry import DEFAULT
from fpconv.core.errors import Error, counted
from fpconv.core.formats import FLOAT16, Format
from fpconv.core.globs import Glob
from fpconv.core.schemes import FP8_CHANNEL, NVFP4, Target, get_target
from fpconv.core.stats import BLURRED, Stats
from fpconv.inference.saved import check_command
from fpconv.report.text import figure, shortened, size
from fpconv.source.labels import command_line
from fpconv.source.model import Model
from fpconv.survey.measure import plan_sources
from fpconv.survey.report import Advice, Candidate, StatsReport, TensorStats

WORTHWHILE = 0.1  # the share of the tensors' bytes that a cast must save
FEW = 0.05  # the share of the values that may stay wide to make a cast exact
CROWDED = 0.1  # an error against the spread at which a tensor is worth keeping
_MOST_KEEPS = 4
_NO_SAVING, _SMALL_SAVING = "saves nothing", "saves little"


@dataclass
class _Trial:
    """The best cast to one target, and what stands against it."""

    target: Target
    flags: dict[str, object] = field(default_factory=dict)
    cost: Stats = field(default_factory=Stats)  # in the tensors that it narrows
    saving: int = 0  # bytes
    harm: str | None = None  # why another format of its width is better; it follows the name
    obstacle: str | None = None  # why it is no choice at all; it follows the name too

    @property
    def is_exact(self) -> bool:
        return not (self.cost.inexact or self.harm)

    def rank(self) -> tuple[object, ...]:
        """Prefer the smallest that is exact, or else the widest, unharmed, with the least error."""
        if self.is_exact:
            return 0, -self.saving, self.target == FLOAT16
        return 1, -int(self.target.bits), bool(self.harm), self.cost.relative_error


def advise(
    report: StatsReport, models: Sequence[Model], unloadable: Container[Target], *, selected: bool
) -> Advice:
    """Decide which cast to make, if any. `selected` says that only some tensors were read."""
    if any(shard.container.holds_model and shard.unread for m in models for shard in m.shards):
        return Advice("No cast can be made: it has types that fpconv does not read.")
    if not report.totals.profile.finite:
        what = "no value is finite" if report.totals.profile.elements else "it has no float values"
        among = " among what was read" * bool(report.unread)
        return Advice(f"No cast is worth making: {what}{among}.")
    tied = {tensor.name for model in models for tensor in model.tensors if tensor.tied_to}
    tensors = [tensor for tensor in report.tensors if tensor.name not in tied]
    total = held = sum(tensor.size for tensor in tensors)
    compression = 1.0
    if not (selected or report.dropped):
        stored = sum(model.size_of(shard) for model in models for shard in model.shards)
        total, compression = stored + sum(map(copied_bytes, models)), min(stored / held, 1)
    trials = [_try(get_target(to), tensors, models, held) for to in report.targets]
    for trial in trials:
        trial.saving = round(trial.saving * compression)  # an estimate, if it is compressed
        trial.obstacle = "would not load" if trial.target in unloadable else trial.obstacle
    usable = sorted((trial for trial in trials if not trial.obstacle), key=_Trial.rank)
    candidates = [
        _candidate(trial, tensors, total, is_chosen=trial in usable[:1])
        for trial in (*usable, *(trial for trial in trials if trial.obstacle))
    ]
    if not usable:
        return Advice(_why_none(report, trials), candidates, list(_wider_search(trials, models)))
    best = usable[0]
    line = f"Choose {best.target.short_name}: {_why(best, trials)}."
    line += f" Saves {size(best.saving)} of {size(total)}."
    steps = list(_caveats(report, models, best, selected))
    smallest = max(usable, key=lambda trial: trial.saving)
    if smallest.saving - best.saving > WORTHWHILE * (held * compression - best.saving):
        text = (
            f"{smallest.target.short_name} is smaller, at {size(total - smallest.saving)}, "
            f"but its error is {figure(smallest.cost.relative_error)}"
        )
        steps.append(_step(text, _cast_command(models, smallest)))
    return Advice(line, candidates, steps, best.target.name, _cast_command(models, best))


def _try(
    target: Target, tensors: Sequence[TensorStats], models: Sequence[Model], held: int
) -> _Trial:
    """Work out what a cast to `target` would save and cost, with the flags that suit it best."""
    to, trial = target.name, _Trial(target)
    narrowed = [tensor for tensor in tensors if tensor.costs and to not in tensor.kept_in]
    if isinstance(target, Format):
        spared = _spare_tensors(trial, narrowed, models)
        narrowed = [tensor for tensor in narrowed if tensor.name not in spared]
    trial.cost = Stats.total(tensor.costs[to] for tensor in narrowed)
    resized = narrowed if isinstance(target, Format) else tensors  # a scheme narrows the rest too
    trial.saving = sum(tensor.size - tensor.size_as(to) for tensor in resized)
    sets = [weights for model in models for weights in model.sets]
    is_for_loader = any(s.loader.library or any(t.parts for t in s.tensors) for s in sets)
    if all(weights.is_graph and target not in weights.shards[0].origin for weights in sets):
        trial.obstacle = "has no operators"
    elif isinstance(target, Format) and target.bits <= 8 and is_for_loader:
        trial.obstacle = "needs scales"
    elif not isinstance(target, Format) and any(t.profile.nan + t.profile.inf for t in narrowed):
        trial.obstacle = "needs finite values"
    elif not isinstance(target, Format) and (name := _unstorable(models)):
        trial.obstacle = f"has no place for {shortened(name, 24)}"
    elif isinstance(target, Format) and not target.has_nan and trial.cost.nan:
        trial.obstacle = "has no NaN"
    elif isinstance(target, Format) and not _can_store(target, models):
        trial.saving, trial.obstacle = 0, _NO_SAVING  # it would be written as float32
    elif trial.saving <= WORTHWHILE * held:
        would_save = sum(t.size - t.size_as(to) for t in tensors if to not in t.kept_in)
        trial.obstacle = _SMALL_SAVING if trial.saving > 0 else _NO_SAVING
        if trial.harm and would_save > WORTHWHILE * held:
            trial.obstacle = trial.harm
    return trial


def _can_store(target: Format, models: Sequence[Model]) -> bool:
    paths = {shard.container: shard.path for model in models for shard in model.shards}
    dtype = DType.of(stored_as(target))
    streamed = (own for own in paths if own.writable and not own.holds_graph)
    return all(own.writer(paths[own]).stores(dtype) for own in streamed)


def _unstorable(models: Sequence[Model]) -> str | None:
    """Name a tensor that the container of scaled weights cannot hold, if there is one."""
    stores = DEFAULT.writer(models[0].path).stores
    own = (t for model in models for t in model.tensors if not (t.dtype.format or t.parts))
    return next((tensor.name for tensor in own if not stores(tensor.dtype)), None)


def _spare_tensors(
    trial: _Trial, narrowed: Sequence[TensorStats], models: Sequence[Model]
) -> set[str]:
    """Name the tensors that should stay as they are, and note the flags and the harm in `trial`."""
    to = trial.target.name
    inexact = [tensor for tensor in narrowed if tensor.costs[to].inexact]
    errors = {t.name: max(t.costs[to].relative_error, t.spread_error(to) or 0) for t in inexact}
    ruined = [tensor for tensor in inexact if tensor.costs[to].is_ruined]
    vanishing = [tensor for tensor in inexact if tensor.costs[to].much_underflow]
    blurred = [tensor for tensor in inexact if errors[tensor.name] > BLURRED]
    crowded = [t for t in inexact if errors[t.name] > max(CROWDED, 4 * t.costs[to].relative_error)]
    is_t5 = any(t.name.endswith("DenseReluDense.wo.weight") for m in models for t in m.tensors)
    harms = {
        "would overflow": any(tensor.costs[to].overflow for tensor in ruined),
        "overflows in T5": is_t5 and trial.target == FLOAT16,
        "would underflow": bool(vanishing or ruined),
        "is too coarse": bool(blurred),
    }
    trial.harm = next(filter(harms.get, harms), None)

    def share(*groups: Sequence[TensorStats]) -> float:
        values = {tensor.name: tensor.parameters for group in groups for tensor in group}
        return sum(values.values()) / max(sum(tensor.parameters for tensor in narrowed), 1)

    if share(ruined, blurred) > 0.5:
        trial.obstacle = trial.harm
    by_default = {tensor.name for tensor in ruined}
    # A loader that follows its config would narrow whatever a flag kept, so none can help.
    if any(s.loader.follows_config for model in models if model.folder for s in model.sets):
        return by_default
    if inexact and share(inexact) <= FEW:
        trial.flags["keep_on"] = "inexact"
        return {tensor.name for tensor in inexact}
    harmed = [*blurred, *vanishing, *crowded] if share(vanishing, crowded) < 0.5 else blurred
    names = [tensor.name for tensor in harmed if tensor.name not in by_default]
    if any(shard.container.one_array for model in models for shard in model.shards):
        names += sorted(by_default)  # a cast keeps no lone array unless it is told to
    patterns = list(map(glob.escape, dict.fromkeys(names)))
    if len(patterns) > _MOST_KEEPS:  # one pattern for the same tensor of every layer
        patterns = list(dict.fromkeys(re.sub(r"\d+", "*", pattern) for pattern in patterns))
    trial.flags["keep"], globs = patterns, list(map(Glob, patterns))
    return by_default | {t.name for t in narrowed if any(g.matches(t.name) for g in globs)}


def _candidate(
    trial: _Trial, tensors: Sequence[TensorStats], total: int, *, is_chosen: bool
) -> Candidate:
    to = trial.target.name
    verdict = "chosen" if is_chosen else trial.obstacle or trial.harm or "usable"
    tried = [tensor for tensor in tensors if tensor.costs and to not in tensor.kept_in]
    return Candidate(
        to,
        verdict,
        total - trial.saving,
        Stats.total(tensor.costs[to] for tensor in tried),
        max((tensor.spread_error(to) or 0 for tensor in tried), default=0),
    )


def _why(best: _Trial, trials: Sequence[_Trial]) -> str:
    """Give the reason for the choice in a few words."""
    others = [trial for trial in trials if trial is not best]
    rivals = [trial for trial in others if not trial.obstacle]
    as_wide = [t for t in others if t.target.bits == best.target.bits and (t.obstacle or t.harm)]
    error = f"{best.cost.relative_error:.2g}"
    if best.is_exact:
        return "it loses nothing"
    if as_wide and not best.harm:
        return _objections(as_wide)
    if others and not rivals:
        return _objections(others)
    if rivals and all(best.cost.relative_error <= t.cost.relative_error for t in rivals):
        return f"it has the least error, {error}"
    return f"its error is {error}"


def _objections(trials: Sequence[_Trial]) -> str:
    return ", ".join(f"{t.target.short_name} {t.obstacle or t.harm}" for t in trials[:2])


def _why_none(report: StatsReport, trials: Sequence[_Trial]) -> str:
    if all(trial.obstacle in (_NO_SAVING, _SMALL_SAVING) for trial in trials):
        main, *_ = report.formats()
        is_narrow = any(trial.target.name == main for trial in trials)
        why = f"it is {main} already" if is_narrow else "none tried saves a tenth of its size"
    else:
        why = _objections(trials)
    return f"No cast is worth making: {why}."


def _wider_search(
    trials: Sequence[_Trial], models: Sequence[Model]
) -> Iterator[tuple[str, str | None]]:
    """Offer the scaled schemes, if none was tried and their plans would save space."""
    if not all(isinstance(trial.target, Format) for trial in trials):
        return
    if any(weights.is_graph for model in models for weights in model.sets):
        return
    saving = []
    for scheme in (FP8_CHANNEL, NVFP4):
        try:
            steps = plan_sources(models, scheme).steps
        except Error:
            continue
        if sum(s.size for s in steps) < (1 - WORTHWHILE) * sum(s.tensor.size for s in steps):
            saving.append(scheme.name)
    if command := saving and command_line("stats", models, {"to": saving, **_reading(models)}):
        yield "A scaled scheme would be smaller. To see what it costs:", command


def _caveats(
    report: StatsReport, models: Sequence[Model], best: _Trial, selected: bool
) -> Iterator[tuple[str, str | None]]:
    if nan := report.totals.profile.nan:
        yield f"No cast mends the {counted(nan, 'NaN')} that it holds already.", None
    if selected:
        yield "Only the selected tensors were read, but a cast takes them all.", None
    shards = [shard for model in models for shard in model.shards]
    # An array has no activations, and a graph is run as it is cast.
    has_activations = not all(s.container.is_data or s.container.holds_graph for s in shards)
    if best.target == FLOAT16 and has_activations:
        check = check_command(models)
        way = "To run the model and see" if check else "Test it on real inputs"
        yield _step(f"Weights cannot show whether activations pass 65504. {way}", check)
    elif not isinstance(best.target, Format) and check_command(models):
        error = figure(best.cost.relative_error)
        yield f"Add --check to see what an error of {error} does to the model's outputs.", None


def _step(text: str, command: str | None) -> tuple[str, str | None]:
    return text + (":" if command else "."), command


def _cast_command(models: Sequence[Model], trial: _Trial) -> str | None:
    return command_line("cast", models, {"to": trial.target, **_reading(models), **trial.flags})


def _reading(models: Sequence[Model]) -> dict[str, object]:
    """Repeat the flags that say how the sources are read."""
    reading = models[0].options
    return {
        "from_": reading.source_format,
        "key": reading.key,
        "drop": [pattern.pattern for pattern in reading.drop],
    }
