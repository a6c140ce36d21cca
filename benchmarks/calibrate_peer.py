"""Run llmcompressor's GPTQ, in its own environment, for `calibrate.py`.

python calibrate_peer.py MODEL SCHEME TEXT OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, WINDOW = 32, 256

source, scheme, text, output = sys.argv[1:]
# On a CPU with no bfloat16 instructions, the model's own type would take it many times as long.
dtype = "auto" if torch.cpu._is_avx512_bf16_supported() else torch.float32
model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(source)
ids = tokenizer(Path(text).read_text(encoding="utf-8"))["input_ids"]
rows = [ids[row * WINDOW : (row + 1) * WINDOW] for row in range(ROWS)]
heads = ["lm_head", "embed_out"]
oneshot(
    model=model,
    processor=tokenizer,
    dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * WINDOW] * ROWS}),
    recipe=GPTQModifier(targets="Linear", scheme=f"{scheme.upper()}A16", ignore=heads),
    max_seq_length=WINDOW,
    num_calibration_samples=ROWS,
)
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)

# It names only the head that it met, and a later transformers gives GPT-NeoX's the other name.
config = json.loads((path := Path(output, "config.json")).read_text())
config["quantization_config"]["ignore"] = heads
path.write_text(json.dumps(config))
