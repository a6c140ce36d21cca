"""The passes that make a folder's configs describe its new weights.

transformers casts every tensor to its config's dtype, so a tensor that a cast keeps wide may be
narrowed on loading after all. Such steps are marked, so that the second cast is measured too.
"""

import glob
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from fpconv.casting.passes.select import holds
from fpconv.casting.plan import (
    ConfigType,
    Convert,
    Measurements,
    Plan,
    SideFile,
    Step,
    by_subfolder,
    scaled_sources,
)
from fpconv.containers.base import Tensor
from fpconv.core.errors import UsageError, shell_words
from fpconv.core.formats import BY_NAME, Format
from fpconv.core.reasons import Notice
from fpconv.options import Options
from fpconv.quant import CONFIG_FILES
from fpconv.source.loaders import weights_of
from fpconv.storage.jsonfile import CONFIG, DTYPE_KEYS, objects_in, read_json_object

# A config that names any other type, such as float8, no longer loads.
_CONFIG_TYPES = ("float16", "bfloat16", "float32", "float64")
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
# What the Trainer, with or without FSDP or DeepSpeed, and accelerate call their optimizers' state.
_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer(_\d+)?(\.(pt|bin|pth).*)?|global_step\d+")


def choose_config_types(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Give each config the type that most converted values have, and mark what it narrows."""
    types: dict[PurePosixPath, ConfigType] = {}
    narrowed: dict[Tensor, Format] = {}
    for subfolder, steps in by_subfolder(plan.steps).items():
        decoded, kept = scaled_sources(steps)
        if decoded and kept:
            plan = plan.warn(
                ["some weights keep their scales, so loading still needs quantisation support"]
            )
        if not (plan.model.folder or steps[-1].weights.loader.library):
            continue  # no config describes them
        loader, writes = steps[-1].weights.loader, plan.destination.writes_configs
        converted = [step for step in steps if isinstance(step.action, Convert)]
        dtype = _commonest((step.stored.name, step.tensor.count) for step in converted)
        before = _commonest((step.tensor.dtype.name, step.tensor.count) for step in converted)
        is_resumable = writes and _has_optimizer(plan, subfolder)
        notes = _loading_notes(plan, subfolder, before, dtype, is_resumable, options)
        plan = plan._replace(notices=(*plan.notices, *notes))
        if options.scheme:
            continue
        if is_resumable or dtype not in _CONFIG_TYPES:
            # Under a config that names no type, transformers would take that of the new weights.
            if loader.library == "transformers" and before in _CONFIG_TYPES:
                types[subfolder] = ConfigType(before, True, False, keeps_stated=True)
            continue
        is_obeyed = writes and loader.follows_config
        if loader.in_pipeline and loader.library == "transformers":
            # By default diffusers loads its own parts in float32, but these as their configs say.
            types[subfolder] = ConfigType("float32", True, is_obeyed)
        else:
            types[subfolder] = ConfigType(dtype, False, is_obeyed)
        if loader.library and not kept:  # the quantiser of a scaled model has its own rules
            fmt = BY_NAME[dtype]
            narrowed |= {step.tensor: fmt for step in steps if _is_narrowed(step, fmt)}
    marked = (
        step._replace(loaded_as=narrowed[step.tensor]) if step.tensor in narrowed else step
        for step in plan.steps
    )
    return plan._replace(steps=tuple(marked) if narrowed else plan.steps, config_types=types)


def _commonest(counts: Iterable[tuple[str, int]]) -> str:
    values: Counter[str] = Counter()
    for name, count in counts:
        values[name] += count
    return max(values, key=values.__getitem__, default="")


def _loading_notes(
    plan: Plan,
    subfolder: PurePosixPath,
    before: str,
    dtype: str,
    is_resumable: bool,
    options: Options,
) -> Iterator[Notice]:
    """Say what differs in loading the output, whose dense tensors go from `before` to `dtype`."""
    copied = plan.model.folder.files.copied if plan.model.folder else []
    has_processor = plan.destination.writes_configs and any(
        subfolder / name in copied for name in _PROCESSOR_CONFIGS
    )
    if is_resumable and options.scheme:
        yield Notice("its optimizer state is of no use now; --drop leaves that out", "Training")
    elif is_resumable:
        text = f"{subfolder / CONFIG} keeps its dtype, as training resumes in that type"
        yield Notice(f"{text}; for a release, --drop the optimizer state", "Training")
    elif before == "float32" and dtype in _CONFIG_TYPES[:2] and has_processor:
        yield Notice(f"a processor gives float32, so cast its output to {dtype}", "Inputs")
    if plan.destination.variant and not subfolder.name:
        yield Notice(f'with from_pretrained(..., variant="{plan.destination.variant}")', "Load it")


def _has_optimizer(plan: Plan, subfolder: PurePosixPath) -> bool:
    """Whether optimizer state will lie beside these weights, copied there or there already."""
    folder, path = plan.model.folder, plan.destination.path
    assert path
    copied = (file for file in (folder.files.copied if folder else ()) if subfolder in file.parents)
    names = [file.relative_to(subfolder).parts[0] for file in copied]
    names += (file.name for file in (path / subfolder).glob("*"))
    return any(map(_OPTIMIZER.fullmatch, names))


def _is_narrowed(step: Step, fmt: Format) -> bool:
    is_wider = step.stored.format is not None and not holds(fmt, step.stored.format)
    return is_wider and not step.weights.loader.holds_in_float32(step.tensor.local_name, fmt)


def plan_side_files(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """List the files to copy and the configs to rewrite. A broken config stops the cast here."""
    folder = plan.model.folder
    if not (folder and plan.destination.writes_configs):
        return plan
    # Loaders take a whole file before the shards of that name.
    taken = {name for file in plan.files for name in (file.path, weights_of(file.path))}
    is_data_set = all(shard.container.is_data for shard in plan.model.shards)
    steps_in = {} if is_data_set else by_subfolder(plan.steps)
    side_files = []
    for path in folder.files.copied:
        if path in taken:
            raise UsageError(
                f"{folder.root / path}: its copy would take the place of the new weights; "
                f"add --drop {shell_words(glob.escape(str(path)))}"
            )
        steps = steps_in.get(path.parent, [])
        is_config = path.name == CONFIG or (path.name in CONFIG_FILES and scaled_sources(steps)[0])
        if not (steps and is_config):
            side_files.append(SideFile(path))
            continue
        if (config := config_for(plan, path, steps, measured)) is not None:
            is_same = config == read_json_object(folder.root / path)
            side_files.append(SideFile(path, None if is_same else config))
    return plan._replace(side_files=tuple(side_files))


def config_for(
    plan: Plan, path: PurePosixPath, steps: list[Step], measured: Measurements
) -> dict[str, Any] | None:
    """Edit one of the source's configs to suit the new weights. None if they have no such file."""
    model = plan.model
    root = model.folder.root if model.folder else model.path.parent
    if not ((model.folder or steps[0].weights.loader.library) and (root / path).is_file()):
        return None
    config = read_json_object(root / path)
    config_type = plan.config_types.get(path.parent)
    decoded, kept = scaled_sources(steps)
    if decoded or kept:
        from fpconv.quant.cleanup import config_after, runs_in_bfloat16_only

        cleaned = config_after(path.name, config, decoded, kept)
        if cleaned is None or path.name != CONFIG:
            return cleaned
        config = cleaned
        if kept and runs_in_bfloat16_only(config):
            config_type = None
    if config_type:
        is_ruined = any(step.tensor.name in measured.ruined_on_load for step in steps)
        if is_ruined and config_type.is_obeyed:
            config_type = config_type._replace(dtype="float32", always_write=True)
        _set_dtype(config, config_type)
    if plan.scaling:
        plan.scaling.describe(root / path.parent, config)
    if measured.rescaled:
        measured.rescaled.edit_config(str(path), config)
    return config


def _set_dtype(config: dict[str, Any], config_type: ConfigType) -> None:
    if config_type.always_write and not any(config.get(key) for key in DTYPE_KEYS):
        config.update(dict.fromkeys(DTYPE_KEYS, config_type.dtype))
    for node in () if config_type.keeps_stated else objects_in(config):
        for key in DTYPE_KEYS:
            if str(node.get(key)).removeprefix("torch.") in _CONFIG_TYPES:
                node[key] = config_type.dtype
