"""The weights of an ONNX model, to read. Converting its graph is the work of `fpconv.onnx`."""

from pathlib import Path

import numpy as np

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.containers.onnx_model import FORMATS, can_cast, read_skeleton
from fpconv.containers.onnx_weights import SMALL_CONSTANT, listed_weights, tensor_for


def read(path: Path, options: ReadOptions | None = None) -> Checkpoint:
    """Its `origin` is the set of formats that the model's opset can cast to.

    A graph's small constants, such as a mask of -3.4e38, would swamp the figures of its weights,
    and no cast lets them overflow. So one is listed only if it holds a NaN or an infinity.
    """
    skeleton = read_skeleton(path)
    model = skeleton.model
    tensors = (tensor_for(skeleton, name, weight) for name, weight in listed_weights(model).items())
    return Checkpoint(
        path,
        "onnx",
        [t for t in tensors if t.fixed != SMALL_CONSTANT or not _is_finite(t)],
        {str(entry.key): str(entry.value) for entry in model.metadata_props},
        origin=frozenset(fmt for element, fmt in FORMATS.items() if can_cast(model, element)),
        data_files=list(dict.fromkeys(skeleton.data_files.values())),
    )


def _is_finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor.read_all().view(tensor.dtype.name)).all())
