"""Opening a checkpoint, and making it one of a model's sets of weights."""

from collections.abc import Callable
from pathlib import Path

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.containers.registry import CONTAINERS
from fpconv.quant.pairing import pair_scales
from fpconv.source.model import Model, WeightSet


def read_checkpoint(model: Model, path: Path, container: str, options: ReadOptions) -> Checkpoint:
    shard = CONTAINERS[container].read(path, options)
    shard.release()
    model.watch(*shard.data_files)
    for tensor in shard.tensors if CONTAINERS[container].one_array else ():
        tensor.follows_model = True  # a file's name says nothing of what its array is for
    return shard


def add_weights(model: Model, weights: WeightSet, where: Path, prefix: str) -> None:
    """Pair its scales, give its tensors their full names, and apply --drop."""
    if weights.shards[0].container not in ("onnx", "npy", "raw"):
        pair_scales(
            weights.shards, where if where.is_dir() else where.parent, where, model.options.backend
        )
    weights.prefix = prefix
    if prefix:
        for tensor in {part for whole in weights.tensors for part in (whole, *whole.parts)}:
            tensor.name = prefix + tensor.name
    for shard in weights.shards:
        shard.unread = [item._replace(name=prefix + item.name) for item in shard.unread]
        shard.dropped = [prefix + name for name in shard.dropped]
        apply_drop(shard, model.options)
    if len(weights.shards) > 1 and any(tensor.parts for tensor in weights.tensors):
        releases = [shard.release for shard in weights.shards]
        for shard in weights.shards:  # a weight's scales may lie in any of the shards
            shard.release = lambda: _call_all(releases)
        _call_all(releases)
    model.sets.append(weights)


def _call_all(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def apply_drop(shard: Checkpoint, options: ReadOptions) -> None:
    if not options.drop:
        return
    gone = {tensor for tensor in shard.tensors if options.drops(*tensor.names)}
    shard.dropped += [tensor.name for tensor in shard.tensors if tensor in gone]
    shard.dropped += [item.name for item in shard.unread if options.drops(item.name)]
    shard.tensors = [tensor for tensor in shard.tensors if tensor not in gone]
    shard.unread = [item for item in shard.unread if not options.drops(item.name)]
    # Of tied tensors whose first name went, the next takes its place.
    heirs: dict[Tensor | None, Tensor] = {}
    for tensor in shard.tensors:
        if tensor.tied_to in gone:
            heir = heirs.setdefault(tensor.tied_to, tensor)
            tensor.tied_to = None if heir is tensor else heir
