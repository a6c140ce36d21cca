"""What `--resume` finds in a staging folder.

stamp.json         the sources' files and the options
done/NAME/*.json   the results of one batch of files, written once those are safely staged
work/              files being written
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fpconv import __version__
from fpconv.casting.plan import TensorFile
from fpconv.casting.write import FileResult
from fpconv.core.errors import Error, GateError, OutputError
from fpconv.core.reasons import Kind, Reason
from fpconv.core.stats import Norm, Stats
from fpconv.source.model import Model
from fpconv.storage.transaction import Output, remove
from fpconv.stream.report import TensorReport

VERSION = 4


class ClusterError(Error):
    """The cluster failed, and not the cast, so the finished files are worth keeping."""


class Journal:
    """The record of one output folder's finished files. `out` is where they are staged."""

    def __init__(self, root: Path, out: Path) -> None:
        self.out, self.work = out, root.absolute() / "work"
        self._done = root / "done" / out.name

    def _entry(self, files: Sequence[TensorFile]) -> Path:
        """Name a batch's entry after its first file, so that writing that anew replaces it."""
        return self._done / f"{hashlib.sha256(bytes(files[0].path)).hexdigest()}.json"

    def record(
        self, fingerprint: str, files: Sequence[TensorFile], results: Sequence[FileResult]
    ) -> None:
        rows = [
            [r.size, r.tensors, r.colliding, r.blurred, [*r.exponents.items()]] for r in results
        ]
        self._done.mkdir(parents=True, exist_ok=True)
        self._entry(files).write_text(json.dumps({fingerprint: rows}, default=_to_json))

    def recall(self, fingerprint: str, files: Sequence[TensorFile]) -> list[FileResult] | None:
        """Return a batch's results if both its entry and its files are whole, or else forget it."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            rows = json.loads(self._entry(files).read_bytes())[fingerprint]
            results = [_from_json(*row) for row in rows]
            sizes = [sum((self.out / p).stat().st_size for p in file.paths) for file in files]
            if sizes == [result.size for result in results]:
                return results
        self._entry(files).unlink(missing_ok=True)
        return None


def _to_json(record: TensorReport | Stats | Norm | Kind) -> Any:
    if isinstance(record, Norm):
        return record.peak, record.squares
    if isinstance(record, Kind):
        return record.name
    return [getattr(record, name) for name in record.__dataclass_fields__]


def _from_json(
    size: int, tensors: list[Any], colliding: Any, blurred: list[str], exponents: list[Any]
) -> FileResult:
    def stats(fields: list[Any]) -> Stats:
        fields[-2:] = (Norm(*norm) for norm in fields[-2:])
        return Stats(*fields)

    reports = [TensorReport(*fields) for fields in tensors]
    for tensor, (_, shape, _, _, reason, measured, _, _, on_load) in zip(
        reports, tensors, strict=True
    ):
        tensor.shape, tensor.stats = tuple(shape), stats(measured)
        tensor.reason = reason and Reason(Kind[reason[0]], reason[1])
        tensor.on_load = on_load and stats(on_load)
    return FileResult(size, reports, colliding, blurred, Counter(dict(exponents)), was_resumed=True)


@contextmanager
def resumable(
    output: Output, models: Sequence[Model], options: str, resume: bool
) -> Iterator[None]:
    """Stamp a staging folder, or check its stamp, and keep its finished files if the cast stops.

    They outlive an interruption, and any failure of a cast that asked to resume.
    """
    staging = output.staging
    sources = hashlib.sha256()
    for model in models:
        for name, state in model.files.states():
            sources.update(ascii((os.path.abspath(name), state)).encode())  # noqa: PTH100
    stamp = {
        "the source": sources.hexdigest(),
        "the options": options,
        "fpconv's version": [__version__, VERSION],
    }
    path, earlier = staging.root / "stamp.json", None
    with suppress(OSError, ValueError):
        earlier = json.loads(path.read_bytes())
    if not isinstance(earlier, dict):
        if resume:  # nothing vouches for what is there
            staging.clear()
            staging.new.mkdir()
    elif changed := [what for what in stamp if earlier.get(what) != stamp[what]]:
        output.keep = True
        raise OutputError(
            f"{staging.label}: cannot resume, as {' and '.join(changed)} changed since the "
            "interrupted cast; leave out --resume to start over"
        )
    remove(staging.root / "work")
    path.write_text(json.dumps(stamp))
    try:
        yield
    except BaseException as error:
        finished = any(staging.root.glob("done/*/*.json"))
        interrupted = isinstance(error, KeyboardInterrupt | ClusterError)
        output.keep = finished and (resume or interrupted) and not isinstance(error, GateError)
        if output.keep:
            remove(staging.root / "work")
            error.add_note(f"--resume goes on from the files kept in {staging.root.name}")
        raise
