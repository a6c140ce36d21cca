"""The built-in samples. Each model has two, so that a repair is judged on one it did not see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fpconv.core.errors import InputError, first_line
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.loading import library_of, quietly
from fpconv.inference.torch.samples.for_diffusers import diffusers_sample
from fpconv.inference.torch.samples.for_transformers import transformers_sample
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.samples.signals import picture


def built_in_sample(
    saved: SavedModel, module: nn.Module, which: int = 0, prompts: Sequence[str] = ()
) -> Sample:
    """Make sample 0 or 1 for a model, with `prompts` for its texts, or raise InputError."""
    try:
        with quietly(library_of(saved)):
            if saved.library == "transformers":
                sample = transformers_sample(saved, module, which, prompts)
            elif saved.library == "timm":
                sample = _timm_sample(module, which)
            else:
                sample = diffusers_sample(module, which)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tokenizers and processors raise all kinds
        raise InputError(
            f"{saved.label}: cannot make a sample for {type(module).__name__} "
            f"({first_line(error)}); give its arguments with --inputs FILE.npz"
        ) from error
    reads_text = {"input_ids", "decoder_input_ids"} & sample.kwargs.keys()
    if prompts and not (reads_text or saved.name):
        sample.warnings.append("it takes no text, so the prompt was not used")
    return sample


def _timm_sample(module: Any, which: int) -> Sample:
    settings = module.pretrained_cfg
    channels, height, width = settings["input_size"]
    image = torch.from_numpy(picture(which, height, width))[..., torch.arange(channels) % 3]
    image = (image - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])
    name = "logits" if module.num_classes else "features"
    pixels = image.permute(2, 0, 1)[None]
    return Sample("a generated picture", (pixels,), forward=lambda model, x: {name: model(x)})
