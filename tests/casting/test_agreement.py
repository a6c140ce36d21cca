"""Every set of weights in an output's folder must load under the config that is there."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import fpconv
from tests.checkpoints import contents
from tests.quantised import logits, tiny_model


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    tiny_model().float().save_pretrained(root / "s")
    fpconv.cast_file(root / "s", root / "q", "fp8-channel")
    return root


@pytest.fixture(autouse=True)
def folders(originals, here):
    """`s` is a dense model, `q` its scaled cast, and `c` a copy of `s` with an fp16 variant."""
    shutil.copytree(originals, here, dirs_exist_ok=True)
    shutil.copytree("s", "c")
    fpconv.cast_file("c", "c", "fp16", variant="fp16")


def error_of(folder, **how):
    wanted, got = (
        logits(AutoModelForCausalLM.from_pretrained(name, **settings)).float()
        for name, settings in (("s", {}), (folder, how))
    )
    return (got - wanted).norm() / wanted.norm()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("command", "culprit"),
    [
        ("q --to bf16 -o q --variant bf16", "model.bf16.safetensors"),
        ("q/model.safetensors --to bf16 -o q/model.safetensors --force", "model.safetensors"),
        ("q/model.safetensors --to bf16", "model.bf16.safetensors"),
        ("s --to fp8-channel -o s --variant q", "model.q.safetensors"),
        ("s --to nvfp4 -o q --variant small", "model.small.safetensors"),
        ("s --to fp8-channel -o c --force", "model.fp16.safetensors"),
        ("s --to fp8-channel -o c --force --dry-run", "model.fp16.safetensors"),
        ("s --to bf16 -o q/model.safetensors --force", "model.safetensors"),
        ("s --to bf16 -o q/pytorch_model.bin", "pytorch_model.bin"),
        ("q --to bf16 -o q --force --drop config.json", "model.safetensors"),
    ],
)
def test_weights_are_not_left_under_a_config_with_other_scales(run, here, command, culprit):
    before = contents(here)
    run("cast", *command.split()).refused(culprit, "config.json", "-o NEW/")
    assert contents(here) == before


def test_a_file_with_no_config_of_its_own_is_judged_by_its_tensors(run, here):
    shutil.copy("s/model.safetensors", "dense.safetensors")
    before = contents(here)
    outcome = run(
        "cast", "dense.safetensors", "--to", "bf16", "-o", "q/model.safetensors", "--force"
    )
    outcome.refused("q/model.safetensors", "config.json")
    assert contents(here) == before
    assert run("cast", "dense.safetensors", "--to", "bf16", "-o", "s/model.x.safetensors").code == 0
    assert error_of("s", variant="x") < 0.02


def test_a_duplicate_in_another_container_counts_too(run, here):
    torch.save(tiny_model().state_dict(), "s/pytorch_model.bin")
    run("cast", "s", "--to", "fp8-channel", "-o", "s", "--force").refused("pytorch_model.bin")
    assert run("cast", "s", "--to", "fp16", "-o", "s", "--force").code == 0


def test_a_variant_needs_the_settings_that_its_weights_were_made_for(run, here):
    """As when --rescale has changed a norm's epsilon."""
    edit_config(here / "s", rms_norm_eps=1e-9)
    run("cast", "s", "--to", "bf16", "-o", "c", "--variant", "bf16").refused("rms_norm_eps")
    run("cast", "s", "--to", "bf16", "-o", "c", "--force").refused("rms_norm_eps", "model.fp16")


def test_a_kept_tensor_is_not_left_to_a_config_that_would_narrow_it(run, here):
    model = tiny_model().float()
    model.lm_head.weight.data[0, 0] = 1e5
    model.save_pretrained("wide")
    edit_config(here / "c", dtype="float16")
    run("cast", "wide", "--to", "fp16", "-o", "c", "--variant", "w").refused("lm_head", "bf16")


def test_what_agrees_is_written_and_loads(here):
    edit_config(here / "c", transformers_version="4.0", use_cache=False, eos_token_id=9)
    fpconv.cast_file("s", "c", "bf16", variant="bf16")
    fpconv.cast_file("s", "c", "fp16", force=True)
    assert max(error_of("c", variant=variant) for variant in (None, "fp16", "bf16")) < 0.02
    fpconv.cast_file("q", "q", "bf16", force=True)
    assert error_of("q") < 0.1
    fpconv.cast_file("s", "q", "nvfp4", force=True)
    assert error_of("q") < 0.3
