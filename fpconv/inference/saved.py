"""Which models a folder holds, going by its JSON files alone. This imports no torch."""

import json
import os
import re
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.detect import detect
from fpconv.core.errors import Error, InputError, first_line
from fpconv.source.labels import command_line
from fpconv.source.loaders import PIPELINE_INDEX
from fpconv.source.model import Model
from fpconv.source.source import HUB, open_source
from fpconv.storage.jsonfile import CONFIG, objects_in, read_json_object

_MODEL_FILES = (CONFIG, "*.safetensors", "*.bin")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# The steps of sentence-transformers that load no code by a name in their own configs.
_SENTENCE_STEP = re.compile(r"sentence_transformers(\.\w+)+\.(Pooling|Normalize|Dense|LayerNorm)")
PYTHON_CALL = 'load it yourself, and call fpconv.check(model, inputs, to="fp16") in Python'


class OwnCodeError(InputError):
    """The model's class is not one that its library has."""


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A model that transformers, diffusers or timm would load."""

    name: str  # its subfolder in a pipeline, or else empty
    folder: Path
    label: str  # for messages
    library: Literal["transformers", "diffusers", "timm"]
    config: dict[str, Any]
    listed_in: str = ""  # the module that its pipeline takes its class from
    adapter: Path | None = None  # a PEFT adapter's folder. The other fields are then its base's.
    auto_class: str = ""  # what loads the base for the adapter's task
    # What sentence-transformers runs after the model: each step's class and its subfolder.
    sentence_modules: tuple[tuple[str, str], ...] = ()
    file: Path | None = None  # a GGUF file. `folder` then has only what its metadata says.

    @property
    def class_name(self) -> str:
        if self.library == "diffusers":
            return str(self.config["_class_name"])
        if self.library == "timm":
            return str(self.config["architecture"])
        listed = self.config.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    def about(self, text: str) -> str:
        """Put its name before a remark, if it is one of several."""
        return f"{self.name}: {text}" if self.name else text

    @property
    def quantisation(self) -> str | None:
        settings = self.config.get("quantization_config")
        if not (settings and isinstance(settings, dict)):
            return None
        return str(settings.get("quant_method") or f"MLX's {settings.get('mode', 'affine')}")

    @property
    def quantised_bits(self) -> int | None:
        """The width of its narrowest scaled weights."""
        if not self.quantisation:
            return None
        stated = (
            part.get("num_bits", part.get("bits"))
            for part in objects_in(self.config["quantization_config"])
        )
        usual = 4 if "fp4" in self.quantisation else 8
        return min((bits for bits in stated if isinstance(bits, int)), default=usual)


def find_models(folder: Path, label: str = "") -> list[SavedModel]:
    """List a folder's one model, or those of its pipeline. Raise InputError if none can be run."""
    label = label or str(folder)
    if folder.is_file() and (container := detect(folder, raw_allowed=True)).holds_model:
        return [_restore_model(container.read(folder, ReadOptions()), label)]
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
    if (source.path / _ADAPTER_CONFIG).exists():  # a tip must not fetch its base
        return None
    try:
        models = find_models(source.path, source.label)
    except (Error, OSError):
        return None
    has_own_code = any("auto_map" in model.config for model in models)
    return None if has_own_code else command_line("check", sources, {"to": "fp16"})


def is_causal(source: Model) -> bool:
    """Whether a folder's config names a causal language model that needs no code of its own."""
    path = source.folder and source.folder.root / CONFIG
    config = read_json_object(path) if path and path.is_file() else {}
    names = map(str, config.get("architectures") or ())
    return "auto_map" not in config and any(
        n.endswith(("ForCausalLM", "LMHeadModel")) for n in names
    )


def _restore_model(file: Checkpoint, label: str) -> SavedModel:
    from fpconv.llamacpp.restore import restore_folder

    with ExitStack() as stack:
        stack.callback(file.release)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fpconv-")))
        restore_folder(label, file, folder)
        saved = replace(_plain_model("", folder, label), file=file.path)
        weakref.finalize(saved, stack.pop_all().close)
    return saved


def _saved_model(name: str, folder: Path, label: str) -> SavedModel:
    if (folder / _ADAPTER_CONFIG).is_file():
        return _adapted_model(name, folder, label)
    return _plain_model(name, folder, label)


def _plain_model(name: str, folder: Path, label: str) -> SavedModel:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{label}: it has no {CONFIG} to say how it is run; {PYTHON_CALL}")
    config = read_json_object(folder / CONFIG)
    if "_class_name" in config and "model_type" not in config:
        return SavedModel(name, folder, label, "diffusers", config)
    if isinstance(config.get("model_type"), str) or "auto_map" in config:
        steps = _list_sentence_modules(folder, label)
        return SavedModel(name, folder, label, "transformers", config, sentence_modules=steps)
    if "pretrained_cfg" in config and isinstance(config.get("architecture"), str):
        return SavedModel(name, folder, label, "timm", config)
    raise InputError(
        f"{label}: its {CONFIG} is not that of a transformers, diffusers or timm model; "
        f" {PYTHON_CALL}"
    )


def _adapted_model(name: str, folder: Path, label: str) -> SavedModel:
    """Find an adapter's base where PEFT would: in a folder of that name, or else on the hub."""
    config = read_json_object(folder / _ADAPTER_CONFIG)
    base = str(config.get("base_model_name_or_path") or "")
    if (folder / CONFIG).is_file():  # transformers then takes the base from the same folder
        base = str(folder)
    try:
        if not (Path(base, CONFIG).is_file() and base):
            if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base):
                raise InputError("there is no such folder")
            revision = f"@{config['revision']}" if config.get("revision") else ""
            with open_source(f"{HUB}{base}{revision}", side_files=True) as fetched:
                base = str(fetched.path)
    except InputError as error:
        cause = str(error).partition("; ")[0]
        raise InputError(
            f"{label}: cannot get its base model {base!r} ({cause}); name that model's folder "
            f"under base_model_name_or_path in {_ADAPTER_CONFIG}"
        ) from error
    auto_class = _ADAPTER_TASKS.get(str(config.get("task_type")), "")
    return replace(_plain_model(name, Path(base), label), adapter=folder, auto_class=auto_class)


def _list_sentence_modules(folder: Path, label: str) -> tuple[tuple[str, str], ...]:
    """List what follows the encoder, if this is a sentence-transformers model that pools."""
    if not (listing := folder / "modules.json").is_file():
        return ()
    try:
        steps = tuple(
            (str(s["type"]), str(s["path"])) for s in json.loads(listing.read_bytes())[1:]
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{label}: cannot read its modules.json ({first_line(error)}); save the model again"
        ) from error
    if not any(kind.endswith("Pooling") for kind, _ in steps):
        return ()
    for kind, path in steps:
        settings = folder / path / CONFIG
        stated = read_json_object(settings) if path and settings.is_file() else {}
        activation = str(stated.get("activation_function", "torch.nn.Tanh"))
        if not (_SENTENCE_STEP.fullmatch(kind) and activation.startswith("torch.nn.")):
            raise OwnCodeError(f"{label}: fpconv does not run its step {kind}; {PYTHON_CALL}")
    return steps
