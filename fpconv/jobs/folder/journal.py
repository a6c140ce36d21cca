"""The hidden folder in which a folder cast grows, and what `--resume` finds there.

stamp.json      the source's files and the options
out/            the output so far
done/N.json     shard N's result, written once the shard is safely in out/
work/           shards being written
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from fpconv import __version__
from fpconv.errors import GateError, OutputError, counted
from fpconv.jobs.folder.workers import ClusterError
from fpconv.kernels.stats import Norm, Stats
from fpconv.models.folder import Folder
from fpconv.pipeline.options import CastOptions
from fpconv.pipeline.publish import remove, staging_path, writing
from fpconv.pipeline.report import TensorReport
from fpconv.pipeline.shard import ShardResult


class Journal:
    def __init__(self, root: Path) -> None:
        self.root, self.out, self.work = root, root / "out", root / "work"
        self._done = root / "done"

    def record(self, shard: int, result: ShardResult) -> None:
        tensors = [astuple(tensor) for tensor in result.tensors]
        entry = [tensors, result.colliding, result.size, list(result.exponents.items())]
        (self._done / f"{shard}.json").write_text(json.dumps(entry))

    def finished(self, shard: int, path: Path) -> ShardResult | None:
        """None unless both the record and the shard are whole."""
        with suppress(OSError, ValueError, TypeError):
            tensors, colliding, size, exponents = json.loads(
                (self._done / f"{shard}.json").read_bytes()
            )
            if path.stat().st_size == size:
                reports = [_tensor_report(*tensor) for tensor in tensors]
                return ShardResult(reports, colliding, size, Counter(dict(exponents)))
        return None

    def count_finished(self) -> int:
        return sum(1 for _ in self._done.glob("*.json"))

    def begin(self, stamp: dict[str, Any], resume: bool, destination: Path) -> None:
        path, earlier = self.root / "stamp.json", None
        with suppress(OSError, ValueError):
            earlier = json.loads(path.read_bytes())
        if resume and isinstance(earlier, dict):
            if changed := [what for what in stamp if earlier.get(what) != stamp[what]]:
                raise OutputError(
                    f"{destination}: cannot resume, as {' and '.join(changed)} changed since the "
                    "interrupted cast; leave out --resume to start over"
                )
        else:
            remove(self._done)
            remove(self.out)
        remove(self.work)
        for folder in (self.out, self.work, self._done):
            folder.mkdir(exist_ok=True)
        path.write_text(json.dumps(stamp))


def _tensor_report(
    name: str,
    shape: list[int],
    source: str,
    target: str,
    kept: str | None,
    stats: list[Any],
    scaled: bool,
) -> TensorReport:
    stats[-2:] = (Norm(*norm) for norm in stats[-2:])
    return TensorReport(name, tuple(shape), source, target, kept, Stats(*stats), scaled)


def stamp_of(folder: Folder, options: CastOptions) -> dict[str, Any]:
    files = folder.files
    sources = {}
    for relative in (*files.weights, *files.indexes, *files.onnx, *files.copied):
        status = (folder.root / relative).stat()
        sources[str(relative)] = [status.st_size, status.st_mtime_ns]
    return {
        "the source": [str(folder.root.resolve()), sources],
        "the options": repr(replace(options, backend="auto", threads=None, fail_on=())),
        "fpconv's version": __version__,
    }


@contextmanager
def journalled(destination: Path, stamp: dict[str, Any], resume: bool) -> Iterator[Journal]:
    """Finished shards outlive an interruption, and any failure of a cast that asked to resume."""
    journal = Journal(staging_path(destination, "partial").absolute())
    with writing(destination):
        if journal.root.is_symlink():
            journal.root.unlink()
        journal.root.mkdir(exist_ok=True)
        with _alone_in(journal.root, destination):
            keep = resume
            try:
                journal.begin(stamp, resume, destination)
                yield journal
                keep = False
            except BaseException as error:
                interrupted = isinstance(error, KeyboardInterrupt | ClusterError)
                finished = journal.count_finished()
                keep = finished > 0 and (resume or interrupted) and not isinstance(error, GateError)
                if keep and "cannot resume" not in str(error):
                    error.add_note(
                        f"--resume goes on from the {counted(finished, 'shard')} kept in "
                        f"{journal.root.name}"
                    )
                raise
            finally:
                remove(journal.work if keep else journal.root)


@contextmanager
def _alone_in(root: Path, destination: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, however it dies."""
    with (root / "lock").open("wb") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise OutputError(
                    f"{destination}: another cast is writing it; wait for that one"
                ) from None
            except OSError:  # a file system without locks
                pass
        else:
            file.close()  # Windows could not remove it otherwise
        yield
