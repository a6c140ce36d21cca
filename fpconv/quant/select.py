"""Which tensors of a model are scaled, and why each other one stays dense."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, UsageError, counted, some_of
from fpconv.core.schemes import Scheme
from fpconv.quant import select_layers as layers
from fpconv.storage.jsonfile import objects_in

Choice = Scheme | str  # the text is why it stays dense
Asked = Callable[[Tensor], Choice | None]

_MOST_UNKNOWN = 0.25  # of the values in a model's layers; with more, it is refused
_DIFFUSION_MODEL = "model.diffusion_model."


def module_of(tensor: Tensor) -> str:
    return tensor.local_name.removesuffix(".weight")


def group_key(tensor: Tensor, group: Callable[[str], str]) -> tuple[str, str]:
    """A folder may hold a model twice, with the same local names."""
    return tensor.name.removesuffix(tensor.local_name), group(module_of(tensor))


class Selection:
    """The choice for the tensors that lie beside one config, which is {} if there is none.

    `default` is the scheme for each Linear layer of which `asked` says nothing. Raises InputError
    if the layers cannot be told, and UsageError if what was asked cannot be done.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        config: dict[str, Any],
        default: Scheme | None,
        producer: str,
        asked: Asked,
    ) -> None:
        self.config, self.producer = config, producer
        types = (node.get("model_type") for node in objects_in(config))
        self.model_types = frozenset(name for name in types if isinstance(name, str))
        self._tied = {t for tensor in tensors if tensor.tied_to for t in (tensor, tensor.tied_to)}
        self._has_scales = {t.name.rpartition(".weight_")[0] for t in tensors if "scale" in t.name}
        self.matrices = [t for t in tensors if not layers.why_not_a_matrix(t.local_name, t.shape)]
        self.kinds = self._kinds()
        self.asked = {tensor: choice for tensor in tensors if (choice := asked(tensor))}
        self.choices = {tensor: self._choose(tensor, default) for tensor in tensors}
        self._join_groups()
        self.scaled = {t: c for t, c in self.choices.items() if isinstance(c, Scheme)}
        self._refuse_unknown(default)

    def _kinds(self) -> dict[Tensor, str | None]:
        """For each matrix, None if it is a Linear layer to scale, or else what it is."""
        kinds = {t: layers.why_not_linear(module_of(t), self.model_types) for t in self.matrices}
        for tensor, kind in kinds.items():
            if kind == layers.UNKNOWN and tensor.parts:  # whoever scaled it before could tell
                kinds[tensor] = None
        # An all-in-one checkpoint's other parts have loaders of their own.
        if any(t.local_name.startswith(_DIFFUSION_MODEL) for t in kinds):
            others = (t for t in kinds if not t.local_name.startswith(_DIFFUSION_MODEL))
            return kinds | dict.fromkeys(others, "not part of the diffusion model")
        layered = [t for t, kind in kinds.items() if kind in (None, layers.UNKNOWN, layers.CONV1D)]
        tower = [tensor for tensor in layered if layers.in_tower(module_of(tensor))]
        if len(tower) < len(layered):  # or else the tower is the model
            kinds |= dict.fromkeys(tower, layers.IN_TOWER)
        return kinds

    def _choose(self, tensor: Tensor, default: Scheme | None) -> Choice:
        asked = self.asked.get(tensor)
        if isinstance(asked, str):
            return asked
        if asked is None:
            if default is None:
                return "no --rule gives it a scheme"
            return self.kinds.get(tensor) or self._obstacle(tensor, default) or default
        obstacle = self._obstacle(tensor, asked)
        if obstacle and tensor in self.kinds:
            raise UsageError(
                f"--rule asks for {tensor.name} in {asked}, which cannot be ({obstacle}); "
                "narrow the pattern"
            )
        return obstacle or asked  # a layer's pattern also takes in its bias

    def _obstacle(self, tensor: Tensor, scheme: Scheme) -> str | None:
        """Why this tensor would not load in this scheme, whoever asks for it."""
        if reason := layers.why_not_a_matrix(tensor.local_name, tensor.shape):
            return reason
        if tensor.dtype.format is None or tensor.layout != "dense" or not tensor.count:
            return "not a full matrix of floats"
        if tensor.fixed or self.kinds[tensor] == layers.CONV1D:
            return tensor.fixed or layers.CONV1D
        if tensor.name.removesuffix(".weight") in self._has_scales:
            return "it has scales beside it already"
        if tensor in self._tied:
            return "tied to another tensor"
        if "_diffusers_version" in self.config and self.producer != "comfyui":
            return f"diffusers does not load the {self.producer} layout"
        (rows, columns), (height, width) = tensor.shape, scheme.block
        if columns % (width or 1):
            return f"its width is no multiple of {width}"
        if rows % (height or 1) and self.producer == "deepseek":  # transformers would misread it
            return f"its height is no multiple of {height}"
        return None

    def _join_groups(self) -> None:
        groups = defaultdict(list)
        for tensor in self.matrices:
            groups[group_key(tensor, layers.all_or_none_group)].append(tensor)
        for members in groups.values():
            if len({self.choices[tensor] for tensor in members}) > 1:
                self._join(members)

    def _join(self, members: list[Tensor]) -> None:
        """All follow a member that a rule names, or else one that stays dense."""
        ruled = next((t for t in members if isinstance(self.asked.get(t), Scheme)), None)
        if ruled is None:
            dense = next(t for t in members if isinstance(self.choices[t], str))
            reason = f"fused with {module_of(dense).rpartition('.')[2]}, which stays dense"
            self.choices |= {t: reason for t in members if isinstance(self.choices[t], Scheme)}
            return
        scheme = self.choices[ruled]
        assert isinstance(scheme, Scheme)
        for tensor in members:
            if self.asked.get(tensor, scheme) != scheme or self._obstacle(tensor, scheme):
                raise UsageError(
                    f"runtimes fuse {ruled.name} with {tensor.name}, so it cannot be {scheme} "
                    "alone; give both the same --rule"
                )
            self.choices[tensor] = scheme

    def _with(self, reason: str) -> list[Tensor]:
        return [tensor for tensor, choice in self.choices.items() if choice == reason]

    def _refuse_unknown(self, scheme: Scheme | None) -> None:
        unknown = self._with(layers.UNKNOWN)
        known = (t for t, kind in self.kinds.items() if kind is None or t in self.scaled)
        if _values(unknown) > _MOST_UNKNOWN * _values([*unknown, *known]):
            largest = max(unknown, key=lambda tensor: tensor.count)
            pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", largest.local_name)
            raise InputError(
                f"cannot tell the kind of layer of {counted(len(unknown), 'weight')}, such as "
                f"{largest.name}; if that is a Linear, add --rule '{pattern}={scheme}', "
                f"and if not, --keep '{pattern}'"
            )

    def reasons(self) -> Counter[str]:
        """How many float values stay dense for each reason."""
        values: Counter[str] = Counter()
        for tensor, choice in self.choices.items():
            if isinstance(choice, str) and tensor.dtype.format:
                values[choice] += tensor.count
        return values

    @property
    def forced(self) -> list[Tensor]:
        """Those that are scaled only because a rule says so."""
        return [tensor for tensor in self.scaled if self.kinds[tensor]]

    @property
    def is_uniform(self) -> bool:
        """Whether all that may be a Linear layer to scale is scaled, and in one scheme."""
        layered = (t for t, kind in self.kinds.items() if kind in (None, layers.UNKNOWN))
        return len({self.choices[tensor] for tensor in layered}) == 1

    def warnings(self) -> Iterator[str]:
        if unknown := self._with(layers.UNKNOWN):
            yield (
                f"{counted(len(unknown), 'weight')} stayed dense, as fpconv cannot tell their "
                f"kind of layer: {some_of((t.name for t in unknown), 2)}; --rule scales them"
            )
        if risky := [t.name for t in self.forced if self.kinds[t] != layers.UNKNOWN]:
            yield f"--rule scaled {some_of(risky, 2)}, which loaders may expect dense; try --check"


def _values(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.count for tensor in tensors)
