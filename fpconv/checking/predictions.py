"""How far a model's predictions lie from a reference's: KL divergence, agreement and perplexity.

The figures are those of llama.cpp's `llama-perplexity --kl-divergence`: KL(reference ‖ tested) for
each token, in nats, and then its mean, the mean's standard error, and its 99th percentile.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import inf, sqrt

import numpy as np
import torch
from torch import Tensor

from fpconv.checking.findings import OutputDifference
from fpconv.inference.evaluator import Outputs
from fpconv.inference.torch.arithmetic import MASKED
from fpconv.inference.torch.layerwise import LayerwiseModel
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.watch import Run, watch
from fpconv.report.progress import Progress

_BLOCK = 1 << 17  # logits compared at once, which stay in the cache
_SLICE = 1 << 24  # logits that a head computes at once
NO_TARGET = -1  # for the last token of a row, which has no next one


def find_masked(expected: Tensor, found: Tensor) -> Tensor:
    """Mark the values that both sides have ruled out, each with its own type's lowest."""
    lowest = torch.finfo(found.dtype).min if found.is_floating_point() else -inf
    both_low = (expected.double() < -MASKED) & (found.double() <= max(lowest, -MASKED))
    return both_low | expected.isinf() & (expected == found)


class Predictions:
    """Gathers the figures over rows of logits, which may come a few at a time."""

    def __init__(self) -> None:
        self._kl: list[float] = []  # of each row
        self._agreed = self._not_finite = self._targets = 0
        self._wrong = self._size = 0.0  # sums of squares
        self.is_reference_broken = False
        self._losses = [0.0, 0.0]  # each side's negative log-likelihood of the targets

    def add(self, expected: Tensor, found: Tensor, targets: Tensor | None = None) -> None:
        """Compare logits of shape [rows, classes]. `targets` has each row's true class."""
        step = _BLOCK // expected.shape[1] or 1
        for at in range(0, len(expected), step):
            rows = slice(at, at + step)
            self._add(expected[rows], found[rows], None if targets is None else targets[rows])

    def _add(self, expected: Tensor, found: Tensor, targets: Tensor | None) -> None:
        wide = torch.promote_types(expected.dtype, torch.float32)
        want, have = expected.to(wide), found.to(wide)
        size, wrong = float(want.square().sum()), float((have - want).square_().sum())
        if not size + wrong < inf:  # a mask, or a broken value
            masked = find_masked(expected, found)
            if broken := int((~(masked | want.isfinite() & have.isfinite())).sum()):
                self._not_finite += broken
                self.is_reference_broken |= not bool((want < inf).all())
                return
            want, have = (x.double().masked_fill(masked, 0) for x in (want, have))
            size, wrong = float(want.square().sum()), float((have - want).square().sum())
            want, have = (x.masked_fill(masked, -MASKED) for x in (want, have))
        self._size, self._wrong = self._size + size, self._wrong + wrong
        self._agreed += int((want.numpy().argmax(1) == have.numpy().argmax(1)).sum())
        log_p, log_q = want.log_softmax(1), have.log_softmax(1)
        if targets is not None:
            known = targets != NO_TARGET
            self._targets += int(known.sum())
            for side, logs in enumerate((log_p, log_q)):
                self._losses[side] -= float(
                    logs.gather(1, targets.clamp(min=0)[:, None])[known].sum()
                )
        # q − p sums to zero. Adding it cancels the rounding of each side's normalising constant.
        p = log_p.exp()
        self._kl += (log_p.sub_(log_q).sub_(1).mul_(p) + log_q.exp_()).sum(1).tolist()

    def result(self) -> OutputDifference:
        if self._not_finite or not self._kl:
            return OutputDifference(inf, self._not_finite)
        kl = np.array(self._kl)
        with np.errstate(over="ignore"):
            losses = np.exp(np.array(self._losses) / (self._targets or 1)).tolist()
        return OutputDifference(
            sqrt(self._wrong / self._size) if self._size else inf if self._wrong else 0.0,
            top1=self._agreed / kl.size,
            kl=max(float(kl.mean()), 0.0),
            kl_error=float(kl.std(ddof=1)) / sqrt(kl.size) if kl.size > 1 else None,
            kl_p99=max(float(np.quantile(kl, 0.99)), 0.0),
            reference_perplexity=losses[0] if self._targets else None,
            perplexity=losses[1] if self._targets else None,
        )


@dataclass
class Side:
    """One of the models in a comparison, with every tensor in `dtype`, or as it was loaded."""

    model: LayerwiseModel
    dtype: torch.dtype | None = None
    watched: bool = False  # so that `run` has each module's peak and a sketch of its output
    unfused: bool = False  # as for `watch`
    run: Run | None = None  # over all the batches so far. It holds what the model raised.
    predictions: Predictions = field(default_factory=Predictions)

    def evaluate(self, sample: Sample) -> Outputs:
        """Make one more pass. There are no outputs once a pass has failed."""
        if self.run and self.run.crash:
            return {}
        how = {"closely": self.watched, "unfused": self.unfused}
        self.run = watch(self.model.module, sample, self.dtype, self.run, **how)
        outputs, self.run.outputs = self.run.outputs, {}
        return outputs


def compare_predictions(
    reference: Side, others: Sequence[Side], batches: Sequence[Tensor], progress: Progress
) -> list[OutputDifference]:
    """Run each side once on each batch, and measure each of `others` against the reference."""
    sides, model = [reference, *others], reference.model
    vocabulary, step = model.vocabulary, max(_SLICE // model.vocabulary, 1)
    # The bar counts multiplications, as a head may be a small part of the work or half of it.
    layers = sum(p.numel() for block in model.blocks.values() for p in block.parameters())
    head = vocabulary * model.width
    tokens = sum(ids.numel() for ids in batches)
    progress.stage("running the models", len(sides) * tokens * (layers + head))
    for ids in batches:
        hidden = []
        for side in sides:
            with ExitStack() as hooks:
                done = partial(progress.advance, ids.numel() * layers // len(side.model.blocks))
                for block in side.model.blocks.values():
                    hooks.enter_context(block.register_forward_hook(lambda *_, f=done: f()))
                hidden.append(side.evaluate(side.model.sample(ids)).get("hidden"))
        targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=NO_TARGET).flatten()
        for at in range(0, len(targets), step):
            rows = slice(at, at + step)
            logits = (_run_head(side, h, rows) for side, h in zip(sides, hidden, strict=True))
            if (expected := next(logits)) is None:
                return []
            for side, found in zip(others, logits, strict=True):
                if found is not None and found.shape == expected.shape:
                    side.predictions.add(expected, found, targets[rows])
            progress.advance(len(sides) * len(expected) * head)
    return [side.predictions.result() for side in others]


def _run_head(side: Side, hidden: Tensor | None, rows: slice) -> Tensor | None:
    if hidden is None:
        return None
    return side.evaluate(side.model.head_sample(hidden[rows])).get("logits")
