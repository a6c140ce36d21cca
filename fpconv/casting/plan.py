"""The plan of a cast: what is done with each tensor, and which files come of it.

A plan never changes. Each pass returns a new one, from headers and configs alone, so a worker on
another machine arrives at the same plan. What only values can tell comes in as `Measurements`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from fpconv.casting.destination import Destination
from fpconv.containers.base import Checkpoint, DType, Tensor, Writer
from fpconv.containers.registry import Container
from fpconv.core.formats import Format
from fpconv.core.reasons import Notice, Reason
from fpconv.core.schemes import Scheme
from fpconv.options import Options
from fpconv.source.model import Model, WeightSet

if TYPE_CHECKING:
    from fpconv.calibrate.staging import Calibration
    from fpconv.quant.encode import WeightEncoder
    from fpconv.quant.plan import ScaledPlan
    from fpconv.rescaling.report import RescaleReport


class Keep(NamedTuple):
    """Copy the tensor bit for bit."""

    reason: Reason


class Convert(NamedTuple):
    """Round each value to `target`."""

    target: Format
    stored: DType  # wider than `target` if the container has no type for that


class Quantize(NamedTuple):
    """Write the tensor as elements and scales."""

    encoder: WeightEncoder


class Step(NamedTuple):
    """What a cast does with one tensor."""

    tensor: Tensor
    shard: Checkpoint  # the file that it is read from
    weights: WeightSet  # the set that this file belongs to
    action: Keep | Convert | Quantize
    loaded_as: Format | None = None  # a narrower format that its loader will cast it to
    written: bool = True  # False if its loader will find it under a tied name
    part_of: Tensor | None = None  # the scaled weight that is kept as this and other tensors

    @property
    def target(self) -> Format | None:
        """The format that its values or elements are rounded to, unless it is kept."""
        if isinstance(action := self.action, Convert):
            return action.target
        return action.encoder.scheme.element if isinstance(action, Quantize) else None

    @property
    def stored(self) -> DType:
        """The type of its values or elements in the output."""
        if isinstance(action := self.action, Convert):
            return action.stored
        return self.outputs[0][1] if isinstance(action, Quantize) else self.tensor.dtype

    @property
    def outputs(self) -> list[tuple[Tensor, DType]]:
        """The tensors that the output holds for it, each with its type there."""
        if isinstance(self.action, Quantize):
            return [(part, part.dtype) for part in self.action.encoder.parts(self.tensor)]
        return [(self.tensor, self.stored)] if self.written else []

    @property
    def size(self) -> int:
        return sum(dtype.size_of(tensor.count) for tensor, dtype in self.outputs)


class TensorFile(NamedTuple):
    """A file of tensors to write, or a bundle of files."""

    path: PurePosixPath  # within the output's folder
    container: Container
    steps: list[Step]
    writer: Writer

    @property
    def names(self) -> list[str]:
        """The name of each file that it makes in the folder of `path`."""
        source = self.writer.source
        return source.file_names if source.bundled else [self.path.name]

    @property
    def paths(self) -> list[str]:
        """Those files' paths within the output's folder."""
        within = str(self.path).removesuffix(self.path.name)
        return [within + name for name in self.names]

    @property
    def bytes_read(self) -> int:
        return sum(step.tensor.size for step in self.steps)


class GraphFile(NamedTuple):
    """An ONNX model to rewrite whole, with the data file beside it if it has one."""

    path: PurePosixPath
    weights: WeightSet
    size: int  # a guess


class SideFile(NamedTuple):
    """An index, a config, or any other file of a folder besides its weights."""

    path: PurePosixPath
    document: dict[str, Any] | None = None  # its new JSON, or None to copy the source's file


class ConfigType(NamedTuple):
    """The dtype that a config is to name, and what its loader makes of that."""

    dtype: str
    always_write: bool  # write it even if the source's config names none
    is_obeyed: bool  # the loader casts each tensor to it unless the user names another
    keeps_stated: bool = False  # leave a type that the source's config does name


class Plan(NamedTuple):
    """The cast of one source."""

    model: Model
    destination: Destination
    sets: tuple[WeightSet, ...] = ()  # those whose tensors are streamed
    left_out: Mapping[PurePosixPath, str] = {}  # other sets, and why
    steps: tuple[Step, ...] = ()
    scaling: ScaledPlan | None = None
    config_types: Mapping[PurePosixPath, ConfigType] = {}  # by subfolder
    files: tuple[TensorFile, ...] = ()
    graphs: tuple[GraphFile, ...] = ()
    indexes: tuple[SideFile, ...] = ()
    side_files: tuple[SideFile, ...] = ()
    notices: tuple[Notice, ...] = ()

    @property
    def size(self) -> int:
        """The bytes of its tensor files."""
        return sum(file.writer.size for file in self.files)

    @property
    def encoders(self) -> list[WeightEncoder]:
        """The encoder of each of the source's tensors that is scaled."""
        own = (step.action.encoder for step in self.steps if isinstance(step.action, Quantize))
        return [member for encoder in own for member in getattr(encoder, "members", [encoder])]

    def warn(self, warnings: Iterable[str]) -> Plan:
        return self._replace(notices=(*self.notices, *map(Notice, warnings)))


class Measurements(NamedTuple):
    """What reading the values, or running the model, has shown so far."""

    held: Mapping[str, Reason] = {}  # tensors to keep, by name
    formats: Mapping[str, Scheme | Reason] = {}  # as if by a --rule
    rescaled: RescaleReport | None = None
    ruined_on_load: frozenset[str] = frozenset()  # kept tensors that narrowing would ruin
    calibration: Calibration | None = None

    def choice_for(self, name: str) -> Scheme | Reason | None:
        """Give the scheme that a tensor must take, or why it must stay dense, if either is so."""
        return self.held.get(name) or self.formats.get(name)


Pass = Callable[[Plan, Options, Measurements], Plan]


def by_subfolder(steps: Iterable[Step]) -> dict[PurePosixPath, list[Step]]:
    """Group steps by the folder of their weights, and so by the config that describes them."""
    groups: dict[PurePosixPath, list[Step]] = {}
    for weights, members in groupby(steps, lambda step: step.weights):
        groups.setdefault(weights.name.parent, []).extend(members)
    return groups


def scaled_sources(steps: Iterable[Step]) -> tuple[list[str], list[str]]:
    """List the source's scaled weights by local name: those that are decoded, and those kept."""
    decoded, kept = [], {}
    for step in steps:
        if step.part_of:
            kept[step.part_of] = step.part_of.local_name
        elif step.tensor.parts:
            decoded.append(step.tensor.local_name)
    return decoded, list(kept.values())
