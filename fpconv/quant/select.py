"""Which tensors of a model are scaled, and why each other one stays dense."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, UsageError, counted, some_of
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import Scheme
from fpconv.quant import layers
from fpconv.quant.layouts import Modules, get_layout
from fpconv.storage.jsonfile import objects_in

Choice = Scheme | Reason  # a reason is why it stays dense
Asked = Callable[[Tensor], Choice | None]

_MOST_UNKNOWN = 0.25  # of the values in a model's layers; with more, it is refused
_RENAMED_TO_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)$")
_DIFFUSION_MODEL = "model.diffusion_model."


def module_of(tensor: Tensor) -> str:
    return tensor.local_name.removesuffix(".weight")


def group_key(tensor: Tensor, group: Callable[[str], str]) -> tuple[str, str]:
    """Key a tensor by its group, in a folder that may hold one model twice."""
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
        layout: str,
        asked: Asked,
    ) -> None:
        self.config, self.layout = config, layout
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

    def _kinds(self) -> dict[Tensor, Reason | None]:
        """Say what each matrix is, with None for a Linear layer to scale."""
        kinds = {t: layers.why_not_linear(module_of(t), self.model_types) for t in self.matrices}
        for tensor, kind in kinds.items():
            if kind == layers.UNKNOWN and tensor.parts:  # whoever scaled it before could tell
                kinds[tensor] = None
        # An all-in-one checkpoint's other parts have loaders of their own.
        if any(t.local_name.startswith(_DIFFUSION_MODEL) for t in kinds):
            others = (t for t in kinds if not t.local_name.startswith(_DIFFUSION_MODEL))
            return kinds | dict.fromkeys(
                others, Reason(Kind.LAYER, "not part of the diffusion model")
            )
        layered = [t for t, kind in kinds.items() if kind in (None, layers.UNKNOWN, layers.CONV1D)]
        tower = [tensor for tensor in layered if layers.in_tower(module_of(tensor))]
        if len(tower) < len(layered):  # or else the tower is the model
            kinds |= dict.fromkeys(tower, layers.IN_TOWER)
        return kinds

    def _choose(self, tensor: Tensor, default: Scheme | None) -> Choice:
        asked = self.asked.get(tensor)
        if isinstance(asked, Reason):
            return asked
        if asked is None:
            if default is None:
                return Reason(Kind.ASKED, "no --rule gives it a scheme")
            return self.kinds.get(tensor) or self._obstacle(tensor, default) or default
        obstacle = self._obstacle(tensor, asked)
        if obstacle and tensor in self.kinds:
            raise UsageError(
                f"--rule asks for {tensor.name} in {asked}, which cannot be ({obstacle}); "
                "narrow the pattern"
            )
        return obstacle or asked  # a layer's pattern also takes in its bias

    def _obstacle(self, tensor: Tensor, scheme: Scheme) -> Reason | None:
        """Say why this tensor would not load in this scheme, whoever asks for it."""
        if reason := layers.why_not_a_matrix(tensor.local_name, tensor.shape):
            return reason
        if tensor.dtype.format is None or tensor.layout != "dense" or not tensor.count:
            return Reason(Kind.NOT_FLOAT, "not a full matrix of floats")
        if tensor.fixed:
            return Reason(Kind.FIXED, tensor.fixed)
        if self.kinds[tensor] == layers.CONV1D:
            return layers.CONV1D
        if tensor.name.removesuffix(".weight") in self._has_scales:
            return Reason(Kind.FIXED, "it has scales beside it already")
        if tensor in self._tied:
            return Reason(Kind.FIXED, "tied to another tensor")
        layout, width = get_layout(self.layout), scheme.block[1]
        if "_diffusers_version" in self.config and not layout.one_file:
            return Reason(Kind.RUNTIME, f"diffusers does not load the {self.layout} layout")
        if tensor.shape[-1] % (width or 1):
            return Reason(Kind.SHAPE, f"its width is no multiple of {width}")
        obstacle = layout.obstacle(tensor.shape, scheme)
        return Reason(Kind.SHAPE, obstacle) if obstacle else None

    def _join_groups(self) -> None:
        groups = defaultdict(list)
        for tensor in self.matrices:
            groups[group_key(tensor, layers.all_or_none_group)].append(tensor)
        for members in groups.values():
            if len({self.choices[tensor] for tensor in members}) > 1:
                self._join(members)

    def _join(self, members: list[Tensor]) -> None:
        """Make all follow a member that a rule names, or else one that stays dense."""
        ruled = next((t for t in members if isinstance(self.asked.get(t), Scheme)), None)
        if ruled is None:
            dense = next(t for t in members if isinstance(self.choices[t], Reason))
            leaf = module_of(dense).rpartition(".")[2]
            reason = Reason(Kind.RUNTIME, f"fused with {leaf}, which stays dense")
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

    def _with(self, reason: Reason) -> list[Tensor]:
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

    def reasons(self) -> Counter[Reason]:
        """Count the float values that stay dense for each reason."""
        values: Counter[Reason] = Counter()
        for tensor, choice in self.choices.items():
            if isinstance(choice, Reason) and tensor.dtype.format:
                values[choice] += tensor.count
        return values

    @property
    def forced(self) -> list[Tensor]:
        """The tensors that are scaled only because a rule says so."""
        return [tensor for tensor in self.scaled if self.kinds[tensor]]

    @property
    def is_uniform(self) -> bool:
        """Whether all that may be a Linear layer to scale is scaled, and in one scheme."""
        layered = (t for t, kind in self.kinds.items() if kind in (None, layers.UNKNOWN))
        return len({self.choices[tensor] for tensor in layered}) == 1

    def modules(self) -> Modules:
        """Name the modules that the config has to describe."""
        scaled = {module_of(tensor): scheme for tensor, scheme in self.scaled.items()}
        if head := next(filter(_RENAMED_TO_HEAD.match, scaled), None):
            scaled["lm_head"] = scaled[head]  # as transformers calls it on loading
        dense = [name for name in map(module_of, self.matrices) if name not in scaled]
        stacks = (tensor.local_name for tensor in self.choices if len(tensor.shape) == 3)
        experts = [name.rpartition(".")[0] for name in stacks if ".experts." in name]
        return Modules(scaled, dense, experts, [module_of(tensor) for tensor in self.forced])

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
