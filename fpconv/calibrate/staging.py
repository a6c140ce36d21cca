"""What calibration leaves on disk, and how a cast writes it. This imports no torch.

A folder holds a file of codes for each matrix in each scheme that it may take, and a record of each
finished layer, from which `--resume` goes on.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fpconv.calibrate.codes import Codes, pack, to_float32, unpack
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion, Words
from fpconv.kernels.kernel import Kernel
from fpconv.quant import views
from fpconv.quant.encode import WeightEncoder
from fpconv.quant.repack import measure
from fpconv.quant.weight import QuantizedRows
from fpconv.storage.transaction import flush


class Fold(NamedTuple):
    """The base-2 logarithms of factors for a tensor's channels, which its neighbours undo."""

    outputs: Sequence[float] = ()  # for its rows, or for a vector's values
    inputs: Sequence[float] = ()  # for its columns


def fold_tensor(tensor: Tensor, fold: Fold | None) -> Tensor:
    """Wrap a matrix or a vector so that it is scaled as it is read. It keeps its type."""
    if not (fold and (fmt := tensor.dtype.format)):
        return tensor
    matrix = views.reshaped(tensor, tensor.shape[0], tensor.count // tensor.shape[0])
    outputs, inputs = (np.exp2(np.array(exponents, np.float32)) for exponents in fold)
    kernel = Kernel(Conversion(FLOAT32, fmt, fmt), "numpy", 0, measure=False)

    def rows(first: int, stop: int) -> Words:
        values = to_float32(views.rows_of(matrix, first, stop), fmt)
        if outputs.size:
            values *= outputs[first:stop, None]
        if inputs.size:
            values *= inputs
        words = np.empty(values.size, tensor.dtype.word)
        kernel.convert(values.reshape(-1).view(np.uint32), words)
        return words

    return replace(tensor, read=views.from_rows(tensor.name, matrix.shape, tensor.dtype, rows).read)


@dataclass
class Outcome:
    """What came of calibrating one tensor in one scheme."""

    name: str
    scheme: str
    why_plain: list[str | None]  # for each of its matrices, unless that was calibrated
    kl: float = 0.0  # the divergence that it is estimated to add, if that was measured


@dataclass
class LayerRecord:
    outcomes: list[Outcome] = field(default_factory=list)
    folds: dict[str, Fold] = field(default_factory=dict)  # by local name
    input_amaxes: dict[str, float] = field(default_factory=dict)  # likewise, after folding


class Store:
    """The folder of one calibration."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._unflushed = folder, list[Path]()
        self.load = lru_cache(maxsize=4)(self._load)  # a matrix is read a few rows at a time

    def _path(self, encoder: WeightEncoder, number: int) -> Path:
        name = hashlib.sha256(ascii(encoder.tensor.name).encode()).hexdigest()[:24]
        return self.folder / f"{name}.{encoder.scheme}.{number}.npy"

    def save(self, encoder: WeightEncoder, number: int, codes: Codes) -> None:
        self._unflushed.append(path := self._path(encoder, number))
        with path.open("wb") as file:
            for array in (pack(codes.elements, codes.scheme), codes.scales, codes.divisor):
                np.save(file, array)

    def _load(self, encoder: WeightEncoder, number: int) -> Codes:
        with self._path(encoder, number).open("rb") as file:
            packed, scales, divisor = (np.load(file) for _ in range(3))
        scheme, scale_format = encoder.scheme, encoder.packer.scale_format
        return Codes(scheme, unpack(packed, scheme), scales, scale_format, float(divisor))

    def record(self, layer: int, record: LayerRecord) -> None:
        """Mark a layer as done, once all its codes are safely on the disk."""
        flush(self._unflushed)
        self._unflushed.clear()
        (self.folder / f"{layer}.json").write_text(json.dumps(asdict(record)))

    def recall(self, layer: int) -> LayerRecord | None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            fields = json.loads((self.folder / f"{layer}.json").read_bytes())
            folds = {name: Fold(*axes) for name, axes in fields["folds"].items()}
            outcomes = [Outcome(**each) for each in fields["outcomes"]]
            return LayerRecord(outcomes, folds, fields["input_amaxes"])
        return None

    def supply(self, encoder: WeightEncoder) -> WeightEncoder:
        """Copy an encoder so that it writes the codes that were saved for it."""
        return encoder.with_codes(encoder.packer, partial(self._take, encoder))

    def _take(
        self, encoder: WeightEncoder, words: Words, source: Format, first: int
    ) -> tuple[QuantizedRows, Stats]:
        number, top = divmod(first, encoder.packer.shape[-2])
        codes, rows = self.load(encoder, number), slice(top, top + len(words))
        scheme, height, elements = codes.scheme, codes.block[0], codes.elements[rows]
        scales = codes.scales[top // height : -(-rows.stop // height)]
        divisor = np.array([codes.divisor], np.float32).view(np.uint32)
        written = QuantizedRows(
            pack(elements, scheme).reshape(-1),
            scales.reshape(-1),
            divisor if scheme.has_global_scale else None,
        )
        before, after = to_float32(words, source).reshape(-1), codes.values(rows).reshape(-1)
        return written, measure(before, after, elements, scheme.element)


@dataclass(frozen=True)
class Calibration:
    """All that a plan needs to write a calibrated model, here or on a worker."""

    folder: Path
    outcomes: Mapping[tuple[str, str], Outcome]  # by the names of a tensor and a scheme
    folds: Mapping[str, Fold]  # by local name
    input_amaxes: Mapping[str, float]  # likewise, for each weight that the text reached

    def fold(self, shard: Checkpoint) -> Checkpoint:
        folded = [fold_tensor(t, self.folds.get(t.local_name)) for t in shard.tensors]
        return replace(shard, tensors=folded)
