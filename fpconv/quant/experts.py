"""Experts that are stacked in one tensor, and those that are stored one by one.

Most layouts only have a place for the scales of a single matrix. So a stack is split into its
experts as it is written, and stacked again as it is read if the dense model loads no other way.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.quant import views
from fpconv.quant.layouts import StoredModel
from fpconv.quant.weight import ScaledTensor, decode

GATE_UP, DOWN = "gate_up_proj", "down_proj"
PROJECTIONS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}  # in each kind of stack

_STACK = re.compile(
    r".*\.(?:(experts\.(?:gate_up|down)_proj)|block_sparse_moe\.((?:in|out)put_linear\.weight))"
)
_EXPERT = re.compile(r"(.*\.)experts\.(\d{1,6})\.((?:gate|up|down)_proj)\.weight")


class Stacking(NamedTuple):
    """How the checkpoints of an architecture stack a layer's experts."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # a matrix is [K, N]


# By the start of a model type, the architectures in whose stacks the gate's half comes before the
# up projection's. The value is None if the dense model also loads its experts one by one.
_SPLITTABLE = {
    "gemma4": Stacking(),
    "granitemoe": Stacking("input_linear.weight", "output_linear.weight"),
    "llama4": Stacking(transposed=True),
    "qwen3_vl_moe": Stacking(transposed=True),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")),
}
SPLITTABLE = tuple(_SPLITTABLE)


class Stack(NamedTuple):
    """How a tensor that holds a matrix for each expert is cut up to be scaled."""

    ending: str  # of the tensor's name, after the module that holds the experts and their router
    kind: str  # GATE_UP or DOWN
    transposed: bool  # each matrix is transposed first
    is_split: bool  # each projection of each expert becomes a weight of its own

    def module(self, name: str) -> str:
        """Name the module of the experts, given the tensor's name."""
        return name.removesuffix(self.ending) + "experts"

    def weights(self, name: str, experts: int) -> list[str]:
        """Name the weights that the tensor of this name is written as."""
        if not self.is_split:
            return [f"{self.module(name)}.{self.kind}"]
        module, projections = self.module(name), PROJECTIONS[self.kind]
        return [f"{module}.{n}.{each}.weight" for n in range(experts) for each in projections]

    def shape(self, stacked: tuple[int, ...]) -> tuple[int, ...]:
        """Give the shape of each of `weights`."""
        rows, columns = stacked[:0:-1] if self.transposed else stacked[1:]
        if self.is_split:
            return rows // len(PROJECTIONS[self.kind]), columns
        return stacked[0], rows, columns


@dataclass(slots=True, eq=False, kw_only=True)
class RestackedTensor(Tensor):
    """Experts that are stored one by one, presented as a stack."""

    members: Sequence[Tensor]  # each expert's projections in turn
    transposed: bool  # the stack holds them transposed


def find_stacks(tensors: Sequence[Tensor], model_type: str, *, whole: bool) -> dict[Tensor, Stack]:
    """Find the stacks that can be scaled: `whole` and transposed, or else split into experts."""
    layers: dict[str, dict[str, tuple[Tensor, str]]] = defaultdict(dict)
    for tensor in tensors if whole or model_type.startswith(SPLITTABLE) else ():
        if len(tensor.shape) == 3 and (found := _STACK.fullmatch(tensor.name)):
            ending = found[1] or found[2]
            kind = DOWN if ending.endswith((DOWN, "output_linear.weight")) else GATE_UP
            layers[tensor.name.removesuffix(ending)][kind] = tensor, ending
    stacks = {}
    for pair in (pair for pair in layers.values() if len(pair) == 2):
        (_, height, width), down = pair[GATE_UP][0].shape, pair[DOWN][0].shape[1:]
        # The gate and the up projection together are twice as large, which shows the orientation.
        is_upright = (height, width) == (2 * down[1], down[0])
        if is_upright or (height, width) == (down[1], 2 * down[0]):
            for kind, (tensor, ending) in pair.items():
                stacks[tensor] = Stack(ending, kind, whole or not is_upright, not whole)
    return stacks


def stacking_of(model_type: str) -> Stacking | None:
    """Say how an architecture's experts must be stacked for its dense model to load."""
    return next((how for start, how in _SPLITTABLE.items() if model_type.startswith(start)), None)


def restack(model: StoredModel, weights: list[Tensor]) -> list[Tensor]:
    """Replace each layer's experts among `weights` with the two stacks that a dense model loads."""
    if not (weights and (stacking := stacking_of(model.settings.architecture))):
        return weights
    layers: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
    dense = (tensor for tensor in model.tensors.values() if tensor.dtype.bits > 8)
    for tensor in (*dense, *weights):
        if found := _EXPERT.fullmatch(tensor.name):
            layers[found[1]][int(found[2]), found[3]] = tensor
    weights = [weight for weight in weights if not _EXPERT.fullmatch(weight.name)]
    for parent, own in layers.items():
        experts = range(max(number for number, _ in own) + 1)
        for ending, names in zip(stacking[:2], PROJECTIONS.values(), strict=True):
            members = [own[n, name] for n in experts for name in names if (n, name) in own]
            forms = {(member.shape, member.dtype) for member in members}
            is_whole = len(members) == len(experts) * len(names)
            if not is_whole or len(forms) != 1 or len(members[0].shape) != 2:
                raise InputError(
                    f"{model.where}: {parent}experts.* are incomplete or unlike; "
                    "cast the whole folder"
                )
            if stacking.transposed:
                rows = [[_transpose(model, own[n, name], name) for name in names] for n in experts]
                stack = views.stacked(parent + ending, rows)
            else:
                stack = views.stacked(parent + ending, [[member] for member in members])
                stack = views.reshaped(
                    stack, len(experts), len(names) * stack.shape[1], stack.shape[2]
                )
            restacked = RestackedTensor(
                stack.name,
                stack.shape,
                stack.dtype,
                stack.read,
                parts=tuple(part for each in members for part in each.parts or (each,)),
                element=members[0].element,
                members=members,
                transposed=stacking.transposed,
            )
            weights.append(restacked)
    return weights


def _transpose(model: StoredModel, weight: Tensor, slot: str) -> Tensor:
    if isinstance(weight, ScaledTensor):  # its codes take less memory than its values
        return decode(weight.weight.transposed(slot), model.loop)
    return views.transposed(weight, slot)
