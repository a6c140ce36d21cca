"""What the public functions have in common: how they read, and their HTML page."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fpconv.containers.registry import container_by_extension
from fpconv.core.errors import GateError, UsageError
from fpconv.source.model import Model
from fpconv.source.source import StrPath
from fpconv.storage.transaction import Place, transaction

Result = TypeVar("Result")


def with_page(
    html: StrPath | None,
    force: bool,
    job: Callable[[], Result],
    models: Sequence[Model],
    *others: StrPath | None,
    render: Callable[[Any], str] | None = None,
) -> Result:
    """Run the job, and write its report as a page, even if a gate fails.

    The page may not land on a file of one of the `models`, nor on one of the `others`.
    """
    if html is None:
        return job()
    from fpconv.render.html import page_of

    place = Place(path := Path(html))
    named = (Path(other).resolve() for other in others if other)
    if container_by_extension(path) or path.suffix == ".json" or path.resolve() in named:
        raise UsageError(
            f"{path}: that is a name for a model's file; give --html one like report.html"
        )
    with transaction([place], models, force=force):
        pass  # so that a page which cannot be written stops the job before it starts
    draw: Callable[[Any], str] = render or page_of
    failure = None
    try:
        report = job()
    except GateError as error:
        report, failure = error.report, error
    with transaction([place], [], force=force) as output:
        output.staged(place).write_text(draw(report), encoding="utf-8")
        output.publish([place])
    if failure:
        raise failure
    return report
