"""The source model's answers to some inputs, against which conversions are measured."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from onnx import ModelProto, NodeProto

from fpconv.core.errors import InputError
from fpconv.graph.edit import copied, nodes_in, read_by
from fpconv.graph.flow import Measurement
from fpconv.onnx.verify.compare import is_all_nan, output_error
from fpconv.onnx.verify.invent import invented_feeds, next_step, variations
from fpconv.onnx.verify.probe import Probe
from fpconv.onnx.verify.runtime import Feed, LoadError, RunError, Runtime, TooSlowError
from fpconv.onnx.verify.twin import twin_feed, twin_of, typed_feed

_RELAYING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose")
_NEAR_ZERO = 0.1  # for the largest of an output's probabilities

Errors = dict[str, float | None]  # by output; None where there is nothing to compare


class Unverifiable(Exception):
    """Why the source cannot be run, and what to do about it."""


class Judge:
    """The source runs as its own twin, so that only what a conversion changes is measured.

    `watched` are the values whose sizes `measure` gives.
    """

    def __init__(
        self,
        runtime: Runtime,
        source: ModelProto,
        types: dict[str, str],
        watched: Collection[str],
        samples: Sequence[tuple[str, Feed]],
        label: str,
    ) -> None:
        self.runtime, self.source, self.made_up = runtime, source, not samples
        self.feeds = [feed for _, feed in samples]
        self._fed = {name for feed in self.feeds for name in feed}
        self._outputs = [label.name for label in source.graph.output]
        self._twin = twin_of(source, types, runtime.store, self._fed)
        self._probe = Probe(self._twin, watched, "ReduceMax")
        self.as_logits: list[str] = []  # outputs that are compared before their Sigmoid
        start = monotonic()
        try:
            self._wanted = self._run_given(samples, label) if samples else self._run_invented()
        except LoadError as error:
            raise Unverifiable(
                f"onnxruntime cannot load the source ({error}); "
                "compare the two models in the runtime that you use"
            ) from error
        self._limit = 30 + 20 * (monotonic() - start)  # seconds: rounding too can stall a loop
        if self.made_up:
            self._fill_cache()
            self._look_behind_sigmoids()

    def _run(self, twin: ModelProto, feeds: Sequence[Feed], limit: float | None) -> list[list[Any]]:
        return self.runtime.run(twin, [twin_feed(self.source, feed) for feed in feeds], limit)

    def _answers(self, feeds: Sequence[Feed], limit: float | None) -> list[list[Any]]:
        """The source's outputs, with the probe's figures after them if one run can give both."""
        # In a loop that never ends, the probe's figures would fill the memory.
        if all(node.op_type != "Loop" for node in nodes_in(self.source.graph)):
            try:
                return self._run(self._probe.model, feeds, limit)
            except TooSlowError:
                raise
            except RunError:
                pass  # it may be the probe's fault
        return self._run(self._twin, feeds, limit)

    def _run_given(self, samples: Sequence[tuple[str, Feed]], label: str) -> list[list[Any]]:
        try:
            return self._answers(self.feeds, None)
        except LoadError:
            raise
        except RunError as error:
            names = " or ".join(dict.fromkeys(name for name, _ in samples))
            wanted = (
                "smaller inputs" if isinstance(error, TooSlowError) else "inputs that it accepts"
            )
            raise InputError(
                f"{names}: {label} does not run on it ({error}); give {wanted}"
            ) from error

    def _run_invented(self) -> list[list[Any]]:
        causes = []
        for feed in invented_feeds(self.source):
            self.feeds = [feed]
            try:
                outputs = self._answers(self.feeds, None)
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
        cause = (
            f"it does not run on made-up inputs ({causes[0]})"
            if causes
            else "no inputs can be made up for it"
        )
        raise Unverifiable(f"{cause}; to verify it, give real ones with --inputs sample.npz")

    def _has_numbers(self, outputs: list[Any]) -> bool:
        return not all(map(is_all_nan, outputs[: len(self._outputs)]))

    def _fill_cache(self) -> None:
        outputs = dict(zip(self._outputs, self._wanted[0], strict=False))
        if feed := next_step(self.feeds[0], outputs):
            with suppress(RunError):  # the report then says that the cache was empty
                self._wanted += self._answers([feed], self._limit)
                self.feeds.append(feed)

    def _look_behind_sigmoids(self) -> None:
        """A detector finds nothing in noise, and the relative error of its zeros means nothing."""
        values = dict(zip(self._outputs, self._wanted[0], strict=False))
        ends = _sigmoid_outputs(self.source)
        self.as_logits = [name for name in ends if values[name].max(initial=0) < _NEAR_ZERO]
        if self.as_logits:
            self._wanted = self._run(self._compared(self._twin), self.feeds, None)

    def measure(self, reduction: str) -> Measurement:
        """On made-up inputs, this adds variations that reach more branches. Raises RunError."""
        probe, runs = self._probe, self._wanted
        if reduction != probe.reduction:
            probe, runs = Probe(self._twin, probe.values, reduction), []
        if not runs or any(len(run) == len(self._outputs) for run in runs):
            runs = self._run(probe.model, self.feeds, self._limit)
        found = probe.read(runs)
        for feed in variations(self.source, self.feeds[0]) if self.made_up else ():
            if all(found.branches.values()):
                break
            try:
                (outputs,) = self._run(probe.model, [feed], self._limit)
            except RunError:
                continue
            more = found.joined(probe.read([outputs]))
            if more.branches != found.branches and self._has_numbers(outputs):
                found = more
                self.feeds.append(feed)
                self._wanted += self._run(self._compared(self._twin), [feed], self._limit)
        return found

    def errors(
        self, model: ModelProto, types: dict[str, str], runtime: Runtime | None = None
    ) -> Errors:
        """Each output's worst error over the inputs. A model that fails is infinitely off."""
        runtime = runtime or self.runtime
        twin = self._compared(twin_of(model, types, runtime.store, self._fed))
        try:
            results = runtime.run(twin, [twin_feed(model, f) for f in self.feeds], self._limit)
        except RunError:
            return dict.fromkeys(self._outputs, inf)
        order, errors = [label.name for label in model.graph.output], Errors()
        for index, name in enumerate(self._outputs):
            pairs = zip(results, self._wanted, strict=True)
            each = (output_error(got[order.index(name)], want[index]) for got, want in pairs)
            errors[name] = max((error for error in each if error is not None), default=None)
        return errors

    def try_as_users_will(
        self, model: ModelProto, runtime: Runtime | None = None
    ) -> RunError | None:
        """What goes wrong when a model is loaded and run with onnxruntime's default options."""
        return (runtime or self.runtime).try_defaults(model, self.feeds_for(model))

    def feeds_for(self, model: ModelProto) -> list[Feed]:
        return [typed for feed in self.feeds if (typed := typed_feed(model, feed)) is not None]

    def _compared(self, twin: ModelProto) -> ModelProto:
        if not self.as_logits:
            return twin
        twin = copied(twin)
        for name, sigmoid in _sigmoid_outputs(twin).items():
            if name in self.as_logits:
                sigmoid.op_type = "Identity"
        return twin


def _sigmoid_outputs(model: ModelProto) -> dict[str, NodeProto]:
    """The outputs that a Sigmoid gives and no node reads, each with that Sigmoid."""
    reads = Counter(name for node in model.graph.node for name in read_by(node))
    reads.update(label.name for label in model.graph.output)
    origin = {}
    for node in model.graph.node:
        if node.op_type == "Sigmoid":
            origin[node.output[0]] = node
        elif node.op_type in _RELAYING and node.input[0] in origin and reads[node.input[0]] == 1:
            origin[node.output[0]] = origin[node.input[0]]
    return {
        v.name: origin[v.name]
        for v in model.graph.output
        if v.name in origin and reads[v.name] == 1
    }


def worst(errors: Errors) -> float:
    return max((error for error in errors.values() if error is not None), default=0.0)
