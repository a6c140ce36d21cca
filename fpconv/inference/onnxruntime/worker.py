"""The child process that runs onnxruntime. It is run as a script, and imports nothing of ours.

It reads pickled requests from standard input. To each it answers twice, once the model is loaded
and once it has run, with a result and an error message of which one is None.
"""

import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from typing import Any, BinaryIO

_FATAL_ONLY = 4


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """Queue requests, and stop any run once the pipe closes, as it does however the parent ends."""
    with suppress(Exception):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)


def _serve(
    answers: BinaryIO, model: bytes, folder: str, feeds: list[Any], as_written: bool, threads: int
) -> None:
    import onnxruntime

    def answer(result: Any, error: str | None = None) -> None:
        answers.write(pickle.dumps((result, error), pickle.HIGHEST_PROTOCOL))
        answers.flush()

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", folder
    )
    if as_written:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The default order would put the probes last, and so hold every activation until then.
        settings.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        settings.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(
            model, settings, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        answer(None)
        names = [output.name for output in session.get_outputs()]
        results = [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
        del session  # which has the files mapped
        answer(results)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        answer(None, str(error) or type(error).__name__)


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the answers
    import onnxruntime  # while the parent is still planning

    onnxruntime.disable_telemetry_events()  # for Windows' own tracing, which reads no variable
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        _serve(answers, *requests.get())


if __name__ == "__main__":
    main()
