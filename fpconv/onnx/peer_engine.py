"""onnxconverter-common's rewrite, untouched, under our checks and our report.

Nothing is calibrated or repaired. That library holds the whole model in memory, and clamps weights
to magnitudes from 1e-7 to 1e4, so the statistics come from comparing its weights with the source's.
"""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from fpconv.containers.base import DType
from fpconv.containers.onnx import weights_in
from fpconv.containers.onnx_model import skeleton_of
from fpconv.core.errors import InputError, UsageError, counted, first_line, needs_extra, some_of
from fpconv.core.formats import FLOAT16, FLOAT32
from fpconv.core.reasons import Reason
from fpconv.core.rounding import Mode
from fpconv.core.stats import Stats
from fpconv.graph import reasons
from fpconv.graph.edit import nodes_in
from fpconv.graph.flatten import flatten
from fpconv.graph.flow import Flow
from fpconv.graph.store import PROTOBUF_LIMIT, WeightStore, load_weights
from fpconv.graph.types import infer_types
from fpconv.inference.evaluator import norm_of
from fpconv.onnx.engine import Engine, Fate
from fpconv.onnx.summary import KeptNode

_CLAMPS = (1e-7, 1e4)


class PeerEngine(Engine):
    def convert(self) -> tuple[ModelProto, WeightStore]:
        """Make the result: a skeleton, and the store that has its data."""
        self._refuse_what_it_lacks()
        flow = Flow(self.typed, TensorProto.FLOAT, self.target)
        asked = {u.name: why for units, why in self.requests.find(flow) for u in units if u.node}
        result = skeleton_of(self._rewrite(list(asked)), self.label)
        if fault := self.find_new_fault(result.model):
            raise self._failure(f"made an invalid model ({fault})")
        store = WeightStore(result, self.options)
        flat = flatten(result.model, self.label).model
        typed = infer_types(flat, self.label)
        self._count_nodes(flow, Flow(typed, TensorProto.FLOAT, self.target), asked)
        self._compare_weights(flat, store)
        if failure := self.compare(store, typed):
            raise self._failure(f"made a model that onnxruntime cannot run ({failure})")
        return result.model, store

    def _refuse_what_it_lacks(self) -> None:
        options, rounding = self.options, self.options.rounding
        lacking = {
            f"--to {options.target.short_name}": options.target != FLOAT16,
            "--rounding": rounding.mode != Mode.NEAREST_EVEN,
            "--saturate": rounding.saturate is not None,
            "--flush-subnormals": rounding.flush_subnormals,
            "--keep-on": bool(options.keep_on),
            "--rescale": options.rescale,
            "--convert-io with names": not isinstance(options.convert_io, bool),
        }
        if flags := [flag for flag, given in lacking.items() if given]:
            raise UsageError(f"{options.engine} has no {' or '.join(flags)}; leave out --engine")

    def _failure(self, what: str) -> InputError:
        return InputError(f"{self.label}: {self.options.engine} {what}; leave out --engine")

    def _rewrite(self, kept_nodes: list[str]) -> ModelProto:
        with needs_extra("onnx", f"--engine {self.options.engine}"):
            from onnxconverter_common import float16

        model = load_weights(self.source.model, self.store)
        if kept_nodes:  # it goes by node names, which a model need not have
            for node, named in zip(model.graph.node, self.flat.model.graph.node, strict=False):
                if not node.name and node.output == named.output:
                    node.name = named.name
        try:
            with warnings.catch_warnings(action="ignore"):  # of clamping, which we count
                converted: ModelProto = float16.convert_float_to_float16(
                    model,
                    keep_io_types=not self.options.convert_io,
                    disable_shape_infer=self.source.size > PROTOBUF_LIMIT,
                    op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *self.options.keep_op],
                    node_block_list=kept_nodes,
                )
        except Exception as error:  # it has no errors of its own
            raise self._failure(f"failed ({first_line(error)})") from error
        return converted

    def _count_nodes(self, before: Flow, after: Flow, asked: dict[str, Reason]) -> None:
        wide = {u.name: u.node.op_type for u in after.units if u.node and u.computes}
        graph = self.graph
        graph.kept = [
            KeptNode(name, op, asked.get(name, reasons.ENGINE).detail) for name, op in wide.items()
        ]
        graph.nodes = len({unit.name for unit in before.units if unit.computes})
        graph.nodes_converted = max(graph.nodes - len(wide), 0)
        old, new = (
            sum(n.op_type == "Cast" for n in nodes_in(f.typed.model.graph)) for f in (before, after)
        )
        graph.casts_added = max(new - old, 0)

    def _compare_weights(self, flat: ModelProto, store: WeightStore) -> None:
        results, clamped = weights_in(flat), {}
        for name, weight in self.weights.items():
            if weight.tensor.data_type != TensorProto.FLOAT:
                continue
            self.fates[name] = Fate(DType.of(FLOAT32), reasons.ENGINE)
            if name in results and results[name].tensor.data_type == self.target:
                values = self.store.array(weight)
                stats = _measure_change(values, store.array(results[name]))
                self.fates[name] = Fate(DType.of(FLOAT16), None, stats)
                size = np.abs(values[np.isfinite(values) & (values != 0)])
                if count := np.count_nonzero((size < _CLAMPS[0]) | (size > _CLAMPS[1])):
                    clamped[name] = int(count)
        if clamped:
            self.warnings.append(
                f"{self.options.engine} clamped {counted(sum(clamped.values()), 'value')} to "
                f"magnitudes from 1e-7 to 1e4, in {some_of(clamped)}"
            )


def _measure_change(source: NDArray[Any], result: NDArray[Any]) -> Stats:
    finite = np.isfinite(source)
    before, after = source[finite].astype(np.float64), result[finite].astype(np.float64)
    with np.errstate(over="ignore"):
        fits = np.isfinite(before.astype(np.float16))
    nan = int(np.isnan(source).sum())
    return Stats(
        elements=source.size,
        zeros=int((before == 0).sum()),
        nan=nan,
        inf=source.size - before.size - nan,
        overflow=int((~fits).sum()),
        underflow=int(((before != 0) & (after == 0)).sum()),
        subnormal=int(((after != 0) & (np.abs(after) < FLOAT16.smallest_normal)).sum()),
        inexact=int((before != after).sum()),
        max_abs=float(np.abs(before).max(initial=0)),
        value_norm=norm_of(before[fits]),
        error_norm=norm_of((after - before)[fits]),
    )
