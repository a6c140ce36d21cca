"""Staging a cast's outputs, and putting them in place of what they may replace."""

from __future__ import annotations

import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from fpconv.casting.plan import Plan
from fpconv.containers.registry import may_hold_numbers
from fpconv.core.errors import OutputError, UsageError
from fpconv.options import Options
from fpconv.source.loaders import safetensors_twin, weights_of
from fpconv.storage.transaction import Input, Output, Place, Readers, transaction, writing

if TYPE_CHECKING:
    from fpconv.source.folder import Folder


class Stage(NamedTuple):
    """Where one source's output grows until it is published."""

    path: Path
    root: Path  # a hidden folder that holds it, and whatever else its cast needs for a while
    output: Output | None  # its transaction, unless it goes to a pipe or is only checked


@contextmanager
def stage_outputs(plans: Sequence[Plan], options: Options) -> Iterator[list[Stage | None]]:
    """Lock and check each plan's output, and clear up afterwards. A dry run needs no stage."""
    places = list(map(place_of, plans))
    if twice := [path for path, count in Counter(p.path for p in places).items() if count > 1]:
        raise UsageError(f"{twice[0]}: two of the sources would be written there; cast them apart")
    stages: list[Stage | None] = [None] * len(plans)
    by_folder = defaultdict(list)
    everyone = Readers([plan.model for plan in plans]) if plans[1:] else None
    with ExitStack() as stack:
        for number, (plan, place) in enumerate(zip(plans, places, strict=True)):
            if plan.destination.path and not options.dry_run:
                by_folder[place.path.parent].append(number)
            elif not options.dry_run or options.runs_model or options.calibrates:
                import tempfile

                # Nothing reaches a pipe unless all of it is good.
                root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fpconv-")))
                stack.enter_context(writing(root.parent))
                (root / "new").mkdir()
                stages[number] = Stage(root / "new" / place.path.name, root, None)
        for folder, numbers in by_folder.items():
            if options.output and folder == Path(options.output):
                stack.enter_context(_make_folder(folder))
            own = [places[number] for number in numbers]
            has_folders = any(place.is_folder for place in own)
            resume = options.resume and has_folders
            models = [plans[number].model for number in numbers]
            sources: list[Input] = [*models, *_find_bystanders(own)]
            output = stack.enter_context(
                transaction(own, sources, force=options.force, resume=resume, others=everyone)
            )
            if has_folders:
                from fpconv.casting.journal import resumable

                stack.enter_context(resumable(output, models, options.stamp, resume))
            staged = sum(path.stat().st_size for path in output.staging.new.rglob("*"))
            output.check_space(sum(place.size for place in own) - staged)
            for number, place in zip(numbers, own, strict=True):
                stages[number] = Stage(output.staged(place), output.staging.root, output)
                # Only folders are resumed, but a file may have been staged beside one.
                for file in () if place.is_folder else place.files:
                    output.staged(place).with_name(file.name).unlink(missing_ok=True)
        yield stages


class Bystander(NamedTuple):
    """An ONNX model that is no part of the cast, and whose data files no output may replace."""

    label: str
    files: set[Path]

    def check_unchanged(self) -> None:
        """Do nothing, as the cast does not depend on its values."""


def _find_bystanders(places: Sequence[Place]) -> Iterator[Bystander]:
    """Find the ONNX models that stay, beside or one folder above a file that is to be replaced."""
    paths = [path for place in places for path in (*place.files, *place.stale)]
    paths += [Path(f"{path}.data") for path in paths if path.suffix == ".onnx"]  # if it grows
    existing = list(filter(os.path.lexists, paths))
    real = {folder: folder.resolve() for folder in {path.parent for path in existing}}
    replaced = {real[path.parent] / path.name for path in existing}
    for folder in sorted({*real.values(), *(folder.parent for folder in real.values())}):
        for path in sorted(filter(os.path.isfile, folder.glob("*.onnx"))):
            if replaced.isdisjoint((path, path.resolve())):
                with suppress(ImportError):  # without the extra, no model can be read
                    from fpconv.containers.onnx_model import find_data_files

                    yield Bystander(str(path), find_data_files(path))


@contextmanager
def _make_folder(folder: Path) -> Iterator[None]:
    """Make the folder of `-o FOLDER/`, and remove it again if nothing comes of the cast."""
    if folder.exists() or not folder.parent.is_dir():
        yield
        return
    with writing(folder):
        folder.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            folder.rmdir()
        raise


