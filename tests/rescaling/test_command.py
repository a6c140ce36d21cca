"""`cast --rescale`, judged by loading its output in transformers and diffusers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fpconv.inference.saved import find_models
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.corpus import CorpusMaker
from tests.checking.zoo import edit_config
from tests.rescaling.planted import PLANTED, error, language_model, output, planted, scale, tokens

WEIGHTS = "model.safetensors"


@pytest.fixture
def rescale(run, here):
    def call(*flags, source="in", out="out"):
        return run("cast", source, "-o", out, "--to", "fp16", "--rescale", *flags)

    return call


def runs_in_float16(model, folder, inputs, within=5e-3):
    loaded = type(model).from_pretrained(folder)
    expected = output(model, inputs, torch.float32)
    assert error(output(model, inputs, torch.float16), expected) > 0.05
    assert error(output(loaded, inputs, torch.float16), expected) < within


def rewrite(path, rename):
    tensors = {rename(name): values for name, values in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("name", PLANTED)
def test_the_output_runs_in_float16_and_is_a_rounding_of_its_source(name, rescale, run):
    model = planted(name)
    model.save_pretrained("in")
    outcome = rescale("--json")
    assert outcome.code == 0, outcome.err
    runs_in_float16(model, "out", tokens(1))
    assert {values.dtype for values in load_file(f"out/{WEIGHTS}").values()} == {torch.float16}
    with safe_open(f"out/{WEIGHTS}", "pt") as file:
        record = json.loads(file.metadata()["fpconv.shifts"])
    shifts = outcome.json["rescale"]["shifts"]
    assert record == {"version": 1, "shifts": {name: [shift] for name, shift in shifts.items()}}
    assert run("diff", "in", "out", "--json").json["is_rounding"]


def test_bfloat16_without_the_models_prefix(rescale):
    model = planted("biases and positions").bfloat16()
    model.save_pretrained("in")
    rewrite(f"in/{WEIGHTS}", lambda name: name.removeprefix("transformer."))
    assert rescale().code == 0
    runs_in_float16(model, "out", tokens(1))


def test_a_model_whose_head_is_unknown_is_not_shifted(rescale, here):
    planted("tied embeddings").save_pretrained("in")
    edit_config(here / "in", architectures=None)
    rescale().refused("in: ", '"architectures"')
    assert not (here / "out").exists()


def test_weights_that_the_loader_passes_over_are_warned_of(rescale):
    planted("tied embeddings").save_pretrained("in")
    tensors = {name: values.clone() for name, values in load_file(f"in/{WEIGHTS}").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4, 32)}, f"in/{WEIGHTS}", {"format": "pt"})
    warnings = rescale("--json").json["rescale"]["warnings"]
    assert ["mtp.fc.weight" in warning for warning in warnings] == [False, True]


def test_a_float16_source_is_reported_as_one(rescale):
    planted("tied embeddings").half().save_pretrained("in")
    assert "float32 →" not in rescale().out


def test_an_overflow_that_only_the_unseen_sample_has_stops_the_cast(rescale, here):
    model = language_model("llama")
    model.save_pretrained("in")
    (saved,) = find_models(here / "in")
    seen = built_in_sample(saved, model, 0).kwargs["input_ids"]
    (unseen,) = CorpusMaker(saved, model.config).built_in().batches
    token = next(token for token in unseen.flatten() if token not in seen)
    model.model.embed_tokens.weight.data[token, 0] = 6e4
    for layer in model.model.layers:  # each adds much to the stream, but only for that token
        layer.mlp.gate_proj.weight.data[0] = layer.mlp.up_proj.weight.data[0] = torch.eye(32)[0]
        layer.mlp.down_proj.weight.data[0, 0] = 500
    model.save_pretrained("in")
    outcome = rescale()
    assert outcome.code == 3
    assert outcome.err.endswith("trace more with --prompt or --inputs\n")
    assert not (here / "out").exists()


def test_an_epsilon_is_scaled_in_the_config(rescale):
    model = language_model("llama", rms_norm_eps=1e-3)
    scale(model, {"up_proj.weight": 100, "down_proj.weight": 2000})
    model.save_pretrained("in", max_shard_size="30KB")
    outcome = rescale()
    assert "rms_norm_eps in the config went from 0.001" in outcome.out + outcome.err
    assert "LoRAs" in outcome.out + outcome.err
    assert json.loads(Path("out/config.json").read_text())["rms_norm_eps"] < 1e-4
    runs_in_float16(model, "out", tokens(1))


def test_a_healthy_model_comes_out_as_from_a_plain_cast(rescale):
    model = language_model("llama")
    model.save_pretrained("in")
    assert rescale("--json").json["rescale"]["shifts"] == {}
    for name, values in load_file(f"out/{WEIGHTS}").items():
        assert torch.equal(values, model.state_dict()[name].half())


def test_rescaling_twice_shifts_once(rescale, run):
    planted("tied embeddings").save_pretrained("in")
    assert rescale().code == 0
    assert rescale("--json", source="out", out="again").json["rescale"]["shifts"] == {}
    assert run("diff", "in", "again", "--json").json["is_rounding"]


def test_where_no_shift_helps_nothing_is_written(rescale, here):
    model = language_model("gpt2", activation_function="gelu")
    scale(model, {"ln_2.weight": 300, "c_fc.weight": 1000}).save_pretrained("in")
    outcome = rescale()
    assert outcome.code == 3
    message = outcome.err.splitlines()[-1]
    assert "gelu in transformer.h.0.mlp.act needs it unscaled" in message
    assert "transformer.h.0.mlp.c_fc.weight" in message
    assert [path.name for path in here.iterdir()] == ["in"]


def autoencoder():
    """As in SDXL's, the decoder's stream grows past float16 between its group norms."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 16],
        norm_num_groups=2,
    ).eval()
    scale(model.decoder, {"up_blocks.0.resnets.1.conv2.weight": 3e5, "to_out.0.weight": 100})
    return model


