"""Our end of the process that runs onnxruntime, where a crash or a hang is only a finding.

Starting one takes longer than verifying a small model, so an idle one waits for the next.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_idle: defaultdict[int, list["Child"]] = defaultdict(
    list
)  # by our own process id, so that a fork starts its own


class Child:
    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def send(self, request: Any) -> None:
        if self._process.poll() is not None:
            self.stop()
            self._start()
        assert self._process.stdin
        wire = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        with suppress(BrokenPipeError):  # `receive` reports it
            self._process.stdin.write(wire)
            self._process.stdin.flush()

    def receive(self, seconds: float) -> Any:
        """Raises TimeoutError after so many seconds, or ChildProcessError if the child dies."""
        process, late = self._process, threading.Event()

        def give_up() -> None:
            late.set()
            process.kill()

        assert process.stdout
        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            return pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = process.wait()
        finally:
            timer.cancel()
        if late.is_set():
            raise TimeoutError(f"it ran for over {seconds:.3g} s")
        cause = signal.strsignal(-status) if status < 0 else f"exit code {status}"
        raise ChildProcessError(f"onnxruntime crashed: {cause}")

    def stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


@contextmanager
def borrowed_child() -> Iterator[Child]:
    idle = _idle[os.getpid()]
    try:
        child = idle.pop()
    except IndexError:
        child = Child()
    try:
        yield child
    except BaseException:
        child.stop()  # it may be in the middle of a run
        raise
    if idle:
        child.stop()
    else:
        idle.append(child)


def start_children(count: int) -> None:
    """So that they import onnxruntime while we plan."""
    idle = _idle[os.getpid()]
    idle += [Child() for _ in range(count - len(idle))]


@atexit.register
def _stop_idle() -> None:
    for child in _idle.pop(os.getpid(), ()):
        child.stop()
