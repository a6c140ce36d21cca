"""The tokens to calibrate on: the user's text, or text that the model writes itself."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fpconv.calibrate import SLOW_TO_WRITE
from fpconv.checking.plain_load import free_memory
from fpconv.core.errors import InputError
from fpconv.inference.torch.evaluator import TorchEvaluator
from fpconv.inference.torch.layerwise import LayerwiseModel
from fpconv.inference.torch.samples.corpus import CorpusMaker
from fpconv.inference.torch.samples.for_transformers import most_tokens
from fpconv.report.progress import Progress
from fpconv.report.text import size

TOKENS = 8192  # to calibrate on
_PROBE_SHARE, _HELD_OUT_SHARE = 4, 8  # each has one token for this many of those
_WINDOW = 256  # tokens in a row
_BATCH, _PROBE_BATCH = 1024, 512  # tokens in a pass; a probe's logits are all held at once
_SKIP = "--calibrate-on FILE"


@dataclass
class Samples:
    """Batches of token ids, as [rows, tokens]. No two kinds share a row."""

    description: str
    calibration: list[Tensor]
    probes: list[Tensor]  # for the sensitivities that a size budget needs
    held_out: list[Tensor]
    held_out_description: str


def cut_text(model: LayerwiseModel, text: str, label: str, *, probes: bool) -> Samples:
    """Take rows from all through a text, and deal them out to each purpose."""
    maker = CorpusMaker(model.saved, model.module.config)
    batches = maker.of_text(text, label, _WINDOW).batches
    rows = torch.cat([batch for batch in batches if batch.shape[1] == batches[0].shape[1]])
    if len(rows) < 4:
        raise InputError(
            f"{label}: its {sum(map(torch.numel, batches)):,} tokens are too few to calibrate on; "
            f"give at least 2,000, and for the best result {TOKENS * 3 // 2:,}"
        )
    shares = [1 / _HELD_OUT_SHARE, probes / _PROBE_SHARE]
    most = min(TOKENS // rows.shape[1], len(rows) / (1 + sum(shares)))
    held, probed = (max(int(most * share), bool(share)) for share in shares)
    count = min(len(rows), TOKENS // rows.shape[1] + held + probed)
    rows = rows[torch.arange(count) * len(rows) // count]
    rows = rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    return Samples(
        label,
        _batches(rows[held + probed :], _BATCH),
        _batches(rows[held : held + probed], _PROBE_BATCH),
        _batches(rows[:held], _BATCH),
        f"other parts of {label}",
    )


def write_text(
    model: LayerwiseModel, kept: Path, seed: int, progress: Progress, *, probes: bool
) -> Samples:
    """Have the model write rows from random first tokens, unless they are `kept` already."""
    maker = CorpusMaker(model.saved, model.module.config)
    window = min(_WINDOW, most_tokens(model.module.config.get_text_config()))
    count = TOKENS // window
    try:
        rows = torch.from_numpy(np.load(kept))
    except (OSError, ValueError, EOFError):
        total = count + probes * count // _PROBE_SHARE
        rows = _generate(model, _first_tokens(model, maker, total, seed), window, progress)
        np.save(kept, rows.numpy())
    built_in = maker.built_in().batches
    shortest = min(window, *(batch.shape[1] for batch in built_in))
    return Samples(
        "text that the model wrote",
        _batches(rows[:count], _BATCH),
        _batches(rows[count:], _PROBE_BATCH),
        _batches(torch.cat([batch[:, :shortest] for batch in built_in]), _BATCH),
        "built-in prose, code and chat" if maker.tokenizer else "random text",
    )


def _batches(rows: Tensor, tokens: int) -> list[Tensor]:
    return list(rows.split(max(tokens // rows.shape[1], 1))) if len(rows) else []


def _first_tokens(model: LayerwiseModel, maker: CorpusMaker, count: int, seed: int) -> Tensor:
    known = min(model.vocabulary, len(maker.tokenizer) if maker.tokenizer else model.vocabulary)
    drawn = np.random.default_rng(seed).integers(known, size=count).tolist()
    return torch.tensor([[*maker.start, token] for token in drawn])


def _generate(model: LayerwiseModel, prompts: Tensor, window: int, progress: Progress) -> Tensor:
    dtype = TorchEvaluator(model.module).main_dtype
    label, weights = model.saved.label, sum(t.count for t in model.weights.tensors.values())
    if (needed := weights * dtype.itemsize * 3 // 2) > (memory := free_memory()):
        raise InputError(
            f"{label}: writing its own text would take {size(needed)} of memory, and "
            f"{size(memory)} is free; give it text with {_SKIP}"
        )
    if weights > SLOW_TO_WRITE:
        logging.getLogger("fpconv").warning(
            "a model of this size takes a while to write its own text; %s skips that", _SKIP
        )
    steps = window - prompts.shape[1]
    progress.stage("writing text to calibrate on", steps)
    with model.module.register_forward_hook(lambda *call: progress.advance()):
        # Plain sampling, so that the text follows the model's own distribution.
        written = model.generate(prompts, steps, dtype, in_memory=True, do_sample=True, top_k=0)
    return torch.cat([prompts, written], 1)
