"""What must keep its type. Each rule yields steps with the reason to keep them."""

from collections.abc import Iterable, Iterator

from fpconv.onnx.flow import Step

Findings = Iterator[tuple[Iterable[Step], str]]
