"""Reading a plan and its results into the report: what was cast, and what became of the rest."""

import re
from collections.abc import Iterator, Sequence

from fpconv.casting.plan import Keep, Plan, Step, by_subfolder
from fpconv.casting.report import Report
from fpconv.casting.write import FileResult, scan_kept
from fpconv.containers.registry import container_by_extension, may_hold_numbers
from fpconv.core.errors import InputError, OutputError, some_of
from fpconv.core.gates import Unread
from fpconv.core.reasons import Kind, Reason
from fpconv.kernels.conversion import nan_refusal
from fpconv.options import Options
from fpconv.source.loaders import LOADER_NAME, weights_of
from fpconv.source.model import Model
from fpconv.source.reading import read_side_files
from fpconv.storage.jsonfile import CONFIG
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Runner

_FORMAT_IN_NAME = re.compile(r"\.(fp16|bf16|fp32)[.-][^/]*$")


def check_nothing_is_lost(plan: Plan) -> None:
    """Refuse a cast in place whose new files would not hold all that the old ones do."""
    destination, source = plan.destination, plan.model.shards[0]
    if source.container.holds_model and source.unread:
        raise InputError(
            f"{plan.model.label}: {source.unread[0].name} cannot be cast, as "
            f"{source.unread[0].reason}; cast the original model, or a file of it in 16 bits"
        )
    if not destination.in_place or destination.adds_variant:
        return
    lost = [item.name for item in _unread_inside(plan) if item.left_out]
    if plan.model.options.flat:  # a tree's reader warns of whatever is not among its weights
        trees = (s for weights in plan.sets for s in weights.shards if s.container.holds_trees)
        lost += [f"parts of {shard.path.name}" for shard in trees if shard.warnings]
    if lost:
        raise OutputError(
            f"{destination.path}: this cast in place would lose {some_of(lost)}; give -o a new name"
        )


def add_results(
    report: Report, plan: Plan, results: Sequence[FileResult], options: Options
) -> None:
    """Add one source to the report. Raise InputError for a NaN that its target cannot hold."""
    model, copies = plan.model, plan.destination.writes_configs
    tensors = [tensor for result in results for tensor in result.tensors]
    for step, tensor in zip(plan.steps, tensors, strict=True):
        if tensor.stats.nan and step.target and not step.target.has_nan:
            raise nan_refusal(f"{model.label}: {tensor.name}", step.target)
    for result in results:
        report.add_file(result.tensors, result.size, result.exponents)
    bytes_in = sum(model.size_of(shard) for weights in plan.sets for shard in weights.shards)
    report.bytes_in += bytes_in
    report.bytes_copied += copied_bytes(model) if copies else 0
    is_partial = any(s.dropped or any(u.left_out for u in s.unread) for s in model.shards)
    if is_partial or model.options.key is not None:
        read = sum(step.tensor.size for step in plan.steps if not step.tensor.tied_to)
        report.bytes_omitted += max(bytes_in - read, 0)

    report.notes += (notice for notice in plan.notices if notice.topic)
    report.warnings += (
        *model.warnings,
        *plan.destination.warnings,
        *(notice.detail for notice in plan.notices if not notice.topic),
        *_collisions(results),
        *_loading(plan, tensors),
        *_other_files(plan),
        *_names(plan, options),
        *_earlier_arrays(plan),
    )
    if copies and any(gate.is_about_source for gate in options.fail_on):
        report.tensors += _scan_copies(plan, options)
    report.dropped += model.dropped
    report.unread += (
        *_unread_inside(plan),
        *(item._replace(left_out=item.left_out or not copies) for item in model.unread_files),
        *(
            Unread(f"{model.options.prefix}{name}", why, left_out=True)
            for name, why in plan.left_out.items()
            if name not in model.broken_graphs
        ),
        *model.missing,
    )


def copied_bytes(model: Model) -> int:
    """Add up the files of a folder that go along with its weights, as far as they are fetched."""
    if not (folder := model.folder):
        return 0
    paths = (folder.root / path for path in (*folder.files.copied, *folder.files.indexes))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _collisions(results: Sequence[FileResult]) -> Iterator[str]:
    colliding = {name: limit for result in results for name, limit in result.colliding.items()}
    for limit in dict.fromkeys(colliding.values()):
        names = some_of(name for name in colliding if colliding[name] == limit)
        yield f"whole numbers above {limit:,} collide in {names}; --keep leaves them exact"
    if names := some_of(name for result in results for name in result.blurred):
        yield f"rounding hides how the values differ in {names}; --keep leaves them exact"


def _loading(plan: Plan, tensors: Sequence[TensorReport]) -> Iterator[str]:
    """Warn of kept tensors that a loader narrows, and unmark those that by default it will not."""
    by_name = {tensor.name: tensor for tensor in tensors if tensor.loaded_as}
    for subfolder, steps in by_subfolder(step for step in plan.steps if step.loaded_as).items():
        narrowed = [by_name[step.tensor.name] for step in steps]
        dtype, is_obeyed = narrowed[0].loaded_as, plan.config_types[subfolder].is_obeyed
        ruined = some_of(t.name for t in narrowed if t.on_load and t.on_load.is_ruined)
        if ruined and is_obeyed:
            yield (
                f"{CONFIG} says float32, as loading in {dtype} would ruin {ruined}; "
                "the file is smaller, but the loaded model is not: --to bf16 shrinks both"
            )
        elif ruined:
            yield f"loading it with dtype={dtype} ruins {ruined}; use --to bf16"
        if ruined or not is_obeyed:
            for tensor in narrowed:
                tensor.loaded_as = tensor.on_load = None
        spared = (t for t in narrowed if not (t.reason and t.reason.kind is Kind.FRAGILE))
        if names := some_of(t.name for t in spared if t.on_load and t.on_load.inexact):
            yield (
                f"from_pretrained narrows {names} to {dtype} after all, as {CONFIG} says; "
                "load with dtype=torch.float32 for the values in the file"
            )


