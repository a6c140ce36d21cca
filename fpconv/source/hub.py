"""`hf://org/model[@revision][/file]`: fetching the files that a job needs, and no others."""

import errno
import glob
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from logging import ERROR
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from fpconv.containers.base import ReadOptions
from fpconv.containers.detect import detect
from fpconv.containers.registry import container_by_extension, may_hold_numbers
from fpconv.core.errors import (
    Error,
    InputError,
    UsageError,
    did_you_mean,
    first_line,
    needs_extra,
    some_of,
)
from fpconv.core.gates import Unread
from fpconv.quant import CONFIG_FILES
from fpconv.source.folder import (
    is_dropped,
    left_out_warnings,
    listed_shards,
    rank_files,
    sort_files,
)
from fpconv.source.loaders import PIPELINE_INDEX, is_index
from fpconv.source.model import Model
from fpconv.storage.jsonfile import CONFIG, read_json_object

_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>model|dataset|space)s/(?=[^/@]+/))?(?P<repo>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_PREPARES_INPUT = re.compile(r"tokenizer|vocab|spiece|processor")
_BUSY = (429, 500, 502, 503, 504)
_PAUSES, _LONGEST_PAUSE = (1, 3, 9), 60  # seconds

Result = TypeVar("Result")


def fetch(address: str, options: ReadOptions, side_files: bool) -> Model:
    """Bring a model into the hub's cache, and return it with its weights not yet read."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise UsageError(f"{address}: not a hub address; write hf://org/model[@revision][/file]")
    with needs_extra("hub", f"{address}: the hub"):
        from huggingface_hub import constants

    # Unless told not to, the library reports what is installed here and which tools run it.
    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        repository = _Repository(
            address, parts["kind"] or "model", parts["repo"], parts["revision"]
        )
        return repository.fetch(PurePosixPath(parts["file"] or ""), options, side_files)
    except Error:
        raise
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        cause = _refusal(error, parts["kind"] or "model")
        cause = cause or f"cannot fetch it ({first_line(error)}); check the name and the network"
        raise InputError(f"{address}: {cause}") from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it, as the library wraps the hub's answer in its own."""
    while error:
        yield error
        error = error.__cause__


def _refusal(error: Exception, kind: str) -> str | None:
    """Give the cause and the way out of a failure that being online would not mend."""
    from huggingface_hub import errors

    for cause in _causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"the {kind} is gated; accept its terms on the hub, and run `hf auth login`"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"no such {kind}, or it is private; check the name, or run `hf auth login`"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "no such revision; check what follows the @"
        if _status_of(cause) in (401, 403):
            return "the hub denies access to it; run `hf auth login` with a token that may read it"
        if _status_of(cause) == 429:
            return "the hub is limiting requests; wait some minutes, or run `hf auth login`"
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            return f"cannot write to the hub's cache ({first_line(cause)}); point HF_HOME elsewhere"
    return None


def _status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retry(request: Callable[[], Result]) -> Result:
    """Make a request again while the hub is busy, after as long as it asks for, within reason."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            busy: Any = next((e for e in _causes(error) if _status_of(e) in _BUSY), None)
            if busy is None:
                raise
            asked = busy.response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
    return request()


class _Repository:
    """One commit of a model. A branch is resolved once, as it may move while we work."""

    def __init__(self, address: str, kind: str, name: str, revision: str | None) -> None:
        self.address, self.kind, self.name = address, kind, name
        self.root = _retry(partial(_snapshot, kind, name, revision and unquote(revision), []))
        listed = self._listing()
        self.is_listed = listed is not None
        if listed is None:
            cached = (path for path in self.root.rglob("*") if path.is_file())
            listed = [path.relative_to(self.root).as_posix() for path in cached]
        self.files = [PurePosixPath(file) for file in listed]

    def _listing(self) -> list[str] | None:
        import huggingface_hub as hub

        which: dict[str, Any] = {"repo_type": self.kind, "revision": self.root.name}
        with suppress(Exception):  # the cache has no list, or the library is too old to keep one
            return [file.path for file in hub.get_cached_repo_tree(self.name, **which)]
        with suppress(Exception):  # offline, or the hub is down
            return _retry(partial(hub.list_repo_files, self.name, **which))
        return None

    def _download(self, files: Iterable[PurePosixPath]) -> None:
        missing = sorted(str(file) for file in files if not (self.root / file).exists())
        try:
            if missing:
                _retry(partial(_snapshot, self.kind, self.name, self.root.name, missing))
        except OSError as error:
            if cause := _refusal(error, self.kind):
                raise InputError(f"{self.address}: {cause}") from error
            raise self._incomplete(missing, first_line(error)) from error
        if missing := [name for name in missing if not (self.root / name).exists()]:
            raise self._incomplete(missing)

    def _incomplete(self, missing: list[str], cause: str = "it cannot be reached") -> InputError:
        return InputError(
            f"{self.address}: the cache lacks {some_of(missing)}, and the hub did not give "
            f"{'it' if len(missing) == 1 else 'them'} ({cause.partition('. ')[0]}); retry online"
        )

    def fetch(self, inner: PurePosixPath, options: ReadOptions, side_files: bool) -> Model:
        if inner in self.files and not is_index(inner):
            return Model(self.address, self._one_file(inner), options, Path(inner.name))
        folder = inner.parent if inner in self.files else inner
        inside = [file.relative_to(folder) for file in self.files if folder in file.parents]
        if not inside:
            nearest = did_you_mean(str(inner), map(str, self.files))
            raise InputError(
                f"{self.address}: the {self.kind} has no such file{nearest}; check the name"
            )
        files = sort_files(file for file in inside if not is_dropped(file, options))
        if inner in self.files:
            self._download([inner])
            index = self.root / inner
            files.indexes, files.graphs = [PurePosixPath(inner.name)], []
            files.weights = listed_shards(index, read_json_object(index), files.indexes[0])
        elif files.weights:
            files.left_out |= dict.fromkeys(
                files.graphs, "they were not fetched; name one to cast it"
            )
            files.graphs = []
        data = [file for file in inside if any(_is_data_of(file, model) for model in files.graphs)]
        others = [file for file in files.copied if ".onnx" not in file.name]
        configs = (*CONFIG_FILES, PIPELINE_INDEX)
        # A data set or a distributed checkpoint has its values in other files.
        arrays = (f for f in others if (kind := container_by_extension(f)) and kind.is_data)
        own = set() if files.weights or files.graphs else {*arrays, *rank_files(others)}
        taken = [f for f in others if side_files or f.name in configs or f in own]
        wanted = frozenset((*files.weights, *files.indexes, *files.graphs, *data, *taken))
        self._download(folder / file for file in wanted)

        path = self.root / (inner if inner in self.files else folder)
        name = Path(folder.name or self.name.rpartition("/")[2])
        model = Model(self.address, path, options._replace(only=wanted), name)
        model.dropped_files = [options.prefix + str(f) for f in inside if is_dropped(f, options)]
        model.notices = left_out_warnings(
            {p: why for p, why in files.left_out.items() if p not in wanted}
        )
        model.unread_files = [
            Unread(options.prefix + str(file), "it was not fetched", left_out=True)
            for file in (*filter(may_hold_numbers, others), *files.unread(self.root))
            if file not in wanted and not is_index(file)
        ]
        if not self.is_listed:
            self._check_parts(folder, {file.parent for file in (*files.weights, *files.graphs)})
            if side_files and (config := folder / CONFIG) in self.files:
                is_transformers = "model_type" in read_json_object(self.root / config)
                if is_transformers and not any(_PREPARES_INPUT.search(f.name) for f in inside):
                    raise self._incomplete(["a tokenizer or a processor"])
            model.notices.append(
                "the hub cannot be reached and the cache does not list the model's files, so any "
                "that were never downloaded, such as a licence, are missing"
            )
        return model

    def _check_parts(self, folder: PurePosixPath, with_weights: set[PurePosixPath]) -> None:
        """Refuse a cache that lacks what its configs promise, where there is no list of files."""
        root = self.root / folder
        configured = {
            PurePosixPath(p.parent.relative_to(root).as_posix()) for p in root.glob(CONFIG)
        }
        missing = [f"the weights for {part / CONFIG}" for part in configured - with_weights]
        if (root / PIPELINE_INDEX).exists():
            missing = [
                f"{part}/"
                for part, entry in read_json_object(root / PIPELINE_INDEX).items()
                if isinstance(entry, list)
                and any(entry)
                and PurePosixPath(part) not in with_weights
                if not (root / part).is_dir() or (root / part / CONFIG).exists()
            ]
        if missing:
            raise self._incomplete(missing)

    def _one_file(self, file: PurePosixPath) -> Path:
        self._download([file, *(other for other in self.files if _is_data_of(other, file))])
        path = self.root / file
        configs = [file.with_name(n) for n in CONFIG_FILES if file.with_name(n) in self.files]
        container = container_by_extension(file)
        if configs and container and container.holds_scales and detect(path) == container:
            tensors = container.read(path, ReadOptions()).tensors
            if any(t.dtype.bits <= 8 or t.dtype.name == "int32" for t in tensors):
                self._download(configs)  # they explain its scales
        return path


def _snapshot(kind: str, name: str, revision: str | None, files: list[str]) -> Path:
    """Fetch files into the commit's folder. Fetching none still notes the branch in the cache."""
    from huggingface_hub import logging, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    settings = {"leave": False} if files else {"disable": True}
    with ExitStack() as stack:

        class TransientBar(tqdm):
            """The library would leave its bars on the terminal, and never closes some."""

            def __init__(self, *args: Any, **named: Any) -> None:
                super().__init__(*args, **named | settings)  # type: ignore[no-untyped-call]
                stack.callback(self.close)

        if not files:
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity(ERROR)  # or it warns that no file matches
        patterns = list(map(glob.escape, files))
        return Path(
            snapshot_download(
                name,
                repo_type=kind,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=TransientBar,
            )
        )


def _is_data_of(file: PurePosixPath, model: PurePosixPath) -> bool:
    """Whether a file is named as exporters name an ONNX model's external data."""
    return model.suffix == ".onnx" and (
        str(file).startswith(str(model)) or file == model.with_suffix(".data")
    )
