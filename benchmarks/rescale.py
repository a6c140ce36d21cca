"""`cast --rescale` on real models: the logits' error in plain transformers, the size and the time.

The text is not among fpconv's samples. Name other encoder-decoder models to measure those.
"""

import sys
from pathlib import Path

import torch
import transformers
from harness import FPCONV, measure
from huggingface_hub import snapshot_download
from models import workspace

MODELS = ("google/flan-t5-small", "google/flan-t5-base")
TEXT = (
    "Answer the question. The lighthouse was built in 1874, lost its lamp in the storm of 1903, "
    "and was lit again two years later. When did it shine again?"
)
ANSWER = "It shone again in 1905, two years after the storm."


def logits(folder, dtype):
    """Every tensor is in `dtype`: the loader alone would keep some of T5's in float32."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        inputs = tokenizer(TEXT, text_target=ANSWER, return_tensors="pt")
        return model.to(dtype)(**inputs).logits.double()


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        f"{'':<24}{'float16':>9}{'bfloat16':>10}{'rescaled':>10}{'size':>8}{'seconds':>9}{'MB':>7}"
    )
    for name in sys.argv[1:] or MODELS:
        source = snapshot_download(name, allow_patterns=["*.json", "*.model", "*.safetensors"])
        with workspace() as space:
            out = space.out / "rescaled"
            cost = measure([FPCONV, "cast", source, "--to", "fp16", "--rescale", "-o", out])
            exact = logits(source, torch.float32)
            runs = (source, torch.float16), (source, torch.bfloat16), (out, torch.float16)
            errors = "".join(
                f"{(logits(*run) - exact).norm() / exact.norm():10.1e}" for run in runs
            )
            ratio = size(out) / size(source)
            print(
                f"{name:<23}{errors}{ratio:8.3f}{cost.seconds:9.1f}{cost.peak_mb:7.0f}", flush=True
            )


if __name__ == "__main__":
    main()
