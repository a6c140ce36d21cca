"""The plan for writing a model in a scaled scheme: its layout, its encoders and its config.

It follows from names, shapes and configs alone, so each worker of a cluster makes the same one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fpconv.containers.base import Tensor
from fpconv.containers.registry import GGUF
from fpconv.core.errors import Error, InputError, UsageError, check_choice, counted, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.reasons import Kind, Notice, Reason
from fpconv.core.schemes import FP8_CHANNEL, NVFP4, PER_TENSOR, SCHEMES, Scheme
from fpconv.kernels.scaled_write import ScalingKernel, natural_format
from fpconv.options import Options
from fpconv.quant import LAYOUTS, WRITTEN_LAYOUTS, layers, runtimes
from fpconv.quant.encode import Amax, Packer, StackEncoder, WeightEncoder
from fpconv.quant.layouts import Json, Loading, get_layout
from fpconv.quant.runtimes import RUNTIMES, Contents, Runtime, find_obstacle, has_seen
from fpconv.quant.select import Choice, Selection, Wishes, count_values, group_key, module_of
from fpconv.storage.jsonfile import DTYPE_KEYS, objects_in

Asked = Callable[[Tensor], Choice | None]

_MODEL_TYPES = {fmt.name: fmt for fmt in (BFLOAT16, FLOAT16, FLOAT32)}


class Component(NamedTuple):
    """The tensors that one config describes: a whole model, or one model of a pipeline."""

    tensors: Sequence[Tensor]
    config: Json  # {} if there is none
    keeps_type: bool = False  # it must run in the same type as its neighbours


class ScaledComponent(NamedTuple):
    """A component, with what a scaled cast makes of it."""

    selection: Selection
    contents: Contents
    source_type: Format  # of most of its dense values


class Proposal:
    """One way to write a model: in one layout, for one runtime.

    Raises InputError if the layers cannot be told, and UsageError if a --rule cannot be met.
    """

    def __init__(
        self, components: Mapping[Path, Component], options: Options, asked: Asked, layout: str
    ) -> None:
        self.options, self.layout = options, layout
        self.runtime = options.runtime or runtimes.default_runtime(layout)
        # By default the output is for every runtime that can have it, and most of them fuse.
        is_shared = not (options.runtime or get_layout(layout).model_types)
        fuses = RUNTIMES[self.runtime].fuses or is_shared
        wishes = Wishes(options.scheme, asked, layout, fuses, RUNTIMES[self.runtime].split_layers)
        self.components = {path: self._scale(each, wishes) for path, each in components.items()}
        selections = [each.selection for each in self.components.values()]
        self.scaled = {tensor: s for each in selections for tensor, s in each.scaled.items()}
        self.reasons = sum((each.reasons() for each in selections), Counter[Reason]())
        self.contents = [
            each.contents for each in self.components.values() if each.selection.scaled
        ]

    def _scale(self, component: Component, wishes: Wishes) -> ScaledComponent:
        selection, source_type = (
            Selection(component.tensors, component.config, wishes),
            _main_type(component),
        )
        dtype = source_type
        if self.options.target.name in _MODEL_TYPES:
            dtype = self.options.target
        elif (
            dtype == FLOAT32 and component.config and selection.scaled and not component.keeps_type
        ):
            # bfloat16 has float32's range, so it is safe for any model.
            dtype = FLOAT16 if _stated_type(component.config) == FLOAT16 else BFLOAT16
        contents = selection.contents(dtype)
        contents = contents._replace(
            dtype=BFLOAT16 if runtimes.needs_bfloat16(self.runtime, contents) else dtype,
            activations=runtimes.choose_activations(
                self.options.runtime, contents, self.options.calibrates
            ),
        )
        return ScaledComponent(selection, contents, source_type)

    def why_too_dense(self) -> str | None:
        """Say so if most of the model would stay dense, besides what always does or was asked."""
        unexpected = Counter(
            {
                reason: values
                for reason, values in self.reasons.items()
                if reason.kind not in (Kind.VOCABULARY, Kind.ASKED) and reason != layers.IN_TOWER
            }
        )
        scheme, scaled = self.options.scheme, count_values(self.scaled)
        if not scheme or (scaled and unexpected.total() <= scaled):
            return None
        chief = (unexpected or self.reasons).most_common(1)
        cause = f" (the main reason: {chief[0][0]})" if chief else ""
        if not scaled:
            return f"none of its weights can be {scheme}{cause}"
        share = self.reasons.total() / (scaled + self.reasons.total())
        return f"{share:.0%} of its values would stay dense in {scheme}{cause}"

    def why_unloadable(self) -> str | None:
        """Say so if the runtime that it is for would not load it."""
        is_described = not get_layout(self.layout).needs_config
        for each in self.components.values():
            if not (each.selection.scaled and (each.selection.config or is_described)):
                continue
            selection = each.selection
            names = [tensor.local_name for tensor in selection.choices]
            obstacle = selection.layout.why_unloadable(selection.config, names)
            if obstacle := obstacle or find_obstacle(self.runtime, each.contents):
                return f"{RUNTIMES[self.runtime].title} does not load {obstacle}"
        return None

    def unseen(self) -> str | None:
        """Name an architecture in it that has never been seen to load in its runtime."""
        if not (layout := get_layout(self.layout)).needs_config or layout.model_types:
            return None
        types = (each.model_type for each in self.contents)
        unseen = (kind for kind in types if not has_seen(self.runtime, kind))
        return next((kind or "a model whose config has no model_type" for kind in unseen), None)

    def fault(self) -> str | None:
        return self.why_too_dense() or self.why_unloadable()


def propose(components: Mapping[Path, Component], options: Options, asked: Asked) -> Proposal:
    """Find the layout that works. If none does, return the proposal of the most general."""
    proposals, errors = [], []
    for layout in list_layouts(options):
        try:
            proposals.append(proposal := Proposal(components, options, asked, layout))
        except Error as error:
            errors.append(error)
            continue
        if not (proposal.fault() or layers.STACKED in proposal.reasons):
            return proposal
    if working := [each for each in proposals if not each.fault()]:
        return max(working, key=lambda each: count_values(each.scaled))
    if errors and (not proposals or proposals[0].layout != list_layouts(options)[0]):
        raise errors[0]
    return proposals[0]


def list_layouts(options: Options) -> list[str]:
    """List the layouts that the flags allow, the most general first. Raise UsageError if none."""
    names = [*RUNTIMES, str(GGUF.runtime)]  # whose file has no layout to choose
    runtime = options.runtime and check_choice("runtime", options.runtime, names)
    asked = options.layout and check_choice("layout", options.layout, WRITTEN_LAYOUTS)
    title, _, takes, *_ = RUNTIMES[runtime or runtimes.default_runtime(asked)]
    if asked and asked not in takes:
        raise UsageError(f"{title} does not load the {asked} layout; leave out --layout")
    targets = set(options.schemes or (options.to,))
    names = [asked] if asked else [name for name in WRITTEN_LAYOUTS if name in takes]
    holding = [name for name in names if targets <= set(LAYOUTS[name].writes)]
    if usable := [name for name in holding if len(targets) == 1 or get_layout(name).mixes_schemes]:
        return usable
    where, flag = (f"in the {asked} layout", "--layout") if asked else (f"for {title}", "--for")
    if holding:
        raise UsageError(f"there is only one scheme {where}; leave out the --rule, or {flag}")
    held = LAYOUTS[names[0]].writes
    misfit = min(str(target) for target in targets if target not in held)
    raise UsageError(
        f"fpconv writes no {misfit} {where}; "
        f"use the scheme --to {some_of(map(str, held))}, or leave out {flag}"
    )


class ScaledPlan:
    """How a model is scaled. `asked` gives what the flags say of a tensor.

    Raises InputError if the layers cannot be told or none can be scaled, and UsageError if the
    flags ask for what cannot be stored. `confirm` refuses what would be stored, but not work.
    """

    def __init__(
        self, where: object, components: Mapping[Path, Component], options: Options, asked: Asked
    ) -> None:
        is_model = (
            layers.is_model((t.local_name for t in c.tensors), c.config)
            for c in components.values()
        )
        if not (options.runtime or options.layout or any(is_model)):
            options = replace(options, runtime=runtimes.FOR_ARRAYS)
        self.where, self.options = where, options
        self._components, self._asked = components, asked
        try:
            self._proposal = proposal = propose(components, options, asked)
        except Error as error:
            raise type(error)(f"{where}: {error}") from None
        if options.scheme and not proposal.scaled:
            raise InputError(self._refusal(proposal.why_too_dense()))
        self.layout = get_layout(proposal.layout)
        self._component_of = {
            t: c for c in proposal.components.values() for t in c.selection.choices
        }
        self._fused = defaultdict(list)
        for tensor, scheme in proposal.scaled.items():
            self._fused[_global_scale_key(tensor, scheme)].append(tensor)
        self._amax = cache(partial(Amax, where))
        elements = count_values(proposal.scaled)
        self._kernel = cache(partial(ScalingKernel, backend=options.backend, elements=elements))

    # What becomes of each tensor

    def encoder(self, tensor: Tensor) -> WeightEncoder | None:
        """Make a tensor's encoder, or return None if it stays dense."""
        if not (scheme := self._proposal.scaled.get(tensor)):
            return None
        source, search = tensor.dtype.format, self.options.scale_search
        assert source
        selection = self._component_of[tensor].selection
        is_model_type = tensor.parts or not self.options.scheme
        model_format = self.dense_format(tensor) if is_model_type else natural_format(source)
        scale = self.layout.scale_format(model_format)
        shape = selection.shape_of(tensor)
        packer = Packer(self.layout, scheme, shape, scale, self.layout.has_global_scale)
        if scheme.has_global_scale and scheme in self._component_of[tensor].contents.activations:
            packer.input_scale = 1.0  # until calibration has measured it
        quotient = scale if scheme.scale == FLOAT32 and not search else FLOAT32
        kernel = partial(self._kernel, source, scheme.element, quotient)
        if stack := selection.stacks.get(tensor):
            return StackEncoder(self.where, tensor, packer, kernel, search, stack)
        sharing = [tensor] if scheme.block == PER_TENSOR else []
        if scheme.has_global_scale and packer.has_global_scale:
            sharing = self._fused[_global_scale_key(tensor, scheme)]
        # Its own comes first, so that threads on different members do not wait for each other.
        amaxes = [self._amax(t) for t in sorted(sharing, key=lambda member: member is not tensor)]
        return WeightEncoder(self.where, tensor, packer, kernel, search, amaxes)

    def reason(self, tensor: Tensor) -> Reason:
        """Say why a tensor with no encoder stays dense."""
        reason = self._component_of[tensor].selection.choices[tensor]
        assert isinstance(reason, Reason)
        return reason

    def omits(self, tensor: Tensor) -> bool:
        """Whether the output has no use for a tensor."""
        return self._component_of[tensor].selection.choices[tensor] == layers.TIED_HEAD

    def dense_format(self, tensor: Tensor) -> Format:
        """Give the type in which the model of this tensor is to run."""
        return self._component_of[tensor].contents.dtype

    def narrows(self, tensor: Tensor) -> bool:
        """Whether a dense tensor is to take `dense_format`, as its model was wider."""
        _, contents, source_type = self._component_of[tensor]
        return min(tensor.dtype.bits, source_type.bits) > contents.dtype.bits

    def describe(self, folder: Path, config: Json) -> None:
        """Add the loader's settings to the config of one of the source's folders."""
        component = self._proposal.components.get(folder)
        if not (component and component.selection.scaled):
            return
        selection, contents, source_type = component
        is_forced = runtimes.needs_bfloat16(self._proposal.runtime, contents)
        is_changed = self.options.scheme and contents.dtype != source_type
        if is_forced or is_changed or not _stated_type(config):
            _set_dtype(config, contents.dtype.name)
        loading = Loading(
            contents.model_type, contents.activations, not runtimes.is_mixed(contents)
        )
        config |= self.layout.translate(config) | self.layout.config(selection.modules(), loading)

    # Where the output runs

    def limits(self) -> list[str]:
        """List why a cast of the model's folder would be refused, without raising."""
        try:
            self.confirm(is_folder=not self.layout.one_file, writes_configs=True)
        except Error as error:
            return [str(error)]
        return []

    def loads_in(self, runtime: str) -> bool:
        """Whether a runtime's rules let it load the output."""
        return not any(find_obstacle(runtime, contents) for contents in self._proposal.contents)

    def confirm(self, *, is_folder: bool, writes_configs: bool) -> list[Notice]:
        """Refuse an output that would not work where it is meant to, or say where it does."""
        proposal, options = self._proposal, self.options
        if self.layout.one_file and is_folder:
            raise UsageError(
                f"{self.where}: the {proposal.layout} layout is one file; add -o NAME.safetensors"
            )
        scaled = [each.selection for each in proposal.components.values() if each.selection.scaled]
        is_described = not self.layout.needs_config or (
            writes_configs and all(s.config for s in scaled)
        )
        if fault := proposal.fault() if is_described else proposal.why_too_dense():
            raise InputError(self._refusal(fault))
        if not scaled:
            return []
        if not is_described:
            lack = "the output has no config.json to tell a loader of its scales"
            way_out = "for one that loads, cast a model's whole folder to a folder"
            if options.runtime:
                raise UsageError(f"{self.where}: {lack}; {way_out}")
            return [*self._warnings(), Notice(f"{lack}, so only fpconv reads it; {way_out}")]
        if (unseen := proposal.unseen()) and not (options.runtime or options.check):
            raise InputError(
                f"{self.where}: fpconv has never seen {unseen} load with scaled weights; add "
                f"--check to run it first, or --for {proposal.runtime} to write it untested"
            )
        return [*self._warnings(), *self._changed_types(), *self._where_it_runs()]

    def _refusal(self, fault: str | None) -> str:
        ways_out = list(self._find_ways_out())
        if not ways_out and any(each.has_diffusers_names for each in self._all_contents()):
            ways_out = ["use --to bf16", "for ComfyUI cast the file that has the original names"]
        elif not ways_out and self._proposal.why_too_dense() and self._proposal.scaled:
            ways_out = ["use --to bf16", "name what may stay dense with --keep"]
        last_resort = f"use --to bf16{' without --for' * bool(self.options.runtime)}"
        return f"{self.where}: {fault}; {', or '.join(ways_out or [last_resort])}"

    def _all_contents(self) -> Iterator[Contents]:
        return (each.contents for each in self._proposal.components.values())

    def _find_ways_out(self) -> Iterator[str]:
        """Yield changes to the flags, each of which has been planned and found to work."""
        options, scheme = self.options, self.options.scheme

        def works(changed: Options, asked: Asked = self._asked) -> bool:
            with suppress(Error):
                proposal = propose(self._components, changed, asked)
                is_lifted = changed.runtime == options.runtime and (
                    options.runtime or options.check
                )
                is_unseen = proposal.unseen() and not is_lifted and not self._proposal.unseen()
                return not (proposal.fault() or is_unseen)
            return False

        if options.layout and not (options.runtime or get_layout(options.layout).needs_config):
            return  # any other layout is for another runtime
        if options.layout and works(replace(options, layout=None)):
            yield "leave out --layout"
            return
        flags = [
            flag for flag, given in (("--keep", options.keep), ("--rule", options.rules)) if given
        ]
        if scheme and flags and works(replace(options, keep=(), rules=()), lambda tensor: None):
            yield f"leave out {' and '.join(flags)}"
        elif scheme:
            others = (other for other in _by_nearness(scheme) if works(replace(options, to=other)))
            yield from (f"use --to {other}" for other in islice(others, 1))
        if not options.runtime:
            served = [
                name
                for name in RUNTIMES
                if name != self._proposal.runtime and RUNTIMES[name].has_fp8_kernels
            ]
            if names := [name for name in served if works(replace(options, runtime=name))]:
                yield f"add --for {' or --for '.join(names)}"

    def _warnings(self) -> Iterator[Notice]:
        selections = [each.selection for each in self._proposal.components.values()]
        if unknown := [tensor.name for each in selections for tensor in each.unknown]:
            yield Notice(
                f"{counted(len(unknown), 'weight')} stayed dense, as fpconv cannot tell their "
                f"kind of layer: {some_of(unknown, 2)}; --rule scales them"
            )
        decoded = [t for t in self._component_of if t.parts and t not in self._proposal.scaled]
        if decoded and self.options.scheme:
            named = (f"{tensor.name} ({self.reason(tensor)})" for tensor in decoded)
            yield Notice(f"decoded from their old scales, and left dense: {some_of(named, 2)}")

    def _changed_types(self) -> Iterator[Notice]:
        title = RUNTIMES[self._proposal.runtime].title
        for selection, contents, source_type in self._proposal.components.values():
            before = source_type if self.options.scheme else self.options.target
            if not selection.scaled or contents.dtype == before:
                continue
            if runtimes.needs_bfloat16(self._proposal.runtime, contents) and before == FLOAT16:
                yield Notice(
                    f"the config now says bfloat16, the only type in which {title} runs this"
                )
            else:
                yield Notice(f"{contents.dtype.name}, as the config now says", "Dense")

    def _where_it_runs(self) -> list[Notice]:
        proposal, running, elsewhere = self._proposal, [], []
        is_fused = RUNTIMES[proposal.runtime].fuses or not self.options.runtime
        for name, runtime in RUNTIMES.items():
            is_seen = all(has_seen(name, each.model_type) for each in proposal.contents)
            is_shared = self.layout.needs_config and not self.layout.model_types
            is_candidate = is_seen and is_shared and (is_fused or not runtime.fuses)
            if not (is_candidate or name == proposal.runtime):
                continue
            obstacles = filter(None, (find_obstacle(name, each) for each in proposal.contents))
            if obstacle := next(obstacles, None):
                elsewhere.append(f"{runtime.title}, which does not load {obstacle}")
            else:
                running.append(runtime)
        titles = ", ".join(f"{each.title} {each.version}".strip() for each in running)
        return [
            Notice(titles, "Meant for" if proposal.unseen() else "Runs in"),
            *(Notice(line, "Not in") for line in elsewhere),
            *(Notice(line, "Unverified") for line in self._unverified(running)),
        ]

    def _unverified(self, running: Sequence[Runtime]) -> Iterator[str]:
        proposal = self._proposal
        if unseen := proposal.unseen():
            yield f"fpconv has no record of {unseen} in {RUNTIMES[proposal.runtime].title}"
        elif RUNTIMES[runtimes.DEFAULT] in running and not all(
            map(runtimes.was_loaded, proposal.contents)
        ):
            yield f"{runtimes.DEFAULT} has loaded this architecture, but not in this form"
        for caveat in dict.fromkeys(each.caveat for each in running if each.caveat):
            titles = " and ".join(each.title for each in running if each.caveat == caveat)
            yield f"{titles}: {caveat}"
        rounds = self.layout.rounds_activations or any(c.activations for c in proposal.contents)
        # transformers follows such settings too, unless it decodes the weights as it loads them.
        is_lazy = any(each.activations and runtimes.is_mixed(each) for each in proposal.contents)
        if rounds and (rounding := [r.title for r in running if r.has_fp8_kernels or is_lazy]):
            yield f"{', '.join(rounding)}: activations are rounded too, which adds error"


