"""`fpconv check` on sentence-transformers, PEFT and timm folders, against their own libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checking import zoo
from tests.rescaling.planted import error

pytestmark = pytest.mark.usefixtures("here")
IDS = np.arange(5, 25)[None]


def scale_file(path, factor, part=""):
    tensors = {k: v * (factor if part in k else 1) for k, v in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture
def embedder():
    """Its config names a head that its files lack, as many published ones do."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    zoo.save(zoo.build("BertForMaskedLM").bert, Path("bert"))
    encoder = modules.Transformer("bert")
    encoder.tokenizer.pad_token = "!"
    steps = [encoder, modules.Pooling(32), modules.Dense(32, 16), modules.Normalize()]
    for name in ("embedder", "other"):
        SentenceTransformer(modules=steps, device="cpu").save(name, create_model_card=False)
        zoo.edit_config(Path(name), architectures=["BertForMaskedLM"])
    return lambda name: SentenceTransformer(name, device="cpu").eval()


def test_a_sentence_embedder_is_judged_by_its_embeddings(run, embedder):
    scale_file("other/2_Dense/model.safetensors", 2, "weight")
    np.savez("ids.npz", input_ids=IDS)
    result = run("check", "embedder", "other", "--inputs", "ids.npz", "--json")
    (output,) = result.json["models"][0]["outputs"]
    features = {"input_ids": torch.tensor(IDS), "attention_mask": torch.ones(IDS.shape).long()}
    wanted, found = (
        embedder(n)(dict(features))["sentence_embedding"] for n in ("embedder", "other")
    )
    assert output["name"] == "sentence_embedding"
    assert output["relative_error"] == pytest.approx(
        error(found.detach(), wanted.detach()), rel=1e-3
    )
    assert (result.code, result.json["warnings"]) == (3, [])

    cast = run("cast", "embedder", "--to", "fp16", "--check", "--json")
    assert cast.code == 0, cast.err
    plain = cast.json["check"]["models"][0]["plain_load"]
    assert plain == {"calls": "SentenceTransformer.encode", "skipped": None, "failure": None}


def test_an_embedder_s_own_steps_are_never_imported(run, embedder):
    Path("embedder/mine.py").write_text("open('ran', 'w')")
    listing = Path("embedder/modules.json")
    steps = json.loads(listing.read_text())
    listing.write_text(json.dumps([*steps, {"type": "mine.Normalize", "path": ""}]))
    run("check", "embedder").refused("mine.Normalize", "fpconv.check(")
    listing.write_text("[1, 2]")
    run("check", "embedder").refused("modules.json")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "task"), [("LlamaForCausalLM", "CAUSAL_LM"), ("GPT2LMHeadModel", "SEQ_CLS")]
)
@torch.no_grad()
def test_an_adapter_runs_on_its_base(run, kind, task):
    import peft
    import transformers

    zoo.save(zoo.build(kind), Path("base"))
    loader = {"CAUSAL_LM": "CausalLM", "SEQ_CLS": "SequenceClassification"}[task]
    base = getattr(transformers, f"AutoModelFor{loader}").from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, init_lora_weights=False))
    model.eval().save_pretrained("adapter")
    wanted = model(torch.tensor(IDS)).logits
    for name, value in model.named_parameters():
        value *= 1 + ("lora_B" in name)
    model.save_pretrained("stronger")
    np.savez("ids.npz", input_ids=IDS)
    result = run("check", "adapter", "stronger", "--inputs", "ids.npz", "--json")
    assert result.out, result.err
    (output,) = result.json["models"][0]["outputs"]
    found = model(torch.tensor(IDS)).logits
    assert output["relative_error"] == pytest.approx(error(found, wanted), rel=1e-2)
    assert not any("made up" in warning for warning in result.json["warnings"])
    cast = run("cast", "adapter", "--to", "fp16", "--check")
    assert cast.code == 0, cast.err
    run("cast", "adapter", "--to", "fp16", "--rescale", "-o", "out").refused("merge", code=2)

    scale_file("stronger/adapter_model.safetensors", 1e6, "lora_B")
    assert "overflows" in run("check", "stronger", "--to", "fp16").err
    config = Path("adapter/adapter_config.json")
    config.write_text(config.read_text().replace('"base"', '"/gone/base"'))
    run("check", "adapter").refused("/gone/base", "base_model_name_or_path")


def test_a_timm_folder_gets_a_picture_as_its_config_describes(run, monkeypatch):
    """timm needs torchvision, so the real one is left to the test below."""
    settings = {"input_size": [3, 20, 24], "mean": [0.5] * 3, "std": [1e-6] * 3}
    Path("net").mkdir()
    Path("net/config.json").write_text(
        json.dumps({"architecture": "a", "pretrained_cfg": settings})
    )
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 20 * 24, 5))
    save_file(model.state_dict(), "net/model.safetensors")
    model.pretrained_cfg, model.num_classes = settings, 5
    monkeypatch.setitem(sys.modules, "timm", None)
    run("check", "net").refused("fpconv[timm]")
    create = lambda name, pretrained: {"local-dir:net": model}[name]  # noqa: E731
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(__name__="timm", create_model=create))
    run("check", "net").refused("'logits' is not finite in float16", code=3)
    settings["std"] = [0.25] * 3
    assert run("check", "net").code == 0


@pytest.mark.models
def test_a_real_timm_model(spawn):
    packages = ["timm", "torchvision==0.28.0"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", "extra", *packages],
        check=True,
    )
    # timm uses none of torchvision's compiled operators, which do not load beside every torch.
    Path("extra/torchvision/_meta_registrations.py").write_text("")
    path = os.pathsep.join(["extra", *sys.path])
    command = ("cast", "hf://timm/resnet18.a1_in1k", "--to", "fp16", "--check", "--json")
    result = spawn(*command, env=os.environ | {"PYTHONPATH": path})
    assert result.code == 0, result.err
    (output,) = result.json["check"]["models"][0]["outputs"]
    assert (output["name"], output["top1_agreement"]) == ("logits", 1)
    assert 1e-5 < output["relative_error"] < 1e-2


@pytest.mark.models
def test_a_real_sentence_embedder(run):
    result = run("check", "hf://sentence-transformers/all-MiniLM-L6-v2", "--json")
    assert result.code == 0, result.err
    assert [output["name"] for output in result.json["models"][0]["outputs"]] == [
        "sentence_embedding"
    ]
