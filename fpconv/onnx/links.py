"""How If, Loop, Scan and SequenceMap hand values to their bodies and back.

Their schemas say only that each value has some type. The values of one link must all have the
same: a loop's initial value, for one, with the body's input, the body's output and the result.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from fpconv.onnx.graphs import standard

CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


class Port(NamedTuple):
    """A place where a value is read: a node's input, or the output of a graph."""

    node: str  # "" for the main graph
    body: str  # the attribute that holds the graph, or "" for the node's own input
    position: int


@dataclass
class Link:
    reads: dict[Port, str] = field(default_factory=dict)
    writes: list[str] = field(default_factory=list)


def names_of(values: Iterable[ir.Value | None]) -> list[str]:
    """With "" for an input or output that is left out."""
    return [(value.name or "") if value is not None else "" for value in values]


def is_control_flow(node: ir.Node) -> bool:
    return node.op_type in CONTROL_FLOW and not standard(node.domain)


def links_of(node: ir.Node) -> list[Link]:
    if not is_control_flow(node):
        return []
    name, inputs, outputs = node.name or "", names_of(node.inputs), names_of(node.outputs)
    links: dict[tuple[str, int], Link] = {}
    for attribute in node.attributes.values():
        if attribute.type != ir.AttributeType.GRAPH:
            continue
        body = attribute.as_graph()
        first = int(node.op_type == "Loop")  # a loop's body starts with its count and condition
        carried = len(body.inputs) - 2 * first
        if node.op_type == "Scan":
            carried -= getattr(node.attributes.get("num_scan_inputs"), "value", 0)
        elif node.op_type != "Loop":
            carried = 0

        # Scan once had an input of its own ahead of those for the body.
        skipped = len(inputs) - len(body.inputs) if node.op_type == "Scan" else 0
        for index, value in enumerate(names_of(body.inputs)[2 * first :]):
            link = links.setdefault(("out" if index < carried else "in", index), Link())
            link.writes.append(value)
            if 0 <= (position := index + 2 * first + skipped) < len(inputs):
                link.reads[Port(name, "", position)] = inputs[position]
        for index, value in enumerate(names_of(body.outputs)[first:]):
            link = links.setdefault(("out", index), Link())
            link.reads[Port(name, attribute.name, index + first)] = value
            link.writes += [n for n in outputs[index : index + 1] if n and n not in link.writes]
    return list(links.values())
