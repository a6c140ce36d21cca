"""What must keep its type. Each rule yields units with the reason to keep them."""

from collections.abc import Iterable, Iterator

from fpconv.graph.flow import Unit

Findings = Iterator[tuple[Iterable[Unit], str]]
