"""Rounding one matrix so that its outputs, and not its weights, move least.

This is GPTQ (Frantar et al., 2022, arXiv:2210.17323) in the form of LDLQ (Chee et al., 2023,
arXiv:2307.13304), which needs one Cholesky factor and no inverse. Inputs are rounded one at a time,
and those still to come make up for the error, as far as the Hessian H = XᵀX says that they can.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpconv.calibrate.codes import Codes, encode_exactly
from fpconv.calibrate.loops import Grid, Search, round_block
from fpconv.core.schemes import E8M0, Scheme
from fpconv.kernels.conversion import Words

_BLOCK = 64  # inputs that the loop takes at once; BLAS passes errors from block to block
_OUTPUTS = 512  # rounded at once, so that the loop's arrays stay in the cache
_TOKENS, _PANEL = (
    1024,
    192,
)  # the depth and the least height of each product that makes up a Hessian
_LOUDEST = 10  # times the median token's weight, for any token
_DAMPING = 0.5  # of each diagonal entry, with as many tokens as inputs
_FLOOR = 1e-4  # of the mean diagonal entry, for inputs that the text never excited
_TRIES = 4


class Factor(NamedTuple):
    """A damped Hessian as U·diag(costs)·Uᵀ, with its inputs in the order of their rounding."""

    order: Tensor
    feedback: Tensor  # U, which is upper triangular with ones on its diagonal
    costs: Tensor

    def loss(self, errors: Words) -> float:
        """Give the squared error in the outputs, for errors in some rows of a weight."""
        passed = self.feedback.T @ _to_columns(errors, self.order)
        return float(passed.double().square_().sum(1) @ self.costs.double())


def make_hessian(batches: list[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """Sum XᵀX over batches of [tokens, inputs], up to a factor, with products in `dtype`.

    A few tokens, such as a text's first, can be thousands of times larger than the rest (Sun et
    al., 2024, arXiv:2402.17762). They are turned down, or they would be all that counts.
    """
    norms = [torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32) for rows in batches]
    every = torch.cat(norms)
    limit = every[every > 0].median() * _LOUDEST**0.5
    width = batches[0].shape[1]
    hessian, step = torch.zeros(width, width), max(_TOKENS * len(batches) // len(every), 1)
    height = max(_PANEL, width // 8)
    for at in range(0, len(batches), step):
        rows = torch.cat(batches[at : at + step]).to(dtype)
        rows /= torch.cat(norms[at : at + step]).clamp(min=limit)[:, None].to(rows.dtype)
        for top in range(0, width, height):  # the upper triangle is enough
            hessian[top : top + height, top:] += rows[:, top : top + height].T @ rows[:, top:]
    return hessian.add_(hessian.triu_().triu(1).T)


def factorize(hessian: Tensor, tokens: int, group: int) -> Factor | None:
    """Order, damp and factor a Hessian, in its own memory. Return None if it is not finite.

    The largest inputs go first, as they have the most others to make up for them. Each `group` of
    neighbours, which share a scale, stays together.
    """
    sizes = hessian.diagonal().view(-1, group)
    if not sizes.isfinite().all():
        return None
    within = sizes.argsort(dim=1, stable=True) + torch.arange(0, len(hessian), group)[:, None]
    # Cholesky's last pivot is the input that is rounded first.
    backwards = within[sizes.amax(1).argsort(stable=True)].flatten()
    torch.gather(hessian.index_select(0, backwards), 1, backwards.expand_as(hessian), out=hessian)
    diagonal = hessian.diagonal()
    # The fewer the tokens, the more of each correlation is chance.
    damping = diagonal * (_DAMPING * len(hessian) / tokens) + _FLOOR * diagonal.mean()
    for attempt in range(_TRIES):  # products in bfloat16 can leave it just short of definite
        diagonal += damping * 8**attempt
        lower, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            hessian.numpy()[:] = lower.numpy()[::-1, ::-1]  # torch's flip would make a copy
            pivots = diagonal.clone()
            return Factor(backwards.flip(0), hessian.div_(pivots), (pivots / pivots.max()).square())
    return None


def group_of(scheme: Scheme, search: bool) -> int:
    """Count the inputs that must be rounded together, as their scale is chosen for them."""
    # With 8 bits the scale matters little, so the plain one is kept.
    return (scheme.block[1] or 1) if search and scheme.element.bits < 8 else 1


def round_matrix(weights: Words, plain: Codes, factor: Factor, group: int) -> Codes:
    """Round a matrix [outputs, inputs] again, under the global scale of its plain rounding.

    With a `group` of one it keeps the plain block scales too.
    """
    scheme, order, back = plain.scheme, factor.order, factor.order.argsort().numpy()
    element = Grid.of_format(scheme.element)
    search = _search_for(scheme, group > 1)
    blocks = [slice(at, at + _BLOCK) for at in range(0, len(order), _BLOCK)]
    feedbacks = [factor.feedback[block, block].contiguous().numpy() for block in blocks]
    result = replace(plain, elements=np.empty_like(plain.elements), scales=plain.scales.copy())
    for top in range(0, len(weights), _OUTPUTS):
        rows = slice(top, top + _OUTPUTS)
        wanted = _to_columns(weights[rows] * np.float32(plain.divisor), order)
        errors, rounded = torch.empty_like(wanted), torch.empty_like(wanted)
        scales = _to_columns(plain.spread(rows), order) if group == 1 else torch.empty_like(wanted)
        for block, feedback in zip(blocks, feedbacks, strict=True):
            done = slice(block.start)
            targets = torch.addmm(wanted[block], factor.feedback[done, block].T, errors[done])
            round_block(
                *(wanted[block].numpy(), targets.numpy(), feedback, factor.costs[block].numpy()),
                *(group, element, search, scales[block].numpy(), rounded[block].numpy()),
            )
            torch.addcmul(wanted[block], rounded[block], scales[block], value=-1, out=errors[block])
        result.elements[rows] = encode_exactly(rounded.numpy(), scheme.element)[back].T
        if group > 1:
            result.scales[rows] = encode_exactly(scales.numpy()[back[::group]], scheme.scale).T
    return result


def _to_columns(rows: Words, order: Tensor) -> Tensor:
    return torch.from_numpy(rows).T.contiguous().index_select(0, order)


@cache
def _search_for(scheme: Scheme, searches: bool) -> Search:
    # For e4m3 these span the octave from the largest element down to the one below it.
    steps = (0, -1, 1) if scheme.scale == E8M0 else (0, -1, 1, 2, 3, 4, 5, 6)
    smallest = np.float32(max(scheme.scale.smallest_subnormal, 2.0**-100))
    return Search(Grid.of_format(scheme.scale), smallest, np.array(steps * searches, np.int32))
