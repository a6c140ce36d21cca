"""Judging a torch model's run against a reference: its outputs, and each module on the way."""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf, isfinite, log2

import torch
from torch import Tensor, nn

from fpconv.checking.findings import (
    Layer,
    ModelCheck,
    OutputDifference,
    Overflow,
    Tolerance,
)
from fpconv.checking.predictions import Predictions, find_masked
from fpconv.core.errors import InputError, counted, some_of
from fpconv.inference.evaluator import Outputs, RunError, output_error
from fpconv.inference.torch.evaluator import TorchEvaluator, dtype_name, tensors_in
from fpconv.inference.torch.loading import Loaded, stored_format
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.watch import Run, watch

_LEAST_UNUSED = 0.01  # of the weights: less than this is not worth a warning
_HARM = 0.05  # an overflow that leaves its module's output closer than this did none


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
        self.sample, self._say = sample, say
        self._stored_format = stored_format(module)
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
        reference = self.run
        unfused = must_run_unfused(self._stored_format, tolerance)
        result = watch(module, self.sample, dtype, unfused=unfused)
        check = compare_runs(reference, result, self.sample.description, same_weights)
        check.warnings += self.sample.warnings
        if result.crash:
            return check
        noisy = torch.bfloat16 in (reference.format, result.format)
        for name, found in compare_outputs(reference.outputs, result.outputs, self.sample).items():
            check.outputs.append(tolerance.judge(name, found, self._bfloat16.get(name), noisy))
        if not check.ok:
            own = compare_outputs(reference.outputs, reference.outputs, self.sample)
            if broken := [name for name, found in own.items() if found.not_finite]:
                check.problem = f"{some_of(broken)} is not finite even in the reference"
                check.overflow = None
        elif tolerance.kl_is_given and all(output.found.kl is None for output in check.outputs):
            check.problem = "it gives no logits for --max-kl to judge; use --tolerance"
        return check


def must_run_unfused(source_format: torch.dtype, tolerance: Tolerance) -> bool:
    """Say whether attention's scores must fit the format, as a runtime may not fuse it.

    A source that is published in float16 had that limit before, so no conversion is to blame.
    """
    return not tolerance.as_loaded and source_format != torch.float16


def compare_runs(
    reference: Run, result: Run, sample: str, same_weights: bool, blocks: Collection[str] = ()
) -> ModelCheck:
    """Say all that two runs show but for their outputs. `blocks` are a language model's layers."""
    layers = list(_compare_layers(reference, result, same_weights, blocks))
    formats = dtype_name(reference.format), dtype_name(result.format)
    check = ModelCheck("", reference.kind, sample, *formats, result.kept_wide, layers=layers)
    check.overflow, check.harmless_overflows = _sort_overflows(result, layers)
    check.scores_peak = result.scores_peak or None
    if check.scores_peak and not check.overflow:
        check.warnings.append(
            f"its attention scores reach {check.scores_peak:,.0f}, so in {check.format} run it "
            "only with attention that holds them in float32, as a fused kernel does"
        )
    if result.crash and result.kind == reference.kind:
        cause = f"{result.crashed_in} fails ({result.crash})"
        check.problem = f"it does not run in {check.format}: {cause}"
    elif result.crash:
        check.problem = (
            f"it is a {result.kind}, and does not run in {check.format} on what the source's "
            f"{reference.kind} takes ({result.crash})"
        )
        check.layers = []  # they would be the source's alone
    return check


def warn_of_unchecked(loaded: Loaded, runs: Sequence[Run]) -> Iterator[str]:
    """Name the weights that the loader made up or passed over, and those that no run reached."""
    unused = {n: size for n, size in runs[0].unused.items() if all(n in r.unused for r in runs)}
    if read := some_of(name for name in loaded.missing if name not in unused):
        yield f"its files lack {read}, which the loader made up"
    if loaded.unloaded:
        yield f"unchecked, as {runs[0].kind} does not load them: {some_of(loaded.unloaded, 2)}"
    # A loader that decodes scaled weights leaves their scales behind, spent.
    unused = {name: size for name, size in unused.items() if not name.endswith("weight_scale")}
    if (share := sum(unused.values()) / (runs[0].size or 1)) >= _LEAST_UNUSED:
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
    if is_logits and expected.ndim and expected.shape[-1] > 1:
        predictions = Predictions()
        predictions.add(*(x.reshape(-1, x.shape[-1]) for x in (expected, found)))
        return predictions.result()
    masked = find_masked(expected, found)
    if broken := int((~(masked | found.isfinite() & expected.isfinite())).sum()):
        return OutputDifference(inf, broken)
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (expected, found))
    return OutputDifference(output_error(*(x.masked_fill(masked, 0).numpy() for x in wide)) or 0.0)


def _compare_layers(
    reference: Run, result: Run, same_scale: bool, blocks: Collection[str]
) -> Iterator[Layer]:
    """Compare each module. Unless `same_scale`, it may be rescaled: a power of two is no error."""
    inherited = torch.zeros(())  # the error in the stream that runs through the blocks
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
        error = added = None
        if found.sketch is not None and found.shape == wanted.shape:
            wrong = _subtract_sketches(wanted.sketch, found.sketch, same_scale)
            error = inf if found.peak == inf else _relative(wrong, wanted.sketch)
            if name in blocks:
                new = wrong - inherited if inherited.shape == wrong.shape else wrong
                added, inherited = inf if error == inf else _relative(new, wanted.sketch), wrong
        yield Layer(name, wanted.kind, peak, target_peak, error, added)


def _subtract_sketches(wanted: Tensor, found: Tensor, same_scale: bool) -> Tensor:
    wanted, found = wanted.double(), found.double()
    ratio = float(wanted.norm() / found.norm())
    return found * (1 if same_scale or not 0 < ratio < inf else 2.0 ** round(log2(ratio))) - wanted


def _relative(wrong: Tensor, wanted: Tensor) -> float:
    error, size = float(wrong.norm()), float(wanted.double().norm())
    return inf if not isfinite(error + size) else error / size if size else float(error > 0)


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
