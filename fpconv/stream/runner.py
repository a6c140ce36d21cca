"""The one pass over the data: read a chunk, run kernels on it, and perhaps write the result."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple

from fpconv.containers.base import Tensor, Write
from fpconv.core.formats import Format
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion, Noise, Words
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.threads import map_on_threads, scratch

if TYPE_CHECKING:
    from fpconv.kernels.profile import Profile, Profiler

Advance = Callable[[int], None]  # source bytes just finished; called from any thread

_SPAN = 16 * CHUNK  # one thread's share of a tensor at a time
_SMALL = 2048  # tensors up to this size share a chunk, as a call would cost more than their values
_BATCH = 1 << 15


class Job(NamedTuple):
    """The work on one tensor."""

    tensor: Tensor
    conversions: tuple[Conversion, ...]
    write: Write | None = None
    copy: bool = False  # write the source's own words, and not the last conversion's
    encode: Callable[[int, Words], Stats] | None = None  # (start, words), in place of conversions
    granule: int = 1  # `encode` takes whole multiples of this many values

    @property
    def chunk(self) -> int:
        return max(CHUNK // self.granule, 1) * self.granule


class Piece(NamedTuple):
    """A range of the values of one job, which is given by its index."""

    job: int
    start: int
    size: int


class Measured(NamedTuple):
    stats: tuple[Stats, ...]  # one for each conversion
    profile: Profile | None


@dataclass(eq=False)
class Runner:
    """Holds the kernels of a whole task, which may call `run` once for each file."""

    backend: str = "auto"
    threads: int | None = None
    seed: int | None = None  # for stochastic rounding
    profile: bool = False
    advance: Advance | None = None
    _kernels: dict[Conversion, Kernel] = field(default_factory=dict)
    _profilers: dict[object, Profiler] = field(default_factory=dict)

    def prepare(self, jobs: Iterable[Job]) -> None:
        """Pick back ends by the size of all the jobs. `run` does so for what is new to it."""
        sizes: Counter[tuple[Conversion, ...]] = Counter()
        sources: Counter[Format | None] = Counter()
        # Neighbours are mostly alike, and comparing them is far quicker than hashing each.
        for kind, alike in groupby(jobs, lambda job: (job.conversions, job.tensor.dtype.format)):
            count = sum(job.tensor.count for job in alike if job.tensor.count > _SMALL)
            sizes[kind[0]] += count
            sources[kind[1]] += count
        for conversions, elements in sizes.items():
            for conversion in conversions:
                if conversion in self._kernels:  # the calls for many small files add up too
                    self._kernels[conversion].expect(0)
                else:
                    self._kernels[conversion] = Kernel(conversion, self.backend, elements)
        if not self.profile:
            return
        from fpconv.kernels.profile import Profiler

        for source, elements in sources.items():
            if source and source not in self._profilers:
                self._profilers[source] = Profiler(source, self.backend, elements)

    def take_exponents(self) -> Counter[int]:
        """Count the exponents of all that was profiled since the last call."""
        return sum((Counter(p.take_exponents()) for p in self._profilers.values()), Counter())

    def run(self, jobs: Sequence[Job], *, in_order: bool = False) -> list[Measured]:
        self.prepare(jobs)
        tasks = list(_tasks(jobs, in_order))
        is_brief = sum(job.tensor.count for job in jobs) <= _BATCH  # a thread takes longer to start
        threads = 1 if in_order or is_brief else self.threads
        done = map_on_threads(lambda task: self._task(jobs, task), tasks, threads)
        parts = defaultdict(list)
        for pieces, results in zip(tasks, done, strict=True):
            for piece, result in zip(pieces, results, strict=True):
                parts[piece.job].append(result)
        return [self._total(job, parts[index]) for index, job in enumerate(jobs)]

    def _total(self, job: Job, parts: list[Measured]) -> Measured:
        """Add up a job's parts, always in one order, so that threads do not change a digit."""
        if len(parts) == 1:
            return parts[0]
        columns = len(job.conversions) + bool(job.encode)
        stats = (Stats.total(part.stats[n] for part in parts) for n in range(columns))
        profiles = [part.profile for part in parts if part.profile]
        return Measured(tuple(stats), profiles[0].total(profiles) if profiles else None)

    def _task(self, jobs: Sequence[Job], pieces: list[Piece]) -> list[Measured]:
        if len(pieces) > 1:
            results = self._chunk(jobs, pieces)
        elif self._is_plain_cast(job := jobs[pieces[0].job]):
            kernel = self._kernels[job.conversions[0]]
            results = [
                Measured((kernel.convert_chunks(self._move_chunks(job, pieces[0], kernel)),), None)
            ]
        else:
            index, first, size = pieces[0]
            starts = range(first, first + size, step := jobs[index].chunk)
            chunks = ([Piece(index, start, min(step, first + size - start))] for start in starts)
            results = [self._total(jobs[index], [self._chunk(jobs, chunk)[0] for chunk in chunks])]
        if self.advance:
            tensors = (jobs[piece.job].tensor for piece in pieces)
            self.advance(sum(map(_bytes_of, tensors, pieces)))
        return results

    def _is_plain_cast(self, job: Job) -> bool:
        return len(job.conversions) == 1 and not (job.copy or job.encode or self.profile)

    def _move_chunks(
        self, job: Job, piece: Piece, kernel: Kernel
    ) -> Iterator[tuple[Words, Words, Noise | None]]:
        """Read each chunk, lend it to the kernel, and write the result.

        Nearly all values come this way, where a line costs ten times its usual: its code has left
        the cache by the next chunk.
        """
        stop, size = piece.start + piece.size, min(CHUNK, piece.size)
        buffer, out = scratch("in", kernel.in_type, size), scratch("out", kernel.out_type, size)
        for start in range(piece.start, stop, CHUNK):
            if stop - start < size:
                buffer, out = buffer[: stop - start], out[: stop - start]
            noise = self._noise(job.tensor, start) if kernel.stochastic else None
            yield job.tensor.read(start, buffer), out, noise
            if job.write:
                job.write(start, out)

    def _chunk(self, jobs: Sequence[Job], pieces: list[Piece]) -> list[Measured]:
        """Run one piece, or several whose jobs have the same type and conversions."""
        members = [jobs[piece.job] for piece in pieces]
        *starts, size = accumulate((piece.size for piece in pieces), initial=0)
        words = scratch("in", members[0].tensor.dtype.word, size)
        if len(pieces) == 1:
            words = members[0].tensor.read(pieces[0].start, words)
        else:
            for job, piece, start in zip(members, pieces, starts, strict=True):
                part = words[start : start + piece.size]
                if (got := job.tensor.read(0, part)) is not part:
                    part[:] = got

        if encode := members[0].encode:  # last, as it may read into the buffer that holds `words`
            (profile,) = self._profiles(members[0], words, starts, pieces[0].start)
            return [Measured((encode(pieces[0].start, words),), profile)]
        out, columns = words, []
        for conversion in members[0].conversions:
            kernel = self._kernels[conversion]
            out = scratch("out", kernel.out_type, size)
            noises = None
            if kernel.stochastic:
                noises = [
                    self._noise(job.tensor, p.start) for job, p in zip(members, pieces, strict=True)
                ]
            columns.append(kernel.convert_segments(words, out, starts, noises))
        for job, piece, start in zip(members, pieces, starts, strict=True):
            if job.write:
                job.write(piece.start, (words if job.copy else out)[start : start + piece.size])
        if not columns:
            return [Measured((), None)] * len(pieces)
        profiles = self._profiles(members[0], words, starts, pieces[0].start)
        return list(map(Measured, zip(*columns, strict=True), profiles))

    def _noise(self, tensor: Tensor, start: int) -> Noise:
        return Noise.at(self.seed or 0, (tensor.tied_to or tensor).local_name, start)

    def _profiles(
        self, job: Job, words: Words, starts: list[int], offset: int
    ) -> Sequence[Profile | None]:
        if not self.profile:
            return [None] * len(starts)
        profiles = self._profilers[job.tensor.dtype.format].profile(words, starts)
        first = profiles[0]
        first.first_nan = None if first.first_nan is None else first.first_nan + offset
        first.first_inf = None if first.first_inf is None else first.first_inf + offset
        return profiles


