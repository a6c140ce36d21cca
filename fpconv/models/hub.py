"""`hf://org/model[@revision][/file]`: fetching the files that a job needs, and no others."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from fpconv.containers.base import ReadOptions
from fpconv.containers.detect import detect
from fpconv.containers.registry import CONTAINERS
from fpconv.errors import Error, InputError, UsageError, did_you_mean, first_line, needs_extra
from fpconv.models.folder import listed_shards
from fpconv.models.folder_files import is_index, left_out_warnings, sort_files
from fpconv.models.jsonfile import read_json_object
from fpconv.models.scaled.scheme import MODELOPT_FILE

_ADDRESS = re.compile(
    r"hf://(?P<repo>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_CONFIGS = ("config.json", MODELOPT_FILE)


class Fetched(NamedTuple):
    path: Path
    name: str
    files: frozenset[PurePosixPath] | None  # of a folder; the cache may hold more than these
    warnings: list[str]


def fetch(address: str, whole: bool) -> Fetched:
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise UsageError(f"{address}: not a hub address; write hf://org/model[@revision][/file]")
    with needs_extra("hub", f"{address}: the hub"):
        from huggingface_hub import errors

    try:
        repository = _Repository(parts["repo"], parts["revision"])
        return repository.fetch(address, PurePosixPath(parts["file"] or ""), whole)
    except Error:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"{address}: the model is gated; accept its terms, and run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{address}: no such model, or it is private; check the name, or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{address}: no such revision; check what follows the @") from error
    except Exception as error:  # the HTTP library, and so its errors, vary with the hub's version
        raise InputError(
            f"{address}: cannot fetch it ({first_line(error)}); check the name and the network"
        ) from error


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import constants, model_info

        self.name, self.revision = name, revision and unquote(revision)
        if constants.HF_HUB_OFFLINE:
            root = self.download([])
            names = [
                path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()
            ]
        else:
            info = model_info(name, revision=self.revision)
            names = [sibling.rfilename for sibling in info.siblings or ()]
        self.files = [PurePosixPath(name) for name in names]

    def download(self, files: Iterable[PurePosixPath]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(str(file)) for file in files]
        return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

    def fetch(self, address: str, inner: PurePosixPath, whole: bool) -> Fetched:
        if inner in self.files and not is_index(inner):
            return Fetched(self._one_file(inner), inner.name, None, [])
        folder = inner.parent if inner in self.files else inner
        inside = [file.relative_to(folder) for file in self.files if folder in file.parents]
        if not inside:
            nearest = did_you_mean(str(inner), map(str, self.files))
            raise InputError(f"{address}: the model has no such file{nearest}; check the name")
        files = sort_files(inside)
        if inner in self.files:
            index = self.download([inner]) / inner
            files.indexes, files.onnx = [PurePosixPath(inner.name)], []
            files.weights = listed_shards(index, read_json_object(index), files.indexes[0])
        elif files.weights:
            files.left_out |= dict.fromkeys(
                files.onnx, "they were not fetched; name one to cast it"
            )
            files.onnx = []
        data = [file for file in inside if any(_is_data_of(file, model) for model in files.onnx)]
        exports = {file for file in inside if ".onnx" in file.name}
        others = [
            file
            for file in files.copied
            if file not in exports and (whole or file.name in _CONFIGS)
        ]
        wanted = frozenset((*files.weights, *files.indexes, *files.onnx, *data, *others))
        root = self.download(folder / file for file in wanted) / folder
        left_out = {file: why for file, why in files.left_out.items() if file not in wanted}
        name = folder.name or self.name.rpartition("/")[2]
        path = root / inner.name if inner in self.files else root
        return Fetched(path, name, wanted, left_out_warnings(left_out) if whole else [])

    def _one_file(self, file: PurePosixPath) -> Path:
        path = (
            self.download([file, *(other for other in self.files if _is_data_of(other, file))])
            / file
        )
        configs = [file.with_name(name) for name in _CONFIGS if file.with_name(name) in self.files]
        if configs and file.suffix == ".safetensors" and detect(path) == "safetensors":
            tensors = CONTAINERS["safetensors"].read(path, ReadOptions()).tensors
            if any(tensor.dtype.bits <= 8 for tensor in tensors):  # its config explains its scales
                self.download(configs)
        return path


def _is_data_of(file: PurePosixPath, model: PurePosixPath) -> bool:
    """Going by the names that exporters give to an ONNX model's external data."""
    return model.suffix == ".onnx" and (
        str(file).startswith(str(model)) or file == model.with_suffix(".data")
    )
