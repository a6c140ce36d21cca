"""Writing a job's report as a page, which must not land on a file of the job's own."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from fpconv.containers.registry import container_by_extension
from fpconv.core.errors import GateError, UsageError
from fpconv.report.result import Documented
from fpconv.source.model import Model
from fpconv.source.source import StrPath
from fpconv.storage.transaction import Place, transaction

Result = TypeVar("Result", bound=Documented)


def with_page(
    html: StrPath | None,
    force: bool,
    job: Callable[[], Result],
    models: Sequence[Model],
    *others: StrPath | None,
) -> Result:
    """Run the job, and write its report as a page, even if a gate fails.

    The page may not land on a file of one of the `models`, nor on one of the `others`.
    """
    if html is None:
        return job()
    from fpconv.report.page import page_html

    path = Path(html)
    place = Place(path, [path])
    named = (Path(other).resolve() for other in others if other)
    if container_by_extension(path) or path.suffix == ".json" or path.resolve() in named:
        raise UsageError(
            f"{path}: that is a name for a model's file; give --html one like report.html"
        )
    with transaction([place], models, force=force):
        pass  # so that a page which cannot be written stops the job before it starts
    failure = None
    try:
        report = job()
    except GateError as error:
        report, failure = error.report, error
    with transaction([place], [], force=force) as output:
        output.staged(place).write_text(page_html(report.document()), encoding="utf-8")
        output.publish([place])
    if failure:
        raise failure
    return report
