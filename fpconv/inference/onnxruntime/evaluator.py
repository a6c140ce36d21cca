"""The `Evaluator` for ONNX models. It runs onnxruntime in a child process, so that a crash or a
hang is only a finding."""

import atexit
import os
import pickle
import re
import signal
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from onnx import ModelProto

from fpconv.core.errors import first_line
from fpconv.graph.runtime import start_python
from fpconv.graph.store import DataFile, WeightStore, refer_to_source
from fpconv.inference.evaluator import Evaluator, Outputs, RunError
from fpconv.inference.onnxruntime.parts import split_graph
from fpconv.inference.onnxruntime.samples import Feed

TIME_LIMIT = 120.0  # seconds to load a model or run it on one sample, and again for each GB

# Starting a child takes longer than verifying a small model, so an idle one waits for the next.
# They are listed by our own process id, so that a fork starts its own.
_idle: defaultdict[int, list["Child"]] = defaultdict(list)


class SessionError(RunError):
    """onnxruntime's complaint, without its codes and source lines. `detail` has all of it."""

    def __init__(self, detail: str) -> None:
        self.detail = detail
        text = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", detail
        )
        text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\) ?(const )?(\[with .*?\] )?|\S+ )", "", text)
        text = re.sub(r"Non-zero status code returned while running|Status Message:", "", text)
        super().__init__(first_line(Exception(" ".join(text.split()))))


class LoadError(SessionError):
    """The model would not even load."""


class TooSlowError(SessionError):
    """The run was stopped at its time limit."""


class Child:
    """Our end of a process that runs `worker.py`."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.task: GraphEvaluator | None = None  # whose answer it still owes
        self._process = start_python("verifying a model", Path(__file__).with_name("worker.py"))

    def send(self, task: "GraphEvaluator", request: Any) -> None:
        if self.task or self._process.poll() is not None:
            self.stop()
            self._start()
        assert self._process.stdin
        self.task, wire = task, pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        with suppress(BrokenPipeError):  # `receive` reports it
            self._process.stdin.write(wire)
            self._process.stdin.flush()

    def receive(self, seconds: float, *, loading: bool) -> Any:
        """Wait for the model to load, or for its outputs. Raise SessionError on failure."""
        process, late = self._process, threading.Event()
        failure = LoadError if loading else SessionError

        def give_up() -> None:
            late.set()
            process.kill()

        assert process.stdout
        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            result, message = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
            result, message = None, f"onnxruntime crashed: {cause}"
            if late.is_set():
                message = f"it ran for over {seconds:.3g} s"
                failure = LoadError if loading else TooSlowError
        finally:
            timer.cancel()
        if message or not loading:
            self.task = None
        if message:
            raise failure(message)
        return result

    def stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


@atexit.register
def _stop_idle() -> None:
    for child in _idle.pop(os.getpid(), ()):
        child.stop()


def count_children(size: int, threads: int | None) -> int:
    """Use a second process for a sizeable model, if there is memory for two."""
    return 2 if 1 << 24 < size < 1 << 30 and threads != 1 else 1


class OnnxRuntime:
    """The child processes and the scratch folder for running models of about `size` bytes.

    Enter it early, so that the children import onnxruntime while the caller plans.
    """

    def __init__(self, size: int, scratch: Path | None, threads: int | None) -> None:
        self._size, self._scratch, self._threads = size, scratch, threads
        self.time_limit = TIME_LIMIT * (1 + size // 10**9)
        self._data: dict[WeightStore, DataFile] = {}
        self._numbers = count()

    def __enter__(self) -> Self:
        self.children = []
        for _ in range(count_children(self._size, self._threads)):
            try:
                self.children.append(_idle[os.getpid()].pop())
            except IndexError:
                self.children.append(Child())
        self._folder = TemporaryDirectory(prefix="fpconv-", dir=self._scratch)
        return self

    def __exit__(self, *error: object) -> None:
        idle = _idle[os.getpid()]
        for child in self.children:
            if child.task or idle:
                child.stop()
            else:
                idle.append(child)
        self._folder.cleanup()

    def prepare(
        self, model: ModelProto, store: WeightStore, feeds: Sequence[Feed], as_written: bool
    ) -> tuple[Any, ...]:
        """Make a request for the worker, and write the weights that no file holds yet."""
        if not (found := refer_to_source(model, store)):
            data, name = self._data.setdefault(store, DataFile(store)), f"w{next(self._numbers)}"
            found = data.refer_to_data(model, name), Path(self._folder.name).absolute()
            data.write(found[1] / name)
        wire, folder = found[0].SerializeToString(), str(found[1])
        return wire, folder, list(feeds), as_written, self._threads or 0


@dataclass(eq=False)
class GraphEvaluator(Evaluator[Feed]):
    """A skeleton, and the store that has its weights, in onnxruntime on the CPU."""

    runtime: OnnxRuntime
    model: ModelProto
    store: WeightStore
    as_written: bool = False  # node by node, and not as users run it, with every optimisation
    time_limit: float | None = None  # in seconds, for all the samples

    @cached_property
    def parts(self) -> list[ModelProto]:
        return split_graph(self.model)

    def start(self, samples: Sequence[Feed]) -> None:
        """Begin, in the spare process if there is one, a `run` that will probably follow."""
        for spare in self.runtime.children[1:]:
            if len(self.parts) == 1:
                spare.send(
                    self, self.runtime.prepare(self.model, self.store, samples, self.as_written)
                )

    def run(self, samples: Sequence[Feed]) -> list[Outputs]:
        """Make one forward pass for each sample, or with none only load the model."""
        if len(self.parts) == 1:
            return self._run_part(self.model, samples)
        known = [dict(feed) for feed in samples]
        for part in filter(lambda part: part.graph.output, self.parts):
            feeds = [{v.name: k[v.name] for v in part.graph.input if v.name in k} for k in known]
            for values, outputs in zip(known, self._run_part(part, feeds), strict=True):
                values.update(outputs)
        return [{v.name: values[v.name] for v in self.model.graph.output} for values in known]

    def find_failure(self, samples: Sequence[Feed] = ()) -> SessionError | None:
        try:
            self.run(samples)
        except SessionError as error:
            return error
        return None

    def _run_part(self, part: ModelProto, feeds: Sequence[Feed]) -> list[Outputs]:
        runtime = self.runtime
        if (child := runtime.children[-1]).task is not self:
            child = runtime.children[0]
            child.send(self, runtime.prepare(part, self.store, feeds, self.as_written))
        child.receive(runtime.time_limit, loading=True)
        limit = self.time_limit or runtime.time_limit * max(len(feeds), 1)
        outputs: list[Outputs] = child.receive(limit, loading=False)
        return outputs
