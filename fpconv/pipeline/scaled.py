"""The plan for writing a model in a scaled scheme.

It follows from names, shapes and configs alone, so each worker of a cluster makes the same one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.errors import Error, InputError, UsageError, did_you_mean
from fpconv.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.kernels.scaled_write import ScalingKernel, natural_format
from fpconv.models.jsonfile import read_json_object
from fpconv.models.scaled import write_config
from fpconv.models.scaled.layouts import WRITTEN_PRODUCERS, Layout, written_layout
from fpconv.models.scaled.schemes import PER_TENSOR, SCHEMES, Scheme
from fpconv.models.scaled.select import Asked, Selection, group_key, module_of
from fpconv.models.scaled.select_layers import fused_group
from fpconv.models.scaled.write_limits import needs_bfloat16, transformers_limits
from fpconv.pipeline.scaled_encoder import Peak, WeightEncoder

_MODEL_TYPES = {fmt.name: fmt for fmt in (BFLOAT16, FLOAT16, FLOAT32)}


class Scaling(NamedTuple):
    """What was asked. With no `scheme`, only what a rule names is scaled."""

    scheme: Scheme | None
    layout: str = WRITTEN_PRODUCERS[0]
    search: bool = True
    backend: str = "auto"


def layout_for(producer: str, scheme: Scheme) -> Layout:
    """Raises UsageError if there is no such layout, or if it does not hold the scheme."""
    if producer not in WRITTEN_PRODUCERS:
        raise UsageError(
            f"unknown layout {producer!r}{did_you_mean(str(producer), WRITTEN_PRODUCERS)}; "
            f"choose from {', '.join(WRITTEN_PRODUCERS)}"
        )
    if layout := written_layout(producer, scheme):
        return layout
    held = " or ".join(name for name, other in SCHEMES.items() if written_layout(producer, other))
    raise UsageError(
        f"fpconv writes no {scheme} in the {producer} layout; use --to {held}, or drop --layout"
    )


class ScaledPlan:
    """`asked` gives what the flags say of a tensor: a scheme, or why it is to stay dense.

    Raises InputError if the layers cannot be told or none can be scaled, and UsageError if the
    flags ask for what would not load.
    """

    def __init__(
        self, where: object, shards: Sequence[Checkpoint], scaling: Scaling, asked: Asked
    ) -> None:
        self.where, self.scaling = where, scaling
        by_folder: dict[Path, list[Tensor]] = defaultdict(list)
        for shard in shards:
            by_folder[shard.path if shard.path.is_dir() else shard.path.parent] += shard.tensors
        self._selections = {
            folder: self._select(folder, tensors, asked) for folder, tensors in by_folder.items()
        }
        self._selection_of = {t: s for s in self._selections.values() for t in s.choices}
        self._dense_formats = {s: _dense_format(s) for s in self._selections.values()}
        self._scaled = {t: c for s in self._selections.values() for t, c in s.scaled.items()}
        if scaling.scheme and not self._scaled:
            raise self._nothing_to_scale()
        self._fused = defaultdict(list)
        for tensor in self._scaled:
            self._fused[group_key(tensor, fused_group)].append(tensor)
        self._peak = cache(partial(Peak, where))
        elements = sum(tensor.count for tensor in self._scaled)
        self._kernel = cache(partial(ScalingKernel, backend=scaling.backend, elements=elements))

    def _select(self, folder: Path, tensors: list[Tensor], asked: Asked) -> Selection:
        path = folder / "config.json"
        config = read_json_object(path) if path.is_file() else {}
        try:
            return Selection(tensors, config, self.scaling.scheme, self.scaling.layout, asked)
        except Error as error:
            raise type(error)(f"{self.where}: {error}") from None

    def _nothing_to_scale(self) -> InputError:
        selections = self._selections.values()
        reasons = sum((selection.reasons() for selection in selections), Counter())
        cause = f" (most of it: {max(reasons, key=reasons.__getitem__)})" if reasons else ""
        way_out = (
            "for ComfyUI, write one file with --to fp8-tensor --layout comfyui"
            if any("_diffusers_version" in selection.config for selection in selections)
            else "cast it to bf16 or fp16 instead"
        )
        return InputError(
            f"{self.where}: none of its weights can be {self.scaling.scheme}{cause}; {way_out}"
        )

    def why_dense(self, tensor: Tensor) -> str | None:
        choice = self._selection_of[tensor].choices[tensor]
        return choice if isinstance(choice, str) else None

    def dense_format(self, tensor: Tensor) -> Format:
        """For a weight that had scales and stays dense: the new config cannot describe those."""
        return self._dense_formats[self._selection_of[tensor]]

    def encoder(self, tensor: Tensor) -> WeightEncoder:
        scheme, search = self._scaled[tensor], self.scaling.search
        layout, source = layout_for(self.scaling.layout, scheme), tensor.dtype.format
        assert source
        working = self.dense_format(tensor) if tensor.parts else natural_format(source)
        if layout.producer != "compressed-tensors":  # which keeps scales in the model's own type
            working = FLOAT32
        quotient = working if scheme.scale == FLOAT32 and not search else FLOAT32
        sharing = [tensor] if scheme.block == PER_TENSOR else []
        if scheme.has_global_scale:
            sharing = self._fused[group_key(tensor, fused_group)]
        # Its own comes first, so that threads on different members do not wait for each other.
        peaks = [self._peak(t) for t in sorted(sharing, key=lambda member: member is not tensor)]
        kernel = partial(self._kernel, source, scheme.element, quotient)
        return WeightEncoder(self.where, tensor, scheme, layout, working, kernel, peaks, search)

    def config_after(self, path: Path, config: dict[str, Any]) -> dict[str, Any]:
        """The config at `path` in the source, once it is rid of the source's own settings."""
        selection = self._selections.get(path.parent)
        if path.name != "config.json" or not (selection and selection.scaled):
            return config
        scaled = {module_of(tensor): scheme for tensor, scheme in selection.scaled.items()}
        dense = [name for name in map(module_of, selection.matrices) if name not in scaled]
        if self.scaling.layout == "deepseek":
            stacks = (t.local_name for t in selection.choices if len(t.shape) == 3)
            dense += [name.rpartition(".")[0] for name in stacks if ".experts." in name]
            settings = write_config.deepseek_settings(scaled, dense)
        else:
            forced = [module_of(tensor) for tensor in selection.forced]
            settings = write_config.compressed_tensors_settings(scaled, dense, forced)
        if needs_bfloat16(selection):
            config = write_config.with_dtype(config, BFLOAT16.name)
        return config | {"quantization_config": settings}

    def check_output(self, to_folder: bool, containers: Sequence[str]) -> None:
        """Raises UsageError if the layout's loader could not open such an output."""
        if to_folder and self.scaling.layout == "comfyui":
            raise UsageError(
                f"{self.where}: the comfyui layout is one file; add -o NAME.safetensors"
            )

    def warnings(self, to_folder: bool) -> Iterator[str]:
        for selection in self._selections.values():
            yield from selection.warnings()
            if self.scaling.layout == "compressed-tensors":
                yield from transformers_limits(selection)
        described = to_folder and all(s.config for s in self._selections.values() if s.scaled)
        if self._scaled and self.scaling.layout != "comfyui" and not described:
            yield (
                "the output has no config.json to tell a loader of its scales; "
                "for one that loads, cast a model's whole folder to a folder"
            )
        reasons = sum((selection.reasons() for selection in self._selections.values()), Counter())
        scaled = sum(tensor.count for tensor in self._scaled)
        for reason, values in reasons.most_common(1):
            if self.scaling.scheme and values > scaled and not reason.startswith("--"):
                share = values / (scaled + reasons.total())
                yield f"{share:.0%} of the values stayed dense: {reason}"


def _dense_format(selection: Selection) -> Format:
    """The type of the model's other weights."""
    values: Counter[Format] = Counter()
    for tensor in selection.choices:
        if fmt := _MODEL_TYPES.get(tensor.dtype.name):
            values[fmt] += tensor.count
    return max(values, key=values.__getitem__, default=BFLOAT16)
