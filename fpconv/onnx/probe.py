"""The range probe: a model that also returns the largest magnitude of each float32 tensor.

Each graph gathers its peaks in one vector. A body returns its vector as one more output, which
its owner reduces over the iterations; a branch returns zeros for the other branch's values. Each
body also puts a one in its vector, to show that it ran.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fpconv.containers.onnx_model import subgraphs_of
from fpconv.graph.edit import Names, copied, opsets_of, replace
from fpconv.graph.flow import Measurement
from fpconv.graph.types import body_name, is_control_flow
from fpconv.inference.evaluator import Outputs

_MOST_VECTORS = 512  # in one Concat


class Probe:
    """A copy of a model that measures `values`. `reduction` sums up the magnitudes of each."""

    def __init__(self, model: ModelProto, values: Collection[str], reduction: str) -> None:
        self.model, self.values, self.reduction = copied(model), values, reduction
        self.names, self.opset = Names.beside(model), opsets_of(model).get("", 0)
        self._bodies_by_mark: dict[str, str] = {}
        self._watched = self._watch_graph(self.model.graph) if self.opset else []

    def read(self, runs: Sequence[Outputs]) -> Measurement:
        """Read the figures from some runs of `model`."""
        vector = self.model.graph.output[-1].name if self._watched else ""
        figures = np.fmax.reduce([run[vector] for run in runs]).tolist() if self._watched else []
        peaks = dict(zip(self._watched, figures, strict=True))
        branches = {body: peaks.pop(mark) > 0 for mark, body in self._bodies_by_mark.items()}
        return Measurement(peaks, branches)

    def _watch_graph(self, graph: GraphProto, body: str | None = None) -> list[str]:
        """Add the vector of peaks as the last output, if there are any. Return their names."""
        nodes: list[NodeProto] = []
        names: list[str] = []
        vectors: list[str] = []

        one = self._constant(nodes, [1])
        if body:
            vectors.append(self._constant(nodes, np.ones(1, np.float32)))
            names.append(vectors[-1])
            self._bodies_by_mark[vectors[-1]] = body

        def watch(values: Sequence[str]) -> None:
            for name in values:
                if name in self.values:
                    names.append(name)
                    size = self._add(nodes, "Abs", name)
                    figure = self._add(nodes, self.reduction, size, keepdims=0)
                    vectors.append(self._add(nodes, "Reshape", figure, one))

        watch([label.name for label in graph.input])
        for node in graph.node:
            outputs = list(node.output)
            inner = self._watch_bodies(node)
            nodes.append(node)
            if inner:
                stacked = node.output[-1]
                if node.op_type == "SequenceMap":
                    zeros = self._zeros(nodes, len(inner))
                    stacked = self._add(nodes, "SequenceInsert", stacked, zeros)
                    stacked = self._add(nodes, "ConcatFromSequence", stacked, axis=0)
                names += inner
                vectors.append(self._reduce_rows(nodes, stacked, len(inner)))
            watch(outputs)
            if len(vectors) > _MOST_VECTORS:
                vectors[:] = [self._add(nodes, "Concat", *vectors, axis=0)]
        if names:
            self._return(graph, nodes, vectors, len(names))
            replace(graph.node, nodes)
        return names

    def _watch_bodies(self, node: NodeProto) -> list[str]:
        old_scan = node.op_type == "Scan" and self.opset < 9
        if not is_control_flow(node) or old_scan:
            return []
        bodies = [graph for _, graph in subgraphs_of(node)]
        found = [
            self._watch_graph(body, body_name(node, name)) for name, body in subgraphs_of(node)
        ]
        names = [name for part in found for name in part]
        if len(bodies) > 1:
            for body, own in zip(bodies, found, strict=True):
                nodes: list[NodeProto] = []
                parts = [
                    body.output.pop().name if part is own else self._zeros(nodes, len(part))
                    for part in found
                    if part
                ]
                self._return(body, nodes, parts, len(names))
                body.node.extend(nodes)
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        node.output.append(self.names.fresh("probe"))
        return names

    def _return(
        self, graph: GraphProto, nodes: list[NodeProto], parts: list[str], size: int
    ) -> None:
        vector = self._add(nodes, "Concat", *parts, axis=0)
        graph.output.append(helper.make_tensor_value_info(vector, TensorProto.FLOAT, [size]))

    def _add(self, nodes: list[NodeProto], op: str, *inputs: str, **attributes: Any) -> str:
        name = self.names.fresh("probe")
        nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _constant(self, nodes: list[NodeProto], values: object) -> str:
        return self._add(nodes, "Constant", value=numpy_helper.from_array(np.asarray(values)))

    def _zeros(self, nodes: list[NodeProto], count: int) -> str:
        return self._constant(nodes, np.zeros(count, np.float32))

    def _reduce_rows(self, nodes: list[NodeProto], value: str, width: int) -> str:
        """Take the largest in each column of a tensor seen as rows of `width`, or -inf if empty."""
        rows = self._add(nodes, "Reshape", value, self._constant(nodes, [-1, width]))
        if self.opset < 18:
            return self._add(nodes, "ReduceMax", rows, axes=[0], keepdims=0)
        return self._add(nodes, "ReduceMax", rows, self._constant(nodes, [0]), keepdims=0)
