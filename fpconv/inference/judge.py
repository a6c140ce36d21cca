"""A model's own answers to a sample, against which a format or another model is judged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

import torch
from torch import nn

from fpconv.core.errors import InputError, counted, first_line, some_of
from fpconv.core.gates import TOLERANCE
from fpconv.inference.findings import Difference, ModelCheck, OutputCheck
from fpconv.inference.outputs import compare
from fpconv.inference.running import run, tensors_in
from fpconv.inference.samples.sample import Sample
from fpconv.inference.watch import Run, layers_of, overflows_of, watch

_BFLOAT16_SLACK = 2  # two runs in bfloat16 round differently, and neither is the worse for it
_ROUGH = 0.1
_ROUGH_KL, _LEAST_TOP1 = 0.1, 0.8
_LEAST_UNUSED = 0.01  # of the weights: less than this is not worth a warning


@dataclass(frozen=True)
class Tolerance:
    error: float = TOLERANCE
    strict: bool = False  # if not, an output that is no worse than bfloat16's passes too
    kl: float | None = None  # the most that logits may diverge


class Judge:
    """It keeps no hold on `module`. Raises InputError if that does not run on the sample."""

    def __init__(
        self,
        module: nn.Module,
        sample: Sample,
        label: str,
        dtype: torch.dtype | None = torch.float32,
        say: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self.sample, self._architecture, self._say = sample, type(module).__name__, say
        say("running the reference")
        self._reference = reference = watch(module, sample, dtype)
        if reference.crash:
            raise InputError(
                f"{label}: it does not run on {sample.description} "
                f"({first_line(reference.crash)}); {_way_out(sample)}"
            ) from reference.crash
        if not any(output.numel() for output in reference.outputs.values()):
            raise InputError(
                f"{label}: it returns no tensors to compare; wrap it in a module that does"
            )
        say("running in bfloat16")
        self._bfloat16 = self._in_bfloat16(module)

    def reads(self, name: str) -> bool:
        """Whether the sample reached that parameter."""
        return name not in self._reference.unused

    def _in_bfloat16(self, module: nn.Module) -> dict[str, Difference]:
        exact = self._reference.outputs
        try:
            if self._reference.format.itemsize < 4:
                exact = run(module, self.sample, torch.float32)
            return compare(exact, run(module, self.sample, torch.bfloat16), self.sample)
        except (RuntimeError, TypeError, ValueError):  # then there is nothing to compare with
            return {}

    def check(
        self,
        module: nn.Module,
        dtype: torch.dtype | None,
        tolerance: Tolerance,
        *,
        same_weights: bool = True,
    ) -> ModelCheck:
        """Run `module` with every tensor in `dtype`, or as it is if that is None."""
        self._say(f"running in {name_of(dtype)}" if dtype else "running it as loaded")
        reference, result = self._reference, watch(module, self.sample, dtype)
        check = ModelCheck(
            "",
            self._architecture,
            self.sample.description,
            name_of(reference.format),
            name_of(result.format),
            result.kept_wide,
            layers=layers_of(reference, result, same_scale=same_weights),
            warnings=[*self.sample.warnings, *_unused(reference)],
        )
        check.overflow, check.harmless_overflows = overflows_of(result, check.layers)
        if result.crash:
            cause = first_line(result.crash)
            check.problem = (
                f"it does not run in {check.format}: {result.crashed_in} fails ({cause})"
            )
            if (kind := type(module).__name__) != self._architecture:
                check.problem = (
                    f"it is a {kind}, and does not run in {check.format} on what the source's "
                    f"{self._architecture} takes ({cause})"
                )
                check.layers = []  # they would be the source's alone
            return check
        noisy = torch.bfloat16 in (reference.format, result.format)
        for name, found in compare(reference.outputs, result.outputs, self.sample).items():
            beside, allowed = self._bfloat16.get(name), tolerance.error
            if beside and beside.error < inf and not tolerance.strict:
                allowed = max(allowed, beside.error * (_BFLOAT16_SLACK if noisy else 1))
            check.outputs.append(OutputCheck(name, found, beside, allowed, tolerance.kl))
        if rough := [
            o.name for o in check.outputs if o.ok and o.found.error > max(_ROUGH, tolerance.error)
        ]:
            check.warnings.append(
                f"{some_of(rough)} is off by over {_ROUGH:.0%}, and passes only as bfloat16 is as "
                "bad; this model may need float32"
            )
        if check.ok:
            check.warnings += _other_predictions(check.outputs)
        else:
            own = compare(reference.outputs, reference.outputs, self.sample)
            if broken := [name for name, found in own.items() if found.not_finite]:
                check.problem = f"{some_of(broken)} is not finite even in the reference"
                check.overflow = None
        return check


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _other_predictions(outputs: list[OutputCheck]) -> Iterator[str]:
    for output in outputs:
        top1, kl = output.found.top1, output.found.kl
        if top1 is not None and kl is not None and (top1 < _LEAST_TOP1 or kl > _ROUGH_KL):
            yield (
                f"{output.name} passes, but its predictions differ: top-1 agreement is {top1:.0%} "
                f"and KL is {kl:.2g}; test it on your own task"
            )


def _way_out(sample: Sample) -> str:
    """For a sample that the model does not run on."""
    axes = {array.ndim for _, array in tensors_in((sample.args, sample.kwargs))}
    hint = ", with a batch axis first, as in x[None]" if axes == {1} else ""
    return f"give inputs that it accepts{hint}"


def _unused(reference: Run) -> list[str]:
    # A loader that decodes scaled weights leaves their scales behind, spent.
    unused = {name: n for name, n in reference.unused.items() if not name.endswith("weight_scale")}
    share = sum(unused.values()) / (reference.size or 1)
    if share < _LEAST_UNUSED:
        return []
    return [
        f"the sample never reached {counted(len(unused), 'tensor')}, {share:.0%} of the "
        f"weights, so they are unchecked: {some_of(unused, 2)}"
    ]
