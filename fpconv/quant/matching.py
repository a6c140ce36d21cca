"""Finding a weight's scales by their names, and the block that explains their shape.

These are the steps that the layouts share. A ValueError says which parts do not fit together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import Format
from fpconv.core.schemes import (
    E2M1,
    E4M3,
    E8M0,
    FP8_BLOCK,
    PER_ROW,
    PER_TENSOR,
    SCHEMES,
    Block,
    extents,
    grid,
)
from fpconv.quant import views
from fpconv.quant.layouts import Naming, Settings, StoredModel, all_layouts, unsupported
from fpconv.quant.weight import QuantizedWeight, ScaledTensor, decode

FP8_SCHEMES = tuple(scheme for scheme in SCHEMES.values() if scheme.element.bits == 8)
BYTES = ("uint8", "int8", "float4_e2m1fn_x2")  # the types in which two fp4 codes are stored


def parent_of(name: str) -> str:
    """Give a tensor's module with its last dot, so that another tensor's own name can follow."""
    return "".join(name.rpartition(".")[:2])


def is_narrow(tensor: Tensor) -> bool:
    """Whether it holds floats of 8 bits or fewer, such as are usually stored with scales."""
    fmt = tensor.dtype.format
    return fmt is not None and fmt.bits <= 8 and fmt != E8M0


def is_narrow_weight(tensor: Tensor) -> bool:
    own = tensor.name.rpartition(".")[2]
    return is_narrow(tensor) and len(tensor.shape) > 1 and "scale" not in own


def element_of(tensor: Tensor) -> Format | None:
    """Give the format of the codes that a tensor of this type would hold."""
    if is_narrow(tensor):
        return tensor.dtype.format
    return E2M1 if tensor.dtype.name in BYTES else None


@cache
def companion_endings() -> tuple[str, ...]:
    return tuple(dict.fromkeys(ending for each in all_layouts() for ending in each.companions))


def missing_scale(model: StoredModel, weight: Tensor) -> InputError:
    return InputError(
        f"{model.where}: {weight.name} is quantised, but its scale is missing; "
        "if this is one shard, cast the whole folder"
    )


def misfit(tensor: Tensor, cause: str) -> ValueError:
    return ValueError(f"{tensor.name} has the shape {list(tensor.shape)}, {cause}")


def check_scale_type(*scales: Tensor | None) -> None:
    for scale in filter(None, scales):
        if scale.dtype.format is None:
            raise ValueError(f"{scale.name} is {scale.dtype.name}, which is no type for a scale")


@dataclass
class Match:
    """The stored tensors whose names are those of one weight's parts."""

    model: StoredModel
    naming: Naming
    element: Format
    stored: Tensor  # the codes
    scale: Tensor
    global_scale: Tensor | None = None
    block: Block | None = None  # if the file states it for this weight
    scales: Tensor = field(init=False)  # `scale` in its true type and order

    def __post_init__(self) -> None:
        self.scales = self.scale
        if self.scale.dtype.name == "uint8":
            self.scales = views.retyped(self.scale, DType.of(E8M0))

    def dense_name(self, stored: str) -> str:
        return stored.removesuffix(self.naming.codes) + self.naming.dense

    def companions(self) -> dict[str, Tensor]:
        """Find the other tensors that belong to the weight, by their endings."""
        name, tensors = self.stored.name, self.model.tensors
        stem = name.removesuffix(self.naming.codes)
        # They are named after the layer or, where that has several weights, after the weight.
        is_only = stem + self.naming.dense == f"{parent_of(name)}weight"
        prefix = parent_of(name) if is_only else f"{stem}_"
        return {
            end: tensors[prefix + end] for end in companion_endings() if prefix + end in tensors
        }

    def blocks(self) -> list[Block]:
        """List the blocks that the model states or, failing that, that the parts' types allow."""
        bits, scale = self.element.bits, self.scales.dtype.format
        check_scale_type(self.scales, self.global_scale)
        schemes = [scheme for scheme in self.naming.schemes if scheme.element.bits == bits]
        if bits == 8:  # with no config, only its type shows that a scale is MXFP8's
            schemes = [scheme for scheme in schemes if scheme.scale != E8M0 or scale == E8M0]
        elif not (schemes := [s for s in schemes if (s.scale == E4M3) == (scale == E4M3)]):
            cause = (
                "its global scale is astray" if self.global_scale else "a global scale is missing"
            )
            raise ValueError(f"{self.scale.name} is {self.scales.dtype.name}, so {cause}")
        stated = [self.block] if self.block else self.model.settings.blocks.get(f"fp{bits}")
        return stated or [scheme.block for scheme in schemes]

    def codes(self, *, high_first: bool = False) -> Tensor:
        """View the codes one to a byte. `high_first`: an even column is in the high nibble."""
        if self.element.bits == 8:
            return views.retyped(self.stored, DType.of(self.element))
        if len(self.stored.shape) < 2:
            raise misfit(self.stored, "not a matrix's")
        if self.stored.dtype.bits == 4:
            return views.whole_rows(self.stored)
        return views.unpacked(self.stored, 4, high_first=high_first)

    def scale_shape(self) -> tuple[int, ...]:
        """Give the shape that the scales have without padding, in the likeliest block."""
        return scale_shape(self.blocks()[0], self.codes())

    def fit(
        self, codes: Tensor | None = None, blocks: Sequence[Block] = (), *, by_count: bool = False
    ) -> QuantizedWeight:
        """Join the parts. `codes` and `blocks` replace those of the methods of these names.

        With `by_count`, the scales may have any shape so long as they are in the right order.
        """
        beside, where = self.companions(), self.model.where
        if "weight_g_idx" in beside:
            raise unsupported(where, "floats in reordered groups (weight_g_idx)")
        if (zeros := beside.get("weight_zero_point")) and zeros.read_all().any():
            raise unsupported(where, "floats with zero points")
        check_scale_type(self.scales)
        blocks = blocks or self.blocks()
        codes, block = find_block(codes or self.codes(), self.scales, blocks, by_count=by_count)
        if self.global_scale and self.global_scale.count not in (1, prod(codes.shape[:-2])):
            raise misfit(self.global_scale, "not one value")
        is_stated = self.block or "fp8" in self.model.settings.blocks or self.scale.count == 1
        if block == FP8_BLOCK.block and not is_stated:
            self.model.warnings.append(
                "no config.json gives weight_block_size, so blocks are taken as 128x128"
            )
        return QuantizedWeight(codes, self.element, self.scales, block, self.global_scale)

    def claim(
        self, weight: QuantizedWeight | None = None, rename: Callable[[str], str] | None = None
    ) -> ScaledTensor:
        """Take the codes off the model's list, and present `weight` or `fit()` as one tensor."""
        rename = rename or self.dense_name
        model, stored, name = self.model, self.stored, rename(self.stored.name)
        if name != stored.name and name in model.tensors:
            raise InputError(f"{model.where}: it holds both {name} and {stored.name}; remove one")
        weight = weight or self.fit()
        values = decode(weight, model.loop)
        parts = (stored, self.scale, self.global_scale, *self.companions().values())
        del model.unclaimed[stored]
        return ScaledTensor(
            name,
            stored.shape if weight.codes.dtype.format else values.shape,
            values.dtype,
            values.read,
            local_name=rename(stored.local_name),
            parts=tuple(part for part in parts if part and part not in model.shared_scales),
            element=weight.element.name,
            weight=weight,
        )


