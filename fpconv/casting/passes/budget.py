"""`--fit`: the formats that each weight may take, and the mix that costs least within a size.

What a runtime can mix is found by planning it, so its rules stay in one place.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from fpconv.calibrate.knapsack import Knapsack
from fpconv.calibrate.report import Allotment, FitReport
from fpconv.calibrate.staging import Calibration
from fpconv.casting.passes.select import Selector
from fpconv.casting.plan import Plan, Quantize
from fpconv.containers.base import Tensor
from fpconv.core.errors import Error, UsageError
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import FP8_CHANNEL, MXFP8, NVFP4, Scheme
from fpconv.options import Options
from fpconv.quant import layers
from fpconv.quant.encode import WeightEncoder
from fpconv.quant.select import Choice, module_of

Formats = dict[str, Choice]  # by a tensor's name
Encoders = dict[tuple[str, Choice], WeightEncoder]  # by a tensor's name and a scheme

DENSE = Reason(Kind.ASKED, "--fit found the room for it")
_LINEAR, _EXPERTS = "linear", "experts"
_CURVE_POINTS = 48
_UNKNOWN_COST = 0.1  # nats, which is about what nvfp4 costs a whole model


class FusedGroup(NamedTuple):
    """Weights that must share a format, and the formats that they may have, from the smallest."""

    tensors: list[Tensor]
    choices: list[Choice]


def _give(groups: Sequence[Sequence[Tensor]], choice: Choice) -> Formats:
    return {tensor.name: choice for tensors in groups for tensor in tensors}


class Budget:
    """The ways to fit one cast into `options.fit`. Raises UsageError if there is none.

    `base` is its plan with no budget, and `replan` makes that anew with other formats.
    """

    def __init__(self, base: Plan, options: Options, replan: Callable[[Formats], Plan]) -> None:
        assert options.fit and options.scheme
        self._base, self._replan, self._limit = base, replan, options.fit
        self._smallest, self._selector = options.scheme, Selector(options)
        # Each menu is a list of groups whose choices can all be mixed.
        self._menus = list(self._list_menus() if base.scaling else self._list_gguf_menus())
        self.encoders = self._gather_encoders()
        self._floors = [self._plan_floor(menu) for menu in self._menus]
        label, least = base.model.label, min(self._floors)
        if least > self._limit:
            unit = 10 ** max(len(str(least)) - 4, 0)  # so as to round up to four digits
            raise UsageError(
                f"{label}: it cannot fit in {self._limit:,} bytes, as with all that may be in "
                f"{options.scheme} it takes {least:,}; "
                f"give at least --fit {-(-least // unit) * unit / 1e6:.10g}MB"
            )
        if self._floors[0] + self._most_room(self._menus[0]) <= self._limit:
            raise UsageError(
                f"{label}: it fits in {self._limit:,} bytes with no weight scaled; "
                "use --to bf16 without --fit, or give a smaller size"
            )

    def _try(self, formats: Formats) -> Plan | None:
        """Plan these formats, unless they would not load, or would change the model's type."""
        with suppress(Error):
            plan, base = self._replan(formats), self._base
            if not (plan.scaling and base.scaling):
                return plan
            layout, first = plan.scaling.layout, base.encoders[0].tensor
            is_alike = plan.scaling.dense_format(first) == base.scaling.dense_format(first)
            is_held = layout.mixes_schemes or len({e.scheme for e in plan.encoders}) == 1
            return plan if layout is base.scaling.layout and is_held and is_alike else None
        return None

    def _list_gguf_menus(self) -> Iterator[list[FusedGroup]]:
        from fpconv.casting.passes.llamacpp import list_choices

        menu = []
        for tensors, schemes in list_choices(self._base):
            if not any(map(self._selector.asked, tensors)):
                wider = [scheme for scheme in schemes if scheme.bits >= self._smallest.bits]
                menu.append(FusedGroup(tensors, [*wider, DENSE]))
        yield menu

    def _list_menus(self) -> Iterator[list[FusedGroup]]:
        """Yield a menu of several schemes, and one of a single scheme if that allows more."""
        kinds = self._find_groups()
        body = list(self._offer(kinds.pop(_LINEAR, []), {}))
        experts = kinds.pop(_EXPERTS, [])
        by_layer = list(self._offer(experts, {}))
        together = list(self._offer([[t for own in experts for t in own]] if experts else [], {}))
        is_freer = by_layer and len(by_layer[0].choices) >= len(together[0].choices)
        body += by_layer if is_freer else together
        mixed = _give([body[0].tensors], _widest_scheme(body[0])) if body else {}
        ends = [group for own in kinds.values() for group in self._offer(own, mixed)]
        yield body + ends
        alone = [group for own in kinds.values() for group in self._offer(own, {})]
        if alone != ends:
            only = (self._smallest, DENSE)
            yield [FusedGroup(g.tensors, [c for c in g.choices if c in only]) for g in body + alone]

    def _find_groups(self) -> dict[str, list[list[Tensor]]]:
        """Group the weights that a runtime fuses, by kind. An embedding or a head is a kind."""
        scaled = dict.fromkeys(encoder.tensor for encoder in self._base.encoders)
        steps = (s for s in self._base.steps if s.written and not isinstance(s.action, Quantize))
        groups: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        for tensor in (*scaled, *(step.tensor for step in steps)):
            name, module, rank = tensor.local_name, module_of(tensor), len(tensor.shape)
            reason = layers.why_not_linear(module, frozenset())
            if rank == 2 and reason and reason.kind is Kind.VOCABULARY:
                groups[name, name].append(tensor)
            elif tensor in scaled and (experts := layers.experts_module(name, is_stack=rank > 2)):
                groups[_EXPERTS, experts].append(tensor)
            elif tensor in scaled:
                groups[_LINEAR, layers.fused_group(module)].append(tensor)
        kinds = defaultdict(list)
        for (kind, _), tensors in groups.items():
            if not any(map(self._selector.asked, tensors)):
                kinds[kind].append(tensors)
        return kinds

    def _offer(self, groups: list[list[Tensor]], context: Formats) -> Iterator[FusedGroup]:
        """Give groups of one kind each format in which the first of them would load."""

        def works(choice: Choice) -> bool:
            return self._try(context | _give(groups[:1], choice)) is not None

        if not groups:
            return
        smallest = self._smallest
        schemes = [s for s in (smallest, NVFP4) if s is smallest or s.bits > smallest.bits]
        schemes = list(filter(works, dict.fromkeys(schemes)))
        if smallest.element.bits < 8:
            schemes += [s for s in [next(filter(works, (FP8_CHANNEL, MXFP8)), None)] if s]
        dense = [DENSE] if works(DENSE) or not schemes else []
        for tensors in groups:
            fitting = (
                s for s in schemes if all(t.shape[-1] % (s.block[1] or 1) == 0 for t in tensors)
            )
            yield FusedGroup(tensors, [*fitting, *dense] or [DENSE])

    def _gather_encoders(self) -> Encoders:
        """Make an encoder for each weight in each scheme that it may take."""
        found: Encoders = {(e.tensor.name, e.scheme): e for e in self._base.encoders}
        for menu in self._menus:
            for scheme in dict.fromkeys(
                c for g in menu for c in g.choices if isinstance(c, Scheme)
            ):
                takers = [group for group in menu if scheme in group.choices]
                plan = self._try(_give([group.tensors for group in takers], scheme))
                found = {
                    (e.tensor.name, e.scheme): e for e in (plan.encoders if plan else ())
                } | found
                for group in takers:
                    if any((tensor.name, scheme) not in found for tensor in group.tensors):
                        group.choices.remove(scheme)
        return found

    def _size(self, tensor: Tensor, choice: Choice) -> int:
        if isinstance(choice, Scheme):
            return sum(part.size for part in self.encoders[tensor.name, choice].parts(tensor))
        scaling = self._base.scaling
        bits = min(tensor.dtype.bits, scaling.dense_format(tensor).bits if scaling else 32)
        return tensor.count * bits // 8

    def _sizes(self, group: FusedGroup) -> list[int]:
        return [sum(self._size(t, choice) for t in group.tensors) for choice in group.choices]

    def _most_room(self, menu: list[FusedGroup]) -> int:
        return sum(max(sizes) - min(sizes) for sizes in map(self._sizes, menu))

    def _plan_floor(self, menu: list[FusedGroup]) -> int:
        """Give the least size that a menu allows."""
        plan = self._try(_formats_of(menu, [0] * len(menu)))
        return plan.size if plan else 1 << 62

    def choose(self, calibration: Calibration) -> tuple[Formats, FitReport]:
        """Find the formats with the least estimated KL whose files fit."""

        usual = {encoder.tensor for encoder in self._base.encoders}

        def cost(tensor: Tensor, choice: Choice) -> float:
            if outcome := calibration.outcomes.get((tensor.name, str(choice))):
                return outcome.kl
            # An expert may go unused, but a table of positions is used and yet is not measured.
            return _UNKNOWN_COST if isinstance(choice, Scheme) and tensor not in usual else 0.0

        found, curves = [], []
        for menu, floor in zip(self._menus, self._floors, strict=True):
            groups = [
                [
                    (n, sum(cost(t, c) for t in g.tensors))
                    for n, c in zip(self._sizes(g), g.choices, strict=True)
                ]
                for g in menu
            ]
            curves.append((floor, Knapsack(groups, self._most_room(menu))))
            if floor <= self._limit:
                formats, plan = self._solve(menu, Knapsack(groups, self._limit - floor), floor)
                allotments = [
                    Allotment(t.name, _name(c), self._size(t, c), cost(t, c))
                    for group in menu
                    for t, c in ((t, formats[t.name]) for t in group.tensors)
                ]
                found.append((formats, FitReport(self._limit, plan.size, allotments, [])))
        formats, report = min(found, key=lambda each: sum(a.kl for a in each[1].allotments))
        report.curve = _trace_curve(curves)
        return formats, report

    def _solve(
        self, menu: list[FusedGroup], knapsack: Knapsack, floor: int
    ) -> tuple[Formats, Plan]:
        """Spend what room there is, and less if the headers grow or the mix would not load."""
        room = self._limit - floor
        while True:
            formats = _formats_of(menu, knapsack.choose(room) if room > 0 else [0] * len(menu))
            plan = self._try(formats)
            if plan and plan.size <= self._limit:
                return formats, plan
            room -= max(plan.size - self._limit, knapsack.step) if plan else -(-room // 10)


def _formats_of(menu: list[FusedGroup], chosen: list[int]) -> Formats:
    return {t.name: g.choices[at] for g, at in zip(menu, chosen, strict=True) for t in g.tensors}


def _widest_scheme(group: FusedGroup) -> Choice:
    return [group.choices[0], *(c for c in group.choices if isinstance(c, Scheme))][-1]


def _name(choice: Choice) -> str:
    return choice.name if isinstance(choice, Scheme) else "dense"


def _trace_curve(solved: list[tuple[int, Knapsack]]) -> list[tuple[int, float]]:
    """Sample the least cost that any menu has at each size."""
    low, (floor, first) = min(floor for floor, _ in solved), solved[0]
    high = floor + first.step * (len(first.costs) - 1)
    sizes = (low + (high - low) * point // _CURVE_POINTS for point in range(_CURVE_POINTS))
    return [
        (
            size,
            min(
                float(k.costs[min((size - f) // k.step, len(k.costs) - 1)])
                for f, k in solved
                if f <= size
            ),
        )
        for size in sizes
    ]
