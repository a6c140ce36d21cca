"""Runs in mlx-lm's own environment: answers each request on standard input with a line of JSON."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm.utils import load_model


def logits(folder, tokens, path, dtype=None):
    model, _ = load_model(Path(folder))
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    mx.save(path, model(mx.array([tokens]))[0].astype(mx.float32))


def encode(folder, text):
    return mlx_lm.load(folder, lazy=True)[1].encode(text)


def answer(folder, question, most):
    model, tokenizer = mlx_lm.load(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=most)


def quantize(source, output, mode, global_scale):
    """Write a folder as `mlx_lm.convert` does, which itself wants a tokenizer."""
    model, config = load_model(Path(source))
    model, config = mlx_lm.utils.quantize_model(
        model, config, None, None, mode, global_scale=global_scale
    )
    mlx_lm.utils.save_model(output, model)
    mlx_lm.utils.save_config(config, Path(output, "config.json"))


for line in sys.stdin:
    name, arguments = json.loads(line)
    try:
        reply = {"result": globals()[name](*arguments)}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(f"reply {json.dumps(reply)}", flush=True)
