"""The passes that fit tensors to their containers, and share them out among named files."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from fpconv.casting.destination import name_for_loaders
from fpconv.casting.plan import (
    Convert,
    Keep,
    Measurements,
    Plan,
    SideFile,
    Step,
    TensorFile,
    scaled_sources,
)
from fpconv.containers.base import Checkpoint, DType, Entry, Tensor, Writer
from fpconv.containers.registry import DEFAULT, Container
from fpconv.core.errors import InputError, UsageError, shell_words, some_of
from fpconv.kernels.conversion import carrier_of
from fpconv.options import Options
from fpconv.source.loaders import LOADER_NAME
from fpconv.source.model import WeightSet

_HEADER_BYTES = 100  # for each tensor, besides its name
_SHIFTS = "fpconv.shifts"  # the metadata that `fpconv.shifts.tensors` keeps


class _Draft(NamedTuple):
    """A `TensorFile` that is not laid out yet."""

    path: PurePosixPath
    container: Container
    steps: list[Step]
    source: Checkpoint  # whose metadata and structure it takes on


def fit_containers(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Settle how each tensor is stored: in which type, with which scales, and under which name."""
    asked = plan.destination.container
    stores = cache(lambda container, dtype: container.writer(plan.model.path).stores(dtype))

    def fit(step: Step) -> Step:
        tensor, action = step.tensor, step.action
        if not isinstance(action, Convert):
            return step
        if tensor.parts and action.target.bits < 16:
            raise UsageError(
                f"{plan.model.label}: {tensor.name} is a scaled weight, and would be ruined in "
                f"{action.target} without its scales; cast it to bf16, fp16, fp32 or a scheme "
                "such as fp8-block, or --keep it"
            )
        is_loaded = plan.destination.is_folder and step.weights.loader.library
        if is_loaded and action.target.bits < 8:
            raise UsageError(
                f"{plan.model.label}: {step.weights.loader.library} loads no plain "
                f"{action.target}; use a scaled scheme, such as --to nvfp4"
            )
        fills_bytes = tensor.count * action.target.bits % 8 == 0
        if fills_bytes and stores(asked or step.shard.container, action.stored):
            return step
        return step._replace(action=action._replace(stored=DType.of(carrier_of(action.target))))

    steps: list[Step] = []
    for weights, members in groupby(plan.steps, lambda step: step.weights):
        own = _keep_scales(list(map(fit, members)))
        omits_ties = asked and asked.omits_ties and weights.loader.ties_weights
        steps += _write_ties_once(own) if omits_ties and any(s.tensor.tied_to for s in own) else own
    return plan._replace(steps=tuple(steps)).warn(_storage_warnings(plan.steps, steps))


def _keep_scales(steps: list[Step]) -> list[Step]:
    """Copy a kept scaled weight as its parts, and drop a model's markers if no weight is kept."""
    if not any(step.tensor.parts and isinstance(step.action, Keep) for step in steps):
        return [step for step in steps if not step.tensor.marker]
    unfolded: list[Step] = []
    for step in steps:
        parts = step.tensor.parts if isinstance(step.action, Keep) else ()
        unfolded += [step._replace(tensor=part, part_of=step.tensor) for part in parts] or [step]
    return unfolded


def _write_ties_once(steps: list[Step]) -> list[Step]:
    """Leave out later names of a tied tensor, as safetensors' loader refuses it under two."""
    types: dict[Tensor | None, object] = {s.tensor: (s.target, s.stored) for s in steps}
    return [
        step._replace(written=False)
        if types.get(step.tensor.tied_to) == types[step.tensor]
        else step
        for step in steps
    ]


def _storage_warnings(before: Sequence[Step], after: Sequence[Step]) -> Iterator[str]:
    for target, stored in dict.fromkeys(s.action for s in after if isinstance(s.action, Convert)):
        if target != stored.format:
            yield f"values were rounded to {target}, but some or all are stored as {stored.name}"
    if markers := [step.tensor for step in before if step.tensor.marker]:
        written = {step.tensor for step in after}
        if gone := [tensor.name for tensor in markers if tensor not in written]:
            yield f"dropped along with the weights' scales: {some_of(gone)}"


