"""Scaling a product's input channels, and undoing that in the weight that makes them.

A block's values share one step, but some inputs matter far more than others. Enlarging their
columns gives them finer steps, as in AWQ (Lin et al., 2023, arXiv:2306.00978). The norm or the
projection before them takes the inverse. So the model computes the same.

Where that holds is found by trying it, so no architecture is named here.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from fpconv.inference.torch.evaluator import tensors_in
from fpconv.inference.torch.layerwise import LayerwiseModel, PausedLayer

Names = tuple[str, ...]

_LAYER = re.compile(r"(.*?\.)?\d+\.")
_LEAST, _MOST = -1, 4  # a negative exponent enlarges activations, which float16 has to hold
_FINENESS = 16  # steps in an octave


def choose_exponents(hessian: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Give the exponent of a factor s for each column of some weights that share their inputs.

    Rounding noise grows with Σ w²s², and costs the outputs Σ h/s² times that, where h is the
    Hessian's diagonal. The product is least where s⁴ is in proportion to h/w².
    """
    squares = (weight.float().square().mean(0) for weight in weights)
    ratios = hessian.diagonal() / sum(column / column.mean() for column in squares)
    exponents = (ratios / ratios.nanmedian()).log2() / 4
    return (exponents.nan_to_num(0).clamp(_LEAST, _MOST) * _FINENESS).round() / _FINENESS


class ProducerFinder:
    """Finds the tensors whose output channels are a product's inputs, one for one.

    `changeable` names the tensors that may be scaled, and `no_smaller` those that may not shrink.
    """

    def __init__(
        self, model: LayerwiseModel, changeable: Collection[str], no_smaller: Collection[str]
    ) -> None:
        own = [id(p) for block in model.blocks.values() for p in block.parameters()]
        # One layer cannot show what scaling a weight does to another that shares it.
        self._changeable = changeable if len(set(own)) == len(own) else ()
        self._weights, self._no_smaller = model.weights, no_smaller
        # The layers are mostly alike. These are names within a layer.
        self._found: dict[Names, Names] = {}

    def find(self, layer: PausedLayer, products: Sequence[Names]) -> dict[Names, Names]:
        """Give the producer of each product's inputs, where it has one. `layer` is run often."""
        products = [names for names in products if all(n in self._changeable for n in names)]
        expected, found = _outputs_of(layer) if products else [], {}
        for consumers in products:
            if not (match := _LAYER.match(consumers[0])):
                continue
            prefix = match[0]
            key = tuple(name.removeprefix(prefix) for name in consumers)
            if key not in self._found:
                trials = ({consumers: each} for each in self._list_candidates(prefix, consumers))
                working = (t[consumers] for t in trials if self._holds(layer, t, expected))
                self._found[key] = tuple(name.removeprefix(prefix) for name in next(working, ()))
            producers = tuple(prefix + name for name in self._found[key])
            if producers and all(self._may_produce(name, consumers) for name in producers):
                found[consumers] = producers
        return found if found and self._holds(layer, found, expected) else {}

    def _may_produce(self, name: str, consumers: Names) -> bool:
        tensors = self._weights.tensors
        if name not in self._changeable or name in consumers or name in self._no_smaller:
            return False
        shape = tensors[name].shape
        return len(shape) <= 2 and all(tensors[each].shape[1:] == shape[:1] for each in consumers)

    def _list_candidates(self, prefix: str, consumers: Names) -> Iterator[Names]:
        tensors = self._weights.tensors
        own = [name for name in tensors if name.startswith(prefix) and name.endswith(".weight")]
        for name in sorted(own, key=lambda name: tensors[name].count):  # the norms come first
            bias = name.removesuffix("weight") + "bias"
            names = (name, bias) if bias in tensors else (name,)
            if all(self._may_produce(each, consumers) for each in names):
                yield names

    def _holds(self, layer: PausedLayer, pairs: dict[Names, Names], expected: list[Tensor]) -> bool:
        """Say whether scaling by powers of two leaves every bit of the layer's outputs alone."""
        weights, random = self._weights, torch.Generator().manual_seed(0)
        with ExitStack() as undo:
            for consumers, producers in pairs.items():
                width = weights.tensors[consumers[0]].shape[1]
                factors = torch.randint(1, 4, (width,), generator=random).float().exp2()
                for name in (*consumers, *producers):
                    values = weights.read(name).float()
                    inverse = 1 / factors.view(-1, *[1] * (values.ndim - 1))
                    undo.callback(weights.replace, name, None)
                    weights.replace(name, values * (factors if name in consumers else inverse))
            return all(map(torch.equal, _outputs_of(layer), expected))


def _outputs_of(layer: PausedLayer) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(layer.run())]
