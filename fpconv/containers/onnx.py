"""The weights of an ONNX model, to read. Converting its graph is the work of `fpconv.onnx`."""

from pathlib import Path

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.onnx_model import FORMATS, can_cast, read_skeleton
from fpconv.containers.onnx_weights import listed_weights, tensor_for


def read(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    """Its `origin` is the set of formats that the model's opset can cast to."""
    skeleton = read_skeleton(path)
    model = skeleton.model
    return Checkpoint(
        path,
        "onnx",
        [tensor_for(skeleton, name, weight) for name, weight in listed_weights(model).items()],
        {str(entry.key): str(entry.value) for entry in model.metadata_props},
        origin=frozenset(fmt for element, fmt in FORMATS.items() if can_cast(model, element)),
        release=skeleton.close,
        data_files=list(dict.fromkeys(skeleton.data_files.values())),
    )
