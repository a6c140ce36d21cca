"""The built-in samples. Each model has two, so that a repair is judged on one it did not see."""

from collections.abc import Sequence
from importlib import import_module

from torch import nn

from fpconv.activations.loading import quietly
from fpconv.activations.samples.for_diffusers import diffusers_sample
from fpconv.activations.samples.for_transformers import transformers_sample
from fpconv.activations.samples.sample import Sample
from fpconv.activations.saved import SavedModel
from fpconv.errors import InputError, first_line


def built_in_sample(
    saved: SavedModel, module: nn.Module, which: int = 0, prompts: Sequence[str] = ()
) -> Sample:
    """`which` is 0 or 1, and `prompts` replace the built-in texts. Raises InputError."""
    make = transformers_sample if saved.library == "transformers" else diffusers_sample
    try:
        with quietly(import_module(saved.library)):
            return make(saved, module, which, prompts)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tokenizers and processors raise all kinds
        raise InputError(
            f"{saved.label}: cannot make a sample for {type(module).__name__} "
            f"({first_line(error)}); give its arguments with --inputs FILE.npz"
        ) from error
