"""Where a source's output goes, and in which container."""

import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fpconv.containers.registry import (
    DEFAULT,
    RAW,
    Container,
    container_by_extension,
    container_for_output,
    container_for_runtime,
    container_named,
)
from fpconv.core.errors import UsageError
from fpconv.options import Options
from fpconv.source.loaders import LOADER_NAME, is_plain
from fpconv.source.model import Model
from fpconv.source.source import STREAM
from fpconv.storage.transaction import writing


class Destination(NamedTuple):
    """The output of one source."""

    path: Path | None  # None is standard output
    container: Container | None = None  # None if each file of a folder keeps its own
    is_folder: bool = False
    variant: str | None = None
    max_shard_size: int | None = None
    in_place: bool = False
    adds_variant: bool = False  # the new weights go beside plain ones, and nothing else changes
    warnings: tuple[str, ...] = ()

    @property
    def holds_model(self) -> bool:
        return bool(self.container and self.container.holds_model)

    @property
    def writes_configs(self) -> bool:
        return self.is_folder and not self.adds_variant


class OutputSpec(NamedTuple):
    """What -o and --container ask for, whatever the source is."""

    container: Container | None  # that of --container
    named: Container | None  # that of the output's extension
    is_folder: bool  # -o can only mean a folder
    is_file: bool  # or only one file
    keeps_trees: bool  # a nested PyTorch file may be written with its structure

    @property
    def holds_model(self) -> bool:
        """Whether the output is one file that takes in a folder's config and tokenizer too."""
        return any(each and each.holds_model for each in (self.container, self.named))


def parse_output(options: Options) -> OutputSpec:
    """Read -o and --container. Raise UsageError if no source could be cast and written so."""
    if options.calibrates and not options.scheme:
        raise UsageError(
            f"calibration is for scaled schemes, not for {options.to.name}; "
            f"use --to nvfp4, or {options.uncalibrated}"
        )
    output = options.output or ""
    is_folder = output != STREAM and (output.endswith(("/", os.sep)) or os.path.isdir(output))  # noqa: PTH112
    asked = container_named(options.container) if options.container else None
    named = None if is_folder else container_for_output(Path(output))
    if needed := container_for_runtime(options.runtime, options.schemes):
        if (asked or named or needed) != needed:
            what = (
                f"--for {options.runtime}"
                if options.runtime == needed.runtime
                else needed.targets[-1]
            )
            raise UsageError(f"{what} needs a {needed} file; give -o NAME{needed.extensions[0]}")
        asked = needed
    container, is_file = asked or named, output == STREAM or named is not None
    if container and container.holds_model:
        _check_whole_model(container, options)
    if options.schemes and container and not container.holds_scales:
        raise UsageError(
            f"loaders take {options.schemes[0]} from safetensors only; write that instead"
        )
    if asked and named not in (None, asked) and not asked.headerless:
        raise UsageError(f"{output}: that is no name for a {asked} file; leave out --container")
    if is_file and options.max_shard_size:
        raise UsageError(f"{output}: shards need a folder; give -o FOLDER/")
    is_flat = options.max_shard_size or options.rescale or options.schemes
    keeps_trees = not is_flat and (container.holds_trees if container else output != STREAM)
    return OutputSpec(asked, named, is_folder, is_file, keeps_trees)


def _check_whole_model(container: Container, options: Options) -> None:
    container.check_targets(options.targets)
    if options.runtime not in (None, container.runtime):
        raise UsageError(
            f"a {container} file, as any output in {container.targets[-1]} or from {container} is, "
            f"runs only in {container.runtime}; leave out --for, or cast the model's folder to a "
            "folder, in a scheme such as mxfp8"
        )
    misfits = {
        "--layout": options.layout,
        "--max-shard-size": options.max_shard_size,
        "--rescale": options.rescale,
        "--variant": options.variant,
    }
    for flag in filter(misfits.get, misfits):
        raise UsageError(
            f"a {container} file is one file, for {container.runtime}; leave out {flag}"
        )


def find_destination(
    model: Model, options: Options, spec: OutputSpec, *, alone: bool
) -> Destination:
    """Name a source's output. `alone` says that the cast has no other source."""
    if not alone and spec.is_file:
        raise UsageError(f"{options.output}: several sources need a folder; give -o FOLDER/")
    graphs, own = [weights.is_graph for weights in model.sets], model.shards[0].container
    if own.holds_model and not (spec.container or spec.named):
        _check_whole_model(own, options)
        spec = spec._replace(container=own)
    elif own.holds_model and options.schemes and not spec.holds_model:
        raise UsageError(
            f"{model.label}: only {own.runtime} knows its tensors' names; write a {own} file, "
            "or cast the model that it came from"
        )
    is_scaled = options.schemes or (options.rescale and not any(graphs))
    if is_scaled and not (spec.container or spec.holds_model):
        spec = spec._replace(container=DEFAULT)  # which holds scales, and the record of shifts
    writes_graph = all(graphs) and (not spec.container or spec.container.holds_graph)
    if options.max_shard_size and writes_graph and not model.folder:
        raise UsageError(
            f"{model.label}: an ONNX model has no shards; leave out --max-shard-size, or add "
            f"--container {DEFAULT} for its weights without the graph"
        )
    if options.max_shard_size or (model.folder and not (spec.is_file or spec.holds_model)):
        destination = _name_folder(model, options, spec, alone)
    else:
        destination = _name_file(model, options, spec, alone)
    if destination.container and destination.container.holds_graph and not all(graphs):
        raise UsageError(
            f"{model.label}: weights alone make no ONNX model; write .safetensors, .pt or .npz"
        )
    if not (path := destination.path):
        return destination
    with writing(path):
        exists = path.exists() and not (destination.is_folder and path.is_symlink())
    source = model.folder.root if model.folder else model.path
    in_place = exists and model.path.exists() and path.samefile(source)
    adds_variant = False
    if destination.variant and exists and path.is_dir():
        subfolders = {weights.name.parent for weights in model.sets}
        present = (part / file.name for part in subfolders for file in (path / part).glob("*"))
        adds_variant = in_place or any(map(is_plain, present))
    return destination._replace(in_place=in_place, adds_variant=adds_variant)


