"""What a loader will make of the output, which is not always what the bytes say.

transformers casts every tensor to its config's dtype, so a tensor that a cast kept wide is
narrowed after all. That second cast is measured too.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fpconv.casting.plan import Step, holds
from fpconv.core.errors import some_of
from fpconv.core.formats import BY_NAME
from fpconv.source.loaders import Loader
from fpconv.storage.jsonfile import CONFIG, DTYPE_KEYS, objects_in
from fpconv.stream.report import TensorReport

# A config that names any other type, such as float8, no longer loads.
_CONFIG_TYPES = ("float16", "bfloat16", "float32", "float64")


@dataclass
class Part:
    """The weights that share a config: those of one folder or subfolder."""

    loader: Loader = field(default_factory=Loader)
    steps: list[Step] = field(default_factory=list)
    decoded: list[str] = field(default_factory=list)  # scaled weights, by their local names
    kept: list[str] = field(default_factory=list)  # and those that keep their scales
    dtype: str | None = None  # for its config
    insists: bool = False  # on a config that states it, even if the source's states none
    by_default: bool = False  # the loader takes `dtype` unasked

    def add(self, loader: Loader, steps: list[Step], decoded: list[str], kept: list[str]) -> None:
        self.loader = loader
        self.steps += steps
        self.decoded += decoded
        self.kept += kept

    def foresee_loading(self, writes_config: bool) -> None:
        """Choose the type that most converted values have, and mark the steps that it narrows."""
        values: Counter[str] = Counter()
        for step in self.steps:
            if step.target and not step.encoder:
                values[step.stored.name] += step.tensor.count
        chosen = max(values, key=values.__getitem__, default=None)
        if chosen is None or chosen not in _CONFIG_TYPES:
            return
        self.dtype, fmt = chosen, BY_NAME[chosen]
        self.by_default = writes_config and self.loader.follows_config
        if self.loader.in_pipeline and self.loader.library == "transformers":
            # By default diffusers loads its own parts in float32, but these as their configs say.
            self.dtype, self.insists = "float32", True
        # The quantiser of a model with scaled weights has its own rules.
        for step in self.steps if self.loader.library and not self.kept else ():
            wider = step.stored.format and not holds(fmt, step.stored.format)
            if wider and not self.loader.holds_in_float32(step.tensor.local_name, fmt):
                step.loaded_as = fmt

    def settle_loading(self, reports: Mapping[str, TensorReport]) -> Iterator[str]:
        """Once the second cast is measured: warn of it, and head it off if it overflows."""
        narrowed = [reports[step.tensor.name] for step in self.steps if step.loaded_as]
        if not narrowed:
            return
        dtype = narrowed[0].loaded_as
        overflowing = some_of(t.name for t in narrowed if t.on_load and t.on_load.overflow)
        if overflowing and self.by_default:
            self.dtype, self.insists = "float32", True
            yield (
                f"{CONFIG} says float32, as loading in {dtype} would make {overflowing} infinite; "
                "the file is smaller, but the loaded model is not: --to bf16 shrinks both"
            )
        elif overflowing:
            yield f"loading it with dtype={dtype} makes {overflowing} infinite; use --to bf16"
        if overflowing or not self.by_default:
            for tensor in narrowed:
                tensor.loaded_as = tensor.on_load = None
            return
        spared = (t for t in narrowed if not (t.kept or "").startswith("fragile"))
        if names := some_of(t.name for t in spared if t.on_load and t.on_load.inexact):
            yield (
                f"from_pretrained narrows {names} to {dtype} after all, as {CONFIG} says; "
                "load with dtype=torch.float32 for the values in the file"
            )

    def set_dtype(self, config: dict[str, Any]) -> None:
        if self.insists and not any(config.get(key) for key in DTYPE_KEYS):
            config.update(dict.fromkeys(DTYPE_KEYS, self.dtype))  # old and new releases differ
        for node in objects_in(config) if self.dtype else ():
            for key in DTYPE_KEYS:
                if str(node.get(key)).removeprefix("torch.") in _CONFIG_TYPES:
                    node[key] = self.dtype
