"""The pass that has weights which are scaled already keep their codes."""

from collections.abc import Iterator

from fpconv.casting.plan import Measurements, Plan, Quantize
from fpconv.containers.base import Tensor
from fpconv.core.errors import counted
from fpconv.core.reasons import Notice
from fpconv.options import Options
from fpconv.quant.encode import WeightEncoder
from fpconv.quant.repack import repack, stored_matrices
from fpconv.quant.runtimes import RUNTIMES
from fpconv.quant.weight import QuantizedWeight, loop_chooser


def keep_codes(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Repack each scaled weight whose codes the output has a place for."""
    encoders = {
        step.tensor: step.action.encoder
        for step in plan.steps
        if isinstance(step.action, Quantize) and step.tensor.parts and step.action.encoder.rounds
    }
    if not encoders or measured.rescaled:  # shifted values are no longer those of their codes
        return plan
    found = {t: matrices for t, e in encoders.items() if (matrices := stored_matrices(e))}
    # Weights with one global scale are all repacked, or else all rounded.
    stored = {t: found[t] for t in found if all(other in found for other in encoders[t].fused)}
    loop = loop_chooser(options.backend, sum(tensor.count for tensor in stored))

    runtime = RUNTIMES.get(options.runtime or "")
    fuses = not runtime or runtime.fuses

    def action(tensor: Tensor) -> Quantize:
        fused = [matrix for other in encoders[tensor].fused if fuses for matrix in stored[other]]
        return Quantize(repack(encoders[tensor], stored[tensor], fused, loop))

    steps = (s._replace(action=action(s.tensor)) if s.tensor in stored else s for s in plan.steps)
    lines = list(_describe([(encoders[t], stored[t][0]) for t in stored], len(encoders)))
    notices = (Notice(line, "Codes") for line in lines)
    return plan._replace(steps=tuple(steps), notices=(*plan.notices, *notices))


def _describe(repacked: list[tuple[WeightEncoder, QuantizedWeight]], total: int) -> Iterator[str]:
    """Say which weights keep their codes, and why some of their values may change all the same."""
    if repacked:
        yield f"kept in {counted(len(repacked), 'weight')}"
    two_level = [(e.packer, matrix) for e, matrix in repacked if e.scheme.has_global_scale]
    had_global = [(packer, matrix) for packer, matrix in two_level if matrix.global_scale]
    if any(not packer.has_global_scale for packer, _ in had_global):
        yield (
            "the output has no place for a global scale, so block scales are rounded, and blocks "
            "too small for that are rounded again; casting the dense model loses less"
        )
    if any(p.has_global_scale and p.multiplies == matrix.divides for p, matrix in had_global):
        yield "global scales became their reciprocals, which moves a value by up to 6e-8 of itself"
    if any(matrix.scales.dtype.format != p.scheme.scale for p, matrix in two_level):
        yield "a block whose scale is out of range is rounded again, and counted as changed"
    if rest := total - len(repacked):
        yield f"not kept in {counted(rest, 'weight')}: a second rounding adds to the source's error"