def match_names(
    model: StoredModel, stored: Tensor, namings: Sequence[Naming], element: Format | None = None
) -> Match | None:
    """Find the scales of some codes under the first naming that has any."""
    element = element or element_of(stored)
    for naming in namings if element else ():
        stem = stored.name.removesuffix(naming.codes)
        scale = model.tensors.get(stem + naming.scale)
        if not (element and scale and stored.name.endswith(naming.codes)):
            continue
        overall = model.tensors.get(stem + naming.global_scale) if naming.global_scale else None
        suits = any(scheme.element.bits == element.bits for scheme in naming.schemes)
        if suits and (overall or not naming.global_scale):
            return Match(model, naming, element, stored, scale, overall)
    return None


def match_all(model: StoredModel, *namings: Naming) -> list[Match]:
    """Match each of the weights that no layout has claimed yet."""
    return [found for each in model.unclaimed if (found := match_names(model, each, namings))]


def is_allowed(settings: Settings, weight: QuantizedWeight) -> bool:
    """Whether the settings have a weight's kind of element, in blocks of its size."""
    element, shape = weight.element, (1, 1, *weight.codes.shape)[-2:]
    kind = f"fp{element.bits}" if isinstance(element, Format) else element.name
    return extents(weight.block, *shape) in [
        extents(b, *shape) for b in settings.blocks.get(kind, ())
    ]