def _by_nearness(scheme: Scheme) -> list[Scheme]:
    """List the other schemes: those of the same size first, and of those the most accurate."""
    others = (other for other in SCHEMES.values() if other != scheme)
    return sorted(
        others, key=lambda s: (s.element != scheme.element, s not in (FP8_CHANNEL, NVFP4))
    )


def _global_scale_key(tensor: Tensor, scheme: Scheme) -> tuple[object, ...]:
    return scheme, *group_key(tensor, layers.fused_group(module_of(tensor)))


def _main_type(component: Component) -> Format:
    values: Counter[Format] = Counter()
    for tensor in component.tensors:
        if fmt := _MODEL_TYPES.get(tensor.dtype.name):
            values[fmt] += tensor.count
    return max(values, key=values.__getitem__, default=BFLOAT16)


def _stated_type(config: Json) -> Format | None:
    names = (str(config.get(key)).removeprefix("torch.") for key in DTYPE_KEYS)
    return next(filter(None, map(_MODEL_TYPES.get, names)), None)


def _set_dtype(config: Json, dtype: str) -> None:
    for node in objects_in(config):
        node |= {key: dtype for key in DTYPE_KEYS if key in node}
    if not config.keys() & DTYPE_KEYS:  # transformers would take the type of a tensor
        config |= dict.fromkeys(DTYPE_KEYS, dtype)
