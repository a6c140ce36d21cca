"""Naming a job's sources, in warnings and in suggested commands."""

import os
from collections.abc import Iterator, Mapping, Sequence

from fpconv.core.errors import shell_words, some_of
from fpconv.core.formats import Format
from fpconv.core.globs import no_match
from fpconv.source.model import Model


def label_of(models: Sequence[Model]) -> str:
    return some_of(model.label for model in models)


def idle_drops(models: Sequence[Model]) -> list[str]:
    """Warn of each pattern of --drop that dropped nothing."""
    names = [
        name
        for model in models
        for full in model.dropped
        # It may have matched without the subfolder or the subtree that the name lies in.
        for name in (
            full,
            full.removeprefix(model.options.prefix),
            full.rpartition("/")[2],
            full.partition(".")[2],
        )
    ]
    globs = models[0].options.drop
    idle = [glob.pattern for glob in globs if not glob.covers(*names)]
    return no_match("--drop", idle, [t.name for m in models if idle for t in m.tensors])


def command_line(command: str, models: Sequence[Model], flags: Mapping[str, object]) -> str | None:
    """Spell a command on these sources. None if one has no name, as a stream has not."""
    if any(model.name is None for model in models):
        return None
    sources = [f"./{m.label}" if m.label.startswith("-") else m.label for m in models]
    words = [word for name, value in flags.items() for word in _words(name, value)]
    return shell_words("fpconv", command, *sources, *words)


def _words(name: str, value: object) -> Iterator[str]:
    flag = "-o" if name == "dst" else f"--{name.rstrip('_').replace('_', '-')}"
    if isinstance(value, bool):
        yield flag if value else f"--no-{flag[2:]}"
    elif isinstance(value, Mapping):
        yield from _words(name, [f"{key}={_spell(item)}" for key, item in value.items()])
    elif isinstance(value, list | tuple | set):
        yield from (word for item in value for word in _words(name, item))
    elif value is not None:
        yield from (flag, _spell(value))


def _spell(value: object) -> str:
    if isinstance(value, Format):
        return value.short_name
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
