"""Writing a PyTorch file: the source's own tree if it had one, or else a flat dict.

`torch.save` takes whole storages, so the converted values are gathered in memory first.
"""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fpconv.arrays.strided import write_range
from fpconv.arrays.tensors import stored_values, torch_dtype, view_key, with_values, words_of
from fpconv.containers.base import Checkpoint, DType, Entry, Write, Writer
from fpconv.containers.torch.reader import Origin
from fpconv.containers.torch.stand_ins import pickle_module
from fpconv.errors import OutputError, UsageError, first_line, some_of


def _zeros(count: int, dtype: DType) -> torch.Tensor:
    # NumPy's zeros cost nothing until they are written, and come in huge pages.
    memory = torch.from_numpy(
        np.zeros(max(dtype.size_of(count), 16), np.uint8)[: dtype.size_of(count)]
    )
    kind: Any = torch_dtype(dtype.name)
    return memory.view(kind) if count else torch.empty(0, dtype=kind)


def _swap_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Give the tensor other data, and return what it had."""
    if tensor.layout == torch.strided:
        old, tensor.data = tensor.data, data
        return old
    # Setting `data` does nothing to a compressed sparse tensor.
    if isinstance(tensor, torch.nn.Parameter):
        data = torch.nn.Parameter(data.detach(), tensor.requires_grad)
    vars(data).update(vars(tensor))
    torch.utils.swap_tensors(tensor, data.requires_grad_(tensor.requires_grad))
    return data


class Output(Writer):
    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        self._origin = source.origin if isinstance(source.origin, Origin) else None
        self.holds_sparse = self.keeps_ties = self._origin is not None
        self._results: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._flat: dict[str, torch.Tensor] = {}
        if self._origin:
            self._check_sharing(self._origin)
            if foreign := sorted(self._origin.tree.foreign):
                self.warnings.append(f"objects of {some_of(foreign, 6)} were carried over unopened")

    @staticmethod
    def stores(dtype: DType) -> bool:
        return dtype.numpy is None and torch_dtype(dtype.name) is not None

    def _check_sharing(self, origin: Origin) -> None:
        sharers: dict[int, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.tensor.count:
                values = stored_values(origin.natives[entry.tensor])
                sharers[values.untyped_storage().data_ptr()].append(entry)
        for group in sharers.values():
            # Views may overlap, and stochastic rounding must not depend on who writes last.
            self.in_order |= len({view_key(origin.natives[entry.tensor]) for entry in group}) > 1
            if len({(entry.dtype, entry.changed) for entry in group}) == 1:
                continue
            names = some_of(entry.tensor.name for entry in group)
            if len({id(origin.natives[entry.tensor]) for entry in group}) < len(group):
                raise UsageError(
                    f"{self.source.path}: {names} are one tensor, and cannot have two formats; "
                    "match all of its names with --keep or --rule"
                )
            self.warnings.append(f"{names} shared memory, and no longer do as their formats differ")
        self.size -= sum(entry.size for entry in self.entries if entry.tensor.tied_to)

    def open(self, path: Path) -> list[Write]:
        self._path = path
        self.resources.callback(self._results.clear)  # or a folder's shards would pile up in memory
        self.resources.callback(self._flat.clear)
        storages: dict[tuple[int, DType], torch.Tensor] = {}
        writes: list[Write] = []
        for tensor, dtype, changed in self.entries:
            if self._origin is None:
                result = self._flat[tensor.local_name] = _zeros(tensor.count, dtype).view(
                    tensor.shape
                )
            elif changed:
                native = self._origin.natives[tensor]
                result = self._same_view(stored_values(native), dtype, storages)
                self._results[id(native)] = native, result
            else:
                writes.append(lambda start, words: None)
                continue
            writes.append(partial(write_range, words_of(result)))
        return writes

    @staticmethod
    def _same_view(
        view: torch.Tensor, dtype: DType, storages: dict[tuple[int, DType], torch.Tensor]
    ) -> torch.Tensor:
        """The same strides and offset, in the one new storage that stands for the view's."""
        old = view.untyped_storage()
        if (key := (old.data_ptr(), dtype)) not in storages:
            storages[key] = _zeros(old.nbytes() // view.itemsize, dtype)
        return storages[key].as_strided(view.shape, view.stride(), view.storage_offset())

    def finish(self) -> None:
        # Swapping the data leaves the tree, its Parameters and their attributes as they were.
        for native, result in self._results.values():
            self.resources.callback(
                _swap_data, native, _swap_data(native, with_values(native, result))
            )
        tree = self._origin.tree if self._origin else None
        pickler = pickle_module(tree.recipes) if tree and tree.foreign else pickle
        try:
            with self._path.open("xb") as file:
                torch.save(tree.root if tree else self._flat, file, pickle_module=pickler)
        except OSError:
            raise
        except Exception as error:  # what a damaged pickle left in the tree can raise anything
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise OutputError(
                f"{self.source.path}: torch cannot save it again ({first_line(error)}); "
                "write .safetensors instead"
            ) from error
