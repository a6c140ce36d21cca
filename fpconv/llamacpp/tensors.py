"""Where each tensor of a transformers model lies in its GGUF file, for writing and for reading.

Only whole rows ever move: experts are stacked, a gate is parted from its up projection, and the
rows of q and k are paired as llama.cpp's RoPE expects. So blocks move just as floats do.
"""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from fpconv.containers.base import Checkpoint, DType, Entry, Read, Tensor, Write
from fpconv.containers.gguf import GgufWriter, encode_value
from fpconv.containers.registry import GGUF
from fpconv.core.errors import InputError, shell_words
from fpconv.core.formats import FLOAT32
from fpconv.core.gates import Unread
from fpconv.kernels.conversion import Words
from fpconv.llamacpp import beyond_us, vocabulary
from fpconv.llamacpp.architectures import EMBEDDING, HEAD, ROPE_FACTORS, Hyperparameters, Shape
from fpconv.quant import views
from fpconv.quant.layouts.gguf import scale_name
from fpconv.quant.weight import DECODED, to_float64
from fpconv.source.folder import WITHHELD
from fpconv.source.model import Model
from fpconv.storage.jsonfile import CONFIG, read_json_object

_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,6})\.(.*)")
_ONE_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.(\d{1,6})\.(\w+)\.weight")
_PROJECTIONS = {"w1": "gate", "w2": "down", "w3": "up"} | {
    f"{role}_proj": role for role in ("gate", "up", "down")
}
# The tensors that the gguf package has no one name for, and the matrices that each holds in turn.
_JOINED = {
    r"(mlp|block_sparse_moe)\.(experts\.gate_up_proj|input_linear\.weight)": (
        "gate_exps",
        "up_exps",
    ),
    r"(mlp|block_sparse_moe)\.(experts\.down_proj|output_linear\.weight)": ("down_exps",),
    r"shared_mlp\.input_linear\.weight": ("gate_shexp", "up_shexp"),
    r"shared_mlp\.output_linear\.weight": ("down_shexp",),
    r"block_sparse_moe\.router\.weight": ("gate_inp",),
}


class FileSlot(NamedTuple):
    """A tensor of the GGUF file, or one expert's matrix in it."""

    name: str
    expert: int | None = None


class Placement(NamedTuple):
    """Where a tensor goes. It is cut into as many equal runs of rows as it has slots."""

    slots: tuple[FileSlot, ...]  # none if llama.cpp does without it
    head_size: int = 0  # in each run of so many rows, those of its two halves take turns

    def shape_in_slot(self, shape: Shape) -> Shape:
        if len(self.slots) == 1 and self.slots[0].expert is None:
            return shape
        return prod(shape[:-1]) // len(self.slots), *shape[-1:]


def place_as_is(tensor: Tensor) -> Placement:
    """Place a tensor that has its GGUF name and order already."""
    name, is_stack = tensor.local_name, len(tensor.shape) == 3 and tensor.count
    if is_stack and name.endswith("_exps.weight"):
        return Placement(tuple(FileSlot(name, expert) for expert in range(tensor.shape[0])))
    return Placement((FileSlot(name),))


def read_hyperparameters(model: Model) -> Hyperparameters:
    """Read the config of a model's folder. Raise InputError unless llama.cpp can run it."""
    if not (model.folder and (model.folder.root / CONFIG).is_file()):
        raise InputError(
            f"{model.label}: a GGUF file needs the model's {CONFIG} and tokenizer too; "
            "name a folder that has them"
        )
    for path, why in model.folder.files.left_out.items():
        if why in WITHHELD and path.parts[0] in vocabulary.FILES:
            raise InputError(f"{model.label}: {path} is not read, as {why}; put a copy there")
    return Hyperparameters(model.label, read_json_object(model.folder.root / CONFIG))


