"""A report as one self-contained page, or as a table for a notebook."""

from fpconv.render.html.notebook import notebook_html
from fpconv.render.html.page import page_of

__all__ = ["notebook_html", "page_of"]
