"""A report as one self-contained page."""

from fpconv.render.html.page import page_of

__all__ = ["page_of"]
