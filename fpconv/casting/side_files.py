"""The files of a folder besides its weights: indexes, configs, and whatever is only copied."""

import copy
import glob
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from fpconv.casting.weights import PlannedCast
from fpconv.core.errors import UsageError
from fpconv.quant.cleanup import CONFIG_FILES, config_after, runs_in_bfloat16_only
from fpconv.source.folder_files import weights_of
from fpconv.storage.jsonfile import CONFIG, read_json_object, write_json

EditConfig = Callable[[str, dict[str, Any]], None]  # given its path in the folder


class SideFiles:
    """Making this reads and checks every config, so that a broken one stops the cast early."""

    def __init__(self, planned: PlannedCast, edit: EditConfig | None = None) -> None:
        folder = planned.model.folder if planned.recipe.writes_config else None
        self.root = folder.root if folder else Path()
        self.rewritten = dict(planned.indexes)
        self.copied: list[PurePosixPath] = []
        # Loaders take a whole file before the shards of that name.
        taken = {name for file in planned.files for name in (file.path, weights_of(file.path))}
        is_data_set = all(shard.container in ("npy", "npz") for shard in planned.model.shards)
        for path in folder.files.copied if folder else ():
            if path in taken:
                raise UsageError(
                    f"{self.root / path}: its copy would take the place of the new weights; "
                    f"add --drop {shlex.quote(glob.escape(str(path)))}"
                )
            part = None if is_data_set else planned.parts.get(path.parent)
            if not (part and (path.name == CONFIG or (part.decoded and path.name in CONFIG_FILES))):
                self.copied.append(path)
                continue
            original = read_json_object(self.root / path)
            config = config_after(path.name, copy.deepcopy(original), part.decoded, part.kept)
            if config is not None and path.name == CONFIG:
                if not (part.kept and runs_in_bfloat16_only(config)):
                    part.set_dtype(config)
                if planned.scaled:
                    planned.scaled.describe(self.root / path.parent, config)
                if edit:
                    edit(str(path), config)
            if config == original:
                self.copied.append(path)
            elif config is not None:
                self.rewritten[path] = config

    @property
    def paths(self) -> list[PurePosixPath]:
        return [*self.copied, *self.rewritten]

    @property
    def size(self) -> int:
        return sum((self.root / path).stat().st_size for path in self.copied)

    def write(self, out: Path) -> None:
        for path in self.paths:
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            if path in self.rewritten:
                write_json(out / path, self.rewritten[path])
            else:
                _copy(self.root / path, out / path)


def _copy(source: Path, target: Path) -> None:
    """With the source's mode under the umask, as `cp` does, but never read-only."""
    target.unlink(missing_ok=True)
    target.touch(source.stat().st_mode & 0o777 | 0o200)
    shutil.copyfile(source, target)
