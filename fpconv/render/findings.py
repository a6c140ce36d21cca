"""The sections that every report on files can have: gates, and what was dropped or not read."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from fpconv.core.errors import some_of
from fpconv.core.gates import Unread, Verdict
from fpconv.report.terminal import section

_MOST_REASONS = 4


def findings_lines(
    gates: Sequence[Verdict], unread: Sequence[Unread], dropped: Sequence[str], width: int
) -> list[Text]:
    by_reason = defaultdict(list)
    for item in unread:
        by_reason[item.reason].append(item.name)
    rows = [f"{some_of(names)} ({reason})" for reason, names in by_reason.items()]
    rows[_MOST_REASONS:] = ["and more; --json lists all"] * bool(rows[_MOST_REASONS:])
    passed = ", ".join(verdict.gate for verdict in gates if verdict.passed)
    failed = [f"{verdict.gate}: {verdict.cause}" for verdict in gates if not verdict.passed]
    return [
        *section("Dropped", [some_of(dropped)] if dropped else [], width),
        *section("Not read", rows, width, alarm=True),
        *section("Passed", [passed] if passed else [], width),
        *section("Failed", failed, width, alarm=True),
    ]
