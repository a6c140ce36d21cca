"""A graph with thousands of weights, as a chain of smaller models.

onnxruntime's time to load a model grows with the square of its number of weights: over a minute
for 20,000. A cut falls only where each value that crosses it is a plain array of a known type.
"""

from collections.abc import Iterator
from itertools import pairwise

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, shape_inference

from fpconv.graph.edit import initializers_of, labels_of, read_by

MOST_WHOLE = 4096  # weights
PER_PART = 512

_PLAIN = {TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
_PLAIN |= {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64}


def split_graph(model: ModelProto) -> list[ModelProto]:
    """Split a sorted graph into parts, whose inputs are its own or outputs of earlier parts."""
    graph = model.graph
    constants = sum(node.op_type == "Constant" for node in graph.node)
    return [model] if constants + len(graph.initializer) <= MOST_WHOLE else _Cutter(model).parts()


class _Cutter:
    def __init__(self, model: ModelProto) -> None:
        graph, self.model = model.graph, model
        inferred = shape_inference.infer_shapes(model).graph
        self.labels = {label.name: label for label in (*labels_of(inferred), *graph.input)}
        self.inputs = {label.name for label in graph.input}
        self.outputs = [label.name for label in graph.output]
        self.dense = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        # For each weight or cast of one, the nodes that make it. Each part gets its own copies.
        self.makers: dict[str, list[NodeProto]] = {t.name: [] for t in initializers_of(graph)}
        self.nodes = []
        for node in graph.node:
            if node.op_type == "Constant" or (
                node.op_type == "Cast" and node.input[0] in self.makers
            ):
                earlier = (maker for name in node.input for maker in self.makers[name])
                self.makers[node.output[0]] = [*earlier, node]
            else:
                self.nodes.append(node)
        self.reads = [list(read_by(node)) for node in self.nodes]
        self.last_read = {name: at for at, names in enumerate(self.reads) for name in names}

    def parts(self) -> list[ModelProto]:
        cuts = [0, *self._cuts(), len(self.nodes)]
        return [self._part(start, stop) for start, stop in pairwise(cuts)]

    def _cuts(self) -> Iterator[int]:
        weights: set[str] = set()
        joined_until = -1
        for at, node in enumerate(self.nodes):
            if len(weights) >= PER_PART and joined_until < at:
                yield at
                weights = set()
            weights.update(name for name in self.reads[at] if name in self.makers)
            for name in node.output:
                if self.labels.get(name, ValueInfoProto()).type.tensor_type.elem_type not in _PLAIN:
                    joined_until = max(joined_until, self.last_read.get(name, -1))

    def _part(self, start: int, stop: int) -> ModelProto:
        model, nodes = self.model, self.nodes[start:stop]
        made = dict.fromkeys(name for node in nodes for name in node.output if name)
        results = [n for n in made if self.last_read.get(n, 0) >= stop or n in self.outputs]
        if stop == len(self.nodes):
            results += [name for name in self.outputs if name in self.makers]
        read = dict.fromkeys(
            [*(name for names in self.reads[start:stop] for name in names), *results]
        )
        makers = {node.output[0]: node for name in read for node in self.makers.get(name, ())}
        read |= dict.fromkeys(name for node in makers.values() for name in node.input)

        part = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        part.functions.extend(model.functions)
        graph = part.graph
        graph.node.extend([*makers.values(), *nodes])
        graph.initializer.extend(self.dense[name] for name in read if name in self.dense)
        graph.sparse_initializer.extend(self.sparse[name] for name in read if name in self.sparse)
        given = (n for n in read if n in self.inputs or not (n in made or n in self.makers))
        graph.input.extend(self.labels[name] for name in given)
        graph.output.extend(ValueInfoProto(name=name) for name in results)
        return part
