"""Measuring what calibration gained, on text that it did not see."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod

import torch

from fpconv.calibrate.codes import Codes, PlainRounder, count_matrices, view_decoded
from fpconv.calibrate.staging import Calibration, Store, fold_tensor
from fpconv.checking.findings import OutputDifference
from fpconv.checking.predictions import NO_TARGET, Predictions
from fpconv.containers.base import Tensor
from fpconv.inference.torch.evaluator import TorchEvaluator
from fpconv.inference.torch.layerwise import LayerwiseModel
from fpconv.quant.encode import WeightEncoder
from fpconv.report.progress import Progress

_LOGITS_AT_ONCE = 1 << 23


def compare_roundings(
    model: LayerwiseModel,
    encoders: Sequence[WeightEncoder],
    calibration: Calibration,
    batches: Sequence[torch.Tensor],
    progress: Progress,
) -> tuple[OutputDifference, OutputDifference]:
    """Measure the model against its source: with `encoders`' plain codes, and as calibrated."""
    tensors, store = model.weights.tensors, Store(calibration.folder)
    round_expert = lru_cache(maxsize=2)(partial(_round_expert, PlainRounder()))

    def plain_codes(encoder: WeightEncoder, number: int) -> Codes:
        per_expert = count_matrices(encoder) // prod(encoder.tensor.shape[:-2])
        return round_expert(encoder, number // per_expert)[number % per_expert]

    own = [
        e
        for e in encoders
        if getattr(tensors.get(e.tensor.local_name), "shape", None) == e.tensor.shape
    ]
    before = {e.tensor.local_name: view_decoded(e, partial(plain_codes, e)) for e in own}
    after = before | {name: fold_tensor(tensors[name], f) for name, f in calibration.folds.items()}
    for encoder in own:
        if (encoder.tensor.name, encoder.scheme.name) in calibration.outcomes:
            after[encoder.tensor.local_name] = view_decoded(encoder, partial(store.load, encoder))
    # The noise of bfloat16 arithmetic is small beside that of 4 bits, but not beside that of 8.
    dtype = None if any(encoder.scheme.element.bits < 8 for encoder in own) else torch.float32
    sides, found = (dict[str, Tensor](), before, after), (Predictions(), Predictions())
    progress.stage("measuring the result", 4 * len(batches))
    for ids in batches:
        hidden = []
        for side in sides:
            with _replacing(model, side):
                (outputs,) = TorchEvaluator(model.module, dtype).run([model.sample(ids)])
            hidden.append(outputs["hidden"])
            progress.advance()
        targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=NO_TARGET).flatten()
        for rows in torch.arange(len(targets)).split(max(_LOGITS_AT_ONCE // model.vocabulary, 1)):
            expected = model.logits(hidden[0][rows], dtype)
            for side, states, predictions in zip(sides[1:], hidden[1:], found, strict=True):
                with _replacing(model, side):
                    predictions.add(expected, model.logits(states[rows], dtype), targets[rows])
        progress.advance()
    return found[0].result(), found[1].result()


def _round_expert(rounder: PlainRounder, encoder: WeightEncoder, expert: int) -> list[Codes]:
    return [codes for _, _, codes in rounder.round(encoder, expert)]


@contextmanager
def _replacing(model: LayerwiseModel, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    for name, tensor in tensors.items():
        model.weights.replace(name, tensor)
    try:
        yield
    finally:
        for name in tensors:
            model.weights.replace(name, None)
