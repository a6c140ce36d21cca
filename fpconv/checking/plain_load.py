"""Loading a model as its users will, and calling what they call.

A check runs a model in its own way, to watch it and to save memory. So it can pass weights that the
plain loader decodes wrongly, or that break `generate` and nothing else.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from fpconv.checking.comparison import Comparison
from fpconv.checking.findings import PlainLoad
from fpconv.core.errors import InputError, first_line
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.arithmetic import Arithmetic
from fpconv.inference.torch.evaluator import tensors_in
from fpconv.inference.torch.loading import DECODING, library_of, load, quietly
from fpconv.inference.torch.samples.sample import Sample
from fpconv.inference.torch.samples.texts import CAPTIONS
from fpconv.inference.torch.wrappers import load_sentence_transformer
from fpconv.report.text import size as spell_size

PLAIN_TOKENS = 48  # of a language model's sample
_LIGHT = 700_000_000  # bytes. `fpconv check` promises little memory, and so loads no more.
_CONTROL_GROUP = Path("/sys/fs/cgroup")
# The loader may be this far from the source, times and plus our own run of the same files.
_SLACK, _NOISE = 2, 0.05

Logits = Callable[[], tuple[Tensor, Tensor]]  # the source's, and those of our run of the candidate


def try_plain_load(
    comparison: Comparison,
    candidate: SavedModel,
    size: int,
    sample: Sample,
    logits: Logits | None = None,
) -> PlainLoad:
    """Load a candidate whose weights take `size` bytes unscaled, if memory allows, and use it."""
    calls = "SentenceTransformer.encode" if candidate.sentence_modules else "from_pretrained"
    needed = size * (2 if candidate.quantisation else 1)  # codes and values, and what is between
    if candidate.file:
        return PlainLoad(calls, skipped="it is for llama.cpp, and not for transformers")
    if (runtime := comparison.options.runtime) not in (None, candidate.library):
        return PlainLoad(calls, skipped=f"it is for {runtime}, and not for transformers")
    if candidate.quantisation and candidate.quantisation not in DECODING:
        return PlainLoad(calls, skipped=f"transformers does not decode {candidate.quantisation}")
    if needed > _LIGHT and not comparison.is_cast:
        return PlainLoad(calls, skipped=f"it takes {spell_size(needed)}; `cast --check` tries it")
    if needed > (free := free_memory()) * 0.8:
        return PlainLoad(calls, f"it takes {spell_size(needed)}, and {spell_size(free)} is free")
    comparison.say("loading it the plain way")
    result = _use(candidate, sample, logits)
    if result.failure and (own := _use(comparison.source, sample, None)).failure == result.failure:
        return PlainLoad(own.calls, skipped=f"it fails for the source too ({own.failure})")
    return result


def free_memory() -> int:
    """Count the bytes that this process can still take, within its container's limit."""
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limit = int((_CONTROL_GROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _use(saved: SavedModel, sample: Sample, logits: Logits | None) -> PlainLoad:
    calls = "SentenceTransformer.encode" if saved.sentence_modules else "from_pretrained"
    gc.collect()
    try:
        with quietly(library_of(saved)), torch.no_grad(), torch.random.fork_rng(devices=[]):
            if saved.sentence_modules:
                encoder = load_sentence_transformer(saved)
                with Arithmetic():
                    result = encoder.encode(list(CAPTIONS), convert_to_tensor=True)
            else:
                model: Any = load(saved, None, plainly=True).module
                calls += ", then generate" if model.can_generate() else ", then forward"
                result = _call_entry_point(model, sample)
    except InputError as error:
        return PlainLoad(calls, failure=str(error).partition(": ")[2].rpartition("; ")[0])
    except MemoryError:
        return PlainLoad(calls, skipped="memory ran out")
    except Exception as error:  # a model's code may raise anything
        return PlainLoad(calls, failure=f"it raises {type(error).__name__} ({first_line(error)})")
    if any(values.isnan().any() for _, values in tensors_in(result)):
        return PlainLoad(calls, failure="it gives NaN")
    return PlainLoad(calls, failure=_compare(result["logits"][0], *logits()) if logits else None)


def _call_entry_point(model: Any, sample: Sample) -> Any:
    """Generate before anything else, as a first forward pass is what makes some loaders decode."""
    args, kwargs = sample.in_format(model.dtype)
    with Arithmetic():  # which changes the speed of 16-bit products, and nothing else
        if model.can_generate():
            given = {k: v for k, v in kwargs.items() if not k.startswith(("decoder_", "use_cache"))}
            model.generate(*args[:1], **given, max_new_tokens=2)
        return sample.forward(model, *args, **kwargs)


def _compare(plain: Tensor, expected: Tensor, ours: Tensor) -> str | None:
    """Say so if the loader's logits are much further from the source's than the weights explain."""
    plain, expected, ours = (
        x.float().log_softmax(-1).clamp(min=-100) for x in (plain, expected, ours)
    )
    plain, expected, ours = (x - x.mean(-1, keepdim=True) for x in (plain, expected, ours))
    found, explained = (float((x - expected).norm() / expected.norm()) for x in (plain, ours))
    if found > _SLACK * explained + _NOISE:
        return f"its logits are off by {found:.2g}, where its weights explain {explained:.2g}"
    return None
