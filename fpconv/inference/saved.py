"""Which models a folder holds, going by its JSON files alone. This imports no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from fpconv.core.errors import Error, InputError
from fpconv.source.labels import command_line
from fpconv.source.loaders import PIPELINE_INDEX
from fpconv.source.model import Model
from fpconv.storage.jsonfile import CONFIG, objects_in, read_json_object

_MODEL_FILES = (CONFIG, "*.safetensors", "*.bin")
PYTHON_CALL = 'load it yourself, and call fpconv.check(model, inputs, to="fp16") in Python'


class OwnCodeError(InputError):
    """The model's class is not one that its library has."""


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A model that transformers or diffusers would load."""

    name: str  # its subfolder in a pipeline, or else empty
    folder: Path
    label: str  # for messages
    library: Literal["transformers", "diffusers"]
    config: dict[str, Any]
    listed_in: str = ""  # the module that its pipeline takes its class from

    @property
    def class_name(self) -> str:
        if self.library == "diffusers":
            return str(self.config["_class_name"])
        listed = self.config.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    def about(self, text: str) -> str:
        """Put its name before a remark, if it is one of several."""
        return f"{self.name}: {text}" if self.name else text

    @property
    def quantisation(self) -> str | None:
        settings = self.config.get("quantization_config")
        return (
            str(settings.get("quant_method")) if settings and isinstance(settings, dict) else None
        )

    @property
    def quantised_bits(self) -> int | None:
        """The width of its narrowest scaled weights."""
        if not self.quantisation:
            return None
        stated = (part.get("num_bits") for part in objects_in(self.config["quantization_config"]))
        usual = 4 if "fp4" in self.quantisation else 8
        return min((bits for bits in stated if isinstance(bits, int)), default=usual)


def find_models(folder: Path, label: str = "") -> list[SavedModel]:
    """List a folder's one model, or those of its pipeline. Raise InputError if none can be run."""
    label = label or str(folder)
    if not folder.is_dir():
        beside = (folder.parent / CONFIG).is_file()
        way_out = f"name its folder, {os.path.dirname(label) or '.'}" if beside else PYTHON_CALL  # noqa: PTH120
        raise InputError(f"{label}: weights alone do not say how a model is run; {way_out}")
    if (folder / ".metadata").is_file():
        raise InputError(
            f"{label}: no loader runs a distributed checkpoint; cast it to "
            f"FOLDER/model.safetensors, put its {CONFIG} beside that, and check FOLDER"
        )
    if not (folder / PIPELINE_INDEX).is_file():
        return [_saved_model("", folder, label)]
    listed = read_json_object(folder / PIPELINE_INDEX)
    models = []
    for child in sorted(folder.iterdir()):
        entry = listed.get(child.name)
        files = (file for pattern in _MODEL_FILES for file in child.glob(pattern))
        if isinstance(entry, list) and any(entry) and any(files):
            model = _saved_model(child.name, child, f"{label.rstrip('/')}/{child.name}")
            models.append(replace(model, listed_in=str(entry[0])))
    if not (models or (folder / CONFIG).is_file()):
        raise InputError(f"{label}: none of the models in {PIPELINE_INDEX} is here; download them")
    return models or [_saved_model("", folder, label)]  # the first pipelines had no subfolders


def find_models_of(source: Model) -> list[SavedModel]:
    return find_models(source.folder.root if source.folder else source.path, source.label)


def check_command(sources: Sequence[Model]) -> str | None:
    """Spell `fpconv check` of the source in float16, if that can run it."""
    source, *others = sources
    if others or not (source.folder and any(weights.loader.library for weights in source.sets)):
        return None
    try:
        models = find_models(source.path, source.label)
    except (Error, OSError):
        return None
    has_own_code = any("auto_map" in model.config for model in models)
    return None if has_own_code else command_line("check", sources, {"to": "fp16"})


def _saved_model(name: str, folder: Path, label: str) -> SavedModel:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{label}: it has no {CONFIG} to say how it is run; {PYTHON_CALL}")
    config = read_json_object(folder / CONFIG)
    if "_class_name" in config and "model_type" not in config:
        return SavedModel(name, folder, label, "diffusers", config)
    if isinstance(config.get("model_type"), str) or "auto_map" in config:
        return SavedModel(name, folder, label, "transformers", config)
    raise InputError(
        f"{label}: its {CONFIG} is not that of a transformers or diffusers model; {PYTHON_CALL}"
    )
