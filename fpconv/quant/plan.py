"""The plan for writing a model in a scaled scheme.

It follows from names, shapes and configs alone, so each worker of a cluster makes the same one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import Error, InputError, UsageError, check_choice, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.schemes import PER_TENSOR, SCHEMES, Target
from fpconv.kernels.scaled_write import ScalingKernel, natural_format
from fpconv.options import Options
from fpconv.quant import write_config
from fpconv.quant.encode import Peak, WeightEncoder
from fpconv.quant.layouts import WRITTEN_PRODUCERS, written_layout
from fpconv.quant.select import Asked, Selection, group_key, module_of
from fpconv.quant.select_layers import EMBEDDING, HEAD, fused_group
from fpconv.quant.write_limits import changes_dtype, needs_bfloat16, transformers_limits
from fpconv.storage.jsonfile import CONFIG, read_json_object

_MODEL_TYPES = {fmt.name: fmt for fmt in (BFLOAT16, FLOAT16, FLOAT32)}


class ScaledPlan:
    """`asked` gives what the flags say of a tensor: a scheme, or why it is to stay dense.

    Raises InputError if the layers cannot be told or none can be scaled, and UsageError if the
    flags ask for what would not load.
    """

    def __init__(
        self, where: object, shards: Sequence[Checkpoint], options: Options, asked: Asked
    ) -> None:
        self.where, self.options = where, options
        by_folder: dict[Path | None, list[Tensor]] = defaultdict(list)
        for shard in shards:
            by_folder[None if shard.container == "memory" else shard.path.parent] += shard.tensors
        self._selections = {
            folder: self._select(folder, tensors, asked) for folder, tensors in by_folder.items()
        }
        self._selection_of = {t: s for s in self._selections.values() for t in s.choices}
        self._dense_formats = {s: _dense_format(s, options) for s in self._selections.values()}
        self._scaled = {t: c for s in self._selections.values() for t, c in s.scaled.items()}
        if options.scheme and not self._scaled:
            raise self._nothing_to_scale()
        self._fused = defaultdict(list)
        for tensor in self._scaled:
            self._fused[group_key(tensor, fused_group)].append(tensor)
        self._peak = cache(partial(Peak, where))
        elements = sum(tensor.count for tensor in self._scaled)
        self._kernel = cache(partial(ScalingKernel, backend=options.backend, elements=elements))

    def _select(self, folder: Path | None, tensors: list[Tensor], asked: Asked) -> Selection:
        config = read_json_object(folder / CONFIG) if folder and (folder / CONFIG).is_file() else {}
        try:
            return Selection(tensors, config, self.options.scheme, self.options.layout, asked)
        except Error as error:
            raise type(error)(f"{self.where}: {error}") from None

    def _nothing_to_scale(self) -> InputError:
        selections = self._selections.values()
        reasons = self._reasons()
        # Embeddings and heads stay dense in any model, so they explain nothing.
        chief = max(reasons, key=lambda r: (r not in (EMBEDDING, HEAD), reasons[r]), default=None)
        cause = f" (the main reason: {chief})" if chief else ""
        way_out = (
            "for ComfyUI, write one file with --to fp8-tensor --layout comfyui"
            if any("_diffusers_version" in selection.config for selection in selections)
            else "cast it to bf16 or fp16 instead"
        )
        return InputError(
            f"{self.where}: none of its weights can be {self.options.scheme}{cause}; {way_out}"
        )

    def _reasons(self) -> Counter[str]:
        return sum((selection.reasons() for selection in self._selections.values()), Counter())

    def why_dense(self, tensor: Tensor) -> str:
        return str(self._selection_of[tensor].choices[tensor])

    def dense_format(self, tensor: Tensor) -> Format:
        """For a weight that had scales and stays dense: the new config cannot describe those."""
        return self._dense_formats[self._selection_of[tensor]]

    def encoder(self, tensor: Tensor) -> WeightEncoder | None:
        """None if the tensor stays dense."""
        if not (scheme := self._scaled.get(tensor)):
            return None
        layout, source = written_layout(self.options.layout, scheme), tensor.dtype.format
        assert layout and source
        working, search = self._scale_format(tensor, source), self.options.scale_search
        quotient = working if scheme.scale == FLOAT32 and not search else FLOAT32
        sharing = [tensor] if scheme.block == PER_TENSOR else []
        if scheme.has_global_scale:
            sharing = self._fused[group_key(tensor, fused_group)]
        # Its own comes first, so that threads on different members do not wait for each other.
        peaks = [self._peak(t) for t in sorted(sharing, key=lambda member: member is not tensor)]
        kernel = partial(self._kernel, source, scheme.element, quotient)
        return WeightEncoder(self.where, tensor, scheme, layout, working, kernel, peaks, search)

    def _scale_format(self, tensor: Tensor, source: Format) -> Format:
        """compressed-tensors loads a float scale in the model's type, so it is stored in that."""
        if self.options.layout != "compressed-tensors":
            return FLOAT32
        if tensor.parts or not self.options.scheme:
            return self.dense_format(tensor)
        return natural_format(source)

    def describe(self, folder: Path, config: dict[str, Any]) -> None:
        """Add the loader's settings to the config of one of the source's folders."""
        selection = self._selections.get(folder)
        if not (selection and selection.scaled):
            return
        scaled = write_config.with_head({module_of(t): s for t, s in selection.scaled.items()})
        dense = [name for name in map(module_of, selection.matrices) if name not in scaled]
        if needs_bfloat16(selection):
            write_config.set_dtype(config, BFLOAT16.name)
        if self.options.layout == "deepseek":
            stacks = (t.local_name for t in selection.choices if len(t.shape) == 3)
            dense += [name.rpartition(".")[0] for name in stacks if ".experts." in name]
            settings = write_config.deepseek_settings(scaled, dense)
        else:
            forced = [module_of(tensor) for tensor in selection.forced]
            settings = write_config.compressed_tensors_settings(scaled, dense, forced)
        config["quantization_config"] = settings

    def check_output(self, one_file: bool) -> None:
        if self.options.layout == "comfyui" and not one_file:
            raise UsageError(
                f"{self.where}: the comfyui layout is one file; add -o NAME.safetensors"
            )

    def limits(self) -> list[str]:
        """Why transformers may not load the output."""
        return [limit for s in self._selections.values() for limit in transformers_limits(s)]

    def warnings(self, writes_config: bool) -> Iterator[str]:
        for selection in self._selections.values():
            yield from selection.warnings()
            if writes_config and selection.config and changes_dtype(selection):
                yield (
                    "the config now says bfloat16, "
                    "the only type in which transformers runs this scheme"
                )
        yield from self.limits()
        described = writes_config and all(s.config for s in self._selections.values() if s.scaled)
        if self._scaled and self.options.layout != "comfyui" and not described:
            yield (
                "the output has no config.json to tell a loader of its scales; "
                "for one that loads, cast a model's whole folder to a folder"
            )
        decoded = [t for t in self._selection_of if t.parts and t not in self._scaled]
        if decoded and self.options.scheme:
            named = (f"{tensor.name} ({self.why_dense(tensor)})" for tensor in decoded)
            yield f"decoded from their old scales, and left dense: {some_of(named, 2)}"
        reasons = self._reasons()
        scaled = sum(tensor.count for tensor in self._scaled)
        for reason, values in reasons.most_common(1):
            expected = reason == EMBEDDING or reason.startswith("--")
            if self.options.scheme and values > scaled and not expected:
                share = reasons.total() / (scaled + reasons.total())
                yield f"{share:.0%} of the values stayed dense (the main reason: {reason})"


def _dense_format(selection: Selection, options: Options) -> Format:
    """The type of the output's other weights."""
    if options.target.name in _MODEL_TYPES:
        return options.target
    values: Counter[Format] = Counter()
    for tensor in selection.choices:
        if fmt := _MODEL_TYPES.get(tensor.dtype.name):
            values[fmt] += tensor.count
    return max(values, key=values.__getitem__, default=BFLOAT16)


def check_layout(options: Options) -> None:
    """Refuse a layout that is unknown, or that has no place for what --to and --rule name."""
    layout = check_choice("layout", options.layout, WRITTEN_PRODUCERS)
    held = [scheme for scheme in SCHEMES.values() if written_layout(layout, scheme)]
    targets: Sequence[Target] = options.schemes or (options.to,)
    if misfit := next((target for target in targets if target not in held), None):
        raise UsageError(
            f"fpconv writes no {misfit} in the {layout} layout; "
            f"use the scheme --to {some_of(map(str, held))}, or leave out --layout"
        )
