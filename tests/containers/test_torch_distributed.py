"""Checkpoints that several ranks wrote."""

import contextlib
import itertools
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import fpconv
from tests.checkpoints import as_dtype, assert_equal, contents, saved, tensors_in, weights
from tests.containers.test_torch_damage import mutated

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TWO_RANKS = """
import os, sys, torch
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

child = os.fork()
rank = int(not child)
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)

def split(how, *shape):
    return distribute_tensor(torch.randn(shape), mesh, [how])

model = {
    "embed.weight": split(Shard(0), 901, 700),
    "proj.weight": split(Shard(1), 900, 701),
    "conv.weight": split(Shard(2), 3, 4, 5, 2),
    "one_row": split(Shard(0), 1, 3),
    "norm.weight": split(Replicate(), 7),
    "transposed": torch.randn(5, 6).T,
    "scalar": torch.tensor(0.1),
    "empty": torch.zeros(0, 2),
    "ids": torch.arange(5),
}
optimizer = {"state": {"w": {"exp_avg": split(Shard(0), 4, 2) * torch.nan}}, "lr": 0.1}
dcp.save({"app": {"model": model, "optim": optimizer}, "step": 5}, checkpoint_id="step5")
dcp.save({"model": model, "step": 5}, checkpoint_id="alone", use_collectives=False)
model["transposed"] = model["transposed"].contiguous()
dcp.save(model, storage_writer=dcp.HuggingFaceStorageWriter("slices", save_distributed=True))
torch.save({"w": model["norm.weight"]}, f"whole{rank}.pt")
torch.save({"w": model["conv.weight"]}, f"rank{rank}.pt")
dist.barrier()
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("the second rank is forked")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", TWO_RANKS]
    subprocess.run(command, cwd=folder, env=os.environ | loopback, check=True, timeout=300)
    dcp_to_torch_save(folder / "step5", folder / "joined.pt")
    return folder


@pytest.fixture
def joined(trained, here):
    """Torch's own reading of the checkpoint, which is copied to `step5`."""
    shutil.copytree(trained / "step5", here / "step5")
    return torch.load(trained / "joined.pt")["app"]


def test_tensors_are_put_together_as_torch_does(run, here, joined):
    wanted = as_dtype(joined["model"], torch.bfloat16)
    outcome = run("cast", "step5", "--to", "bf16", "--json")
    assert "leaving out app.optim, step" in " ".join(outcome.json["warnings"])
    assert_equal(load_file(Path(outcome.json["output"], "model.safetensors")), wanted)
    fpconv.cast_file("step5", "m.pt", to="bf16")
    assert_equal(torch.load("m.pt"), wanted)
    fpconv.cast_file("step5", "shards", to="bf16", max_shard_size="1.5MB")
    assert len(list((here / "shards").glob("*.safetensors"))) > 1
    assert_equal(tensors_in(here / "shards"), wanted)


@pytest.mark.parametrize("wrapped", ["", "module._orig_mod."])
def test_beside_a_config_the_output_loads_as_a_model(here, wrapped):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes))
    dcp.save(
        {"model": model.state_dict(prefix=wrapped), "step": 5}, checkpoint_id="m", no_dist=True
    )
    model.config.save_pretrained("m")
    result = LlamaForCausalLM.from_pretrained(fpconv.cast_file("m", to="bf16").output)
    assert_equal(result.bfloat16().state_dict(), as_dtype(model.state_dict(), torch.bfloat16))


def test_beside_a_config_of_diffusers_it_loads_there(here):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    dcp.save({"model": model.state_dict()}, checkpoint_id="m", no_dist=True)
    model.save_config("m")
    result = AutoencoderKL.from_pretrained(fpconv.cast_file("m", to="bf16").output)
    assert_equal(result.bfloat16().state_dict(), as_dtype(model.state_dict(), torch.bfloat16))


@pytest.mark.parametrize("flags", [(), ("--max-shard-size", "100")])
def test_an_earlier_export_does_not_take_the_place_of_the_output(run, here, flags):
    state = {"a": weights(9), "b": weights(9)}
    dcp.save({"model": state}, checkpoint_id="m", no_dist=True)
    saved(here / "m/model.safetensors", {"old": weights(1)})
    command = ("cast", "m", "--to", "bf16", *flags)
    run(*command).refused("--drop model.safetensors", code=2)
    assert run(*command, "--drop", "model.safetensors").code == 0
    assert_equal(tensors_in(here / "m-bf16"), as_dtype(state, torch.bfloat16))


