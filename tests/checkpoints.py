"""Small checkpoints for tests, written by the libraries that users write theirs with."""

import json
import warnings

import torch
from safetensors.torch import load_file, save_file

SPARSE_LAYOUTS = ("coo", "uncoalesced", "csr", "csc", "bsr")


def weights(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def saved(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(tensors, path, metadata)
    else:
        torch.save(tensors, path)
    return path


def sharded(folder, shards, config=None, name="model.safetensors"):
    stem, suffix = name.split(".")
    names = [f"{stem}-{n + 1:05}-of-{len(shards):05}.{suffix}" for n in range(len(shards))]
    for shard, tensors in zip(names, shards, strict=True):
        saved(folder / shard, tensors, {"format": "pt"})
    weight_map = {
        key: shard for shard, tensors in zip(names, shards, strict=True) for key in tensors
    }
    index = {"metadata": {"total_size": 1, "note": "kept"}, "weight_map": weight_map}
    (folder / f"{name}.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config or {"dtype": "float32"}))
    return folder


def tensors_in(folder):
    return {
        k: v for path in sorted(folder.glob("*.safetensors")) for k, v in load_file(path).items()
    }


def contents(folder):
    """Every file under it, hidden ones too."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def sparse(layout):
    dense = weights(4, 6) * (torch.arange(6) < 2)
    with warnings.catch_warnings(action="ignore"):
        if layout == "uncoalesced":
            return torch.sparse_coo_tensor([[1, 1, 0], [2, 2, 5]], weights(3), (10**6, 10**6))
        blocks = (2, 2) if layout == "bsr" else None
        return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)


def assert_equal(got, wanted):
    """Bit for bit, through dicts too."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        for name in wanted:
            assert_equal(got[name], wanted[name])
        return
    assert (got.dtype, got.shape, got.layout) == (wanted.dtype, wanted.shape, wanted.layout)
    if got.is_sparse:
        assert got.is_coalesced() == wanted.is_coalesced()
        assert torch.equal(got._indices(), wanted._indices())
        assert_equal(got._values(), wanted._values())
    elif got.layout != torch.strided:
        assert_equal(got.values(), wanted.values())
        assert torch.equal(got.float().to_dense(), wanted.float().to_dense())
    elif got.numel():
        flat = [t.detach().contiguous().view(-1).clone().view(torch.uint8) for t in (got, wanted)]
        assert torch.equal(*flat)


def as_dtype(tensors, dtype):
    return {k: v.to(dtype) if v.is_floating_point() else v for k, v in tensors.items()}
