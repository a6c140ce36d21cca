"""Finding the powers of two by which weights shift, so that a model can run in float16."""

from typing import Any

from fpconv.rescaling.report import RescaleReport


def find_shifts(model: Any, saved: Any, target: Any, options: Any) -> RescaleReport:
    """Until casting/ calls rescaling/api.py."""
    from dataclasses import replace

    from fpconv.core.gates import enforce
    from fpconv.rescaling import api

    report = api.find_shifts(model, replace(options, to=target))
    enforce([report.verdict], report)
    return report