def test_it_is_a_source_for_every_command(run, trained, joined):
    arrays = fpconv.load("step5")
    assert_equal({name: torch.from_numpy(array) for name, array in arrays.items()}, joined["model"])
    assert list(fpconv.load("step5", key="app.optim.state.w")) == ["exp_avg"]
    run("stats", "step5", "--fail-on", "nan").refused("app.optim.state.w.exp_avg", code=3)
    fpconv.cast_file("step5", "m.safetensors", to="fp16")
    for other in ("m.safetensors", trained / "joined.pt"):
        report = fpconv.diff("step5", other)
        assert report.is_rounding and len(report.tensors) >= len(arrays)


def test_missing_and_damaged_parts_are_named(run, here, joined):
    def cast(source="step5"):
        return run("cast", source, "--to", "bf16", "-o", "m.safetensors")

    shard = here / "step5" / "__1_0.distcp"
    cast("step5/__1_0.distcp").refused("one part of a distributed checkpoint", "step5")
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= 1
    shard.write_bytes(data)
    cast().refused("__1_0.distcp", "checksum")
    shard.write_bytes(data[:-99])
    cast().refused("__1_0.distcp", "cut short")
    shard.unlink()
    cast().refused("missing", "__1_0.distcp")
    (here / "step5" / ".metadata").unlink()
    cast().refused("no .metadata")
    assert not (here / "m.safetensors").exists()


def test_a_dtensor_is_read_as_its_local_shard(trained, here):
    import torch.distributed.tensor

    local = torch.load(trained / "rank1.pt")["w"]._local_tensor
    report = fpconv.cast_file(trained / "rank1.pt", "w.pt", to="bf16")
    assert "one rank's shard" in " ".join(report.warnings)
    result = torch.load("w.pt")["w"]
    assert result.dtype == result._spec.tensor_meta.dtype == torch.bfloat16
    assert result.shape == (3, 4, 5, 2)
    assert_equal(result._local_tensor, local.bfloat16())


