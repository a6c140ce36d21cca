"""The plan for writing a model in a scaled scheme.

It follows from names, shapes and configs alone, so each worker of a cluster makes the same one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import Error, InputError, UsageError, check_choice, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import PER_TENSOR, Target
from fpconv.kernels.scaled_write import ScalingKernel, natural_format
from fpconv.options import Options
from fpconv.quant import LAYOUTS, WRITTEN_LAYOUTS
from fpconv.quant.encode import Amax, Packer, WeightEncoder
from fpconv.quant.layers import EMBEDDING, fused_group
from fpconv.quant.layouts import get_layout
from fpconv.quant.runtimes import changes_dtype, needs_bfloat16, transformers_limits
from fpconv.quant.select import Choice, Selection, group_key
from fpconv.storage.jsonfile import CONFIG, DTYPE_KEYS, objects_in, read_json_object

_MODEL_TYPES = {fmt.name: fmt for fmt in (BFLOAT16, FLOAT16, FLOAT32)}


class ScaledPlan:
    """`asked` gives what the flags say of a tensor: a scheme, or why it is to stay dense.

    Raises InputError if the layers cannot be told or none can be scaled, and UsageError if the
    flags ask for what would not load.
    """

    def __init__(
        self,
        where: object,
        shards: Sequence[Checkpoint],
        options: Options,
        asked: Callable[[Tensor], Choice | str | None],
    ) -> None:
        self.where, self.options = where, options
        self.layout_name = options.layout or WRITTEN_LAYOUTS[0]
        self.layout = get_layout(self.layout_name)
        by_folder: dict[Path | None, list[Tensor]] = defaultdict(list)
        for shard in shards:
            by_folder[shard.path.parent if shard.container.on_disk else None] += shard.tensors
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
        self._amax = cache(partial(Amax, where))
        elements = sum(tensor.count for tensor in self._scaled)
        self._kernel = cache(partial(ScalingKernel, backend=options.backend, elements=elements))

    def _select(
        self,
        folder: Path | None,
        tensors: list[Tensor],
        asked: Callable[[Tensor], Choice | str | None],
    ) -> Selection:
        config = read_json_object(folder / CONFIG) if folder and (folder / CONFIG).is_file() else {}

        def choice(tensor: Tensor) -> Choice | None:
            given = asked(tensor)
            return Reason(Kind.ASKED, given) if isinstance(given, str) else given

        try:
            return Selection(tensors, config, self.options.scheme, self.layout_name, choice)
        except Error as error:
            raise type(error)(f"{self.where}: {error}") from None

    def _nothing_to_scale(self) -> InputError:
        selections = self._selections.values()
        reasons = self._reasons()
        # Embeddings and heads stay dense in any model, so they explain nothing.
        chief = max(
            reasons, key=lambda r: (r.kind is not Kind.VOCABULARY, reasons[r]), default=None
        )
        cause = f" (the main reason: {chief})" if chief else ""
        way_out = (
            "for ComfyUI, write one file with --to fp8-tensor --layout comfyui"
            if any("_diffusers_version" in selection.config for selection in selections)
            else "cast it to bf16 or fp16 instead"
        )
        return InputError(
            f"{self.where}: none of its weights can be {self.options.scheme}{cause}; {way_out}"
        )

    def _reasons(self) -> Counter[Reason]:
        return sum((selection.reasons() for selection in self._selections.values()), Counter())

    def reason(self, tensor: Tensor) -> Reason:
        """Say why a tensor with no encoder stays dense."""
        reason = self._selection_of[tensor].choices[tensor]
        assert isinstance(reason, Reason)
        return reason

    def why_dense(self, tensor: Tensor) -> str:
        return str(self.reason(tensor))

    def dense_format(self, tensor: Tensor) -> Format:
        """For a weight that had scales and stays dense: the new config cannot describe those."""
        return self._dense_formats[self._selection_of[tensor]]

    def encoder(self, tensor: Tensor) -> WeightEncoder | None:
        """None if the tensor stays dense."""
        if not (scheme := self._scaled.get(tensor)):
            return None
        source, search = tensor.dtype.format, self.options.scale_search
        assert source
        is_model_type = tensor.parts or not self.options.scheme
        model_format = self.dense_format(tensor) if is_model_type else natural_format(source)
        packer = Packer(self.layout, scheme, tensor.shape, self.layout.scale_format(model_format))
        quotient = packer.float_scale if scheme.scale == FLOAT32 and not search else FLOAT32
        sharing = [tensor] if scheme.block == PER_TENSOR else []
        if scheme.has_global_scale:
            sharing = self._fused[group_key(tensor, fused_group)]
        # Its own comes first, so that threads on different members do not wait for each other.
        amaxes = [self._amax(t) for t in sorted(sharing, key=lambda member: member is not tensor)]
        kernel = partial(self._kernel, source, scheme.element, quotient)
        return WeightEncoder(self.where, tensor, packer, kernel, amaxes, search)

    def describe(self, folder: Path, config: dict[str, Any]) -> None:
        """Add the loader's settings to the config of one of the source's folders."""
        selection = self._selections.get(folder)
        if not (selection and selection.scaled):
            return
        if needs_bfloat16(selection):
            _set_dtype(config, BFLOAT16.name)
        config |= self.layout.config(selection.modules())

    def check_output(self, one_file: bool) -> None:
        if self.layout.one_file and not one_file:
            raise UsageError(
                f"{self.where}: the {self.layout_name} layout is one file; add -o NAME.safetensors"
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
        if self._scaled and not self.layout.one_file and not described:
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
            expected = reason == EMBEDDING or reason.kind is Kind.ASKED
            if self.options.scheme and values > scaled and not expected:
                share = reasons.total() / (scaled + reasons.total())
                yield f"{share:.0%} of the values stayed dense (the main reason: {reason})"


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    for node in objects_in(config):
        node |= {key: dtype for key in DTYPE_KEYS if key in node}
    if not config.keys() & DTYPE_KEYS:  # transformers would take the type of a tensor
        config |= dict.fromkeys(DTYPE_KEYS, dtype)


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
    layout = check_choice("layout", options.layout or WRITTEN_LAYOUTS[0], WRITTEN_LAYOUTS)
    held = LAYOUTS[layout].writes
    targets: Sequence[Target] = options.schemes or (options.to,)
    if misfit := next((target for target in targets if target not in held), None):
        raise UsageError(
            f"fpconv writes no {misfit} in the {layout} layout; "
            f"use the scheme --to {some_of(map(str, held))}, or leave out --layout"
        )
