"""`fpconv.cast_file` and `fpconv.save`"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpconv.casting.request import Request
from fpconv.casting.run import cast
from fpconv.core.errors import UsageError
from fpconv.core.globs import Glob
from fpconv.core.schemes import get_target
from fpconv.options import Options, Use, takes
from fpconv.source.page import with_page
from fpconv.source.source import STREAM, StrPath, open_source, open_sources, read_options
from fpconv.storage.transaction import undo_interrupted

if TYPE_CHECKING:
    from fpconv.casting.report import Report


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
    request = _request(dst, to, flags)
    restored = request.output not in (None, STREAM) and undo_interrupted(Path(str(request.output)))
    options = read_options(request.options, flat=not request.keeps_trees)
    with open_sources(src, options, side_files=not request.wants_one_file) as models:
        if restored:
            models[0].notices.append(f"a stopped cast had moved files of {dst}; they were put back")
        return with_page(
            request.options.html, request.force, partial(cast, models, request), models, dst
        )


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
    request = _request(path, to or "fp32", flags)
    if not (request.wants_one_file or request.options.container or request.options.max_shard_size):
        raise UsageError(
            f"{path}: it names no container; end it in .safetensors, .pt, .npz or .npy"
        )
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise UsageError(f"{path}: metadata holds only strings; convert its keys and values")
    with open_source(tensors, read_options(Options(drop=request.options.drop))) as model:
        (shard,) = model.shards
        if others := shard.origin:
            raise UsageError(
                f"{path}: {others[0]} is not an array or a tensor; drop it, or make it one"
            )
        shard.metadata |= metadata or {}
        rules = [Glob(pattern) for pattern, _ in request.options.rules]
        for tensor in shard.tensors if to is None else ():
            if not any(rule.matches(tensor.name) for rule in rules):
                tensor.fixed = "saved as it is"
        return with_page(
            request.options.html, request.force, partial(cast, [model], request), [model], path
        )


def _request(dst: StrPath | None, to: object, flags: Mapping[str, Any]) -> Request:
    output = None if dst is None else os.fspath(dst)
    return Request.parse(Options.parse(Use.CAST, flags, to=get_target(to), output=output))