def scale_shape(block: Block, codes: Tensor) -> tuple[int, ...]:
    *lead, rows, columns = (1,) * (2 - len(codes.shape)) + codes.shape
    return (*lead, *grid(block, rows, columns))


def find_block(
    codes: Tensor, scale: Tensor, blocks: Sequence[Block], *, by_count: bool = False
) -> tuple[Tensor, Block]:
    """Find the one block that explains the scales' shape. The codes become matrices of it."""
    rows, columns = (1, 1, *codes.shape)[-2:]
    for fitting in _fitting_blocks(codes, scale, blocks, by_count):
        if len({extents(block, rows, columns) for block in fitting}) > 1:
            raise misfit(scale, "which fits several block sizes")
        if fitting:
            return codes, fitting[0]
    if codes.dtype.format:  # in fp8, one scale or one for each index of the first axis is plain
        if scale.count == 1:
            return codes, PER_TENSOR
        if codes.shape and scale.shape[0] == scale.count == codes.shape[0]:
            return views.reshaped(codes, scale.count, prod(codes.shape[1:])), PER_ROW
    wanted = dict.fromkeys(str(list(scale_shape(block, codes))) for block in blocks)
    raise misfit(scale, f"but its weight needs {' or '.join(wanted)}")


def _fitting_blocks(
    codes: Tensor, scale: Tensor, blocks: Sequence[Block], by_count: bool
) -> Iterator[list[Block]]:
    """Yield the blocks that fit by each way of fitting, the strictest first."""
    padded = scale.shape + (1,) * (max(len(codes.shape), 2) - len(scale.shape))
    yield [block for block in blocks if scale_shape(block, codes) == padded]
    if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # shaped to broadcast over blocks
        yield [block for block in blocks if scale_shape(block, codes) == scale.shape[::2]]
    if scale.shape[-1:] == (1,):  # shaped to broadcast over each group of a row
        yield [block for block in blocks if scale_shape(block, codes) == scale.shape[:-1]]
    if by_count:
        yield [block for block in blocks if prod(scale_shape(block, codes)) == scale.count]
    if codes.name.endswith("gate_up_proj") and len(codes.shape) == 3 and padded[1] == 2:
        # transformers fuses two projections, and each half has at least one row of scales.
        half = -(-codes.shape[1] // 2)
        halves = [(half, width) for height, width in blocks if (height or half) >= half]
        yield [block for block in halves if scale_shape(block, codes) == padded]


def remove_padding(model: StoredModel, weight: Tensor) -> None:
    """Drop the rows of zeros that were added to a matrix, and note any that may remain.

    Only a bias tells how many rows there were, and nothing how many columns.
    """
    if len(weight.shape) != 2 or not weight.count:
        return
    rows, columns = weight.shape
    bias = model.tensors.get(parent_of(weight.name) + "bias")
    if bias and max(rows - 32, 0) < bias.count < rows:
        rows = bias.count
    if not views.rows_of(weight, rows - 1, rows).view(float)[0, -1]:
        tail = views.rows_of(weight, max(rows - 64, 0), rows).view(float)
        if tail.any() and not ((bias or tail[-1].any()) and tail[:, -1].any()):
            model.maybe_padded.append(weight.name)
    weight.shape, weight.count = (rows, columns), rows * columns
