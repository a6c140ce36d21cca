"""Writing one weight as its codes and scales, a run of rows at a time."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor, Write
from fpconv.core.errors import UnscalableWeightError
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.schemes import E8M0, INT8, PER_TENSOR, Scheme, extents
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.scaled_rules import (
    FloatScale,
    OneLevelScale,
    PowerOfTwoScale,
    ScaleRule,
    TwoLevelScale,
)
from fpconv.kernels.scaled_write import TILE, ScalingKernel, UnscalableError, find_amax
from fpconv.kernels.threads import scratch
from fpconv.quant import views
from fpconv.quant.experts import Stack
from fpconv.quant.layouts import Layout, StoredPart
from fpconv.quant.weight import QuantizedRows

# (rows of values, their format, the first's number through every matrix) -> their codes and cost
CodeSource = Callable[[Words, Format, int], tuple[QuantizedRows, Stats]]


@dataclass
class Packer:
    """Writes the quantised rows of one weight in a layout, wherever those rows come from."""

    layout: Layout
    scheme: Scheme
    shape: tuple[int, ...]
    float_scale: Format  # the format of a scale, where the scheme allows any float
    has_global_scale: bool = True  # if False, the scheme's global scale is always 1
    multiplies: bool = False  # the global scale is stored as a factor, and not as a divisor
    input_scale: float | None = None  # the global scale of its inputs, if a runtime rounds those

    @property
    def scale_format(self) -> Format:
        return self.float_scale if self.scheme.scale == FLOAT32 else self.scheme.scale

    def parts(self, name: str) -> list[StoredPart]:
        parts = self.layout.parts(name, self.shape, self.scheme, self.scale_format)
        if self.input_scale:
            ending = f"{name.removesuffix('weight')}{self.layout.input_scale}"
            parts.append(StoredPart(ending, (1,), DType.of(FLOAT32), None))
        return parts

    def write(self, first_row: int, rows: QuantizedRows, writes: Sequence[Write]) -> None:
        """Write rows from the top of a block. `writes` has a function for each part, or none."""
        if not writes:
            return
        packed = self.layout.pack(rows._replace(shape=self.shape), self.scheme)
        if self.input_scale:
            packed.append(np.array([self.input_scale], np.float32).view(np.uint32))
        height = prod(self.shape[:-1])
        for part, words, write in zip(self.parts("weight"), packed, writes, strict=True):
            if part.rows:
                length = prod(part.shape) // -(-height // part.rows)
                write(first_row // part.rows * length, words)
            elif first_row == 0:
                write(0, words)


@contextmanager
def _naming(where: object, tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except UnscalableError as error:
        raise UnscalableWeightError(
            f"{where}: {tensor.name} holds {error}, for which there is no scale; "
            "mend the weight, or leave it dense with --keep"
        ) from None


class Amax:
    """A weight's largest magnitude. It is read when first needed, just before the weight is."""

    def __init__(self, where: object, tensor: Tensor) -> None:
        self.where, self.tensor = where, tensor
        self.value: float | None = None
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock, _naming(self.where, self.tensor):
            if self.value is None:
                self.value = max(map(self._of_chunk, range(0, self.tensor.count, CHUNK)))
            return self.value

    def _of_chunk(self, start: int) -> float:
        tensor = self.tensor
        assert tensor.dtype.format
        buffer = scratch("peak", tensor.dtype.word, min(CHUNK, tensor.count - start))
        return find_amax(tensor.read(start, buffer), tensor.dtype.format)


