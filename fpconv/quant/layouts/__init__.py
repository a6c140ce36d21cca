"""The interface between quantised weights and the ways in which their producers store them.

A layout is a module here whose `LAYOUT` is a `Layout`, and a line in `fpconv.quant.LAYOUTS`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.reasons import Reason
from fpconv.core.schemes import E8M0, PER_TENSOR, Block, Scheme, grid
from fpconv.kernels.conversion import Words
from fpconv.quant import CONFIG_KEYS, LAYOUTS
from fpconv.quant.views import BYTE
from fpconv.quant.weight import LoopChooser, QuantizedRows
from fpconv.storage.jsonfile import objects_in

Json = dict[str, Any]
MALFORMED = (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError)

# Loaders make one module of a layer's experts, and one of the pieces of an embedding.
_ONE_MODULE = re.compile(r"(?:^|.*?\.)experts(?=\.)|.*(?=\.shard_\d+\.weight$)")
# transformers prefers the first of these, and vLLM the second.
_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers")


@dataclass
class Settings:
    """What a model's config says of its quantisation."""

    method: str | None = None  # its `quant_method`
    # The blocks that each kind of weight may have: "fp8", "fp4", "int4" or "int8".
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    stated: Json = field(default_factory=dict)  # the settings as the config has them
    architecture: str = ""  # diffusers' _class_name, or transformers' model_type

    def allow(self, kind: str, *blocks: Block) -> None:
        self.blocks[kind] = list(dict.fromkeys((*self.blocks.get(kind, ()), *blocks)))


@dataclass
class StoredModel:
    """One set of weights as its files have it, and what the layouts have found so far."""

    where: Path  # what messages name
    first_file: Path
    folder: Path  # which holds its configs
    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # of its safetensors headers
    loop: LoopChooser
    has_scale_names: bool  # some name can only be that of a weight's scale
    unclaimed: dict[Tensor, None]  # the tensors that may be codes, until a layout reads them
    settings: Settings = field(default_factory=Settings)
    allows_unscaled: bool = False  # its loader takes fp8 with no scale beside fp8 with one
    shared_scales: set[Tensor] = field(default_factory=set)  # each serves several weights
    maybe_padded: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pieces: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # of the tensors `split` cut

    def split(self, whole: Tensor, pieces: list[Tensor]) -> None:
        """Treat a stored tensor as these pieces of it from now on."""
        self.pieces[whole] = pieces
        del self.tensors[whole.name]
        self.tensors |= {piece.name: piece for piece in pieces}
        if whole in self.unclaimed:
            del self.unclaimed[whole]
            self.unclaimed |= dict.fromkeys(pieces)


class Naming(NamedTuple):
    """The endings of the names that a weight's parts have. They share a stem, dots and all.

    `Naming(schemes, "weight_packed", "weight_scale")` stores `fc.weight` as `fc.weight_packed` and
    `fc.weight_scale`. `Naming(schemes, "", "_scale", dense="")` stores `X` as `X` and `X_scale`.
    """

    schemes: tuple[Scheme, ...]  # those that are stored under these names
    codes: str
    scale: str
    global_scale: str | None = None
    dense: str = "weight"  # the ending of the decoded weight's name


