"""Libraries that wrap a model in more than transformers loads: sentence-transformers and PEFT."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

from fpconv.core.errors import InputError, needs_extra
from fpconv.inference.saved import PYTHON_CALL, SavedModel


def add_sentence_modules(module: Any, saved: SavedModel) -> None:
    """Make an encoder give what `SentenceTransformer.encode` does: pooled, and perhaps more."""
    steps = nn.Sequential()
    for kind, path in saved.sentence_modules:
        home, _, name = kind.rpartition(".")
        with needs_extra("check", f"{saved.label}: running it"):
            step = getattr(import_module(home), name)
        steps.append(step.load(str(saved.folder), subfolder=path, local_files_only=True))
    module.sentence_modules = steps.to(module.dtype).eval()
    if getattr(module, "pooler", None) is not None:  # BERT's, which no embedding goes through
        module.pooler = None
    module.register_forward_hook(_embed, with_kwargs=True)


def _embed(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> dict[str, torch.Tensor]:
    tokens, mask = output[0], kwargs.get("attention_mask")
    mask = torch.ones(tokens.shape[:2], dtype=torch.long) if mask is None else mask
    features = module.sentence_modules({"token_embeddings": tokens, "attention_mask": mask})
    return {"sentence_embedding": features["sentence_embedding"]}


def load_sentence_transformer(saved: SavedModel) -> Any:
    from sentence_transformers import SentenceTransformer

    # Its configs may ask for kernels to be fetched from the hub and run.
    own_kernels = {"attn_implementation": "eager", "use_kernels": False}
    return SentenceTransformer(
        str(saved.folder), device="cpu", local_files_only=True, model_kwargs=own_kernels
    )


def add_adapter(module: nn.Module, saved: SavedModel) -> list[str]:
    """Put a PEFT adapter's layers into its base model. Return those that its file lacks."""
    with needs_extra("check", f"{saved.label}: running it"):
        import peft

    config = peft.PeftConfig.from_pretrained(str(saved.adapter), local_files_only=True)
    if config.is_prompt_learning or getattr(config, "megatron_config", None):
        raise InputError(f"{saved.label}: fpconv runs only adapters of layers; {PYTHON_CALL}")
    config.inference_mode = True
    wrapped = peft.get_peft_model(module, config)
    found = wrapped.load_adapter(str(saved.adapter), "default", local_files_only=True)
    return [name.removeprefix("base_model.model.") for name in found.missing_keys]
