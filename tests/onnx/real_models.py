"""The real models behind the ONNX benchmarks and the tests marked `models`.

They are downloaded or exported once, into $FPCONV_MODELS (default: a folder under the system's
temporary one).
"""

import os
import tempfile
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FPCONV_MODELS", Path(tempfile.gettempdir()) / "fpconv-onnx-models"))
MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
T5 = "google-t5/t5-small"
FLAN_T5 = "google/flan-t5-small"

SENTENCES = [
    ["Translate English to German: The house by the river is wonderful.", "Is water wet?"],
    [
        "summarize: The committee met on Tuesday and, after four hours of debate, voted 7 to 2 "
        "to repair the old bridge rather than replace it, citing a cost of $3.1 million.",
        "Answer the question. What is the boiling point of nitrogen?",
        "The quick brown fox jumps over the lazy dog",
    ],
    ["1 2 3 4 5 6 7 8 9 10 " * 20, "def square(x): return x ** 2  # naïve", "Hi"],
]


def path_of(repo):
    return exported_t5(repo) if repo in (T5, FLAN_T5) else downloaded(repo)


def downloaded(repo, name="onnx/model.onnx"):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name))


def exported_t5(repo):
    """Encoder, decoder and head in one graph, from token ids to logits."""
    path = FOLDER / f"{repo.rpartition('/')[2]}.onnx"
    if path.exists():
        return path
    import torch
    from transformers import T5ForConditionalGeneration

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = T5ForConditionalGeneration.from_pretrained(repo, attn_implementation="eager")

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            return self.t5(input_ids, attention_mask, decoder_input_ids, use_cache=False).logits

    sample = text_inputs(repo, SENTENCES[0])
    FOLDER.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.onnx.export(
        Logits().eval(),
        tuple(map(torch.from_numpy, sample.values())),
        partial,
        dynamo=False,
        opset_version=17,
        input_names=list(sample),
        output_names=["logits"],
        dynamic_axes={
            "input_ids": {0: "batch", 1: "source"},
            "attention_mask": {0: "batch", 1: "source"},
            "decoder_input_ids": {0: "batch", 1: "target"},
            "logits": {0: "batch", 1: "target"},
        },
    )
    return partial.rename(path)


def text_inputs(repo, sentences):
    """A padded batch of real text."""
    from transformers import AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2" if repo == MINILM else repo
    batch = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="np")
    sample = {key: value.astype(np.int64) for key, value in batch.items()}
    if repo != MINILM:
        sample["decoder_input_ids"] = np.pad(sample["input_ids"][:, :5], [(0, 0), (1, 0)])
    return sample


def large_model(layers=36, width=4096):
    """A stack of MatMuls with 2.4 GB of external weights."""
    from onnx import TensorProto, helper, save

    path = FOLDER / "large" / "model.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    nodes, weights = [], []
    with path.with_name("model.onnx.data").open("wb") as data:
        for layer in range(layers):
            values = random.standard_normal((width, width), np.float32) * (2 / width) ** 0.5
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=values.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "model.onnx.data", "offset": data.tell(), "length": values.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            values.tofile(data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"y{layer}"]))
            nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first, last = (
        [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ["batch", width])]
        for index in (0, layers)
    )
    graph = helper.make_graph(nodes, "large", first, last, weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