def publish(staged: Sequence[tuple[Plan, Stage]]) -> None:
    """Move each output into its place, or copy it to standard output."""
    places = defaultdict(list)
    for plan, stage in staged:
        if staged[1:]:  # each transaction checks its own, but by then others may be published
            plan.model.check_unchanged()
        if stage.output:
            places[stage.output].append(place_of(plan))
    for output, own in places.items():
        output.publish(own)
    for plan, stage in staged:
        if not stage.output:
            plan.model.check_unchanged()
            with stage.path.open("rb") as ready:
                shutil.copyfileobj(ready, sys.stdout.buffer, 1 << 20)
            sys.stdout.buffer.flush()


def place_of(plan: Plan) -> Place:
    """Describe a plan's output to the transaction: its files, its size, and what it replaces."""
    model, destination = plan.model, plan.destination
    path = destination.path or Path("stdout")
    size = plan.size + sum(graph.size for graph in plan.graphs)
    if model.folder:
        copied = (model.folder.root / file.path for file in plan.side_files if not file.document)
        size += sum(file.stat().st_size for file in copied)
    with_data = [graph.path for graph in plan.graphs if graph.weights.shards[0].data_files]
    if not destination.is_folder:
        files = [path, *(path.with_name(f"{path.name}.data") for _ in with_data)]
        return Place(path, files, size=size, source=model if destination.in_place else None)
    written = chain(
        (PurePosixPath(name) for file in plan.files for name in file.paths),
        (file.path for file in (*plan.side_files, *plan.indexes)),
        (graph.path for graph in plan.graphs),
        (name.with_name(f"{name.name}.data") for name in with_data),
    )
    return _place_of_folder(plan, path, written, size)


def _place_of_folder(plan: Plan, path: Path, names: Iterable[PurePosixPath], size: int) -> Place:
    model, destination = plan.model, plan.destination
    place = Place(path, [path], True, size, adds=destination.adds_variant)
    source = (model.folder.root if model.folder else model.path).resolve()
    target = path.parent.resolve() / path.name
    if source in target.parents:
        raise OutputError(f"{path}: it lies inside the source; choose a place outside it")
    if path.is_symlink() or not path.is_dir():
        if path.exists() and path.samefile(source):  # the source may be named by this link
            place.source = model
        return place
    if model.folder and target in source.parents:
        raise OutputError(f"{path}: it holds the source; choose a new name")
    other = next((name for name in os.listdir(path) if ".fpconv-" not in name), None)  # noqa: PTH208
    if other is None:
        return replace(place, files=[])
    written = list(names)
    place.files = [path / name for name in written]
    subfolders = {name.parent for name in written if may_hold_numbers(name)}
    present = [
        subfolder / name
        for subfolder in subfolders
        if (path / subfolder).is_dir() and (path / subfolder).resolve() == target / subfolder
        for name in os.listdir(path / subfolder)  # noqa: PTH208
    ]
    if not any(map(may_hold_numbers, present)):
        place.refusal = (
            f"it holds {other} and no weights to replace, so it is not an earlier output; "
            "choose a new name"
        )
    sets = {weights_of(name) for name in written if may_hold_numbers(name)}
    stale = {name for name in present if weights_of(name) in sets}
    if destination.in_place and model.folder:
        place.source = model
        place.refusal = place.refusal or _hidden_by_links(model.folder, path, written)
        if not destination.adds_variant:
            files = model.folder.files
            stale -= model.folder.unlisted  # another model's, unless it was read
            stale.update(model.weight_files, files.indexes, files.copied)  # a graph may stay
            stale = {
                name for name in stale if (path / name).parent.resolve() == target / name.parent
            }
    twins = {safetensors_twin(name) for name in sets if name.suffix == ".bin"} - sets
    if shadow := next((n for n in present if weights_of(n) in twins and n not in stale), None):
        place.refusal = (
            f"loaders would take its {weights_of(shadow)} in place of the new weights; remove "
            "those files, or add --container safetensors"
        )
    place.stale = [path / name for name in sorted(stale.difference(written))]
    return place


def _hidden_by_links(folder: Folder, path: Path, written: list[PurePosixPath]) -> str | None:
    """Say which file would go missing when a real subfolder takes the place of a linked one."""
    parents = {part for name in {name.parent for name in written} for part in (name, *name.parents)}
    links = {part for part in parents if part.name and (path / part).is_symlink()}
    for name in (*folder.files.left_out, *folder.dropped) if links else ():
        for link in links.intersection(name.parents):
            return f"{link} is a link, and {name} would go with it; give -o a new name"
    return None
