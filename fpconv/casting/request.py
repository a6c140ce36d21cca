"""All that a cast was asked to do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpconv.casting.passes.files import Arrangement
from fpconv.containers.registry import container_by_extension, container_named
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.kernels.conversion import carrier_of
from fpconv.options import Options, Progress
from fpconv.source.source import STREAM

if TYPE_CHECKING:
    from concurrent.futures import Executor

_UNWRITABLE = (".gguf", ".h5", ".hdf5", ".keras", ".msgpack", ".tflite", ".pkl", ".zip", ".json")


@dataclass(frozen=True, kw_only=True)
class Request:
    options: Options
    arrangement: Arrangement = field(default_factory=Arrangement)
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
    given: Mapping[str, Any] = field(
        default_factory=dict
    )  # the flags that are not at their defaults

    @staticmethod
    def parse(options: Options) -> "Request":
        for target in options.targets:
            if isinstance(target, Format):
                carrier_of(target)
        if options.schemes or "layout" in options.given:
            from fpconv.quant.plan import check_layout

            check_layout(options)
        return Request(
            options=options,
            arrangement=Arrangement(
                container=options.container and container_named(options.container),
                variant=options.variant,
                max_shard_size=options.max_shard_size,
            ),
            scheduler=options.scheduler or options.executor,
            check=options.runs_model,
            **{
                n: getattr(options, n)
                for n in (
                    "force",
                    "dry_run",
                    "resume",
                    "tolerance",
                    "rescale",
                    "progress",
                    "output",
                    "prompts",
                    "given",
                )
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
        for scheme in self.options.schemes[:1]:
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
            or self.options.schemes
            or (self.output == STREAM and not container)
        )
        return container in (None, "torch") and not flat
