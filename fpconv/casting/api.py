"""`fpconv.cast_file`, `fpconv.save` and `fpconv.onnx.cast_model`"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from fpconv.casting.destination import OutputSpec, parse_output
from fpconv.casting.report import Report
from fpconv.casting.run import cast_models
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.gates import enforce
from fpconv.core.globs import Glob
from fpconv.core.schemes import get_target
from fpconv.kernels.conversion import carrier_of
from fpconv.options import Options, Use, takes
from fpconv.source.model import Model
from fpconv.source.source import STREAM, StrPath, open_source, open_sources, read_options
from fpconv.storage.transaction import undo_interrupted

if TYPE_CHECKING:
    from onnx import ModelProto


@takes(Use.CAST)
def cast_file(
    src: StrPath | Sequence[StrPath], dst: StrPath | None = None, to: object = "bf16", **flags: Any
) -> Report:
    """Do all that `fpconv cast SRC -o DST --to TO` does, and return the report.

    Args:
        src: A file, a folder or an `hf://` address, or a list of them.
        dst: The output. By default it lies beside the source, with the format in its name.
        to: A format, such as "bf16", or a scaled scheme, such as "nvfp4".
        executor: Any `concurrent.futures` executor, on which a folder's files are cast.
        progress: Called with the bytes done and the bytes in all, from any thread.
        The other keywords are the command's flags, with `from_` for `--from`.

    Raises:
        UsageError: The arguments make no sense.
        InputError: A source is missing, damaged, or changed while it was read.
        OutputError: The output exists, or cannot be written.
        GateError: A gate failed, so nothing was written. Its `report` holds the evidence.
        MissingExtraError: The source or a flag needs an extra that is not installed.
    """
    options = _parse(dst, to, flags)
    spec = parse_output(options)
    restored = dst is not None and options.output != STREAM and undo_interrupted(Path(dst))
    reading = read_options(options, flat=not spec.keeps_trees)
    with open_sources(src, reading, side_files=spec.holds_model or not spec.is_file) as models:
        if restored:
            models[0].notices.append(f"a stopped cast had moved files of {dst}; they were put back")
        return _cast(models, options, spec)


@takes(Use.CAST)
def save(
    tensors: Any,
    path: StrPath,
    to: object = None,
    *,
    metadata: Mapping[str, str] | None = None,
    **flags: Any,
) -> Report:
    """Write arrays and tensors to a file, whole or not at all.

    Args:
        tensors: An array, a tensor, a torch module, or dicts and lists of arrays and tensors.
            Nested ones get dotted names.
        path: Its extension picks the container. With `max_shard_size`, it is a folder.
        to: A format to cast to on the way. Without it, only a `rule` casts a tensor.
        metadata: Strings for a safetensors header.
        flags: Those of `cast_file`, such as `force`, `keep` and `fail_on`.

    Raises:
        What `cast_file` does. Anything in `tensors` that is no array is a UsageError.
    """
    options = _parse(path, to or "fp32", flags)
    spec = parse_output(options)
    if not (spec.is_file or spec.container or options.max_shard_size):
        raise UsageError(
            f"{path}: it names no container; end it in .safetensors, .pt, .npz or .npy"
        )
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise UsageError(f"{path}: metadata holds only strings; convert its keys and values")
    with open_source(tensors, read_options(Options(drop=options.drop))) as model:
        (shard,) = model.shards
        if others := shard.origin:
            raise UsageError(
                f"{path}: {others[0]} is not an array or a tensor; drop it, or make it one"
            )
        shard.metadata |= metadata or {}
        rules = [Glob(pattern) for pattern, _ in options.rules]
        for tensor in shard.tensors if to is None else ():
            if not any(rule.matches(tensor.name) for rule in rules):
                tensor.fixed = "saved as it is"
        return _cast([model], options, spec)


@takes(Use.CAST_MODEL)
def cast_model(model: ModelProto | StrPath, to: object, **flags: Any) -> tuple[ModelProto, Report]:
    """Convert a model, or the model at a path, to "fp16", "bf16" or "fp32".

    The result is a new model, with all its weights in memory. Unless `verify` is false, it is
    calibrated and compared with the source on `inputs`: dicts of arrays or paths of .npz files.
    `convert_io` is true for all inputs and outputs, or patterns for some. The other keywords are
    those of `fpconv cast`, too.

    Raises GateError, which holds the report, if `tolerance` or a gate cannot be met; InputError
    if the model or a sample is unsound; and UsageError if the options make no sense.
    """
    from fpconv.onnx.files import convert_model

    options, start = (
        Options.parse(Use.CAST_MODEL, flags, to=get_target(to)).seeded(),
        perf_counter(),
    )
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    converted, cast = convert_model(source, options)
    report = Report(cast.graph.file, None, cast.graph.target, seconds=perf_counter() - start)
    report.add_graph(cast)
    report.note_seed(options)
    enforce(cast.verdicts, report, writes=True)
    report.gates = list(map(report.judge, options.fail_on))
    enforce(report.gates, report, report.source, writes=True)
    assert converted, "only a failed verdict leaves no model"
    return converted, report


def _parse(dst: StrPath | None, to: object, flags: Mapping[str, Any]) -> Options:
    """Parse a cast's arguments, and refuse what can be refused before a source is fetched."""
    output = None if dst is None else os.fspath(dst)
    options = Options.parse(Use.CAST, flags, to=get_target(to), output=output)
    for target in options.targets:
        if isinstance(target, Format):
            carrier_of(target)
    has_layout = options.schemes or options.layout or options.runtime
    if has_layout and not parse_output(options).holds_model:
        from fpconv.quant.plan import list_layouts

        list_layouts(options)
    return options


def _cast(models: Sequence[Model], options: Options, spec: OutputSpec) -> Report:
    job = partial(cast_models, models, options, spec)
    if options.html is None:
        return job()
    from fpconv.source.page import with_page

    return with_page(options.html, options.force, job, models, options.output)
