"""`fpconv.stats`"""

from functools import partial
from typing import Any

from fpconv.core.errors import UsageError
from fpconv.core.schemes import get_target
from fpconv.options import Need, Options, Use, takes
from fpconv.source.page import with_page
from fpconv.source.source import Source, open_sources, read_options
from fpconv.survey.report import StatsReport, sort_key
from fpconv.survey.survey import survey


@takes(Use.STATS)
def stats(src: Source, to: object = ("fp16", "bf16"), **flags: Any) -> StatsReport:
    """What `src` holds, and what a cast to each format of `to` would cost. Nothing is converted.

    Args:
        src: What `cast_file` takes; or an array, a tensor, a torch module or a state dict.
        to: The formats or scaled schemes to try.
        progress: Called with the bytes done and the bytes in all, from any thread.
        The other keywords are the flags of `fpconv stats`, with `from_` for `--from`.

    Raises:
        UsageError, InputError, OutputError, MissingExtraError: As `cast_file` does.
        GateError: A gate of `fail_on` failed. Its `report` holds the evidence.
    """
    options = Options.parse(Use.STATS, flags)
    listed = to.split(",") if isinstance(to, str) else to if isinstance(to, list | tuple) else [to]
    casts = [
        Options(to=target, backend=options.backend, threads=options.threads)
        for target in dict.fromkeys(map(get_target, listed))
    ]
    if not casts:
        raise UsageError("no format to try; name one, such as fp16")
    if options.sort:
        sort_key(options.sort, [cast.to.name for cast in casts])  # to refuse it early
    reading = read_options(options, flat=False)
    with open_sources(src, reading, side_files=bool(options.fail_on)) as models:
        models[0].notices += options.idle_flags([Need.PAGE] if options.html is None else [])
        job = partial(survey, models, casts, options)
        return with_page(options.html, options.force, job, models)
