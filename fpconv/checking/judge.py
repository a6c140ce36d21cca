"""Judging a torch model's run against a reference: its outputs, and each module on the way."""

from collections.abc import Callable, Iterator
from math import inf, isfinite, log2

import torch
from torch import Tensor, nn

from fpconv.checking.findings import (
    Layer,
    ModelCheck,
    OutputCheck,
    OutputDifference,
    Overflow,
    Tolerance,
)
from fpconv.core.errors import InputError, counted, some_of
from fpconv.inference.evaluator import Outputs, RunError, output_error
from fpconv.inference.torch.arithmetic import MASKED
from fpconv.inference.torch.evaluator import TorchEvaluator, dtype_name, tensors_in
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.watch import Run, watch

_BFLOAT16_SLACK = 2  # two runs in bfloat16 round differently, and neither is the worse for it
_ROUGH = 0.1  # an error or a KL divergence that earns a warning even where it passes
_LEAST_TOP1 = 0.8
_LEAST_UNUSED = 0.01  # of the weights: less than this is not worth a warning
_HARM = 0.05  # an overflow that leaves its module's output closer than this did none
_BLOCK = 1 << 18  # logits compared at once


class Reference:
    """A model's own run on a sample, against which a format or another model is judged.

    It keeps no hold on `module`. Making one raises InputError if that does not run on the sample.
    """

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
        self.run = run = watch(module, sample, dtype)
        if run.crash:
            axes = {array.ndim for _, array in tensors_in((sample.args, sample.kwargs))}
            hint = ", with a batch axis first, as in x[None]" if axes == {1} else ""
            raise InputError(
                f"{label}: it does not run on {sample.description} ({run.crash}); "
                f"give inputs that it accepts{hint}"
            )
        if not any(output.numel() for output in run.outputs.values()):
            raise InputError(
                f"{label}: it returns no tensors to compare; wrap it in a module that does"
            )
        say("running in bfloat16")
        self._bfloat16 = self._measure_bfloat16(module)

    def _measure_bfloat16(self, module: nn.Module) -> dict[str, OutputDifference]:
        exact, samples = self.run.outputs, [self.sample]
        try:
            if self.run.format.itemsize < 4:
                (exact,) = TorchEvaluator(module, torch.float32).run(samples)
            (found,) = TorchEvaluator(module, torch.bfloat16).run(samples)
        except RunError:  # then there is nothing to compare with
            return {}
        return compare_outputs(exact, found, self.sample)

    def judge(
        self,
        module: nn.Module,
        dtype: torch.dtype | None,
        tolerance: Tolerance,
        *,
        same_weights: bool,
    ) -> ModelCheck:
        """Run `module` with every tensor in `dtype`, or as it is if that is None, and judge it."""
        self._say(f"running in {dtype_name(dtype)}" if dtype else "running it as loaded")
        reference, result = self.run, watch(module, self.sample, dtype)
        check = ModelCheck(
            "",
            self._architecture,
            self.sample.description,
            dtype_name(reference.format),
            dtype_name(result.format),
            result.kept_wide,
            layers=list(_compare_layers(reference, result, same_weights)),
            warnings=[*self.sample.warnings, *_warn_of_unused(reference)],
        )
        check.overflow, check.harmless_overflows = _sort_overflows(result, check.layers)
        if result.crash:
            cause = result.crash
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
        for name, found in compare_outputs(reference.outputs, result.outputs, self.sample).items():
            beside, allowed = self._bfloat16.get(name), tolerance.error
            if beside and beside.error < inf and not tolerance.is_given:
                allowed = max(allowed, beside.error * (_BFLOAT16_SLACK if noisy else 1))
            check.outputs.append(OutputCheck(name, found, beside, allowed, tolerance.kl))
        check.warnings += _warn_of_rough_passes(check, tolerance)
        if not check.ok:
            own = compare_outputs(reference.outputs, reference.outputs, self.sample)
            if broken := [name for name, found in own.items() if found.not_finite]:
                check.problem = f"{some_of(broken)} is not finite even in the reference"
                check.overflow = None
        return check


def _warn_of_rough_passes(check: ModelCheck, tolerance: Tolerance) -> Iterator[str]:
    most = max(_ROUGH, tolerance.error)
    if rough := some_of(o.name for o in check.outputs if o.ok and o.found.error > most):
        yield (
            f"{rough} is off by over {_ROUGH:.0%}, and passes only as bfloat16 is as bad; "
            "this model may need float32"
        )
    for output in check.outputs if check.ok else ():
        top1, kl = output.found.top1, output.found.kl
        if top1 is not None and kl is not None and (top1 < _LEAST_TOP1 or kl > _ROUGH):
            yield (
                f"{output.name} passes, but its predictions differ: top-1 agreement is {top1:.0%} "
                f"and KL is {kl:.2g}; test it on your own task"
            )


def _warn_of_unused(reference: Run) -> Iterator[str]:
    # A loader that decodes scaled weights leaves their scales behind, spent.
    unused = {name: n for name, n in reference.unused.items() if not name.endswith("weight_scale")}
    if (share := sum(unused.values()) / (reference.size or 1)) >= _LEAST_UNUSED:
        yield (
            f"the sample never reached {counted(len(unused), 'tensor')}, {share:.0%} of the "
            f"weights, so they are unchecked: {some_of(unused, 2)}"
        )