def save_boxes(folder, tensor, boxes):
    """As a grid of ranks would save one tensor, each box in a file of its own."""
    folder.mkdir()
    chunks, places = [], {}
    for rank, box in enumerate(boxes):
        corner, file = torch.Size(side.start for side in box), f"__{rank}_0.distcp"
        torch.save(tensor[box].clone(), folder / file)
        chunks.append(metadata.ChunkStorageMetadata(corner, tensor[box].shape))
        size = (folder / file).stat().st_size
        places[metadata.MetadataIndex("w", corner)] = filesystem._StorageInfo(file, 0, size)
    described = metadata.TensorStorageMetadata(metadata.TensorProperties(), tensor.shape, chunks)
    index = metadata.Metadata({"w": described}, storage_data=places)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def test_a_grid_of_more_ranks_than_file_handles(spawn, here):
    resource = pytest.importorskip("resource")
    tensor = weights(31, 101, 203)
    cuts = ((0, 4, 19, 31), (0, 1, 30, 50, 77, 101), (0, 9, 10, 99, 150, 170, 203))
    sides = ([slice(*pair) for pair in itertools.pairwise(axis)] for axis in cuts)
    save_boxes(here / "m", tensor, itertools.product(*sides))
    outcome = spawn(
        *("cast", "m", "--to", "fp16", "-o", "m.safetensors"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert outcome.code == 0, outcome.err
    assert_equal(load_file("m.safetensors"), {"w": tensor.half()})


def test_chunks_must_fill_their_tensor(run, here):
    save_boxes(here / "m", weights(6), [(slice(0, 3),), (slice(2, 5),)])
    run("stats", "m").refused("chunks of w overlap or leave a gap")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            ["global_step9/mp_rank_00_model_states.pt", "latest", "zero_to_fp32.py"]
            + [f"global_step9/bf16_zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in (0, 1)],
            f"python {Path('m/zero_to_fp32.py')} m",
        ),
        ([f"zero_pp_rank_{n}_mp_rank_00_model_states.pt" for n in (0, 1)], "DeepSpeed ZeRO"),
        ([f"model_world_size_2_rank_{n}.pt" for n in (0, 1)], "FSDP"),
        (["pytorch_model_fsdp_rank0.bin", "pytorch_model_fsdp_rank1.bin", "scheduler.pt"], "FSDP"),
        (["rank-00000000-of-00000002.pth", "rank-00000001-of-00000002.pth"], "FSDP"),
        (
            [f"{d}/{f}" for d in ("optimizer_0", "fsdp_0") for f in (".metadata", "__0_0.distcp")],
            f"name that, {Path('m/fsdp_0')}",
        ),
    ],
)
def test_parts_of_a_model_are_never_taken_for_the_whole(run, here, files, words):
    for name in files:
        (here / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        with (here / "m" / name).open("wb") as file:
            torch.save({"w": weights(2)}, file)
    before = contents(here)
    run("cast", "m", "--to", "bf16").refused(words)
    run("stats", "m").refused(words)
    assert contents(here) == before

    saved(here / "m" / "model.safetensors", {"w": weights(3)})
    fpconv.cast_file("m", "out", to="bf16")
    assert_equal(tensors_in(here / "out"), {"w": weights(3).bfloat16()})
    assert all((here / "out" / name).read_bytes() == before[str(Path("m", name))] for name in files)


@pytest.mark.parametrize(
    "name", ["lora_rank16.pt", "model_rank0.pt", "1000/mp_rank_00_model_states.pt"]
)
def test_whole_models_with_a_rank_in_their_names(here, name):
    saved(here / "m" / name, {"w": weights(3)})
    fpconv.cast_file("m", "out", to="bf16")
    assert_equal(torch.load(here / "out" / name), {"w": weights(3).bfloat16()})


@pytest.mark.parametrize("rounds", [150, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_mutated_checkpoints_give_a_result_or_our_own_error(here, rounds):
    state = {"model": {"w": weights(3, 2), "more": (weights(2), 1)}, "step": 1}
    dcp.save(state, checkpoint_id="m", no_dist=True)
    originals = {path: path.read_bytes() for path in sorted((here / "m").iterdir())}
    pick, results = random.Random(0), 0
    for _ in range(rounds):
        path, data = pick.choice(list(originals.items()))
        path.write_bytes(mutated(pick, data))
        with contextlib.suppress(fpconv.InputError):
            fpconv.cast_file("m", "m.safetensors", to="bf16", force=True, backend="numpy")
            results += 1
        path.write_bytes(data)
    assert 0 < results < rounds


@pytest.mark.parametrize("name", ["alone", "slices"])
def test_ranks_that_saved_without_a_common_index_are_joined(run, here, trained, joined, name):
    shutil.copytree(trained / name, here / name)
    (here / name / "config.json").write_text("{}")
    assert run("cast", name, "--to", "bf16", "-o", "out").code == 0
    assert set(contents(here / "out")) == {"model.safetensors", "config.json"}
    assert_equal(tensors_in(here / "out"), as_dtype(joined["model"], torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "lost", "words"),
    [
        ("alone", "__1.metadata", "lacks __1.metadata"),
        ("alone", "__1*", "leave a gap"),
        ("alone", "__0*", "lacks __0.metadata"),
        ("slices", "shard-00001-*", "leave a gap"),
    ],
)
def test_a_rank_that_is_missing_from_those_is_noticed(run, here, trained, name, lost, words):
    shutil.copytree(trained / name, here / name, ignore=shutil.ignore_patterns(lost))
    run("stats", name).refused(words, "every rank's files")


def test_one_ranks_part_never_passes_for_the_whole(run, here, trained):
    for file in (trained / "slices").iterdir():
        run("cast", file, "--to", "bf16", "-o", "m.safetensors").refused("one rank's slices")
    cast = ("--to", "bf16", "-o", "m.safetensors")
    run("cast", trained / "rank0.pt", *cast).refused("one rank's part of w")
    assert run("cast", trained / "whole0.pt", *cast).err == ""


def test_a_verl_checkpoint_of_one_rank_is_whole(run, here):
    state = {"w": weights(3)}
    for kind in ("model", "optim", "extra_state"):
        saved(here / f"actor/{kind}_world_size_1_rank_0.pt", state)
    assert run("cast", "actor", "--to", "bf16").code == 0
    assert_equal(torch.load("actor-bf16/optim_world_size_1_rank_0.pt"), state)
    state = as_dtype(state, torch.bfloat16)
    assert_equal(torch.load("actor-bf16/model_world_size_1_rank_0.pt"), state)
    assert_equal(load_file(fpconv.cast_file("actor", "m.safetensors", to="bf16").output), state)


def test_a_config_needs_one_of_several_models_to_be_chosen(run, here):
    dcp.save({"G": {"w": weights(2)}, "D": {"w": weights(3)}}, checkpoint_id="m", no_dist=True)
    (here / "m/config.json").write_text('{"model_type": "llama"}')
    run("cast", "m", "--to", "bf16").refused("--key one of: G, D", code=2)
    assert run("cast", "m", "--to", "bf16", "--key", "D").code == 0
    assert_equal(tensors_in(here / "m-bf16"), {"w": weights(3).bfloat16()})
