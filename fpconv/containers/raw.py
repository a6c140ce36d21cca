"""Raw binary: little-endian values and nothing else, so `--from` must say what they are."""

from collections.abc import Sequence
from pathlib import Path

from fpconv.containers.base import Checkpoint, DType, Entry, ReadOptions, Tensor, Write, Writer
from fpconv.containers.registry import RAW
from fpconv.core.errors import InputError
from fpconv.core.formats import BY_NAME
from fpconv.kernels.conversion import carrier_of
from fpconv.storage.positional import Reader


def read(path: Path, options: ReadOptions) -> Checkpoint:
    assert options.source_format, "nothing is detected as raw without it"
    dtype = DType.of(options.source_format)
    if not RawWriter.stores(dtype):
        dtype = DType.of(carrier_of(options.source_format))
    size = path.stat().st_size
    count, spare_bits = divmod(8 * size, dtype.bits)
    if spare_bits:
        raise InputError(
            f"{path}: {size:,} bytes are not a whole number of {dtype.name} values; "
            "check --from, and that the file is complete"
        )
    file = Reader(path)
    tensor = Tensor(path.stem, (count,), dtype, file.values_at(0, dtype))
    return Checkpoint(path, RAW, [tensor], release=file.close)


class RawWriter(Writer):
    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        self._dtype = self.only_entry("raw output").dtype

    @staticmethod
    def stores(dtype: DType) -> bool:
        return dtype.format is None or (dtype.name in BY_NAME and dtype.name != "tfloat32")

    def open(self, path: Path) -> list[Write]:
        return [self.create(path).values_at(0, self._dtype)]