def place_tensors(tensors: Sequence[Tensor], model: Hyperparameters) -> dict[Tensor, Placement]:
    """Place a transformers model's tensors. Raise InputError unless they are all that it needs."""
    names = gguf.get_tensor_name_map(model.architecture.name, 1)
    placements = {tensor: _place(tensor, model, names) for tensor in tensors}
    by_slot = {slot: tensor for tensor, each in placements.items() for slot in each.slots}
    head, embedding = by_slot.get(FileSlot(HEAD)), by_slot.get(FileSlot(EMBEDDING))
    if head and embedding and (head.tied_to or head) is (embedding.tied_to or embedding):
        placements[head] = Placement(())
    is_tied = model.is_tied or (head and not placements[head].slots)
    taken = Counter(slot for each in placements.values() for slot in each.slots)
    for name, shape in model.list_shapes():
        for expert in range(shape[0]) if shape[2:] else [None]:
            slot = FileSlot(name, expert)
            if not taken[slot] and name == HEAD and is_tied:
                continue
            if not taken[slot]:
                raise _unlike_config(model, f"it has no tensor for llama.cpp's {name}")
            tensor, taken[slot] = by_slot[slot], taken[slot] - 1
            if (
                placements[tensor].shape_in_slot(tensor.shape) != shape[-2:]
                or not tensor.dtype.format
            ):
                raise _unlike_config(
                    model, f"{tensor.name} is {tensor.type_name} {list(tensor.shape)}"
                )
            if tensor.layout != "dense":
                raise beyond_us(model.where, f"{tensor.name} is a {tensor.layout} tensor")
    for slot in +taken:
        raise _no_place(model, by_slot[slot])
    return placements


def _unlike_config(model: Hyperparameters, cause: str) -> InputError:
    return InputError(
        f"{model.where}: {cause}, unlike the {model.model_type} language model of its {CONFIG}; "
        "see that its files are whole and belong together"
    )


def _no_place(model: Hyperparameters, tensor: Tensor) -> InputError:
    return InputError(
        f"{model.where}: llama.cpp's {model.model_type} has no place for {tensor.name}; "
        f"if the model runs without it, add {shell_words('--drop', tensor.name)}"
    )


def _place(tensor: Tensor, model: Hyperparameters, names: gguf.TensorNameMap) -> Placement:
    name, suffixes = tensor.local_name, (".weight", ".bias")
    if name.endswith("rotary_emb.inv_freq"):  # which transformers ignores too
        return Placement(())
    if not (found := _LAYER.fullmatch(name)):
        known = names.get_name(name, suffixes) or names.get_name(f"model.{name}", suffixes)
        return Placement((FileSlot(known or f"?{name}"),))
    layer, name = f"blk.{int(found[1])}.", found[2]
    if (one := _ONE_EXPERT.fullmatch(name)) and one[2] in _PROJECTIONS:
        return Placement((FileSlot(f"{layer}ffn_{_PROJECTIONS[one[2]]}_exps.weight", int(one[1])),))
    for pattern, roles in _JOINED.items():
        if re.fullmatch(pattern, name):
            experts = range(tensor.shape[0]) if tensor.count and tensor.shape[2:] else [None]
            slots = (FileSlot(f"{layer}ffn_{role}.weight", n) for n in experts for role in roles)
            return Placement(tuple(slots))
    role = (names.get_name(f"model.layers.0.{name}", suffixes) or f"?{name}").removeprefix("blk.0.")
    is_paired = model.architecture.pairs_neighbours and role.startswith(("attn_q.", "attn_k."))
    return Placement((FileSlot(layer + role),), model.head_size if is_paired else 0)


def describe_model(model: Model, hyperparameters: Hyperparameters) -> Checkpoint:
    """Make the metadata of a model's GGUF file, and the tensors that only its config gives."""
    assert model.folder
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[hyperparameters.architecture.name])
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(model.name.name.encode(errors="replace").decode() if model.name else "")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    hyperparameters.describe(writer)
    root, size = model.folder.root, hyperparameters.vocabulary_size
    vocabulary.describe_vocabulary(model.label, root, size, writer)
    try:
        metadata = {key: encode_value(v.value, v.type) for key, v in writer.kv_data[0].items()}
    except (UnicodeError, TypeError) as error:
        raise InputError(
            f"{model.label}: a token or its chat template is not text; download it again"
        ) from error
    tensors = []
    if (factors := hyperparameters.rope_factors()) is not None:
        words = factors.view(np.uint32)
        tensors.append(
            Tensor(
                ROPE_FACTORS, words.shape, DType.of(FLOAT32), lambda at, out: words[at:][: out.size]
            )
        )
    return Checkpoint(model.path, GGUF, tensors, origin=metadata)


