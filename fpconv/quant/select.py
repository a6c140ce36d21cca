"""Which tensors of a model are scaled, and why each other one stays dense."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, UsageError, counted
from fpconv.core.formats import Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import Scheme
from fpconv.quant import layers
from fpconv.quant.experts import find_stacks
from fpconv.quant.layouts import Json, Modules, get_layout
from fpconv.quant.runtimes import Contents
from fpconv.storage.jsonfile import objects_in

Choice = Scheme | Reason  # a reason is why it stays dense

_MOST_UNKNOWN = 0.25  # of the values in a model's layers; with more, it is refused
_RENAMED_TO_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)$")
_DIFFUSION_MODEL = "model.diffusion_model."


class Wishes(NamedTuple):
    """What the user asked of a model's tensors."""

    default: Scheme | None  # for each Linear layer of which `asked` says nothing
    asked: Callable[[Tensor], Choice | None]  # what a --rule or a --keep says
    layout: str
    fuses: bool  # the layers that a runtime joins into one matrix must share a scheme
    split_layers: Mapping[str, str]  # by model type, a layer that the runtime loads only dense


def module_of(tensor: Tensor) -> str:
    return tensor.local_name.removesuffix(".weight")


def group_key(tensor: Tensor, group: str) -> tuple[str, str]:
    """Key a tensor by its group, in a folder that may hold one model twice."""
    return tensor.name.removesuffix(tensor.local_name), group


def count_values(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.count for tensor in tensors)


