"""What transformers and diffusers call a model's files, and do with its tensors on loading."""

import json
import re
from functools import cache
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

from fpconv.core.formats import Format
from fpconv.storage.jsonfile import DTYPE_KEYS, objects_in

PIPELINE_INDEX = "model_index.json"
# The names that transformers, diffusers and PEFT look for, with a variant such as fp16 or without.
LOADER_NAME = re.compile(
    r"(?P<base>(?:pytorch_|diffusion_pytorch_|adapter_)?model)(?:\.(?P<variant>[^.]+))?"
    r"\.(?:safetensors|bin)"
)
_SHARD_NUMBER = re.compile(r"[-.]\d+-of-\d+")


class Loader(NamedTuple):
    """What the library that a config names will do with the weights beside it."""

    library: str | None = None
    knows_architecture: bool = False  # so the two lists are complete
    float32: tuple[str, ...] = ()  # patterns for the tensors that it always holds in float32
    float32_for_range: tuple[str, ...] = ()  # and those that it spares from float16 alone
    in_pipeline: bool = False
    ties_weights: bool = True  # it finds a tied tensor under any one of its names

    @staticmethod
    def of(config: dict[str, Any], in_pipeline: bool = False) -> "Loader":
        table = _float32_modules()
        if isinstance(name := config.get("_class_name"), str):
            parts = table["diffusers"].get(name, ())
            patterns = tuple(rf"(^|\.){re.escape(part)}(\.|$)" for part in parts)
            return Loader("diffusers", True, patterns, (), in_pipeline, ties_weights=False)
        nodes = list(objects_in(config))
        kinds = [str(node["model_type"]) for node in nodes if "model_type" in node]
        if not (kinds or any(key in config for key in DTYPE_KEYS)):
            return Loader()
        lists = [table["transformers"].get(kind, {}) for kind in kinds]
        return Loader(
            "transformers",
            bool(kinds) and ("auto_map" not in config or any(lists)),
            tuple(pattern for entry in lists for pattern in entry.get("always", ())),
            tuple(pattern for entry in lists for pattern in entry.get("float16", ())),
            in_pipeline,
            ties_weights=all(node.get("tie_word_embeddings") is not False for node in nodes),
        )

    @property
    def follows_config(self) -> bool:
        """Whether it casts each tensor to the config's dtype unless it is told another."""
        return self.library == "transformers" and not self.in_pipeline

    def holds_in_float32(self, name: str, target: Format) -> bool:
        patterns = self.float32 + (self.float32_for_range if target.max_exponent < 32 else ())
        return any(re.search(pattern, name) for pattern in patterns)


@cache
def _float32_modules() -> dict[str, Any]:
    """Read the table that scripts/list_float32_modules.py makes from the libraries' source."""
    table: dict[str, Any] = json.loads(
        Path(__file__).with_name("float32_modules.json").read_bytes()
    )
    return table


def is_index(path: PurePath) -> bool:
    return re.search(r"\.index(\.\w+)?\.json$", path.name) is not None


def weights_of(path: PurePosixPath) -> PurePosixPath:
    """Name the set of weights that a shard or an index belongs to."""
    if ".index." in path.name:
        path = path.with_name(re.sub(r"(\.\w+)\.index(\.\w+)?\.json$", r"\2\1", path.name))
    return family(path)


def family(path: PurePosixPath) -> PurePosixPath:
    """Return the name that the shards of one set of weights have in common."""
    return path.with_name(_SHARD_NUMBER.sub("", path.name) or "_") if "-of-" in path.name else path


def is_plain(path: PurePosixPath) -> bool:
    """Whether a loader takes these weights when it is asked for no variant."""
    named = LOADER_NAME.fullmatch(weights_of(path).name)
    return bool(named and not named["variant"])


def plain_name(path: PurePosixPath) -> PurePosixPath:
    """Return what a loader's weights are called, whatever their variant and container."""
    return path.with_name(path.name.removeprefix("pytorch_").partition(".")[0])


def safetensors_twin(path: PurePosixPath) -> PurePosixPath:
    """Name the safetensors file that loaders would take in place of a .bin."""
    return path.with_name(path.name.removeprefix("pytorch_")).with_suffix(".safetensors")