def compare_outputs(
    reference: Outputs, result: Outputs, sample: Sample
) -> dict[str, OutputDifference]:
    """Compare each output of the reference. One that is missing or has another shape is broken."""
    differences = {}
    for name, expected in reference.items():
        found = result.get(name)
        if found is None or found.shape != expected.shape:
            differences[name] = OutputDifference(inf)
        elif expected.numel():
            pair = (_drop_padding(name, values, sample) for values in (expected, found))
            differences[name] = measure_difference(*pair, is_logits=name.endswith("logits"))
    return differences


def _drop_padding(name: str, values: Tensor, sample: Sample) -> Tensor:
    of_decoder = "decoder_input_ids" in sample.kwargs and not name.startswith("encoder")
    mask = sample.kwargs.get("decoder_attention_mask" if of_decoder else "attention_mask")
    fits = isinstance(mask, Tensor) and values.ndim == 3 and values.shape[:2] == mask.shape
    return values[mask.cpu() != 0] if isinstance(mask, Tensor) and fits and mask.any() else values


def measure_difference(
    expected: Tensor, found: Tensor, *, is_logits: bool = False
) -> OutputDifference:
    """Compare two tensors of one shape, leaving out the values that both have masked."""
    if expected.is_complex():
        expected, found = (torch.view_as_real(torch.atleast_1d(x)) for x in (expected, found))
    if not expected.is_floating_point():
        return OutputDifference(float((expected != found).double().mean()))
    lowest = torch.finfo(found.dtype).min if found.is_floating_point() else -inf
    want, have = (x if x.dtype == torch.float64 else x.float() for x in (expected, found))
    masked = (want < -MASKED) & (have <= max(lowest, -MASKED)) | want.isinf() & (want == have)
    if broken := int((~(masked | have.isfinite() & want.isfinite())).sum()):
        return OutputDifference(inf, broken)
    error = output_error(*(x.masked_fill(masked, 0).numpy() for x in (want, have))) or 0.0
    if not (is_logits and want.ndim and want.shape[-1] > 1):
        return OutputDifference(error)
    width, kl = want.shape[-1], 0.0
    blocks = (x.reshape(-1, width).split(_BLOCK // width or 1) for x in (want, have, masked))
    for want_rows, have_rows, masked_rows in zip(*blocks, strict=True):
        log_p, log_q = want_rows.double().log_softmax(1), have_rows.double().log_softmax(1)
        kl += float((log_p.exp() * (log_p - log_q)).masked_fill(masked_rows, 0).sum())
    agreed = want.argmax(-1) == have.argmax(-1)
    return OutputDifference(error, 0, float(agreed.double().mean()), max(kl / agreed.numel(), 0.0))


def _compare_layers(reference: Run, result: Run, same_scale: bool) -> Iterator[Layer]:
    """Compare each module. Unless `same_scale`, it may be rescaled: a power of two is no error."""
    for name, wanted in reference.modules.items():
        found = result.modules.get(name)
        if wanted.is_mask or wanted.sketch is None:
            continue
        if found is None:
            yield Layer(name, wanted.kind, wanted.peak)
            continue
        peak, target_peak = (
            max(seen.peak, seen.product_peak) if found.has_narrow_product else seen.peak
            for seen in (wanted, found)
        )
        error = None
        if found.sketch is not None and found.shape == wanted.shape:
            is_broken = found.peak == inf
            error = inf if is_broken else _sketch_error(wanted.sketch, found.sketch, same_scale)
        yield Layer(name, wanted.kind, peak, target_peak, error)


def _sketch_error(wanted: Tensor, found: Tensor, same_scale: bool) -> float:
    wanted, found = wanted.double(), found.double()
    size, found_size = float(wanted.norm()), float(found.norm())
    if not isfinite(size + found_size):
        return inf
    if not (size and found_size):
        return float(size != found_size)
    scale = 1 if same_scale else 2.0 ** round(log2(size / found_size))
    return float((scale * found - wanted).norm()) / size


def _sort_overflows(result: Run, layers: list[Layer]) -> tuple[Overflow | None, list[Overflow]]:
    """Find the first overflow that does harm, and those before it that do none.

    The cube inside GELU's tanh is of the second kind: tanh gives 1 for infinity all the same.
    """
    harmless: list[Overflow] = []
    before = {}
    previous = 0.0
    for layer in layers:
        before[layer.name] = (previous, layer.error or 0.0)
        previous = layer.error or 0.0
    for name, (kind, operator) in result.overflows.items():
        overflow = Overflow(name, kind, operator)
        earlier, error = before.get(name, (0.0, 0.0))
        if error == inf or error > max(_HARM, 4 * earlier):
            return overflow, harmless
        harmless.append(overflow)
    broken = (layer for layer in layers if layer.error == inf and layer.peak != inf)
    return next((Overflow(layer.name, layer.kind, None) for layer in broken), None), harmless
