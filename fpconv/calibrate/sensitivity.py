"""How much the predictions feel an error in each matrix's outputs, from one backward pass.

To second order, an error e in a token's outputs adds ½(g·e)² to the KL divergence, where g is the
gradient of a function of the logits whose covariance is the Fisher information (Martens, 2020,
arXiv:1412.1193). Only each token's ‖g‖² and each output's share of those are kept.
"""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fpconv.inference.torch.arithmetic import lazy_matrix_of
from fpconv.inference.torch.evaluator import TorchEvaluator
from fpconv.inference.torch.layerwise import LayerwiseModel, Matrix
from fpconv.inference.torch.samples.sample import Sample
from fpconv.report.progress import Progress

_LOGITS_AT_ONCE = 1 << 20


@dataclass
class Sensitivity:
    """The squared gradients of one matrix's outputs."""

    by_token: list[Tensor] = field(default_factory=list)  # a part for each batch
    by_output: Tensor = field(default_factory=lambda: torch.zeros(()))

    def add(self, gradients: Tensor) -> None:
        parts = gradients.split(max(_LOGITS_AT_ONCE // gradients.shape[1], 1))
        sums = [(s.sum(1), s.sum(0)) for s in (part.float().square() for part in parts)]
        self.by_token.append(torch.cat([tokens for tokens, _ in sums]))
        self.by_output = self.by_output + sum(outputs for _, outputs in sums)

    def weigh(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give inputs X and factors a such that an error E in the matrix costs ‖a·E·Xᵀ‖²."""
        tokens = torch.cat(self.by_token)
        if len(tokens) != len(inputs):  # other layers use the matrix too
            tokens = (tokens.sum() / len(inputs)).expand(len(inputs))
        shares = (self.by_output / self.by_output.sum()).nan_to_num()
        return inputs * tokens.sqrt()[:, None].to(inputs.dtype), shares.sqrt()


@dataclass
class Sensitivities:
    """The gradients of a model, scaled so that their squares sum to a mean KL divergence."""

    matrices: dict[Matrix, Sensitivity] = field(default_factory=lambda: defaultdict(Sensitivity))
    # By an embedding's name: for each batch, its tokens and the gradients of their rows.
    lookups: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)


def measure_sensitivities(
    model: LayerwiseModel, batches: Sequence[Tensor], progress: Progress
) -> Sensitivities:
    """Run the model forwards and backwards. Memory holds only one layer's activations."""
    progress.stage("measuring what each weight costs", len(batches))
    probe = _Backward(model, sum(ids.numel() for ids in batches))
    with ExitStack() as stack:
        for block in model.blocks.values():
            saving = partial(checkpoint, partial(_run_layer, block.forward), use_reentrant=False)
            stack.enter_context(patch.object(block, "forward", saving))
        stack.enter_context(model.module.get_input_embeddings().register_forward_hook(probe.start))
        for ids in batches:
            sample = Sample("", kwargs=model.sample(ids).kwargs, forward=probe.run)
            TorchEvaluator(model.module, hook=probe.watch).run([sample])
            progress.advance()
    _trim_heap()
    return probe.found


def _run_layer(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _trim_heap()
    return forward(*args, **kwargs)


def _trim_heap() -> None:
    """Give free pages back. glibc cannot reuse those between autograd's many small records."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Backward:
    def __init__(self, model: LayerwiseModel, tokens: int) -> None:
        self._weights, self._scale, self.found = (
            model.weights,
            (2 * tokens) ** -0.5,
            Sensitivities(),
        )
        self._random, self._is_backward = torch.Generator().manual_seed(0), False

    def run(self, module: Any, **inputs: Any) -> dict[str, Tensor]:
        with torch.enable_grad():
            self._is_backward = False
            logits = module(**inputs).logits.flatten(0, 1)
            gradients = torch.empty_like(logits)
            step = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
            for rows, out in zip(logits.detach().split(step), gradients.split(step), strict=True):
                # With random signs, the covariance of this is exactly diag(p) − ppᵀ.
                p = rows.float().softmax(1)
                signs = torch.empty(p.shape, dtype=torch.int8).random_(2, generator=self._random)
                roots = p.sqrt().mul_(signs.mul_(2).sub_(1))
                out.copy_(roots.sub_(p.mul_(roots.sum(1, keepdim=True))).mul_(self._scale))
            self._is_backward = True
            logits.backward(gradients)
        return {}

    def start(self, embedding: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Have the gradients reach back to the embedding's output, and keep those."""
        rows = torch.embedding(embedding.weight, ids := args[0])
        names = {matrix.name for matrix in self._weights.matrices_read}
        gain = output.float().norm() / rows.float().norm()  # some multiply what they look up
        leaf = output.detach().requires_grad_()
        for name in names:
            own = self.found.lookups.setdefault(name, [])
            leaf.register_hook(lambda g, to=own: to.append((ids.flatten(), g.flatten(0, 1) * gain)))
        return leaf.clone()

    def watch(self, func: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        """Catch each product that takes gradients back through a weight."""
        read = self._weights.matrices_read
        read.clear()
        result = compute()
        # A layer that is run again, for its activations, has gradients enabled.
        is_gradient = self._is_backward and not torch.is_grad_enabled()
        if is_gradient and lazy_matrix_of(func, args) is not None:
            gradients, inputs = args[-2], args[-1].shape[1]
            heights = [prod(self._weights.tensors[m.name].shape[-2:]) // inputs for m in read]
            if sum(heights) == gradients.shape[1]:  # a loader may have fused several
                for matrix, own in zip(read, gradients.split(heights, 1), strict=True):
                    self.found.matrices[matrix].add(own)
        return result
