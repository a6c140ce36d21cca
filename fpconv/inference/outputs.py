"""How far one run's outputs lie from another's."""

from math import inf, sqrt

import torch
from torch import Tensor

from fpconv.inference.findings import Difference
from fpconv.inference.running import Outputs
from fpconv.inference.samples.sample import Sample

_BLOCK = 1 << 18  # values compared at once
MASKED = 1e30  # models mark what is ruled out with their type's lowest value


def compare(reference: Outputs, result: Outputs, sample: Sample) -> dict[str, Difference]:
    """For each output of the reference. One that is missing or has another shape is broken."""
    differences = {}
    for name, expected in reference.items():
        found = result.get(name)
        if found is None or found.shape != expected.shape:
            differences[name] = Difference(inf)
        elif expected.numel():
            is_logits = name.endswith("logits")
            rows = _unpadded_rows(name, expected, sample)
            differences[name] = difference(expected, found, is_logits=is_logits, rows=rows)
    return differences


def _unpadded_rows(name: str, values: Tensor, sample: Sample) -> Tensor | None:
    """What a model makes of padding is never used."""
    of_decoder = "decoder_input_ids" in sample.kwargs and not name.startswith("encoder")
    mask = sample.kwargs.get("decoder_attention_mask" if of_decoder else "attention_mask")
    if isinstance(mask, Tensor) and values.ndim == 3 and values.shape[:2] == mask.shape:
        return mask.cpu().flatten().nonzero()[:, 0] if mask.any() else None
    return None


def difference(
    expected: Tensor, found: Tensor, *, is_logits: bool = False, rows: Tensor | None = None
) -> Difference:
    """`rows` are the indices of those that count, with all axes but the last taken as one."""
    if expected.is_complex():
        expected, found = (
            torch.view_as_real(torch.atleast_1d(x)).flatten(-2) for x in (expected, found)
        )
    if not expected.is_floating_point():
        return Difference(float((expected != found).double().mean()))
    is_logits = is_logits and expected.ndim > 0 and expected.shape[-1] > 1
    width = expected.shape[-1] if is_logits or rows is not None else 1
    step = max(_BLOCK // width, 1)
    count = expected.numel() // width if rows is None else len(rows)
    expected, found = expected.reshape(-1, width), found.reshape(-1, width)
    wrong = size = kl = 0.0
    broken = agreed = 0
    lowest = torch.finfo(found.dtype).min if found.is_floating_point() else -inf
    for start in range(0, count, step):
        block = slice(start, start + step) if rows is None else rows[start : start + step]
        want, have = expected[block].double(), found[block].double()
        masked = (want < -MASKED) & (have <= max(lowest, -MASKED))
        masked |= want.isinf() & (want == have)
        if is_logits:
            agreed += int((want.argmax(1) == have.argmax(1)).sum())
            log_p, log_q = want.log_softmax(1), have.log_softmax(1)
            kl += float((log_p.exp() * (log_p - log_q)).masked_fill(masked, 0).sum())
        want, have = want.masked_fill(masked, 0), have.masked_fill(masked, 0)
        broken += int((~(have.isfinite() & want.isfinite())).sum())
        wrong += float((have - want).square().sum())
        size += float(want.square().sum())
    if broken:
        return Difference(inf, broken)
    error = sqrt(wrong / size) if size else inf if wrong else 0.0
    if not is_logits:
        return Difference(error)
    return Difference(error, 0, agreed / count, max(kl / count, 0.0))
