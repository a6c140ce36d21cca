"""What each scheme costs SmolLM2-135M-Instruct: the weights' error, and the next token's KL.

The output is loaded, unedited, by transformers. With the search off, its bytes are llmcompressor's.
"""

import shutil

from huggingface_hub import snapshot_download
from models import workspace

import fpconv

# Of this model, fp8-block takes too little to compare: most of its layers are 576 wide.
SEARCHES = {
    "fp8-tensor": [True],
    "fp8-channel": [False, True],
    "mxfp8": [True],
    "mxfp4": [True],
    "nvfp4": [False, True],
}
TEXT = """\
The river had been rising for three days when the town council met. Engineers explained that the old
dam could hold another two metres of water, but nobody knew how much rain would fall overnight.
Question: What is the capital of France? Answer: The capital of France is Paris, on the Seine.
def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)
Photosynthesis is the process by which plants turn light into chemical energy, stored in glucose. It
takes place in the chloroplasts, and releases oxygen. Without it, there would be little to breathe.
To make an omelette, beat two eggs with a pinch of salt, melt butter in a pan, and pour them in.
Thank you for your letter. We are sorry that your order arrived late, and
we have refunded the delivery. If a train travels 120 km in 90 minutes, its speed is 80 km/h.
"""


def smollm(root):
    files = ["config.json", "tokenizer*.json", "model.safetensors"]
    cached = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    return shutil.copytree(cached, root / "smollm")


def main():
    import torch
    import transformers

    transformers.logging.disable_progress_bar()

    @torch.no_grad()
    def log_probabilities(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model(tokens).logits[0].float().log_softmax(-1)

    with workspace() as space:
        source, out = smollm(space.root), space.out / "scaled"
        tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")
        tokens = tokens.input_ids
        wanted = log_probabilities(source)
        print(f"{tokens.numel()} tokens\n{'':24}{'error':>8}{'KL':>8}")
        for scheme, searches in SEARCHES.items():
            for search in searches:
                report = fpconv.cast_file(source, out, scheme, scale_search=search)
                error = report.totals.relative_error
                divergence = (wanted.exp() * (wanted - log_probabilities(out))).sum(-1).mean()
                label = scheme if search else f"{scheme}, no search"
                print(f"{label:24}{error:8.4f}{divergence:8.3f}", flush=True)
                space.clear()


if __name__ == "__main__":
    main()
