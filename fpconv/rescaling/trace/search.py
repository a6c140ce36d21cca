"""From a module and a sample to the shifts of its weights, and trying them out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import inf, ldexp, sqrt

import torch
from torch import Tensor, nn

from fpconv.core.formats import Format
from fpconv.inference.torch.lazy import read_all, stored_type
from fpconv.inference.torch.samples.sample import Sample
from fpconv.rescaling.report import Cost
from fpconv.rescaling.trace.constrain import TapeReader
from fpconv.rescaling.trace.epsilons import Epsilon, configured_epsilons
from fpconv.rescaling.trace.experts import MAX_PASSES, Routing
from fpconv.rescaling.trace.record import record
from fpconv.rescaling.trace.tape import blocks
from fpconv.rescaling.trace.weights import Weights, bands_of
from fpconv.shifts.constraints import Constraints
from fpconv.shifts.solve import Solution, solve, uneven_norms
from fpconv.shifts.tensors import Shift


@dataclass
class Repair:
    """The shifts that were found for a module, and what they were found from."""

    shifts: dict[str, Shift]  # by each name in the state dict
    epsilons: dict[Epsilon, float]  # the new values
    constraints: Constraints
    solution: Solution
    unused: list[str]  # weights that the sample did not reach, nor any like them

    def is_in_doubt(self, target: Format) -> bool:
        """Whether only the outputs can tell if it holds."""
        return bool(self.solution.stuck or uneven_norms(self.constraints, self.solution, target))


class Trace:
    """What a module did with some samples. Making one leaves the module as it was."""

    def __init__(self, module: nn.Module, samples: list[Sample]) -> None:
        self.module, self.weights = module, Weights(module)
        routing, names = Routing(module), self.weights.first_names
        self.steps = [step for s in samples for step in record(module, s, names, routing)]
        routing.is_steering = True
        # A choice that only looked like a router's may not bear being changed.
        with suppress(RuntimeError, LookupError, ValueError, AssertionError):
            for _ in range(MAX_PASSES):
                if not routing.is_complete:
                    self.steps += record(module, samples[0], names, routing)

    def repair(self, target: Format, may_edit: Callable[[Epsilon], bool]) -> Repair:
        """Solve for the shifts. `may_edit` says which of the config's epsilons can be scaled."""
        repair = self._solve(target, [])
        if repair.is_in_doubt(target):
            epsilons = list(filter(may_edit, configured_epsilons(self.module)))
            return self._solve(target, epsilons) if epsilons else repair
        return repair

    def _solve(self, target: Format, epsilons: list[Epsilon]) -> Repair:
        holders = {(place, e.value): e.name for e in epsilons for place, _ in e.holders}
        reader = TapeReader(self.steps, self.weights, holders)
        solution = solve(reader.constraints, target)
        exponents, found = solution.exponents, reader.unknowns.shifts(solution.exponents)
        return Repair(
            {name: found[w] for name, w in self.weights.first_names.items() if w in found},
            {e: ldexp(e.value, exponents[e.name]) for e in epsilons if e.name in exponents},
            reader.constraints,
            solution,
            reader.unused,
        )

    @contextmanager
    def trying(self, repair: Repair) -> Iterator[None]:
        """Give the module shifted copies in place of its weights, and then undo that."""
        copies = dict(self._shift_weights(repair))
        parts = dict(self.module.named_modules(remove_duplicate=False))
        with ExitStack() as undo:
            for name in repair.shifts:
                place, _, attribute = name.rpartition(".")
                part = parts[place]
                table = part._parameters if attribute in part._parameters else part._buffers
                undo.callback(table.__setitem__, attribute, table[attribute])
                table[attribute] = copies[self.weights.first_names[name]]
            for epsilon, value in repair.epsilons.items():
                undo.callback(epsilon.set, self.module, epsilon.value)
                epsilon.set(self.module, value)
            yield

    def apply(self, repair: Repair) -> None:
        with torch.inference_mode():
            for name, values in self._shift_weights(repair):
                self.weights.tensors[name].copy_(values)
        for epsilon, value in repair.epsilons.items():
            epsilon.set(self.module, value)

    def _shift_weights(self, repair: Repair) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.weights.tensors.items():
            if shift := repair.shifts.get(name):
                is_exact = stored_type(weight) == torch.bfloat16 and not shift.offset
                dtype = torch.bfloat16 if is_exact else weight.dtype
                result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
                parts = (part for band in bands_of(result, shift) for part in blocks(band))
                for part, (_, after) in zip(parts, _shifted_blocks(weight, shift), strict=True):
                    part.copy_(after)
                yield name, result

    def cost(self, repair: Repair, target: Format) -> Cost:
        cost, least = Cost(), target.smallest_normal
        for name, weight in self.weights.tensors.items():
            if shift := repair.shifts.get(name):
                lost = total = 0.0
                for before, after in _shifted_blocks(weight, shift):
                    was_normal = (before + shift.offset).abs() >= least
                    cost.subnormals += int(
                        (was_normal & ((after + shift.offset).abs() < least)).sum()
                    )
                    lost += float((after.to(getattr(torch, target.name)) - after).square().sum())
                    total += float((after + shift.offset).square().sum())
                cost.values += weight.numel()
                if total and cost.worst_error < (error := sqrt(lost / total)) < inf:
                    cost.worst_error, cost.worst_tensor = error, name
        return cost


def _shifted_blocks(weight: Tensor, shift: Shift) -> Iterator[tuple[Tensor, Tensor]]:
    """List a weight's values before and after a shift, a block at a time, in float64."""
    for band, exponent in zip(bands_of(weight, shift), shift.exponents, strict=True):
        for block in blocks(band):
            before, factor = read_all(block).cpu().double(), 2.0**exponent
            after = before * factor
            yield before, after + shift.offset * (factor - 1) if shift.offset else after