class StoredPart(NamedTuple):
    """One of the tensors that a layout writes for a weight."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    rows: int | None  # of the weight for each of its own; None if it is for the whole weight


class Modules(NamedTuple):
    """The modules that a config has to describe, by name."""

    scaled: Mapping[str, Scheme]
    dense: Sequence[str]  # those with a matrix that is not scaled, but for experts
    dense_experts: Sequence[str]  # those that hold a layer's experts, which are not scaled
    forced: Sequence[str]  # those of `scaled` that may be no Linear


class Loading(NamedTuple):
    """How a config is to have its model loaded."""

    model_type: str
    activations: frozenset[Scheme]  # the schemes whose layers round their inputs too
    decodes_at_once: bool  # transformers can decode the weights as it loads them


class Layout:
    """One producer's way to store quantised weights. Only `unpack` has no default.

    This one reads and writes fp8 with its scales under `fc.scale_fp8`:

        class Mine(Layout):
            written = (Naming(FP8_SCHEMES, "weight", "scale_fp8"),)

            def unpack(self, model):
                return (match.claim() for match in match_all(model, *self.written))

    `decoded` and `kept` are the names of a source's scaled weights, by what a cast does to them.
    """

    methods: tuple[str, ...] = ()  # what its configs give as `quant_method`
    written: tuple[Naming, ...] = ()  # the names for the schemes that it is registered to write
    one_file: bool = False  # its output is a single file
    needs_config: bool = True  # or else its tensors describe themselves
    takes_any_matrix: bool = False  # of any name and width, and not only a model's layers
    mixes_schemes: bool = False  # its config can describe several schemes
    keeps_stacks: bool = False  # it stores stacked experts whole and transposed, and not one by one
    rounds_activations: bool = False  # its config always has a runtime round activations
    input_scale: str | None = None  # the ending of the global scale of a weight's inputs
    stacks_experts: bool = False  # it joins experts' parts, as `place_in_stack` says
    has_global_scale: bool = True  # if False, a scheme's global scale is always 1
    vocabulary_scheme: Scheme | None = None  # for the embedding and the head, or they stay dense
    model_types: tuple[str, ...] = ()  # the only ones that load, if it has a loader of its own
    weight_files: str = "*"  # the names under which that loader looks for weights
    config_keys: tuple[str, ...] = ()  # where else than under CONFIG_KEYS it puts its settings

    # Endings of names: those that can only be a weight's scale, those of tensors beside a weight
    # that mean nothing once it is decoded, and those of such tensors for the whole model.
    scale_endings: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()

    # Reading

    def recognises(self, stated: Json) -> bool:
        """Whether these quantisation settings are this producer's."""
        return stated.get("quant_method") in self.methods

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        """Read settings that it recognises. Raise one of MALFORMED if they make no sense."""
        return Settings(stated["quant_method"])

    def find_settings(self, model: StoredModel) -> Settings | None:
        """Read settings from a place of its own, if they take precedence over `model.settings`."""
        return None

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        """Yield each weight of `model.unclaimed` that is in this layout, decoded as it is read.

        Raise ValueError if a weight's parts do not fit together.
        """
        raise NotImplementedError

    def lazy_schemes(self, settings: Settings) -> frozenset[Scheme]:
        """List the schemes that these settings have transformers decode on the first call."""
        return frozenset()

    def describes(self, settings: Settings, weight: Tensor, reader: "Layout") -> bool:
        """Whether settings that it parsed tell a loader of a weight that `reader` unpacked."""
        return True

    def check_unpaired(self, model: StoredModel, unpaired: Mapping[str, Tensor]) -> None:
        """Refuse or warn if one of the tensors that no layout read looks like this one's."""

    # Writing

    def obstacle(self, shape: tuple[int, ...], scheme: Scheme) -> Reason | None:
        """Say why a weight of this shape cannot be stored, though the scheme's blocks fit it."""
        return None

    def why_unloadable(self, config: Json, names: Sequence[str]) -> str | None:
        """Say what its own loader would not load of a model, to follow "does not load"."""
        return None

    def scale_format(self, model_format: Format) -> Format:
        """Choose the format of a scale that may be any float."""
        return FLOAT32

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        """List the tensors to write for a weight whose scales have the format `scale`."""
        if not (naming := next((each for each in self.written if scheme in each.schemes), None)):
            raise NotImplementedError(f"{type(self).__name__}.written has no Naming for {scheme}")
        stem, (rows, columns) = name.removesuffix(naming.dense), shape
        codes = DType.of(scheme.element) if scheme.per_byte == 1 else BYTE
        scales = (1,) if scheme.block == PER_TENSOR else grid(scheme.block, rows, columns)
        scale_type = BYTE if scale == E8M0 else DType.of(scale)
        parts = [
            StoredPart(stem + naming.codes, (rows, columns // scheme.per_byte), codes, 1),
            StoredPart(stem + naming.scale, scales, scale_type, scheme.block[0]),
        ]
        if naming.global_scale:
            parts.append(StoredPart(stem + naming.global_scale, (1,), DType.of(FLOAT32), None))
        return parts

    def pack(self, rows: QuantizedRows, scheme: Scheme) -> list[Words]:
        """Give the words that each of `parts` holds for these rows."""
        divisor = [] if rows.divisor is None else [rows.divisor]
        return [rows.codes, rows.scales, *divisor]

    def place_in_stack(self, name: str) -> tuple[str, int] | None:
        """Name the stack that holds this part of an expert, and give its number there."""
        return None

    def translate(self, config: Json) -> Json:
        """Repeat a config's settings under the keys that its own loader reads."""
        return {}

    def config(self, modules: Modules, loading: Loading) -> Json:
        """Make the entries of config.json that tell a loader of the scales."""
        return {}

    # Cleaning up after a cast that decodes weights

    def exempt(self, stated: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        """Add the decoded modules to those that the settings list as not quantised."""
        lists = [key for key in _EXEMPTIONS if stated.get(key) is not None]
        if not lists:  # then transformers exempts the head by itself
            stated[_EXEMPTIONS[0]] = [] if "lm_head.weight" in kept else ["lm_head"]
        for key in lists or _EXEMPTIONS[:1]:
            extend_list(stated, key, decoded_modules(decoded, kept))

    def check_mixture(self, config: Json, decoded: Sequence[str], kept: Sequence[str]) -> None:
        """Raise UsageError if the model of this config.json would not load partly decoded."""

    def clean_file(self, document: Json, decoded: Sequence[str], kept: Sequence[str]) -> bool:
        """Change its own config file to suit the output. Return False if that is to be dropped."""
        return True

    def clean_metadata(
        self, metadata: dict[str, str], decoded: Sequence[str], kept: Sequence[str]
    ) -> None:
        """Take out of a safetensors header's metadata what it says of the decoded weights."""


@cache
def get_layout(name: str) -> Layout:
    layout: Layout = import_module(f"{__name__}.{name.replace('-', '_')}").LAYOUT
    return layout


def all_layouts() -> list[Layout]:
    return [get_layout(name) for name in LAYOUTS]


def layout_of(stated: Json) -> Layout | None:
    """Find the layout whose quantisation settings these are."""
    return next((layout for layout in all_layouts() if layout.recognises(stated)), None)


def find_stated(config: Json) -> Iterator[Any]:
    """Yield the quantisation settings in a config, at any depth."""
    return (node[key] for node in objects_in(config) for key in CONFIG_KEYS if node.get(key))


def read_settings(path: Path, stated: Any, config: Json) -> Settings:
    """Parse the settings that the file at `path` states. `config` is all that it holds."""
    try:
        stated = stated | stated.get("quantization", {})
        if not (layout := layout_of(stated)):
            by_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
            unnamed = "bitsandbytes" if by_bitsandbytes else "an unnamed scheme"
            raise unsupported(path, stated.get("quant_method") or unnamed)
        settings = layout.parse_settings(path, stated)
    except MALFORMED as error:
        raise InputError(
            f"{path}: its quantisation settings are malformed; restore the file"
        ) from error
    settings.stated, settings.architecture = stated, architecture_of(config)
    return settings


def architecture_of(config: Json) -> str:
    return str(config.get("_class_name") or config.get("model_type") or "")


def parse_block(size: Any) -> Block:
    rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
    if min(rows, columns) < 1:
        raise ValueError(size)
    return rows, columns


def unsupported(where: object, scheme: str) -> InputError:
    return InputError(
        f"{where}: it is quantised with {scheme}, which fpconv does not decode; "
        "dequantise it with its own library, or use the original weights"
    )


def malformed(where: object, what: str) -> InputError:
    return InputError(f"{where}: {what} is malformed; download it again")


def decoded_modules(
    decoded: Sequence[str], kept: Sequence[str], *, each_expert: bool = False
) -> list[str]:
    """Name the decoded weights' modules. Raise UsageError if one also holds a kept weight."""

    def module(name: str) -> str:
        whole = _ONE_MODULE.match(name)
        return whole[0] if whole else name.removesuffix(".weight")

    modules = dict.fromkeys(map(module, decoded))
    if split := next((name for name in kept if module(name) in modules), None):
        raise UsageError(
            f"{split} would stay quantised and the rest of {module(split)} would not, "
            f"though they load as one; add --keep '{module(split)}.*', or keep none of them"
        )
    layers = (name.removesuffix(".weight") for name in decoded if name.endswith(".weight"))
    return list(modules | dict.fromkeys(layers if each_expert else ()))


def extend_list(stated: Json, key: str, names: Sequence[str]) -> None:
    listed = stated.get(key) or []
    stated[key] = [*listed, *(name for name in names if name not in listed)]
