"""How well a store of embeddings still finds its nearest neighbours in each format, and its size.

The texts are sentences from the documentation that comes with Python. e5 embeds them
all in much the same direction, and MiniLM does not.
The queries stay in float32, and the truth is what the float32 store finds.
"""

import ast
import re
import sysconfig
from pathlib import Path

import numpy as np

import fpconv

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
STORED, QUERIES, NEIGHBOURS = 4000, 500, 10
TARGETS = ("fp32", "fp16", "fp8-channel", "mxfp8", "nvfp4", "mxfp4", "fp4")


def sentences():
    """The first sentence of each docstring of the standard library, shuffled."""
    found = set()
    root = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "xml")
    for path in (
        *root.glob("*.py"),
        *(p for name in packages for p in (root / name).rglob("*.py")),
    ):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                text := ast.get_docstring(node)
            ):
                found.add(" ".join(re.split(r"\.\s|\n\n", text)[0].split()))
    return np.random.default_rng(0).permutation(sorted(s for s in found if 20 < len(s) < 120))


def embed(texts, name):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, vectors = transformers.AutoModel.from_pretrained(name), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(list(texts[start : start + 32]), padding=True, return_tensors="pt")
        with torch.no_grad():
            sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        vectors.append(torch.nn.functional.normalize(sums).numpy())
    return np.concatenate(vectors)


def nearest(queries, store):
    return np.argsort(-queries @ store.T)[:, :NEIGHBOURS]


def report(name):
    vectors = embed(sentences()[: STORED + QUERIES], name)
    queries, store = vectors[:QUERIES], vectors[QUERIES:]
    truth = nearest(queries, store)

    def recall(small):
        found = nearest(queries, fpconv.cast(small, "fp32"))
        return (found[:, :, None] == truth[:, None, :]).any(axis=2).mean()

    print(f"\n{name}: {len(store):,} vectors of {store.shape[1]} values, and {QUERIES} queries")
    print(f"{'format':<12} {'bytes a vector':>14} {f'recall@{NEIGHBOURS}':>10} {'centred':>10}")
    for target in TARGETS:
        # The mean adds the same to each of a query's scores, so the ranks do not need it.
        small, centred = (fpconv.cast(each, target) for each in (store, store - store.mean(0)))
        size = small.nbytes / (2 if target == "fp4" else 1)  # NumPy gives each fp4 value a byte
        figures = f"{size / len(store):>14,.0f} {recall(small):>10.3f} {recall(centred):>10.3f}"
        print(f"{target:<12} {figures}")


if __name__ == "__main__":
    for model in MODELS:
        report(model)
