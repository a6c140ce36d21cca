"""The check that every set of weights in an output's folder agrees with the config that loads it.

A folder has one config.json for all of its variants and containers. New weights may land under an
old config, and old weights may stay under a new one.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fpconv.casting.passes.configs import config_for
from fpconv.casting.plan import Measurements, Plan, Step, by_subfolder
from fpconv.casting.publish import place_of
from fpconv.containers.base import ReadOptions
from fpconv.containers.detect import detect
from fpconv.core.errors import InputError, OutputError
from fpconv.quant import CONFIG_KEYS, may_hold_scales
from fpconv.source.loaders import LOADER_NAME, is_index, weights_of
from fpconv.storage.jsonfile import CONFIG, DTYPE_KEYS, read_json_object

Config = dict[str, Any]

# The endings of settings that do not change what weights compute. Any other setting may.
_HARMLESS = (*DTYPE_KEYS, "_name_or_path", "_version", "_token_id", "use_cache")


def check_agreement(plan: Plan, measured: Measurements, staged: Path | None = None) -> None:
    """Raise OutputError if publishing would leave weights under a config that does not fit them.

    Before there is a `staged` output, this can only compare configs. Then it reads headers too.
    """
    path, is_folder = plan.destination.path, plan.destination.is_folder
    assert path
    place = place_of(plan)
    going = {*place.files, *place.stale}
    for subfolder, steps in by_subfolder(plan.steps).items():
        folder = path / subfolder if is_folder else path.parent
        names = [f.path.name for f in plan.files if f.path.parent == subfolder]
        new = _loaded_sets(names if is_folder else [path.name])
        # A link that stands where the output goes is replaced, and what it leads to stays apart.
        exists = folder.is_dir() and not (is_folder and path.is_symlink())
        old = None
        with suppress(InputError):  # nothing loads under a missing or damaged config
            old = read_json_object(folder / CONFIG) if exists else None
        needed = config_for(plan, subfolder / CONFIG, steps, measured)
        is_rewritten = any(file.path == subfolder / CONFIG for file in plan.side_files)
        if (final := needed if is_rewritten else old) is None:
            continue
        staged_in = staged and (staged / subfolder if is_folder else staged.parent)
        for name, files in new.items():
            paths = [staged_in / file for file in files] if staged_in else []
            if why := _compare(needed, final) or _inspect(paths, final):
                raise OutputError(
                    f"{folder / name}: it would not load under the {CONFIG} there, as {why}; "
                    "cast the model's whole folder to a new one, with -o NEW/"
                )
            if ruined := _ruined_by(final, steps, measured):
                raise OutputError(
                    f"{folder / name}: the {CONFIG} there would have {ruined} narrowed and "
                    "destroyed on loading; use --to bf16, or cast to a new folder"
                )
        present = os.listdir(folder) if exists and final != old else []  # noqa: PTH208
        for name, files in _loaded_sets(n for n in present if folder / n not in going).items():
            with suppress(InputError):  # a damaged file loads under no config
                why = _compare(old, final) if old else _inspect([folder / f for f in files], final)
                if why:
                    raise OutputError(
                        f"{folder / name}: it would no longer load under the new {CONFIG}, as "
                        f"{why}; remove it, or cast to a new folder with -o NEW/"
                    )


def _loaded_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the files that a loader would open under config.json, by their set's name."""
    sets = defaultdict(list)
    for path in map(PurePosixPath, sorted(names)):
        named = LOADER_NAME.fullmatch(weights_of(path).name)
        if named and named["base"] != "adapter_model" and not is_index(path):
            sets[named[0]].append(path.name)
    return sets


def _compare(needed: Config | None, final: Config) -> str | None:
    """Name the first setting in which a config differs from the one that some weights need."""
    return next(_differences(needed, final), None) if needed else None


def _differences(needed: Config, final: Config) -> Iterator[str]:
    for key in CONFIG_KEYS:
        if (needed.get(key) or None) != (final.get(key) or None):
            what = "other" if needed.get(key) and final.get(key) else "no" * (not needed.get(key))
            yield f"the weights need {what or 'a'} {key}"
    # A setting that one lacks is at its default, which libraries write out or not by their version.
    for key, value in needed.items():
        other = final.get(key, value)
        if isinstance(value, dict) and isinstance(other, dict):
            yield from _differences(value, other)
        elif value != other and not key.endswith(_HARMLESS):
            yield f"the weights need {key} to be {value!s:.40}, and not {other!s:.40}"


def _inspect(paths: list[Path], config: Config) -> str | None:
    """Say how the tensors in some files, and a config, disagree about scales."""
    with ExitStack() as stack:
        shards = [detect(path).read(path, ReadOptions()) for path in paths]
        for shard in shards:
            stack.callback(shard.release)
        tensors = (tensor for shard in shards for tensor in shard.tensors)
        if not (
            paths and (any(map(config.get, CONFIG_KEYS)) or may_hold_scales(tensors, paths[0]))
        ):
            return None
        from fpconv.quant.reading import find_disagreement

        return find_disagreement(shards, config)


def _ruined_by(config: Config, steps: list[Step], measured: Measurements) -> str | None:
    """Name a kept tensor that would not survive the config's dtype, if there is one."""
    stated = {str(config.get(key)).removeprefix("torch.") for key in DTYPE_KEYS}
    narrowed = (s for s in steps if s.weights.loader.follows_config and str(s.loaded_as) in stated)
    return next((s.tensor.name for s in narrowed if s.tensor.name in measured.ruined_on_load), None)
