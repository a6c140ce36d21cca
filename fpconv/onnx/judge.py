"""The source model's answers to some inputs, against which conversions are measured."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import inf
from time import monotonic

import numpy as np
from onnx import ModelProto, NodeProto

from fpconv.core.errors import InputError
from fpconv.graph.edit import RELAYING, copied, nodes_in, read_by
from fpconv.graph.flow import Measurement
from fpconv.graph.store import WeightStore
from fpconv.graph.types import TypedModel
from fpconv.inference.evaluator import Outputs, RunError, arrays_in, worst_errors
from fpconv.inference.onnxruntime.evaluator import (
    GraphEvaluator,
    LoadError,
    OnnxRuntime,
    TooSlowError,
)
from fpconv.inference.onnxruntime.samples import (
    Feed,
    describe_inputs,
    invent_feeds,
    make_next_step,
    vary_feed,
)
from fpconv.onnx.probe import Probe
from fpconv.onnx.twin import is_random, make_twin, twin_feed, typed_feed

_NEAR_ZERO = 0.1  # for the largest of an output's probabilities

Errors = dict[str, float | None]  # by output; None where there is nothing to compare


class Unverifiable(Exception):
    """No run can show whether a conversion works. The message says why."""

    def __init__(self, cause: str, way_out: str | None = None) -> None:
        super().__init__(cause)
        self.way_out = way_out  # how the user can make it verifiable


class GraphJudge:
    """Runs the source as its own twin, so that only what a conversion changes is measured.

    `watched` names the values whose sizes `measure` gives. Call `run_source` first.
    """

    def __init__(
        self,
        runtime: OnnxRuntime,
        source: TypedModel,
        store: WeightStore,
        watched: Collection[str],
        samples: Sequence[tuple[str, Feed]],
    ) -> None:
        self.runtime, self._source, self._store = runtime, source.model, store
        self._samples, self.made_up = samples, not samples
        self.feeds = [feed for _, feed in samples]
        self._fed = {name for feed in self.feeds for name in feed}
        self._outputs = [label.name for label in source.model.graph.output]
        self._twin = make_twin(source.model, source.types, store, self._fed)
        self._is_random = any(
            is_random(node, source.opsets) for node in nodes_in(source.model.graph)
        )
        self._probe = Probe(self._twin, watched, "ReduceMax")
        self._expected: list[Outputs] = []  # for each feed, perhaps with the probe's figures
        self._time_limit: float | None = None
        self.as_logits: list[str] = []  # outputs that are compared before their Sigmoid
        self.runs, self.parts = 0, 1

    def run_source(self) -> None:
        """Record the source's outputs. Raise Unverifiable if it has none to give."""
        start = monotonic()
        try:
            self._expected = self._run_invented() if self.made_up else self._run_probed(self.feeds)
        except LoadError as error:
            raise Unverifiable(f"onnxruntime cannot load the source ({error})") from error
        except RunError as error:
            names = " or ".join(dict.fromkeys(name for name, _ in self._samples))
            slow = isinstance(error, TooSlowError)
            raise InputError(
                f"{names}: {self._store.skeleton.label} does not run on it ({error}); "
                f"give {'smaller inputs' if slow else 'inputs that it accepts'}"
            ) from error
        self._time_limit = 30 + 20 * (monotonic() - start)  # rounding too can stall a loop
        if self.made_up:
            self._fill_cache()
            self._look_behind_sigmoids()

    def _run(self, twin: ModelProto, feeds: Sequence[Feed]) -> list[Outputs]:
        return self._evaluate(twin, self._store, [twin_feed(self._source, feed) for feed in feeds])

    def _evaluate(
        self, twin: ModelProto, store: WeightStore, feeds: Sequence[Feed]
    ) -> list[Outputs]:
        evaluator = GraphEvaluator(self.runtime, twin, store, True, self._time_limit)
        self.runs, self.parts = self.runs + 1, len(evaluator.parts)
        return evaluator.run(feeds)

    def _run_probed(self, feeds: Sequence[Feed]) -> list[Outputs]:
        """Run the source, with the probe if one run can give both its figures and the outputs."""
        # In a loop that never ends, the probe's figures would fill the memory.
        if all(node.op_type != "Loop" for node in nodes_in(self._source.graph)):
            try:
                return self._run(self._probe.model, feeds)
            except TooSlowError:
                raise
            except RunError:
                pass  # it may be the probe's fault
        return self._run(self._twin, feeds)

    def _run_invented(self) -> list[Outputs]:
        causes = []
        for feed in invent_feeds(self._source):
            self.feeds = [feed]
            try:
                outputs = self._run_probed(self.feeds)
            except LoadError:
                raise
            except RunError as error:
                causes.append(str(error))
                if isinstance(error, TooSlowError):
                    break
                continue
            if self._has_numbers(outputs[0]):
                return outputs
            causes.append("it gives only NaN")
        cause = "no inputs can be made up for it"
        if causes:
            cause = f"it does not run on made-up inputs ({causes[0]})"
        raise Unverifiable(cause, "give real inputs with --inputs sample.npz")

    def _has_numbers(self, outputs: Outputs) -> bool:
        """Whether some output is not wholly NaN."""
        each = ([a for a in arrays_in(outputs[name]) if a.size] for name in self._outputs)
        return any(
            not arrays or any(a.dtype.kind != "f" or not np.isnan(a).all() for a in arrays)
            for arrays in each
        )

    def _fill_cache(self) -> None:
        if feed := make_next_step(self.feeds[0], self._expected[0]):
            with suppress(RunError):  # the report then says that the cache was empty
                self._expected += self._run_probed([feed])
                self.feeds.append(feed)

    def _look_behind_sigmoids(self) -> None:
        """Compare a detector's logits: it finds nothing in noise, and zeros show no error."""
        values, ends = self._expected[0], _find_sigmoids(self._source)
        self.as_logits = [name for name in ends if values[name].max(initial=0) < _NEAR_ZERO]
        if self.as_logits:
            self._expected = self._run(self._bare_logits(self._twin), self.feeds)

    def _bare_logits(self, twin: ModelProto) -> ModelProto:
        if self.as_logits:
            twin = copied(twin)
            for name, sigmoid in _find_sigmoids(twin).items():
                if name in self.as_logits:
                    sigmoid.op_type = "Identity"
        return twin

    def measure(self, reduction: str) -> Measurement:
        """Measure the source's activations, or raise RunError.

        Made-up inputs are varied to reach more branches, and the feeds that do are kept.
        """
        probe, runs = self._probe, self._expected
        if reduction != probe.reduction:
            probe, runs = Probe(self._twin, probe.values, reduction), []
        if not runs or any(run.keys() <= {*self._outputs} for run in runs):
            runs = self._run(probe.model, self.feeds)
        found = probe.read(runs)
        for feed in vary_feed(self._source, self.feeds[0]) if self.made_up else ():
            if all(found.branches.values()):
                break
            try:
                (outputs,) = self._run(probe.model, [feed])
            except RunError:
                continue
            more = found.join(probe.read([outputs]))
            if more.branches != found.branches and self._has_numbers(outputs):
                found = more
                self.feeds.append(feed)
                self._expected += self._run(self._bare_logits(self._twin), [feed])
        return found._replace(unit_lengths=self._find_unit_lengths())

    def compare(self, model: ModelProto, types: Mapping[str, str], store: WeightStore) -> Errors:
        """Give each output's worst error over the feeds. A model that fails is infinitely off."""
        twin = self._bare_logits(make_twin(model, types, store, self._fed))
        try:
            found = self._evaluate(twin, store, [twin_feed(model, feed) for feed in self.feeds])
        except RunError:
            return dict.fromkeys(self._outputs, inf)
        return worst_errors([{n: run[n] for n in self._outputs} for run in self._expected], found)

    def compare_deployed(self, found: Sequence[Outputs]) -> Errors:
        """Give the errors of a model's own run on the feeds, where they can be told.

        Random nodes have no seed there. Whole numbers and lengths are left to the twin, as any
        other order of rounding may tip one.
        """
        if self._is_random or len(found) != len(self.feeds):
            return {}

        def is_comparable(name: str) -> bool:
            pairs = ((a[name], b[name]) for a, b in zip(self._expected, found, strict=True))
            return name not in self.as_logits and all(
                isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.shape == np.shape(b)
                for a, b in pairs
            )

        names = list(filter(is_comparable, self._outputs))
        return worst_errors([{n: run[n] for n in names} for run in self._expected], found)

    def _find_unit_lengths(self) -> set[str]:
        """Name the free lengths that no sample makes longer than 1. An unnamed one is ""."""
        longest: dict[tuple[str, int], int] = {}
        shapes = {each.name: each.shape or () for each in describe_inputs(self._source)}
        for name, value in (item for feed in self.feeds for item in feed.items()):
            for axis, size in enumerate(getattr(value, "shape", ())[: len(shapes[name])]):
                longest[name, axis] = max(size, longest.get((name, axis), 0))
        free = (shapes[name][axis] for (name, axis), size in longest.items() if size <= 1)
        return {length.strip("?") for length in free if isinstance(length, str)}

    def feeds_for(self, model: ModelProto) -> list[Feed]:
        return [typed for feed in self.feeds if (typed := typed_feed(model, feed)) is not None]


def _find_sigmoids(model: ModelProto) -> dict[str, NodeProto]:
    """Find the outputs that a Sigmoid gives and no node reads, each with that Sigmoid."""
    reads = Counter(name for node in model.graph.node for name in read_by(node))
    reads.update(label.name for label in model.graph.output)
    origin = {}
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            origin[node.output[0]] = node
        elif node.op_type in RELAYING and node.input[0] in origin and reads[node.input[0]] == 1:
            origin[node.output[0]] = origin[node.input[0]]
    return {
        v.name: origin[v.name]
        for v in model.graph.output
        if v.name in origin and reads[v.name] == 1
    }


def worst(errors: Errors) -> float:
    return max((error for error in errors.values() if error is not None), default=0.0)
