"""Until casting/ imports rescaling/report.py."""

from fpconv.rescaling.report import RescaleReport

__all__ = ["RescaleReport"]
