"""How If, Loop, Scan and SequenceMap hand values to their bodies and back.

Their schemas say only that each value has some type. The values of one link must all have the
same: a loop's initial value, for one, with the body's input, the body's output and the result.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import NodeProto

from fpconv.containers.onnx_model import subgraphs_of
from fpconv.graph.edit import domain_of, int_attribute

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


def is_control_flow(node: NodeProto) -> bool:
    return node.op_type in CONTROL_FLOW and not domain_of(node)


def body_name(node: NodeProto, attribute: str) -> str:
    return f"{node.name}/{attribute}"


def links_of(node: NodeProto) -> list[Link]:
    if not is_control_flow(node):
        return []
    name, inputs, outputs = node.name, node.input, node.output
    links: dict[tuple[str, int], Link] = {}
    for attribute, body in subgraphs_of(node):
        first = int(node.op_type == "Loop")  # a loop's body starts with its count and condition
        carried = len(body.input) - 2 * first
        if node.op_type == "Scan":
            carried -= int_attribute(node, "num_scan_inputs")
        elif node.op_type != "Loop":
            carried = 0

        # Scan once had an input of its own ahead of those for the body.
        skipped = len(inputs) - len(body.input) if node.op_type == "Scan" else 0
        for index, label in enumerate(body.input[2 * first :]):
            link = links.setdefault(("out" if index < carried else "in", index), Link())
            link.writes.append(label.name)
            if 0 <= (position := index + 2 * first + skipped) < len(inputs):
                link.reads[Port(name, "", position)] = inputs[position]
        for index, label in enumerate(body.output[first:]):
            link = links.setdefault(("out", index), Link())
            link.reads[Port(name, attribute, index + first)] = label.name
            link.writes += [n for n in outputs[index : index + 1] if n and n not in link.writes]
    return list(links.values())