class WeightEncoder:
    """Rounds one weight to a scheme, and hands its rows to a packer.

    `amaxes` are those of the weights under its one scale or its global scale, if it has either.
    """

    stack: Stack | None = None
    _codes: CodeSource | None = None

    def __init__(
        self,
        where: object,
        tensor: Tensor,
        packer: Packer,
        kernel: Callable[[], ScalingKernel],
        search: bool,
        amaxes: Sequence[Amax] = (),
    ) -> None:
        self.where, self.tensor, self.packer, self.scheme = where, tensor, packer, packer.scheme
        self._kernel, self._amaxes = kernel, amaxes
        self._whole = self.scheme.block == PER_TENSOR
        # Across a whole tensor, every candidate for a scale gives almost the same error.
        self._search = search and not self._whole
        self._columns = packer.shape[-1]
        self._padding = -self._columns % (self.scheme.block[1] or 1)  # if its layout allows any
        size = prod(packer.shape[:-1]), self._columns + self._padding
        self._block = extents((1, None) if self._whole else self.scheme.block, *size)
        height = self._block[0]
        self._rows = max(TILE // (height * self._columns), 1) * height  # to round at once
        self.granule = self._rows * self._columns

    @property
    def rounds(self) -> bool:
        """Whether it rounds the values itself, and is not given their codes."""
        return not self._codes

    @property
    def sources(self) -> list[Tensor]:
        """The tensors of the source that it writes."""
        return [self.tensor]

    @property
    def fused(self) -> list[Tensor]:
        """The other weights under its global scale."""
        return [amax.tensor for amax in self._amaxes if amax.tensor is not self.tensor]

    def with_codes(self, packer: Packer, codes: CodeSource) -> "WeightEncoder":
        """Make a copy that writes the codes that it is given."""
        other = copy.copy(self)
        other.packer, other._codes, other._amaxes = packer, codes, ()
        return other

    def rule(self, amax: float) -> ScaleRule:
        """Give the rule for its scales. `amax` is that under its global scale, if it has one."""
        shared = amax if self.scheme.has_global_scale else 0.0
        if self.scheme.has_global_scale and not self.packer.has_global_scale:
            return _make_rule(self.scheme, FLOAT32, None, self._search)
        return _make_rule(self.scheme, self.packer.float_scale, shared, self._search)

    def parts(self, weight: Tensor) -> list[Tensor]:
        """List what is written, named after `weight`, which is our tensor or that one renamed."""
        named = zip(self._parts(weight.name), self._parts(weight.local_name), strict=True)
        return [
            Tensor(part.name, part.shape, part.dtype, weight.read, local_name=local.name)
            for part, local in named
        ]

    def _parts(self, name: str) -> list[StoredPart]:
        return self.packer.parts(name)

    def encode(self, start: int, words: Words, writes: Sequence[Write] = ()) -> Stats:
        """Round a run of rows. `writes` has a function for each part, or none to only measure."""
        if any(amax.value is None for amax in self._amaxes):
            words = words.copy()  # it may lie in a buffer that the next read fills
        amax = max((amax() for amax in self._amaxes), default=0.0)
        first = start // self._columns
        quantized, stats = self.quantize(words.reshape(-1, self._columns), first, amax)
        self.packer.write(first, quantized, writes)
        return stats

    def quantize(self, rows: Words, first: int, amax: float) -> tuple[QuantizedRows, Stats]:
        """Find the codes of rows that start at `first`, counted through every matrix.

        `amax` is that under their one or global scale.
        """
        with _naming(self.where, self.tensor):
            if self._codes:
                assert self.tensor.dtype.format
                quantized, stats = self._codes(rows, self.tensor.dtype.format, first)
            else:
                rule, whole = self.rule(amax), amax if self._whole else None
                padded = np.pad(rows, ((0, 0), (0, self._padding))) if self._padding else rows
                codes, scales, stats = self._kernel().scale(
                    padded, self._block, rule, search=self._search, amax=whole
                )
                stats.elements = rows.size
                divisor = (
                    rule.global_scale.view(np.uint32) if isinstance(rule, TwoLevelScale) else None
                )
                quantized = QuantizedRows(codes, scales, divisor)
        if self.scheme.element == INT8:
            stats.subnormal = 0  # its small numbers are as good as its large ones
        return quantized._replace(scales=quantized.scales[:1]) if self._whole else quantized, stats


class StackEncoder(WeightEncoder):
    """Rounds stacked experts, a whole expert at a time."""

    stack: Stack

    def __init__(
        self,
        where: object,
        tensor: Tensor,
        packer: Packer,
        kernel: Callable[[], ScalingKernel],
        search: bool,
        stack: Stack,
    ) -> None:
        super().__init__(where, tensor, packer, kernel, search)
        self.stack, self.granule = stack, prod(tensor.shape[1:])

    def _parts(self, name: str) -> list[StoredPart]:
        weights = self.stack.weights(name, self.tensor.shape[0])
        return [part for weight in weights for part in self.packer.parts(weight)]

    def encode(self, start: int, words: Words, writes: Sequence[Write] = ()) -> Stats:
        height, per_weight = self.packer.shape[-2], len(self.packer.parts("weight"))
        experts, stats = words.reshape(-1, *self.tensor.shape[1:]), []
        for number, expert in enumerate(experts, start // self.granule):
            # A runtime fuses the gate and the up projection, so they share one scale.
            amax = self._find_amax(expert.reshape(-1))
            upright = expert.T if self.stack.transposed else expert
            matrices = np.split(upright, len(upright) // height)
            for index, matrix in enumerate(matrices, number * len(matrices)):
                top, own = index * height, writes
                if self.stack.is_split:
                    top, own = 0, writes[index * per_weight : (index + 1) * per_weight]
                for first in range(0, height, self._rows):
                    rows = np.ascontiguousarray(matrix[first : first + self._rows])
                    quantized, cost = self.quantize(rows, index * height + first, amax)
                    self.packer.write(top + first, quantized, own)
                    stats.append(cost)
        return Stats.total(stats)

    def _find_amax(self, words: Words) -> float:
        source = self.tensor.dtype.format
        if not (source and self.rounds and (self._whole or self.scheme.has_global_scale)):
            return 0.0
        with _naming(self.where, self.tensor):
            return max(find_amax(words[i : i + CHUNK], source) for i in range(0, words.size, CHUNK))


class JoinedEncoder(WeightEncoder):
    """Has the encoders of a layer's experts write their parts into shared stacks.

    `members` are one for each expert in order, or one that splits a stack of them. Their blocks
    must lie within rows.
    """

    def __init__(self, members: Sequence[WeightEncoder]) -> None:
        first = members[0]
        tensor = first.tensor if first.stack else _join(members)
        super().__init__(first.where, tensor, first.packer, first._kernel, first._search)
        self.members, self.granule = members, first.granule
        self._stacks: dict[str, list[Tensor]] = defaultdict(list)
        # For each part of each member, the number of its stack and where it starts there.
        self._places = [list(map(self._place, each.parts(each.tensor))) for each in members]

    @property
    def sources(self) -> list[Tensor]:
        return [member.tensor for member in self.members]

    def _place(self, part: Tensor) -> tuple[int, int]:
        name, number = self.packer.layout.place_in_stack(part.name) or (part.name, 0)
        self._stacks[name].append(part)
        return list(self._stacks).index(name), number * part.count

    def parts(self, weight: Tensor) -> list[Tensor]:
        folder = weight.name.removesuffix(weight.local_name)
        return [
            Tensor(
                name,
                (len(parts), *parts[0].shape),
                parts[0].dtype,
                weight.read,
                local_name=name.removeprefix(folder),
            )
            for name, parts in self._stacks.items()
        ]

    def encode(self, start: int, words: Words, writes: Sequence[Write] = ()) -> Stats:
        stats, size = [], self.members[0].tensor.count
        for index, own, within in views.by_matrix(start, start + words.size, size):
            places = self._places[index] if writes else ()
            shifted = [partial(_write_from, writes[stack], offset) for stack, offset in places]
            stats.append(self.members[index].encode(own.start, words[within], shifted))
        return Stats.total(stats)


def _write_from(write: Write, offset: int, start: int, words: Words) -> None:
    write(offset + start, words)


def _join(members: Sequence[WeightEncoder]) -> Tensor:
    """View the experts' tensors as a stack, whose name is a pattern that matches them."""
    first = members[0].tensor
    name, local_name = (name.replace(".experts.0.", ".experts.*.") for name in first.names[:2])
    stack = views.stacked(name, [[member.tensor] for member in members])
    parts = tuple(part for member in members for part in member.tensor.parts)
    return replace(stack, local_name=local_name, parts=parts, element=first.element)


@lru_cache(maxsize=64)
def _make_rule(scheme: Scheme, float_scale: Format, amax: float | None, search: bool) -> ScaleRule:
    if amax is None:
        return OneLevelScale(scheme.element, scheme.scale)
    if scheme.has_global_scale:
        return TwoLevelScale(scheme.element, scheme.scale, float_scale, amax, search)
    if scheme.scale == E8M0:
        return PowerOfTwoScale(scheme.element)
    return FloatScale(scheme.element, float_scale)