def _unread_inside(plan: Plan) -> Iterator[Unread]:
    """List what a file's reader passed over. It goes along only into a file of that structure."""
    sources = ((file.container, file.writer.source) for file in plan.files)
    carried = {s.path for into, s in sources if s.origin is not None and into == s.container}
    for shard in plan.model.shards:
        for item in shard.unread:
            goes_along = shard.path in carried or shard.container.holds_graph
            yield item._replace(left_out=item.left_out or not goes_along)


def _scan_copies(plan: Plan, options: Options) -> Iterator[TensorReport]:
    runner = Runner(options.backend, options.threads)
    copied = Keep(Reason(Kind.FIXED, "its file is copied"))
    for weights in read_side_files(plan.model, left_out=False):
        (shard,) = weights.shards
        yield from scan_kept(
            [Step(t, shard, weights, copied) for t in shard.tensors], shard, runner
        )


def _other_files(plan: Plan) -> Iterator[str]:
    model, folder, destination = plan.model, plan.model.folder, plan.destination
    said = {item.name for shard in model.shards for item in shard.unread if item.left_out}
    if lost := [u.name for u in _unread_inside(plan) if u.left_out and u.name not in said]:
        yield f"left out, as this output has no place for what was not read: {some_of(lost)}"
    if not folder:
        return
    from fpconv.source.folder import WITHHELD, left_out_warnings

    left_out = folder.files.left_out | dict(plan.left_out)
    if destination.holds_model:  # it has what it needs of the config and the tokenizer
        left_out = {path: why for path, why in left_out.items() if why not in WITHHELD}
    elif not destination.is_folder:
        left_out |= dict.fromkeys(folder.files.copied, "the output is one file")
    yield from left_out_warnings(left_out, "not converted" if destination.in_place else "left out")
    unread = (item.name for item in model.unread_files if not item.left_out)
    copied = [name.removeprefix(model.options.prefix) for name in unread]
    if copied and destination.writes_configs:
        done = "left" if destination.in_place else "copied"
        yield f"{done} as they are, not converted: {some_of(copied, 6)}"
        kinds = (container_by_extension(folder.root / name) for name in copied)
        has_arrays = (
            sum(bool(kind and kind.is_data) for kind in kinds) > len(folder.files.weights) + 1
        )
        if has_arrays and plan.sets and not plan.sets[0].shards[0].container.is_data:
            yield (
                f"{plan.sets[0].name} makes this a model's folder; to cast its arrays, name "
                "them as the sources, or --drop the weights"
            )
    if folder.dropped and destination.is_folder and (place := destination.path):
        written = {weights_of(file.path) for file in plan.files}
        dropped = (path for path in folder.dropped if weights_of(path) not in written)
        if staying := [str(path) for path in dropped if (place / path).exists()]:
            yield f"--drop deletes no file, so {place} still holds {some_of(staying)}"


def _earlier_arrays(plan: Plan) -> Iterator[str]:
    """Warn of what --force leaves among a data set's new files, where a loader would list it."""
    destination, folder, place = plan.destination, plan.model.folder, plan.destination.path
    if not (folder and place and destination.is_folder) or destination.in_place:
        return
    if place.is_symlink() or not any(shard.container.is_data for shard in plan.model.shards):
        return
    present = {
        file.relative_to(place).as_posix()
        for subfolder in {file.path.parent for file in plan.files}
        for file in (place / subfolder).glob("*")
        if may_hold_numbers(file)
    }
    if present:
        present.difference_update(path for file in plan.files for path in file.paths)
        present.difference_update(map(str, (*folder.files.copied, *folder.dropped)))
    if present:
        yield f"{place} still holds arrays that this cast did not write: {some_of(sorted(present))}"


def _names(plan: Plan, options: Options) -> Iterator[str]:
    destination, source = plan.destination, plan.model.shards[0].container
    if source.holds_model and not destination.holds_model:
        yield (
            f"the tensors keep {source.runtime}'s names and order of rows, and the settings are "
            "left out, so this is for reading them and not for running the model"
        )
    misnamed = [
        path
        for file in plan.files
        for path in file.paths
        if (named := _FORMAT_IN_NAME.search(path)) and named[1] != options.to.short_name
    ]
    if misnamed and destination.is_folder:
        yield f"cast to {options.to.name}, whatever their names say: {some_of(misnamed)}"
    for_loaders = (LOADER_NAME.fullmatch(s.name.name) or s.shards[1:] for s in plan.sets)
    flags = {"--variant": destination.variant, "--max-shard-size": destination.max_shard_size}
    if plan.model.folder and any(flags.values()) and not any(for_loaders):
        for flag in filter(flags.get, flags):
            yield f"no file is named as loaders expect, so {flag} did nothing"
