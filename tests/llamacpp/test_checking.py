"""`check` of GGUF files, which transformers runs by what their own metadata says."""

import shutil
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fpconv
from fpconv.inference.saved import find_models
from fpconv.inference.torch.layerwise import open_layerwise
from tests.llamacpp.models import AWKWARD, MODELS, PROSE, TOKENIZERS, edit_json, save_tokenizer
from tests.llamacpp.test_reading import UP, WEIGHT, packed, write


@pytest.mark.parametrize("name", [name for name in MODELS if "stacked" not in name])
def test_a_file_alone_gives_its_sources_logits(saved, here, name):
    fpconv.cast_file(saved(name), "m.gguf", "bf16")
    ids = torch.arange(100)[None]
    source = AutoModelForCausalLM.from_pretrained(saved(name), dtype=torch.float32)
    with torch.no_grad(), open_layerwise(*find_models(Path("m.gguf"))) as model:
        found = model.logits(model.run([ids])[0]["hidden"])
        torch.testing.assert_close(found, source(ids).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_file_alone_gives_its_sources_tokens(llama, kind):
    wanted = save_tokenizer(llama, kind).encode(AWKWARD + PROSE).ids
    fpconv.cast_file(llama, "m.gguf")
    (restored,) = find_models(Path("m.gguf"))
    assert AutoTokenizer.from_pretrained(restored.folder)(AWKWARD + PROSE).input_ids == wanted


def test_files_are_checked_alone_against_their_source_and_as_they_are_cast(saved, here, run):
    source, prompt = saved("granitemoe"), ("--prompt", PROSE)
    fpconv.cast_file(source, "bf16.gguf", "bf16")
    done = run("cast", source, "--to", "nvfp4", "-o", "nv.gguf", "--check", *prompt, "--json")
    assert (done.code, done.json["warnings"]) == (0, [])
    kls = [
        report["models"][0]["outputs"][0]["kl_divergence"]
        for report in (
            done.json["check"],
            run("check", "bf16.gguf", "nv.gguf", *prompt, "--json").json,
        )
    ]
    assert kls[0] == pytest.approx(kls[1], rel=1e-3) and kls[0] > 1e-4
    assert run("check", "bf16.gguf", *prompt).code == 0
    assert run("check", source, "nv.gguf", *prompt, "--max-kl", kls[0] / 2).code == 3


def test_a_file_is_judged_by_its_own_settings(llama, run):
    edit_json(shutil.copytree(llama, Path("other")) / "config.json", rms_norm_eps=1.0)
    fpconv.cast_file("other", "m.gguf")
    assert run("check", llama, "m.gguf", "--prompt", PROSE).code == 3


def test_what_transformers_cannot_run_is_refused(here, run):
    run("check", write("m.gguf", {UP: WEIGHT}, "mamba")).refused("mamba", "fpconv diff")
    run("check", write("n.gguf", {UP: WEIGHT})).refused("metadata")
    run("check", write("o.gguf", {UP: WEIGHT}, **{"llama.novelty": 1})).refused("novelty")
    quantised = write("q.gguf", {UP: packed(gguf.GGMLQuantizationType.Q4_0)})
    run("check", quantised).refused("Q4_0", "llama-perplexity")
