"""Running skeletons in onnxruntime, quietly, from a scratch folder."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

from onnx import ModelProto, helper

from fpconv.errors import first_line
from fpconv.onnx.graph.edit import copied, domain_of, nodes_in, opsets_of
from fpconv.onnx.graph.schemas import signature_of
from fpconv.onnx.graph.store import Store
from fpconv.onnx.graph.writer import DataFile

Feed = dict[str, Any]

_FATAL_ONLY = 4


class RunError(Exception):
    """onnxruntime's complaint, without its codes and source lines. `detail` has all of it."""

    def __init__(self, error: Exception) -> None:
        self.detail = str(error)
        text = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", self.detail
        )
        text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\) ?(const )?(\[with .*?\] )?|\S+ )", "", text)
        text = re.sub(r"Non-zero status code returned while running|Status Message:", "", text)
        super().__init__(first_line(Exception(" ".join(text.split()))))


class LoadError(RunError):
    """The model would not even load."""


class Runtime:
    def __init__(self, folder: Path, store: Store, threads: int | None) -> None:
        self._folder, self._data, self._threads = folder, DataFile(store), threads
        self.runs, self._numbers = 0, count()

    def try_loading(self, model: ModelProto) -> LoadError | None:
        """What goes wrong when a model is loaded as its users will, with every optimisation."""
        try:
            self._session(model, self._settings())
        except LoadError as error:
            return error
        return None

    def run(
        self, model: ModelProto, feeds: Sequence[Feed], patience: float | None = None
    ) -> list[list[Any]]:
        """The outputs for each feed, node by node as written. `patience` is in seconds."""
        import onnxruntime

        settings = self._settings()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The default order would put the probes last, and so hold every activation until then.
        settings.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        settings.add_session_config_entry("session.disable_prepacking", "1")
        session = self._session(_seeded(model), settings)
        control = onnxruntime.RunOptions()
        control.log_severity_level = _FATAL_ONLY
        self.runs += 1
        results: list[list[Any]] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                # Some kernels write into their inputs, as BatchNormalization does in training.
                results.extend(session.run(None, deepcopy(feed), control) for feed in feeds)
            except Exception as error:  # onnxruntime's errors have no base class of their own
                errors.append(error)

        # On a thread, so that Ctrl-C and the clock can stop a loop that never ends.
        worker = threading.Thread(target=work)
        worker.start()
        try:
            worker.join(patience)
            late = worker.is_alive()
        finally:
            control.terminate = True
            worker.join()
        if late or errors:
            cause = TimeoutError(f"it ran for over {patience:g} s") if late else errors[0]
            raise RunError(cause) from cause
        return results

    def _settings(self) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _FATAL_ONLY
        settings.intra_op_num_threads = self._threads or 0
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return settings

    def _session(self, model: ModelProto, settings: Any) -> Any:
        import onnxruntime

        path, data = self._folder / "model.onnx", f"weights{next(self._numbers)}"
        path.write_bytes(self._data.referring(model, data).SerializeToString())
        self._data.write(self._folder / data)
        try:
            return onnxruntime.InferenceSession(
                path, settings, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise LoadError(error) from error


@contextmanager
def runtime_for(store: Store, scratch: Path | None, threads: int | None) -> Iterator[Runtime]:
    with TemporaryDirectory(prefix="fpconv-", dir=scratch) as folder:
        yield Runtime(Path(folder), store, threads)


def _seeded(model: ModelProto) -> ModelProto:
    """Each random node gets a seed from its name, so that every run draws the same numbers."""
    seeded = copied(model)
    opsets = opsets_of(model)
    for node in nodes_in(seeded.graph):
        signature = signature_of(domain_of(node), node.op_type, opsets.get(domain_of(node), 1))
        is_random = signature and signature.is_standard and "seed" in signature.attributes
        if is_random and all(attribute.name != "seed" for attribute in node.attribute):
            seed = crc32(node.name.encode()) % (1 << 24)
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(helper.make_attribute("seed", value))
    return seeded
