"""What `--resume` finds in a staging folder.

stamp.json        the sources' files and the options
done/NAME/N.json  the results of lot N, written once its files are safely staged
work/             files being written
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fpconv import __version__
from fpconv.casting.shard import ShardResult
from fpconv.casting.workers import ClusterError
from fpconv.core.errors import GateError, OutputError
from fpconv.core.stats import Norm, Stats
from fpconv.storage.staging import remove
from fpconv.storage.transaction import Output
from fpconv.stream.report import TensorReport

VERSION = 2


class Journal:
    """Of one output folder. `out` is where its files are staged."""

    def __init__(self, root: Path, out: Path) -> None:
        self.out, self.work = out, root.absolute() / "work"
        self._done = root / "done" / out.name

    def record(self, lot: int, results: Mapping[Path, ShardResult]) -> None:
        entries = {
            self._name(path): [
                result.tensors,
                result.colliding,
                result.size,
                list(result.exponents.items()),
            ]
            for path, result in results.items()
        }
        self._done.mkdir(parents=True, exist_ok=True)
        (self._done / f"{lot}.json").write_text(json.dumps(entries, default=_fields))

    def _name(self, path: Path) -> str:
        return str(path).removeprefix(str(self.out))

    def finished(self, lot: int, paths: Sequence[Path]) -> list[ShardResult] | None:
        """None unless both the record and the files are whole."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            entries = json.loads((self._done / f"{lot}.json").read_bytes())
            results = [_result(*entries[self._name(path)]) for path in paths]
            if [path.stat().st_size for path in paths] == [result.size for result in results]:
                return results
        return None


def _fields(record: TensorReport | Stats) -> list[Any]:
    return [getattr(record, name) for name in record.__dataclass_fields__]


def _result(tensors: list[Any], colliding: Any, size: int, exponents: list[Any]) -> ShardResult:
    def stats(fields: list[Any]) -> Stats:
        fields[-2:] = (Norm(*norm) for norm in fields[-2:])
        return Stats(*fields)

    reports = [TensorReport(*fields) for fields in tensors]
    for tensor, fields in zip(reports, tensors, strict=True):
        tensor.shape, tensor.stats = tuple(tensor.shape), stats(fields[5])
        tensor.on_load = fields[8] and stats(fields[8])
    return ShardResult(reports, colliding, size, Counter(dict(exponents)))


@contextmanager
def resumable(output: Output, options: str, resume: bool) -> Iterator[None]:
    """Finished files outlive an interruption, and any failure of a cast that asked to resume."""
    staging = output.staging
    sources = {
        str(path.absolute()): list(known[:3])
        for model in output.sources
        for path, known in model.files.items()
        if known
    }
    stamp = {
        "the source": sources,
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
