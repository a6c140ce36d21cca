"""The source model's answers to some inputs, against which conversions are measured."""

from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any

from onnx import ModelProto

from fpconv.errors import InputError
from fpconv.onnx.verify.compare import output_error
from fpconv.onnx.verify.invent import invented_feeds
from fpconv.onnx.verify.runtime import Feed, LoadError, RunError, Runtime
from fpconv.onnx.verify.twin import twin_feed

PATIENCE = 120.0  # seconds for a run on made-up inputs, which may keep a loop from ending

Errors = dict[str, float | None]  # by output; None for one that is NaN in the source


class Unverifiable(Exception):
    """Why the source cannot be run, and what to do about it."""


class Judge:
    """`twin` is the source's own, so that only what the conversion changes is measured."""

    def __init__(
        self,
        runtime: Runtime,
        source: ModelProto,
        twin: ModelProto,
        samples: Sequence[tuple[str, Feed]],
        label: str,
    ) -> None:
        self.runtime, self.source, self.twin = runtime, source, twin
        self.made_up = not samples
        start = monotonic()
        try:
            if samples:
                self.feeds = [feed for _, feed in samples]
                self._wanted = self._run_given(samples, label)
            else:
                self._wanted = self._run_invented()
        except LoadError as error:
            raise Unverifiable(
                f"onnxruntime cannot load the source ({error}); "
                "compare the two models in the runtime that you use"
            ) from error
        self._patience = PATIENCE + 20 * (monotonic() - start)  # rounding too can stall a loop

    @property
    def source_feeds(self) -> list[Feed]:
        return [twin_feed(self.source, feed) for feed in self.feeds]

    def _run_given(self, samples: Sequence[tuple[str, Feed]], label: str) -> list[list[Any]]:
        try:
            return self.runtime.run(self.twin, self.source_feeds)
        except LoadError:
            raise
        except RunError as error:
            names = " or ".join(dict.fromkeys(name for name, _ in samples))
            raise InputError(
                f"{names}: {label} does not run on it ({error}); give inputs that it accepts"
            ) from error

    def _run_invented(self) -> list[list[Any]]:
        causes = []
        for feed in invented_feeds(self.source):
            self.feeds = [feed]
            try:
                outputs = self.runtime.run(self.twin, self.source_feeds, PATIENCE)
            except LoadError:
                raise
            except RunError as error:
                causes.append(str(error))
                if isinstance(error.__cause__, TimeoutError):
                    break
                continue
            if any(output_error(output, output) is not None for output in outputs[0]):
                return outputs
            causes.append("it gives only NaN")
        cause = (
            f"it does not run on made-up inputs ({causes[0]})"
            if causes
            else "no inputs can be made up for it"
        )
        raise Unverifiable(f"{cause}; to verify it, give real ones with --inputs sample.npz")

    def errors(self, model: ModelProto, twin: ModelProto, runtime: Runtime | None = None) -> Errors:
        """Each output's worst error over the inputs. A model that fails is infinitely off."""
        names = [label.name for label in self.source.graph.output]
        feeds = [twin_feed(model, feed) for feed in self.feeds]
        try:
            results = (runtime or self.runtime).run(twin, feeds, self._patience)
        except RunError:
            return dict.fromkeys(names, inf)
        errors: Errors = {}
        for index, name in enumerate(names):
            pairs = zip(results, self._wanted, strict=True)
            each = (output_error(got[index], want[index]) for got, want in pairs)
            errors[name] = max((error for error in each if error is not None), default=None)
        return errors


def worst(errors: Errors) -> float:
    return max((error for error in errors.values() if error is not None), default=0.0)