class Selection:
    """The choice for each of the tensors that lie beside one config, which is {} if there is none.

    Raises InputError if the layers cannot be told, and UsageError if a wish cannot be met.
    """

    def __init__(self, tensors: Sequence[Tensor], config: Json, wishes: Wishes) -> None:
        self.config, self.wishes, self.layout = config, wishes, get_layout(wishes.layout)
        self.model_type = str(config.get("model_type") or "")
        self._tied = {t for tensor in tensors if tensor.tied_to for t in (tensor, tensor.tied_to)}
        self._has_scales = {t.name.rpartition(".weight_")[0] for t in tensors if "scale" in t.name}
        scaled = tensors if self.layout.vocabulary_scheme else ()
        self._vocabulary = {tensor for tensor in scaled if layers.is_vocabulary(module_of(tensor))}
        self._ties_head = bool(config.get("tie_word_embeddings"))
        self._tied -= self._vocabulary if self._ties_head else set()
        self.stacks = find_stacks(tensors, self.model_type, whole=self.layout.keeps_stacks)
        self.kinds = self._find_kinds(tensors)
        self.asked = {tensor: choice for tensor in tensors if (choice := wishes.asked(tensor))}
        self.choices = {tensor: self._choose(tensor) for tensor in tensors}
        self._join_groups()
        self.scaled = {t: c for t, c in self.choices.items() if isinstance(c, Scheme)}
        self._refuse_unknown()

    def _find_kinds(self, tensors: Sequence[Tensor]) -> dict[Tensor, Reason | None]:
        """Say what each matrix or stack is, with None for a Linear or experts to scale."""
        if self.layout.takes_any_matrix:
            return {tensor: None for tensor in tensors if len(tensor.shape) > 1}
        types = frozenset(str(node.get("model_type")) for node in objects_in(self.config))
        kinds: dict[Tensor, Reason | None] = {}
        for tensor in tensors:
            other = layers.why_not_a_matrix(tensor.local_name, tensor.shape)
            if tensor in self.stacks or other == layers.STACKED:
                kinds[tensor] = None if tensor in self.stacks else other
            elif not other:
                kind = layers.why_not_linear(module_of(tensor), types)
                # Whoever scaled it before could tell.
                is_known = kind == layers.UNKNOWN and tensor.parts
                kinds[tensor] = None if is_known or tensor in self._vocabulary else kind
        # An all-in-one checkpoint's other parts have loaders of their own.
        if any(t.local_name.startswith(_DIFFUSION_MODEL) for t in kinds):
            others = (t for t in kinds if not t.local_name.startswith(_DIFFUSION_MODEL))
            return kinds | dict.fromkeys(
                others, Reason(Kind.LAYER, "not part of the diffusion model")
            )
        layered = [t for t, kind in kinds.items() if kind in (None, layers.UNKNOWN, layers.CONV1D)]
        tower = [tensor for tensor in layered if layers.in_tower(module_of(tensor))]
        if 2 * count_values(tower) <= count_values(layered):  # or else the tower is the model
            kinds |= dict.fromkeys(tower, layers.IN_TOWER)
        return kinds

    def _choose(self, tensor: Tensor) -> Choice:
        asked, default = self.asked.get(tensor), self.wishes.default
        if tensor in self._vocabulary:
            if self._ties_head and _RENAMED_TO_HEAD.match(module_of(tensor)):
                return layers.TIED_HEAD
            if default and tensor.element != default.element.name:  # or it keeps its codes
                default = self.layout.vocabulary_scheme
        if isinstance(asked, Reason):
            return asked
        if asked is None:
            if default is None:
                return Reason(Kind.ASKED, "no --rule gives it a scheme")
            kind = self.kinds.get(tensor)
            if kind and kind != layers.CONV1D:
                return kind
            return self._obstacle(tensor, default) or default
        obstacle = self._obstacle(tensor, asked)
        if obstacle and tensor in self.kinds:
            raise UsageError(
                f"--rule asks for {tensor.name} in {asked}, which cannot be ({obstacle}); "
                "narrow the pattern"
            )
        return obstacle or asked  # a layer's pattern also takes in its bias

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Give the shape of the weight, or of each of the weights, that a tensor is written as."""
        return self.stacks[tensor].shape(tensor.shape) if tensor in self.stacks else tensor.shape

    def _obstacle(self, tensor: Tensor, scheme: Scheme) -> Reason | None:
        """Say why this tensor cannot be stored in this scheme, whoever asks for it."""
        other = layers.why_not_a_matrix(tensor.local_name, tensor.shape)
        if other and self.kinds.get(tensor, other) == other:
            return other
        if tensor.dtype.format is None or tensor.layout != "dense" or not tensor.count:
            return Reason(Kind.NOT_FLOAT, "not a full matrix of floats")
        if tensor.fixed:
            return Reason(Kind.FIXED, tensor.fixed)
        if module_of(tensor).rpartition(".")[2] == self.wishes.split_layers.get(self.model_type):
            return Reason(Kind.RUNTIME, "its loader splits it, and would drop its scales")
        if tensor.name.removesuffix(".weight") in self._has_scales:
            return Reason(Kind.FIXED, "it has scales beside it already")
        if tensor in self._tied:
            return Reason(Kind.FIXED, "tied to another tensor")
        if "_diffusers_version" in self.config and not self.layout.one_file:
            return Reason(Kind.RUNTIME, f"diffusers does not load the {self.wishes.layout} layout")
        shape, width = self.shape_of(tensor), scheme.block[1]
        if shape[-1] % (width or 1) and not self.layout.takes_any_matrix:
            return Reason(Kind.SHAPE, f"its width is no multiple of {width}")
        return self.layout.obstacle(shape, scheme)

    def _experts_of(self, tensor: Tensor) -> str | None:
        """Name the module of experts that a matrix or a stack belongs to, if any."""
        if tensor in self.stacks:
            return self.stacks[tensor].module(tensor.local_name)
        return layers.experts_module(
            tensor.local_name, is_stack=self.kinds[tensor] == layers.STACKED
        )

    def _join_groups(self) -> None:
        groups = defaultdict(list)
        for tensor in self.kinds:
            fused = layers.fused_group(module_of(tensor)) if self.wishes.fuses else tensor.name
            groups[group_key(tensor, self._experts_of(tensor) or fused)].append(tensor)
        for members in groups.values():
            if len({self.choices[tensor] for tensor in members}) > 1:
                self._join(members)

    def _join(self, members: list[Tensor]) -> None:
        """Make all follow a member that a rule names, or else one that stays dense."""
        for ruled in members:
            if isinstance(scheme := self.asked.get(ruled), Scheme):
                for tensor in members:
                    if self.asked.get(tensor, scheme) != scheme or self._obstacle(tensor, scheme):
                        raise UsageError(
                            f"runtimes fuse {ruled.name} with {tensor.name}, so it cannot be "
                            f"{scheme} alone; give both the same --rule"
                        )
                    self.choices[tensor] = scheme
                return
        dense, why = next((t, c) for t in members if isinstance(c := self.choices[t], Reason))
        leaf = module_of(dense).rpartition(".")[2]
        reason = Reason(why.kind, f"fused with {leaf}, which stays dense")
        self.choices |= {t: reason for t in members if isinstance(self.choices[t], Scheme)}

    @property
    def unknown(self) -> list[Tensor]:
        """The tensors that stay dense because their names do not say what they are."""
        return [tensor for tensor, choice in self.choices.items() if choice == layers.UNKNOWN]

    def _refuse_unknown(self) -> None:
        unknown = self.unknown
        known = (t for t, kind in self.kinds.items() if kind is None or t in self.scaled)
        if count_values(unknown) > _MOST_UNKNOWN * count_values([*unknown, *known]):
            largest = max(unknown, key=lambda tensor: tensor.count)
            pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", largest.local_name)
            raise InputError(
                f"cannot tell the kind of layer of {counted(len(unknown), 'weight')}, such as "
                f"{largest.name}; if that is a Linear, add --rule "
                f"'{pattern}={self.wishes.default}', and if not, --keep '{pattern}'"
            )

    def reasons(self) -> Counter[Reason]:
        """Count the float values that stay dense for each reason."""
        values: Counter[Reason] = Counter()
        for tensor, choice in self.choices.items():
            if isinstance(choice, Reason) and tensor.dtype.format:
                values[choice] += tensor.count
        return values

    def contents(self, dtype: Format) -> Contents:
        """Sum up what decides whether a runtime loads the output, as a model of this type."""
        experts = {tensor for tensor in self.kinds if self._experts_of(tensor)}
        dense_ranks = {len(tensor.shape) for tensor in experts - self.scaled.keys()}
        heads = (s for t, s in self.scaled.items() if _RENAMED_TO_HEAD.match(module_of(t)))
        linear_kinds = (None, layers.UNKNOWN, layers.HEAD, layers.IN_TOWER)
        names = (tensor.local_name for tensor in self.choices)
        return Contents(
            self.wishes.layout,
            self.model_type,
            dtype,
            linear=frozenset(s for t, s in self.scaled.items() if t not in experts),
            experts=frozenset(s for t, s in self.scaled.items() if t in experts),
            head=next(heads, None),
            other_layer=next(
                (t.name for t in self.scaled if self.kinds[t] not in linear_kinds), None
            ),
            layer_names=frozenset(module_of(t).rpartition(".")[2] for t in self.scaled),
            scales_stacks=any(tensor in self.scaled for tensor in self.stacks),
            has_dense_stacks=any(rank > 2 for rank in dense_ranks),
            has_dense_experts=2 in dense_ranks,
            has_diffusers_names=layers.has_diffusers_names(names, self.config),
        )

    def modules(self) -> Modules:
        """Name the modules that the config has to describe."""
        scaled: dict[str, Scheme] = {}
        for tensor, scheme in self.scaled.items():
            names, stack = [tensor.local_name], self.stacks.get(tensor)
            names = stack.weights(tensor.local_name, tensor.shape[0]) if stack else names
            scaled |= dict.fromkeys((name.removesuffix(".weight") for name in names), scheme)
        if head := next(filter(_RENAMED_TO_HEAD.match, scaled), None):
            scaled["lm_head"] = scaled[head]  # as transformers calls it on loading
        dense = [tensor for tensor in self.kinds if tensor not in self.scaled]
        return Modules(
            scaled,
            dense=[module_of(t) for t in dense if not self._experts_of(t)],
            dense_experts=list(dict.fromkeys(filter(None, map(self._experts_of, dense)))),
            forced=[module_of(tensor) for tensor in self.scaled if self.kinds[tensor]],
        )