class PlacedEntry(NamedTuple):
    """What a cast writes for one tensor: its values or blocks, and perhaps its global scale."""

    entry: Entry
    placement: Placement
    is_scale: bool = False  # it is one value, which each of the slots gets


def place_outputs(entries: Sequence[Entry], placement: Placement) -> list[PlacedEntry]:
    """Share a tensor's slots among the weights that a cast made of it, such as its experts."""
    weights = sum(entry.dtype == entries[0].dtype for entry in entries)
    outputs: list[PlacedEntry] = []
    for index, entry in enumerate(entries):
        number, is_scale = divmod(index, len(entries) // weights)
        share = len(placement.slots) // weights
        slots = placement.slots[number * share : (number + 1) * share]
        if is_scale:
            slots = tuple(slot._replace(name=scale_name(slot.name)) for slot in slots)
        outputs.append(PlacedEntry(entry, Placement(slots, placement.head_size), bool(is_scale)))
    return outputs


class PlacingWriter(GgufWriter):
    """Takes tensors in their source's order of rows, and writes each row where llama.cpp wants it.

    `described` has the metadata, and any tensors that are to be copied as well.
    """

    def __init__(self, outputs: Sequence[PlacedEntry], described: Checkpoint) -> None:
        self._outputs = outputs
        matrices = Counter(slot.name for output in outputs for slot in output.placement.slots)
        entries: dict[str, Entry] = {}
        for entry, placement, is_scale in outputs:
            tensor = entry.tensor
            for name, expert in placement.slots:
                if name in entries:
                    continue
                shape = () if is_scale else placement.shape_in_slot(tensor.shape)
                shape = (matrices[name], *shape) if is_scale or expert is not None else shape
                entries[name] = entry._replace(tensor=Tensor(name, shape, entry.dtype, tensor.read))
        copies = [Entry(tensor, tensor.dtype, False) for tensor in described.tensors]
        super().__init__([*entries.values(), *copies], described)

    def open(self, path: Path) -> list[Write]:
        names = (entry.tensor.name for entry in self.entries)
        writes = dict(zip(names, super().open(path), strict=True))
        for tensor in self.source.tensors:
            writes[tensor.name](0, tensor.read_all())
        return [_route(output, writes) for output in self._outputs]


def _route(output: PlacedEntry, writes: Mapping[str, Write]) -> Write:
    tensor, (slots, head_size) = output.entry.tensor, output.placement
    size = max(tensor.count // len(slots), 1)

    def write_scale(start: int, words: Words) -> None:
        for name, expert in slots:
            writes[name](expert or 0, words)

    def write_rows(start: int, words: Words) -> None:
        for index, within, among in views.by_matrix(start, start + words.size, size):
            name, expert = slots[index]
            writes[name]((expert or 0) * size + within.start, words[among])

    if output.is_scale:
        return write_scale
    return _HeadPairer(write_rows, head_size, prod(tensor.shape[1:])) if head_size else write_rows


class _HeadPairer:
    """A `Write` that pairs the rows of each head. It holds part of a head until the rest comes."""

    def __init__(self, write: Write, head_size: int, length: int) -> None:
        self._write, self._halves, self._size = (
            write,
            (2, head_size // 2, length),
            head_size * length,
        )
        self._waiting: dict[int, tuple[Words, int]] = {}
        self._lock = threading.Lock()

    def __call__(self, start: int, words: Words) -> None:
        for head, within, among in views.by_matrix(start, start + words.size, self._size):
            rows, filled = words[among], among.stop - among.start
            if filled < self._size:
                with self._lock:
                    empty = np.empty(self._size, words.dtype), 0
                    rows, before = self._waiting.pop(head, empty)
                    rows[within], filled = words[among], filled + before
                    if filled < self._size:
                        self._waiting[head] = rows, filled
                        continue
            self._write(head * self._size, rows.reshape(self._halves).swapaxes(0, 1).reshape(-1))


def view_like(
    stored: Sequence[Tensor], wanted: Iterable[Tensor], model: Hyperparameters
) -> tuple[list[Tensor], list[Tensor]]:
    """View a GGUF file's tensors with the names, shapes and order of rows of `wanted`.

    Return the views that the file has values for, and the file's tensors that are in none.
    """
    names = gguf.get_tensor_name_map(model.architecture.name, 1)
    by_name, viewed, used = {tensor.name: tensor for tensor in stored}, [], {ROPE_FACTORS}
    for tensor in wanted:
        placement = _place(tensor, model, names)
        if placement.slots == (FileSlot(HEAD),) and HEAD not in by_name:
            placement = Placement((FileSlot(EMBEDDING),))
        if view := _gather(tensor, placement, by_name):
            viewed.append(view)
            used |= {slot.name for slot in placement.slots}
    return viewed, [tensor for tensor in stored if tensor.name not in used]


def rename_unread(
    unread: Iterable[Unread], wanted: Iterable[Tensor], model: Hyperparameters
) -> list[Unread]:
    """Give the tensors of a GGUF file that were not read the names that they have in `wanted`."""
    names, own = gguf.get_tensor_name_map(model.architecture.name, 1), defaultdict(list)
    for tensor in wanted:
        for name in dict.fromkeys(slot.name for slot in _place(tensor, model, names).slots):
            own[name].append(tensor.name)
    return [item._replace(name=name) for item in unread for name in own[item.name] or [item.name]]


def _gather(like: Tensor, placement: Placement, stored: Mapping[str, Tensor]) -> Tensor | None:
    """Read a tensor back from its slots, unless the file has none that fit."""
    slots, head_size = placement
    if not (slots and like.count and all(slot.name in stored for slot in slots)):
        return None
    shape, first = placement.shape_in_slot(like.shape), stored[slots[0].name]
    for name, expert in slots:
        count = prod(stored[name].shape[: -len(shape)])
        if stored[name].shape[-len(shape) :] != shape or count <= (expert or 0):
            return None
        if not stored[name].dtype.format:
            return None
    stored = {slot.name: stored[slot.name] for slot in slots}
    if len({tensor.dtype for tensor in stored.values()}) > 1:  # a gate unlike its up projection
        stored = {name: _widen(tensor) for name, tensor in stored.items()}
    dtype = stored[slots[0].name].dtype
    size, length = prod(shape), prod(shape[1:])

    def read_rows(start: int, buffer: Words) -> Words:
        for index, within, among in views.by_matrix(start, start + buffer.size, size):
            name, expert = slots[index]
            buffer[among] = stored[name].read((expert or 0) * size + within.start, buffer[among])
        return buffer

    def read_heads(first_head: int, stop: int) -> Words:
        buffer = np.empty((stop - first_head) * head_size * length, dtype.word)
        pairs = read_rows(first_head * head_size * length, buffer).reshape(
            -1, head_size // 2, 2, length
        )
        return pairs.swapaxes(1, 2)

    read: Read = read_rows
    if head_size:
        read = views.from_rows(
            "", (shape[0] // head_size, head_size * length), dtype, read_heads
        ).read
    parts = tuple(
        replace(part, count=part.count * like.count // first.count) for part in first.parts
    )
    return Tensor(
        like.name,
        like.shape,
        dtype,
        read,
        local_name=like.local_name,
        parts=parts,
        element=first.element,
    )


def _widen(tensor: Tensor) -> Tensor:
    def read(start: int, buffer: Words) -> Words:
        words = tensor.read(start, np.empty(buffer.size, tensor.dtype.word))
        return to_float64(words, tensor.dtype).view(buffer.dtype)

    return Tensor(tensor.name, tensor.shape, DECODED, read)
