"""The files of a folder besides its weights: indexes, configs, and whatever is only copied."""

import copy
import shutil
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from fpconv.models.folder import Folder
from fpconv.models.jsonfile import objects_in, read_json_object, write_json
from fpconv.models.scaled.scheme import MODELOPT_FILE, update_config
from fpconv.pipeline.cast import PlannedCast
from fpconv.pipeline.plan import Step

# A config that names any other type, such as float8, no longer loads.
_CONFIG_TYPES = ("float16", "bfloat16", "float32", "float64")


class Companions:
    """Making this reads and checks every config, so that a broken one stops the cast early."""

    def __init__(self, folder: Folder, planned: PlannedCast) -> None:
        self.root = folder.root
        self.rewritten: dict[PurePosixPath, dict[str, Any]] = {}
        self.copied: list[PurePosixPath] = []
        steps = dict(zip(folder.files.weights, planned.steps, strict=True))
        scaled = {
            path: sum(bool(tensor.parts) for tensor in shard.tensors)
            for path, shard in zip(folder.files.weights, planned.model.shards, strict=True)
        }
        for index in folder.indexes:
            shards = {
                str(path.relative_to(index.path.parent)): steps[path] for path in index.shards
            }
            self.rewritten[index.path] = _updated_index(index.document, shards)
        for path in folder.files.copied:
            if path.name not in ("config.json", MODELOPT_FILE):
                self.copied.append(path)
                continue
            beside = [shard for shard in steps if shard.parent == path.parent]
            own = [step for shard in beside for step in steps[shard]]
            decoded = [step.tensor.local_name for step in own if step.tensor.parts]
            any_kept = len(decoded) < sum(scaled[shard] for shard in beside)
            original = read_json_object(self.root / path)
            config = copy.deepcopy(original)
            if path.name == MODELOPT_FILE:
                if decoded and not any_kept:
                    continue
                if decoded and isinstance(settings := config.get("quantization"), dict):
                    modules = [name.removesuffix(".weight") for name in decoded]
                    settings["exclude_modules"] = [
                        *(settings.get("exclude_modules") or ()),
                        *modules,
                    ]
            else:
                if decoded:
                    update_config(config, decoded, any_kept)
                _set_dtype(config, _dtype_of(own))
            if config == original:
                self.copied.append(path)
            else:
                self.rewritten[path] = config

    @property
    def size(self) -> int:
        return sum((self.root / path).stat().st_size for path in (*self.copied, *self.rewritten))

    def write(self, out: Path) -> None:
        for path in (*self.copied, *self.rewritten):
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            if path in self.rewritten:
                write_json(out / path, self.rewritten[path])
            else:
                shutil.copyfile(self.root / path, out / path)


def _updated_index(document: dict[str, Any], shards: dict[str, list[Step]]) -> dict[str, Any]:
    steps = [step for members in shards.values() for step in members]
    metadata = (document.get("metadata") or {}) | {
        "total_size": sum(step.stored.size_of(step.tensor.count) for step in steps)
    }
    if "total_parameters" in metadata and any(step.tensor.parts for step in steps):
        metadata["total_parameters"] = sum(step.tensor.count for step in steps)
    weight_map = {
        step.tensor.local_name: name for name, members in shards.items() for step in members
    }
    return document | {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}


def _dtype_of(steps: list[Step]) -> str | None:
    """The type that most of the converted values have."""
    values: Counter[str] = Counter()
    for step in steps:
        if step.target:
            values[step.stored.name] += step.tensor.count
    chosen = max(values, key=values.__getitem__, default=None)
    return chosen if chosen in _CONFIG_TYPES else None


def _set_dtype(config: dict[str, Any], dtype: str | None) -> None:
    for node in objects_in(config):
        for key in ("dtype", "torch_dtype"):
            if dtype and str(node.get(key)).removeprefix("torch.") in _CONFIG_TYPES:
                node[key] = dtype
