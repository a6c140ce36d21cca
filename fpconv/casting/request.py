"""All that a cast was asked to do."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from fpconv.casting.options import CastOptions, Flags, Progress, as_tuple
from fpconv.casting.passes.files import Arrangement, parse_size
from fpconv.containers.registry import container_by_extension, container_named
from fpconv.core.errors import UsageError, check_tolerance
from fpconv.core.rounding import Mode
from fpconv.onnx.options import OnnxOptions
from fpconv.source.source import STREAM

if TYPE_CHECKING:
    from concurrent.futures import Executor

_UNWRITABLE = (".gguf", ".h5", ".hdf5", ".keras", ".msgpack", ".tflite", ".pkl", ".zip", ".json")
_ONLY_ONNX = ("convert_io", "keep_op", "weights_only", "engine", "verify")


@dataclass(frozen=True, kw_only=True)
class Request:
    options: CastOptions
    arrangement: Arrangement = field(default_factory=Arrangement)
    onnx: OnnxOptions = field(default_factory=OnnxOptions)
    output: str | None = None
    force: bool = False
    dry_run: bool = False
    resume: bool = False
    scheduler: "str | Executor | None" = None
    tolerance: float | None = None
    check: bool = False
    rescale: bool = False
    prompts: tuple[str, ...] = ()
    progress: Progress | None = None
    given: Flags = field(default_factory=dict)  # the flags that are not at their defaults

    @staticmethod
    def parse(flags: Flags, given: Flags) -> "Request":
        if flags["scheduler"] and flags["executor"]:
            raise UsageError("give a scheduler or an executor, not both")
        check_tolerance(flags["tolerance"])
        return Request(
            options=CastOptions.parse(flags),
            arrangement=Arrangement(
                container=flags["container"] and container_named(flags["container"]),
                variant=flags["variant"],
                max_shard_size=parse_size(flags["max_shard_size"]),
            ),
            onnx=OnnxOptions(**{option.name: flags[option.name] for option in fields(OnnxOptions)}),
            output=None if flags["dst"] is None else os.fspath(flags["dst"]),
            scheduler=flags["scheduler"] or flags["executor"],
            check=flags["check"] or flags["rescale"],
            prompts=as_tuple(flags["prompt"]),
            given=given,
            **{
                n: flags[n]
                for n in ("force", "dry_run", "resume", "tolerance", "rescale", "progress")
            },
        )

    def __post_init__(self) -> None:
        if self.output == "":
            raise UsageError("the output's name is empty; name a file or a folder")
        if (
            not self.into_folder
            and (suffix := Path(self.output or "").suffix.lower()) in _UNWRITABLE
        ):
            raise UsageError(
                f"{self.output}: fpconv does not write {suffix} files; use .safetensors, .pt, "
                ".npz or .npy"
            )
        for scheme in self.options.scaling[:1]:
            if (self.arrangement.container or self.named_container) not in (None, "safetensors"):
                raise UsageError(f"loaders take {scheme} from safetensors only; write that instead")
            if self.rescale:
                raise UsageError(f"--rescale is for fp16, not for {scheme}; use --check alone")

    @property
    def into_folder(self) -> bool:
        """Whether -o can only mean a folder."""
        output = self.output
        return bool(
            output
            and output != STREAM
            and (output.endswith(("/", os.sep)) or os.path.isdir(output))  # noqa: PTH112
        )

    @property
    def named_container(self) -> str | None:
        """What the extension of -o picks."""
        return None if self.into_folder else container_by_extension(Path(self.output or ""))

    @property
    def wants_one_file(self) -> bool:
        return self.output == STREAM or self.named_container is not None

    @property
    def keeps_trees(self) -> bool:
        """Whether a nested PyTorch file may be written with its structure."""
        container = self.arrangement.container or self.named_container
        flat = (
            self.arrangement.max_shard_size
            or self.rescale
            or self.options.scaling
            or (self.output == STREAM and not container)
        )
        return container in (None, "torch") and not flat

    def idle_flags(self, *, graphs: bool, folders: bool) -> Iterator[str]:
        """A warning for each flag that these sources leave with nothing to do."""
        runs_model = graphs or self.check
        idle = {
            "there is no ONNX model here": () if graphs else _ONLY_ONNX,
            "no model is run without --check": () if runs_model else ("inputs", "prompt"),
            "the output is not a folder": () if folders else ("resume", "scheduler", "executor"),
            "it names no event": ("fail_on",) if not self.options.fail_on else (),
            "this is a dry run": ("resume",) if self.dry_run and folders else (),
            "no scheme is written": () if self.options.scaling else ("scale_search",),
            "the rounding is not stochastic": ()
            if self.options.rounding.mode is Mode.STOCHASTIC
            else ("seed",),
        }
        for cause, names in idle.items():
            flags = [
                f"--{'no-' * (self.given[n] is False)}{n}".replace("_", "-")
                for n in names
                if n in self.given
            ]
            if flags:
                yield f"{cause}, so {' and '.join(flags)} did nothing"
