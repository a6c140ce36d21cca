"""`fpconv.diff`"""

from dataclasses import replace
from typing import Any

from fpconv.compare.compare import compare
from fpconv.compare.report import DiffReport
from fpconv.options import Options, Use, takes
from fpconv.source.source import Source, open_source, read_options


@takes(Use.DIFF)
def diff(a: Source, b: Source, **flags: Any) -> DiffReport:
    """Compare the values of two sources. Errors are relative to `a`.

    Args:
        a, b: Each is a path or an address, or an array, a tensor, a torch module or a state dict.
        tolerance: The relative error that each tensor may have.
        The other keywords are the flags of `fpconv diff`.

    Raises:
        UsageError, InputError, MissingExtraError: As `cast_file` does.
        GateError: They differ by more than `tolerance`. Its `report` holds the evidence.
    """
    options = Options.parse(Use.DIFF, flags)
    reading_a = read_options(replace(options, source_format=options.from_a, key=options.key_a))
    reading_b = read_options(replace(options, source_format=options.from_b, key=options.key_b))
    gated = options.tolerance is not None
    with (
        open_source(a, reading_a, side_files=gated) as first,
        open_source(b, reading_b, side_files=gated) as second,
    ):
        report = compare(first, second, options.backend, options.threads, options.progress)
        if options.tolerance is not None:
            report.enforce(options.tolerance)
    return report
