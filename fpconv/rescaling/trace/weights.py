"""A module's weights, and the unknown exponents that they get."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from fpconv.inference.torch.lazy import LazyWeight, is_wide_float
from fpconv.rescaling.trace.tape import Magnitudes
from fpconv.shifts.constraints import ZERO, Constraints, Degree, Site
from fpconv.shifts.tensors import Shift

_UNSTORED = Site("a weight that is not stored by itself", "")


class Banding(NamedTuple):
    """How a weight shifts: the fields of a `Shift`, without the exponents."""

    edges: tuple[int, ...] = ()
    axis: int = 0
    offset: float = 0.0


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """List the parameters and the buffers that are saved with them, by each of their names."""
    saved = module.state_dict().keys()
    buffers = {n: b for n, b in module.named_buffers(remove_duplicate=False) if n in saved}
    return {**dict(module.named_parameters(remove_duplicate=False)), **buffers}


def bands_of(tensor: Tensor, banding: Banding | Shift) -> Sequence[Tensor]:
    tensor = tensor.detach()
    return tensor.tensor_split(banding.edges, banding.axis) if banding.edges else [tensor]


class Weights:
    """The float tensors of the state dict. One with several names goes by the first."""

    def __init__(self, module: nn.Module) -> None:
        self.first_names: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.fixed: set[str] = set()
        self._magnitudes: dict[tuple[str, Banding], list[Magnitudes]] = {}
        seen: dict[object, str] = {}
        for name, tensor in named_tensors(module).items():
            if is_wide_float(tensor.dtype) and not tensor.is_sparse:
                first = self.first_names[name] = seen.setdefault(_identity(tensor), name)
                self.tensors.setdefault(first, tensor)
        self.fixed |= _overlapping(self.tensors)

    def magnitudes(self, name: str, banding: Banding) -> list[Magnitudes]:
        """Measure each band of a weight."""
        if (name, banding) not in self._magnitudes:
            bands = bands_of(self.tensors[name], banding)
            self._magnitudes[name, banding] = [Magnitudes.of(b, banding.offset) for b in bands]
        return self._magnitudes[name, banding]


class Unknowns:
    """The unknown exponent of each band of each weight.

    A weight's first use gives it its bands. A use that needs others ties or pins it.
    """

    def __init__(self, weights: Weights, constraints: Constraints) -> None:
        self.weights, self._constraints = weights, constraints
        self.bandings: dict[str, Banding] = {}
        self._degrees: dict[str, list[Degree]] = {}

    def degrees(self, site: Site, name: str, banding: Banding) -> list[Degree]:
        """Give a weight's degree in each band of `banding`."""
        if name not in self.bandings:
            self._declare(name, banding)
        own, degrees = self.bandings[name], self._degrees[name]
        if own == banding:
            return degrees
        whole = self._constraints.tie(site, *degrees, *[ZERO] * (own.offset != banding.offset))
        return [whole] * (len(banding.edges) + 1)

    def tie_to(self, name: str, others: Collection[str]) -> None:
        """Make a weight shift just as others do."""
        site, banding = Site("an expert that the sample did not reach", ""), None
        for other in others:
            banding = banding or self.bandings[other]
            pairs = zip(*(self.degrees(site, n, banding) for n in (name, other)), strict=True)
            for pair in pairs:
                self._constraints.tie(site, *pair)

    def shifts(self, exponents: Mapping[str, int]) -> dict[str, Shift]:
        found = {
            name: Shift(
                tuple(int(degree.at(exponents)) for degree in degrees), *self.bandings[name]
            )
            for name, degrees in self._degrees.items()
        }
        return {name: shift.simplified() for name, shift in found.items() if any(shift.exponents)}

    def _declare(self, name: str, banding: Banding) -> None:
        self.bandings[name] = banding
        self._degrees[name] = [
            self._constraints.weight(
                f"{name}[{band}]" if banding.edges else name,
                size.peak,
                size.typical,
                banding.offset,
            )
            for band, size in enumerate(self.weights.magnitudes(name, banding))
        ]
        if name in self.weights.fixed:
            self._constraints.pin(_UNSTORED, *self._degrees[name])


def _identity(tensor: Tensor) -> object:
    if isinstance(tensor, LazyWeight) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def _overlapping(tensors: Mapping[str, Tensor]) -> set[str]:
    """Find the tensors that share only some of their memory, or see it in another order."""
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name)
        for name, t in tensors.items()
        if not isinstance(t, LazyWeight) and t.numel()
    )
    shared, reach, holder = set(), 0, ""
    for before, (start, _, name) in pairwise(spans):
        reach, holder = max((reach, holder), before[1:])
        if start < reach:
            shared |= {holder, name}
    return shared