def arrange_files(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Share the steps out among files, name those, and refuse what their containers cannot hold."""
    model, destination = plan.model, plan.destination
    steps_of = {s: list(members) for s, members in groupby(plan.steps, lambda step: step.weights)}
    drafts: list[_Draft] = []
    indexes: list[SideFile] = []
    for weights in plan.sets:
        steps = steps_of.get(weights, [])
        if destination.is_folder:
            own, own_indexes = _arrange_set(plan, weights, steps)
            indexes += own_indexes
        else:
            own = [_Draft(weights.name, destination.container or DEFAULT, steps, weights.shards[0])]
        drafts += _forget_old_scales(own, steps)
    if model.folder and not destination.is_folder:
        drafts = [_gather(plan)]
    if twice := [path for path, count in Counter(d.path for d in drafts).items() if count > 1]:
        raise UsageError(
            f"{model.label}: two of its files would both become {twice[0]}; --drop one of them"
        )
    writer_of = cache(lambda container, bundled: container.writer(model.path, bundled=bundled))
    files = tuple(_lay_out(d, writer_of(d.container, d.source.bundled), options) for d in drafts)
    laid_out = tuple(step for file in files for step in file.steps)
    plan = plan._replace(steps=laid_out, files=files, indexes=tuple(indexes))
    return plan.warn(warning for file in files for warning in file.writer.warnings)


def _forget_old_scales(drafts: list[_Draft], steps: list[Step]) -> list[_Draft]:
    """Take what a set's metadata says of its scaled weights out, for those that are decoded."""
    decoded, kept = scaled_sources(steps)
    if not decoded:
        return drafts
    from fpconv.quant.cleanup import metadata_after

    sources = (
        replace(draft.source, metadata=metadata_after(draft.source.metadata, decoded, kept))
        for draft in drafts
    )
    return [draft._replace(source=source) for draft, source in zip(drafts, sources, strict=True)]


def _gather(plan: Plan) -> _Draft:
    """Put all of a folder in one file, in which tensors go by their full names."""
    names = [
        (step.shard.path.parent, step.tensor.local_name)
        for step in plan.steps
        if step.shard.container.one_array or not step.shard.container.is_data
    ]
    if len(set(names)) < len(names):
        raise InputError(
            f"{plan.model.label}: it holds several sets of the same weights; name one file or index"
        )
    renamed: dict[Tensor | None, Tensor] = {}
    for old in (step.tensor for step in plan.steps):
        renamed[old] = replace(old, local_name=old.name, tied_to=renamed.get(old.tied_to))
    steps = [step._replace(tensor=renamed[step.tensor]) for step in plan.steps]
    return _merge(PurePosixPath(), plan.destination.container or DEFAULT, steps, plan.model.shards)


def _merge(
    path: PurePosixPath, container: Container, steps: list[Step], shards: list[Checkpoint]
) -> _Draft:
    """Draft a file whose tensors come from several, with the metadata of all of them."""
    metadata = {key: text for shard in shards for key, text in shard.metadata.items()}
    source = Checkpoint(shards[0].path, DEFAULT, [step.tensor for step in steps], metadata)
    if _SHIFTS in metadata:
        from fpconv.shifts.tensors import merge_records

        source = merge_records(source, shards)
    return _Draft(path, container, steps, source)


def _arrange_set(
    plan: Plan, weights: WeightSet, steps: list[Step]
) -> tuple[list[_Draft], list[SideFile]]:
    """Draft the files of one set of weights in an output folder, and their indexes."""
    model, destination, shards = plan.model, plan.destination, weights.shards
    container = destination.container or shards[0].container
    if shards[0].bundled and container != shards[0].container:
        return list(_take_apart(weights, steps, container)), []
    is_loaded = LOADER_NAME.fullmatch(weights.name.name)
    name = weights.name if model.folder or is_loaded else PurePosixPath(str(DEFAULT.loader_name))
    is_new_container = container != shards[0].container or not model.folder
    name = name_for_loaders(name, container, destination.variant, is_new_container)
    if destination.max_shard_size and (is_loaded or len(shards) > 1 or not model.folder):
        if not container.holds_shards:
            raise UsageError(
                f"{model.label}: only safetensors and PyTorch files come in shards; "
                "add --container safetensors"
            )
        groups = _split_by_size(steps, destination.max_shard_size)
        drafts = [_merge(name, container, group, shards) for group in groups]
    else:
        own = {shard: list(members) for shard, members in groupby(steps, lambda step: step.shard)}
        root = model.folder.root if model.folder else model.path.parent
        drafts = [
            _Draft(
                PurePosixPath(shard.path.relative_to(root).as_posix())
                if len(shards) > 1 or weights.indexes
                else weights.name,
                destination.container or shard.container,
                own.get(shard, []),
                shard,
            )
            for shard in shards
        ]
        if name == weights.name and model.folder:
            return drafts, [_build_index(i.path, i.document, drafts) for i in weights.indexes]
    if len(drafts) == 1:
        return [drafts[0]._replace(path=name)], []
    drafts = [
        draft._replace(path=name.with_stem(f"{name.stem}-{number:05}-of-{len(drafts):05}"))
        for number, draft in enumerate(drafts, 1)
    ]
    document = weights.indexes[0].document if weights.indexes else {}
    return drafts, [_build_index(_index_name(name), document, drafts)]


def _take_apart(weights: WeightSet, steps: list[Step], container: Container) -> Iterator[_Draft]:
    """Draft a file of another container for each array of a bundle."""
    (shard,) = weights.shards
    for name, step in zip(shard.file_names, steps, strict=True):
        source = Checkpoint(shard.path.with_name(name), shard.container, [step.tensor])
        path = weights.name.with_name(name).with_suffix(container.extensions[0])
        yield _Draft(path, container, [step], source)


def _index_name(name: PurePosixPath) -> PurePosixPath:
    parts = LOADER_NAME.fullmatch(name.name)
    if parts and parts["variant"]:
        return name.with_name(f"{parts['base']}{name.suffix}.index.{parts['variant']}.json")
    return name.with_name(f"{name.name}.index.json")


def _split_by_size(steps: list[Step], limit: int) -> list[list[Step]]:
    """Fill shards in order. A tensor over the limit has one to itself."""
    groups: list[list[Step]] = [[]]
    filled = 0
    for step in steps:
        size = step.size + sum(_HEADER_BYTES + len(t.local_name) for t, _ in step.outputs)
        if filled and size and filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(step)
        filled += size
    return groups


def _build_index(path: PurePosixPath, old: dict[str, Any], drafts: list[_Draft]) -> SideFile:
    steps = [step for draft in drafts for step in draft.steps]
    metadata = (old.get("metadata") or {}) | {"total_size": sum(step.size for step in steps)}
    if "total_parameters" in metadata and any(step.tensor.parts for step in steps):
        metadata["total_parameters"] = sum(step.tensor.count for step in steps)
    weight_map = {
        tensor.local_name: str(draft.path.relative_to(path.parent))
        for draft in drafts
        for step in draft.steps
        for tensor, _ in step.outputs
    }
    document = old | {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
    return SideFile(path, document)


def _lay_out(draft: _Draft, output: type[Writer], options: Options) -> TensorFile:
    steps, source = draft.steps, draft.source
    for dtype, step in {step.stored: step for step in reversed(steps)}.items():
        if not output.stores(dtype):
            raise _cannot_hold(step, dtype.name)
    entries = [
        Entry(tensor, dtype, _changes_bits(step, options))
        for step in steps
        for tensor, dtype in step.outputs
    ]
    ties = [(step, step.tensor.tied_to) for step in steps if step.tensor.tied_to]
    once = {step.tensor.local_name: first.local_name for step, first in ties if not step.written}
    writer = output(entries, replace(source, metadata=source.metadata | once) if once else source)
    for step in steps:
        if step.tensor.layout != "dense" and not writer.holds_sparse:
            raise _cannot_hold(step, step.tensor.layout)
    lost = [] if draft.container.holds_metadata else [k for k in source.metadata if k != "format"]
    if lost:
        writer.warnings.append(
            f"only safetensors has metadata, so this is left out: {some_of(lost)}"
        )
    for written, how in ((True, "under each of their names"), (False, "once, as loaders expect")):
        pairs = [f"{s.tensor.name} = {first.name}" for s, first in ties if s.written == written]
        if pairs and not writer.keeps_ties:
            writer.warnings.append(f"tied tensors are written {how}: {some_of(pairs)}")
    return TensorFile(draft.path, draft.container, steps, writer)


def _cannot_hold(step: Step, kind: str) -> InputError:
    return InputError(
        f"{step.shard.path}: {step.tensor.name} is {kind}, which the output's container cannot "
        f"hold; add --drop {shell_words(glob.escape(step.tensor.name))}, or keep the source's "
        "container, with no scheme"
    )


def _changes_bits(step: Step, options: Options) -> bool:
    if not isinstance(action := step.action, Convert):
        return not isinstance(action, Keep)
    is_same = step.tensor.dtype.format == action.target == action.stored.format
    return not is_same or options.flush_subnormals or bool(step.tensor.parts)