def _name_folder(model: Model, options: Options, spec: OutputSpec, alone: bool) -> Destination:
    own, container = model.shards[0].container, spec.container
    if not (container or (own.writable and model.folder)):
        container = own if own.holds_shards else DEFAULT
    if options.output is not None and alone:
        path = Path(options.output)
        # As in a shell, LINK/ means the folder that a link leads to.
        if path.name in ("", "..") or (path.is_symlink() and options.output.endswith("/")):
            path = path.resolve()
    else:
        name = _name_of(model)
        name = name if model.folder or not name.suffix else name.with_suffix("")
        path = _inside(options.output, name, name.with_name(f"{name.name}-{options.to.short_name}"))
    return Destination(path, container, True, options.variant, options.max_shard_size)


def _name_file(model: Model, options: Options, spec: OutputSpec, alone: bool) -> Destination:
    own = model.shards[0].container
    own = own if own.writable and not model.folder else DEFAULT
    wanted, warnings = spec.container or spec.named, []
    if options.output == STREAM or (options.output is None and model.name is None):
        if not (wanted or own.one_array or options.output):
            raise UsageError(
                f"a piped {own} file has no name to give its output; add -o FILE, or "
                f"--container {own} to pipe it on"
            )
        if not (wanted or own.headerless):
            warnings.append(f"the output is bare values; --container {own} keeps the header")
        if not options.dry_run and sys.stdout.isatty():
            raise UsageError("the output is not for a terminal; pipe it, or name a file with -o")
        return Destination(None, wanted or RAW, warnings=tuple(warnings))
    if options.output is None or spec.is_folder or not alone:
        return Destination(_default_name(model, options, own, wanted or own), wanted or own)
    path = Path(options.output)
    if own.headerless and path.suffix.lower() == ".bin":  # the usual name for bare values, too
        wanted = spec.container
    if not (wanted or own.headerless) and path.suffix not in ("", model.path.suffix):
        warnings.append(f"{path.suffix} names no container, so the output is {own}")
    if options.variant:
        warnings.append("-o names the output, so --variant did nothing")
    return Destination(path, wanted or own, warnings=tuple(warnings))


def _default_name(model: Model, options: Options, own: Container, container: Container) -> Path:
    """Name a file after its source, in the folder of -o if there is one."""
    name, variant = _name_of(model), options.variant
    named = container_by_extension(name)
    stem = name.stem if named or own.headerless else name.name
    is_same = container == named or (container == own and own.headerless)
    suffix = name.suffix if is_same else container.extensions[0]
    beside = name.with_name(f"{stem}.{variant or options.to.short_name}{suffix}")
    apart = beside if variant else Path(stem + suffix)
    if LOADER_NAME.fullmatch(name.name):
        usual = name_for_loaders(PurePosixPath(name.name), container, variant, not is_same)
        apart = name.with_name(usual.name)
    return _inside(options.output, apart, apart if variant else beside)


def name_for_loaders(
    name: PurePosixPath, container: Container, variant: str | None, is_new_container: bool
) -> PurePosixPath:
    """Rename weights to what loaders look for in that container and variant."""
    parts = LOADER_NAME.fullmatch(name.name)
    if not parts:
        return name.with_suffix(container.extensions[0]) if is_new_container else name
    base, suffix = parts["base"], name.suffix
    if is_new_container:
        usual = PurePosixPath(container.loader_name or f"model{container.extensions[0]}")
        base, suffix = usual.stem if base in ("model", "pytorch_model") else base, usual.suffix
    return name.with_name(".".join(filter(None, (base, variant or parts["variant"]))) + suffix)


def _name_of(model: Model) -> Path:
    if model.name is None:
        raise UsageError(f"{model.label} has no name to give its output; name one with -o")
    return model.name


def _inside(folder: str | None, name: Path, beside: Path) -> Path:
    """Put an output in `folder` under its source's `name`, or as `beside` in the source's own."""
    if folder is None:
        return beside
    with suppress(OSError):
        if beside.parent.samefile(folder):
            return Path(folder, beside.name)
    return Path(folder, name.name)