def _bytes_of(tensor: Tensor, piece: Piece) -> int:
    """Return a piece's size on disk, rounded so that a tensor's pieces add up to its own."""
    size, count = tensor.size, tensor.count
    return size * (piece.start + piece.size) // count - size * piece.start // count


def _tasks(jobs: Sequence[Job], in_order: bool) -> Iterator[list[Piece]]:
    """Cut the jobs into threads' tasks: spans of large tensors, and batches of small ones."""
    batches: dict[object, list[Piece]] = {}
    filled: Counter[object] = Counter()
    kinds: dict[object, int] = {}
    last, kind = None, 0
    for index, job in enumerate(jobs):
        count = job.tensor.count
        if (key := (job.tensor.dtype.word, job.conversions)) != last:
            last, kind = key, kinds.setdefault(key, len(kinds))
        alone = count > _SMALL or job.encode
        if in_order and (alone or kind not in batches):
            yield from batches.values()
            batches.clear()
        if alone:
            span = max(_SPAN // job.chunk, 1) * job.chunk
            yield from ([Piece(index, at, min(span, count - at))] for at in range(0, count, span))
        elif count:
            batches.setdefault(kind, []).append(Piece(index, 0, count))
            filled[kind] += count
            if filled[kind] >= _BATCH:
                yield batches.pop(kind)
                filled[kind] = 0
    yield from batches.values()


class Tally:
    """Turns bytes finished, from any thread, into calls of `progress(done, total)`."""

    def __init__(self, progress: Callable[[int, int], None] | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = threading.Lock()

    def extend(self, count: int) -> None:
        """Add to the total, as there are more bytes to read than was known."""
        self._total += count

    def __call__(self, count: int) -> None:
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(self._done, self._total)
