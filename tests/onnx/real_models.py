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
DINOV2 = "facebook/dinov2-small"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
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
    makers = {T5: _t5, FLAN_T5: _t5, DINOV2: _dinov2, WHISPER: _whisper_encoder}
    if repo not in makers:
        return downloaded(repo)
    path = FOLDER / f"{repo.rpartition('/')[2]}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _export(*makers[repo](repo), path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def downloaded(repo, name="onnx/model.onnx"):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name))


def _export(model, output, sample, axes, path):
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            extra = {"use_cache": False} if output == "logits" else {}
            return self.model(**dict(zip(sample, inputs, strict=True)), **extra)[output]

    torch.onnx.export(
        OneOutput().eval(),
        tuple(map(torch.from_numpy, sample.values())),
        path,
        dynamo=False,
        opset_version=17 if output == "logits" else 14,  # before 17, norms are spelled out
        input_names=list(sample),
        output_names=[output],
        dynamic_axes={name: dict(enumerate(names.split())) for name, names in axes.items()},
    )


def _t5(repo):
    """Encoder, decoder and head in one graph, from token ids to logits."""
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained(repo, attn_implementation="eager")
    axes = dict.fromkeys(["input_ids", "attention_mask"], "batch source")
    axes |= dict.fromkeys(["decoder_input_ids", "logits"], "batch target")
    return model, "logits", text_inputs(repo, SENTENCES[0]), axes


def _dinov2(repo):
    from transformers import AutoModel

    axes = {"pixel_values": "batch", "last_hidden_state": "batch"}
    return AutoModel.from_pretrained(repo), "last_hidden_state", unseen_inputs(repo)[0], axes


def _whisper_encoder(repo):
    from transformers import AutoModel

    axes = {"input_features": "batch", "last_hidden_state": "batch"}
    encoder = AutoModel.from_pretrained(repo).encoder
    return encoder, "last_hidden_state", unseen_inputs(repo)[0], axes


def optimised_bert():
    """MiniLM after onnxruntime's fusions, so mostly of com.microsoft operators."""
    from onnxruntime.transformers.optimizer import optimize_model

    path = FOLDER / "fused.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        optimize_model(str(path_of(MINILM)), "bert", 12, 384).save_model_to_file(str(path))
    return path


def unseen_inputs(repo):
    """Inputs of the kind that a model was trained on, unlike those that fpconv makes up."""
    if repo == DINOV2:  # discs on a gradient
        y, x = np.mgrid[-1:1:224j, -1:1:224j]
        discs = [np.hypot(x - at, y + at / 2) < 0.4 for at in (-0.4, 0, 0.5)]
        return [{"pixel_values": np.float32([[3 * disc + y - 1 for disc in discs]])}]
    if repo == WHISPER:  # a warbling note, then silence
        from transformers import AutoFeatureExtractor

        time = np.arange(160_000) / 16_000
        sound = np.sin(1400 * time + 90 * np.sin(5 * time)) ** 3 * np.sin(2 * time) / 4
        features = AutoFeatureExtractor.from_pretrained(repo)(sound, sampling_rate=16_000)
        return [{"input_features": np.float32(features["input_features"])}]
    return [text_inputs(repo, batch) for batch in SENTENCES]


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
