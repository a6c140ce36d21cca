"""How reports show themselves, in `print` and in a notebook."""

from importlib import import_module


class Displayed:
    """Reports are plain data, below the code that draws them, so that code is found by name."""

    def __str__(self) -> str:
        return str(import_module("fpconv.render.reports").text_of(self))

    def _repr_html_(self) -> str:
        return str(import_module("fpconv.render.html").notebook_html(self))