def test_each_model_of_a_pipeline_is_repaired(rescale):
    from transformers import T5Config, T5EncoderModel

    vae = autoencoder()
    vae.save_pretrained("in/vae")
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for new in old:
        weights = "in/vae/diffusion_pytorch_model.safetensors"
        rewrite(weights, lambda name, new=new: name.replace(new, old[new]))
    config = T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2)
    encoder = scale(T5EncoderModel(config), {"wi.weight": 100, "wo.weight": 2000}).eval()
    encoder.save_pretrained("in/text_encoder")
    index = {
        "_class_name": "Pipeline",
        "vae": ["diffusers", "AutoencoderKL"],
        "text_encoder": ["transformers", "T5EncoderModel"],
    }
    Path("in/model_index.json").write_text(json.dumps(index))
    outcome = rescale("--json")
    assert outcome.code == 0, outcome.err
    assert {name.partition("/")[0] for name in outcome.json["rescale"]["shifts"]} == {
        "vae",
        "text_encoder",
    }
    runs_in_float16(vae, "out/vae", torch.rand(1, 3, 32, 32))
    runs_in_float16(encoder, "out/text_encoder", tokens(1))


def test_a_hidden_state_that_a_pipeline_reads_keeps_its_scale(rescale):
    planted("tied embeddings").model.save_pretrained("in/text_encoder")
    index = {"_class_name": "Pipeline", "text_encoder": ["transformers", "LlamaModel"]}
    Path("in/model_index.json").write_text(json.dumps(index))
    outcome = rescale()
    assert outcome.code == 3
    assert "the output needs it unscaled; keep text_encoder/" in outcome.err


@pytest.mark.models
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google/flan-t5-base"])
def test_flan_t5_runs_in_pure_float16(name, rescale):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    assert rescale(source=f"hf://{name}").code == 0
    tokenize = AutoTokenizer.from_pretrained("out")
    text = "Summarize: The harbour froze in January, so the ferries stood idle until the thaw."
    inputs = tokenize(text, text_target="Ice stopped the ferries.", return_tensors="pt")
    original = T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    repaired = T5ForConditionalGeneration.from_pretrained("out").half()
    with torch.no_grad():
        assert error(repaired(**inputs).logits, original(**inputs).logits) <= 2e-3
    assert Path("out", WEIGHTS).stat().st_size <= 0.51 * 4 * original.num_parameters()


@pytest.mark.models
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_healthy_model_is_left_unshifted(name, rescale):
    assert rescale("--json", source=f"hf://{name}").json["rescale"]["shifts"] == {}


@pytest.mark.models
def test_a_real_model_whose_stream_was_made_16_times_larger(rescale):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenize = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    writers = dict.fromkeys(("embed_tokens.weight", "o_proj.weight", "down_proj.weight"), 16)
    scale(model, writers | {"model.norm.weight": 1 / 16}).config.rms_norm_eps *= 256
    model.save_pretrained("in")
    tokenize.save_pretrained("in")
    assert rescale().code == 0
    ids = tokenize("The harbour froze in January, so the ferries stood idle.", return_tensors="pt")
    runs_in_float16(type(model).from_pretrained("in"), "out", ids.input_ids, within=1e-2)
