"""Until casting/ calls checking/casts.py."""

from typing import Any

from fpconv.options import Options
from fpconv.report.progress import Progress


def CheckOptions(rescaled: bool, say: Any, **same: Any) -> Options:
    return Options(rescale=rescaled, progress=Progress(on_stage=say), **same)
