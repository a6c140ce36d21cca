"""The texts on which a language model's predictions are judged, as batches of token ids.

The built-in ones were written for this project, so no model has learned them by heart. Nothing is
calibrated or traced on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fpconv.core.errors import InputError, counted, first_line
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.samples.for_transformers import load_tokenizer, most_tokens

WINDOW = 384  # tokens in a row, each of which is predicted from those before it in the row
_BATCH = 3 * WINDOW  # tokens in a forward pass
_BUILT_IN = Path(__file__).with_name("corpus.txt")
_RANDOM_ROWS, _RANDOM_WINDOW = 4, 64


@dataclass
class Corpus:
    description: str
    batches: list[Tensor]  # each is [rows, tokens], with no padding
    warnings: list[str] = field(default_factory=list)


class CorpusMaker:
    """Cuts texts up for one model. `config` is the loaded model's."""

    def __init__(self, saved: SavedModel, config: Any) -> None:
        self._saved, self._label, self._config = saved, saved.label, config.get_text_config()

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return load_tokenizer(self._saved)
        except Exception as error:  # tokenizers raise all kinds
            raise InputError(
                f"{self._label}: cannot load its tokenizer ({first_line(error)}); "
                "mend that, or give input_ids with --inputs FILE.npz"
            ) from error

    @cached_property
    def start(self) -> list[int]:
        """The start token, if the tokenizer puts one first."""
        first = self.tokenizer("a")["input_ids"][:1] if self.tokenizer is not None else []
        return [token for token in first if token == self.tokenizer.bos_token_id]

    def built_in(self) -> Corpus:
        """Take one window from each of six texts: two of prose, two of code and two of chat."""
        if self.tokenizer is None:
            shape = _RANDOM_ROWS, min(_RANDOM_WINDOW, most_tokens(self._config))
            vocabulary, random = self._config.vocab_size, torch.Generator().manual_seed(0)
            ids = torch.randint(min(4, vocabulary - 1), vocabulary, shape, generator=random)
            warning = "it has no tokenizer, so random tokens stood in for text"
            return Corpus(f"{ids.numel():,} random tokens", [ids], [warning])
        texts = _BUILT_IN.read_text(encoding="utf-8").split("\n=====\n")
        rows = [row for text in texts for row in self._cut(text, WINDOW, keep=WINDOW)]
        return _gather(rows, "built-in prose, code and chat")

    def of_text(self, text: str, label: str, window: int = WINDOW) -> Corpus:
        """Cut a whole text into windows."""
        if not (rows := [row for row in self._cut(text, window) if row[1:]]):
            raise InputError(f"{label}: it is too short to predict anything in; give more text")
        return _gather(rows, label)

    def of_prompts(self, prompts: Sequence[str]) -> Corpus:
        """Keep each prompt in one row, as long as the model takes."""
        limit = most_tokens(self._config)
        cut = [self._cut(prompt, limit) for prompt in prompts]
        whose = "your prompt" if len(prompts) == 1 else f"your {len(prompts)} prompts"
        corpus = _gather([row for rows in cut for row in rows[:1]], whose)
        if any(rows[1:] for rows in cut):
            corpus.warnings.append(f"a prompt was cut to {counted(limit, 'token')}")
        return corpus

    def _cut(self, text: str, window: int, keep: int | None = None) -> list[list[int]]:
        """Cut a text into rows, each of which begins with `start`."""
        if (tokenizer := self.tokenizer) is None:
            raise InputError(
                f"{self._label}: it has no tokenizer to read text with; "
                "add its files, or give input_ids with --inputs FILE.npz"
            )
        start = self.start
        # It would warn of a text that is longer than the model takes.
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = tokens[: keep and keep - len(start)]
        step = min(window, most_tokens(self._config)) - len(start)
        return [start + tokens[at : at + step] for at in range(0, len(tokens), step)]


def _gather(rows: list[list[int]], what: str) -> Corpus:
    batches: list[Tensor] = []
    for length, alike in groupby(sorted(rows, key=len, reverse=True), len):
        batches += torch.tensor(list(alike)).split(max(_BATCH // length, 1))
    return Corpus(f"{counted(sum(map(len, rows)), 'token')} of {what}", batches)
