"""What became of all in a source that was not cast: copied, left out, dropped or never read."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from fpconv.casting.destination import Destination
from fpconv.casting.plan import Step
from fpconv.casting.report import Report
from fpconv.casting.shard import jobs_for, report_of
from fpconv.casting.weights import PlannedCast
from fpconv.containers.registry import container_by_extension
from fpconv.core.errors import OutputError, some_of
from fpconv.core.gates import Unread
from fpconv.source.folder_files import LOADER_NAME, left_out_warnings, weights_of
from fpconv.source.reading import TREES, read_side_files
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Runner


def check_nothing_is_lost(planned: PlannedCast, destination: Destination) -> None:
    """A cast in place removes the old files, so the new ones must hold all of them."""
    model = planned.model
    if not destination.in_place or destination.adds_variant:
        return
    lost = [item.name for item in _unread_inside(planned) if item.left_out]
    if model.options.flat:  # a tree's reader warns of whatever is not among its weights
        trees = (s for weights in planned.sets for s in weights.shards if s.container in TREES)
        lost += [f"parts of {shard.path.name}" for shard in trees if shard.warnings]
    if lost:
        raise OutputError(
            f"{destination.path}: this cast in place would lose {some_of(lost)}; give -o a new name"
        )


def add_leftovers(
    report: Report,
    planned: PlannedCast,
    destination: Destination,
    sets: Mapping[PurePosixPath, str],
) -> None:
    """`sets` are the sets of weights that were left out, each with the reason."""
    model, copies = planned.model, planned.recipe.writes_config
    report.warnings[:0] = [*model.warnings, *destination.notices]
    report.warnings += (*_other_files(planned, destination, sets), *_names(planned, destination))
    if copies and any(gate.is_about_source for gate in planned.options.fail_on):
        report.tensors += _scanned_copies(planned)
    report.unread = [
        *_unread_inside(planned),
        *(item._replace(left_out=item.left_out or not copies) for item in model.unread_files),
        *(
            Unread(f"{model.options.prefix}{name}", why, left_out=True)
            for name, why in sets.items()
            if name not in model.broken_graphs
        ),
        *model.missing,
    ]
    report.dropped = model.dropped
    chosen = model.options.key is not None
    if chosen or any(s.dropped or any(u.left_out for u in s.unread) for s in model.shards):
        read = sum(step.tensor.size for step in planned.steps if not step.tensor.tied_to)
        report.bytes_omitted = max(report.bytes_in - read, 0)


def _unread_inside(planned: PlannedCast) -> Iterator[Unread]:
    """What a file's reader passed over goes along only into a file of the same structure."""
    carried = {
        file.source.path
        for file in planned.files
        if file.source.origin is not None and file.container == file.source.container
    }
    for shard in planned.model.shards:
        for item in shard.unread:
            yield item._replace(
                left_out=item.left_out or not (shard.path in carried or shard.container == "onnx")
            )


def _scanned_copies(planned: PlannedCast) -> Iterator[TensorReport]:
    options = planned.options
    runner = Runner(options.backend, options.threads)
    for weights in read_side_files(planned.model, left_out=False):
        (shard,) = weights.shards
        steps = [Step(t, shard, None, t.dtype, "its file is copied") for t in shard.tensors]
        with shard.reading():
            found = runner.run(jobs_for(steps, options.rounding, None), in_order=shard.in_order)
            yield from (report_of(s, f.stats) for s, f in zip(steps, found, strict=True))


def _other_files(
    planned: PlannedCast, destination: Destination, sets: Mapping[PurePosixPath, str]
) -> Iterator[str]:
    model, folder = planned.model, planned.model.folder
    said = {item.name for shard in model.shards for item in shard.unread if item.left_out}
    if lost := [u.name for u in _unread_inside(planned) if u.left_out and u.name not in said]:
        yield f"left out, as this output has no place for what was not read: {some_of(lost)}"
    if not folder:
        return
    left_out = folder.files.left_out | dict(sets)
    if not destination.is_folder:
        left_out |= dict.fromkeys(folder.files.copied, "the output is one file")
    yield from left_out_warnings(left_out, "not converted" if destination.in_place else "left out")
    unread = (item.name for item in model.unread_files if not item.left_out)
    copied = [name.removeprefix(model.options.prefix) for name in unread]
    if copied and planned.recipe.writes_config:
        yield f"copied as they are, not converted: {some_of(copied, 6)}"
        arrays = sum(container_by_extension(PurePosixPath(n)) in ("npy", "npz") for n in copied)
        if arrays > len(folder.files.weights) + 1 and planned.sets[0].shards[0].container not in (
            "npy",
            "npz",
        ):
            yield (
                f"{planned.sets[0].name} makes this a model's folder; to cast its arrays, name "
                "them as the sources, or --drop the weights"
            )
    place = destination.path if destination.is_folder else None
    sets_written = {weights_of(file.path) for file in planned.files}
    dropped = (path for path in folder.dropped if weights_of(path) not in sets_written)
    if staying := [str(path) for path in dropped if place and (place / path).exists()]:
        yield f"--drop deletes no file, so {place} still holds {some_of(staying)}"


def _names(planned: PlannedCast, destination: Destination) -> Iterator[str]:
    options, how = planned.options, destination.arrangement
    misnamed = [
        str(file.path)
        for file in planned.files
        if (named := re.search(r"\.(fp16|bf16|fp32)[.-]", file.path.name))
        and named[1] != options.to.short_name
    ]
    if misnamed and destination.is_folder:
        yield f"cast to {options.to.name}, whatever their names say: {some_of(misnamed)}"
    for_loaders = (LOADER_NAME.fullmatch(s.name.name) or s.shards[1:] for s in planned.sets)
    if planned.model.folder and not any(for_loaders):
        for flag, given in (("--variant", how.variant), ("--max-shard-size", how.max_shard_size)):
            if given:
                yield f"no file is named as loaders expect, so {flag} did nothing"
