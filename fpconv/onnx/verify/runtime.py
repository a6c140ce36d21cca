"""Running skeletons in onnxruntime, in a child process, from a scratch folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

from onnx import ModelProto, helper

from fpconv.core.errors import first_line
from fpconv.graph.edit import copied, domain_of, nodes_in, opsets_of
from fpconv.graph.schemas import signature_of
from fpconv.onnx.store import Store
from fpconv.onnx.verify.child import Child, borrowed_child
from fpconv.onnx.verify.parts import parts_of
from fpconv.onnx.writer import DataFile, in_place

Feed = dict[str, Any]

TIME_LIMIT = 120.0  # seconds to load a model or run it on one sample, and again for each GB


class RunError(Exception):
    """onnxruntime's complaint, without its codes and source lines. `detail` has all of it."""

    def __init__(self, error: object) -> None:
        self.detail = str(error)
        text = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", self.detail
        )
        text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\) ?(const )?(\[with .*?\] )?|\S+ )", "", text)
        text = re.sub(r"Non-zero status code returned while running|Status Message:", "", text)
        super().__init__(first_line(Exception(" ".join(text.split()))))


class LoadError(RunError):
    """The model would not even load."""


class TooSlowError(RunError):
    """The run was stopped at its time limit."""


class Runtime:
    def __init__(
        self, folder: Path, child: Child, spare: Child | None, store: Store, threads: int | None
    ) -> None:
        self._folder, self._child, self._threads = folder, child, threads or 0
        self._spare = spare
        self._early: tuple[ModelProto, Child] | None = None
        self.store, self._data = store, DataFile(store)
        self._limit = TIME_LIMIT * (1 + store.size // 10**9)
        self.runs, self._numbers = 0, count()
        self.parts = 1  # in which the last model was run

    def try_defaults(self, model: ModelProto, feeds: Sequence[Feed] = ()) -> RunError | None:
        """What goes wrong when a model is used as its users will, with every optimisation."""
        try:
            self._in_parts(model, feeds, None, as_written=False)
        except RunError as error:
            return error
        return None

    def begin_defaults(self, model: ModelProto, feeds: Sequence[Feed]) -> None:
        """Start on what `try_defaults` will probably be asked, in a second process."""
        if self._spare and len(parts_of(model)) == 1:
            self.drop_early()
            self._send(self._spare, model, feeds, as_written=False)
            self._early = model, self._spare

    def drop_early(self) -> None:
        if self._early:
            self._early[1].stop()
            self._early = None

    def run(self, model: ModelProto, feeds: Sequence[Feed], limit: float | None) -> list[list[Any]]:
        """The outputs for each feed, node by node as written. `limit` is in seconds."""
        self.runs += 1
        return self._in_parts(_seeded(model), feeds, limit, as_written=True)

    def _in_parts(
        self, model: ModelProto, feeds: Sequence[Feed], limit: float | None, as_written: bool
    ) -> list[list[Any]]:
        parts, known = parts_of(model), [dict(feed) for feed in feeds]
        self.parts = len(parts)
        if len(parts) == 1:
            return self._request(model, feeds, limit, as_written)
        for part in filter(lambda part: part.graph.output, parts):
            given = [{v.name: k[v.name] for v in part.graph.input if v.name in k} for k in known]
            for values, outputs in zip(
                known, self._request(part, given, limit, as_written), strict=True
            ):
                values.update(
                    zip((label.name for label in part.graph.output), outputs, strict=True)
                )
        return [[values[label.name] for label in model.graph.output] for values in known]

    def _request(
        self, model: ModelProto, feeds: Sequence[Feed], limit: float | None, as_written: bool
    ) -> list[list[Any]]:
        if self._early and self._early[0] is model and not as_written:
            (_, child), self._early = self._early, None
        else:
            child = self._child
            self._send(child, model, feeds, as_written)
        self._answer(child, self._limit, LoadError, LoadError)
        results: list[list[Any]] = self._answer(
            child, limit or self._limit * max(len(feeds), 1), RunError, TooSlowError
        )
        return results

    def _send(
        self, child: Child, model: ModelProto, feeds: Sequence[Feed], as_written: bool
    ) -> None:
        if not (found := in_place(model, self.store)):
            data = f"weights{next(self._numbers)}"
            found = self._data.referring(model, data), self._folder.absolute()
            self._data.write(self._folder / data)
        child.send(
            (found[0].SerializeToString(), str(found[1]), list(feeds), as_written, self._threads)
        )

    def _answer(
        self, child: Child, seconds: float, failed: type[RunError], late: type[RunError]
    ) -> Any:
        try:
            result, message = child.receive(seconds)
        except TimeoutError as error:
            raise late(error) from error
        except ChildProcessError as error:
            raise failed(error) from error
        if message:
            raise failed(message)
        return result


def children_for(size: int, threads: int | None) -> int:
    """A second process is worth its start for a sizeable model, if there is memory for two."""
    return 2 if 1 << 24 < size < 1 << 30 and threads != 1 else 1


@contextmanager
def runtime_for(store: Store, scratch: Path | None, threads: int | None) -> Iterator[Runtime]:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="fpconv-", dir=scratch))
        count = children_for(store.size, threads)
        child, *spare = (stack.enter_context(borrowed_child()) for _ in range(count))
        runtime = Runtime(Path(folder), child, next(iter(spare), None), store, threads)
        stack.callback(runtime.drop_early)
        yield runtime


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
