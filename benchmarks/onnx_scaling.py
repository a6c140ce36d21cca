"""How verification grows: chains of 2,000 and 20,000 Add nodes, each with a small weight.

The tolerance is wide. Rounding adds up along such a chain, and the search for the nodes to blame,
which is some 60 runs more, would otherwise start for one length and not for the other.
"""

import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fpconv.onnx import cast_model


def chain(length):
    values = np.random.default_rng(0).standard_normal((length, 8), np.float32)
    weights = [numpy_helper.from_array(value, f"w{i}") for i, value in enumerate(values)]
    nodes = [helper.make_node("Add", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(length)]
    ends = ([helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [8])] for i in (0, length))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def seconds(length, runs):
    model, times = chain(length), []
    for _ in range(runs):
        start = time.perf_counter()
        graph = cast_model(model, "fp16", tolerance=0.5)[1].graphs[0]
        times.append(time.perf_counter() - start)
    print(f"{length:>7,} nodes{np.median(times):8.2f} s  verified: {graph.verified}", flush=True)
    return np.median(times)


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    cast_model(chain(2), "fp16")  # for the imports
    small, large = seconds(2_000, runs), seconds(20_000, runs)
    print(f"ten times the nodes take {large / small:.1f} times the time")


if __name__ == "__main__":
    main()
