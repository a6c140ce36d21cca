"""The base of every public function's result."""

import shutil
from abc import ABC, abstractmethod

from fpconv.report.document import Document
from fpconv.report.terminal import terminal_text
from fpconv.report.text import printable


class Documented(ABC):
    """A result that shows its `Document` in `print` and in a notebook."""

    @abstractmethod
    def document(self) -> Document:
        """Build the report that people read."""

    def __str__(self) -> str:
        document = self.document()
        warnings = [f"warning: {printable(warning)}" for warning in document.warnings]
        return "\n".join([*warnings, terminal_text(document, shutil.get_terminal_size().columns)])

    def _repr_html_(self) -> str:
        from fpconv.report.notebook import notebook_html

        return notebook_html(self.document())
