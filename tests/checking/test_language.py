"""`fpconv check` on language models: its figures, its verdict, and what it shows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy import stats

import fpconv
from fpconv.checking import plain_load, predictions
from fpconv.inference.torch.layerwise import LayerwiseModel
from fpconv.inference.torch.samples import corpus
from fpconv.report.progress import Progress
from tests.browser import browser, open_page  # noqa: F401
from tests.checking import zoo

TEXT = "The ferry leaves at noon, and the café closes at six.\n" * 25
SURE = {"initializer_range": 0.15, "intermediate_size": 64}  # so that it prefers some tokens


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    model = zoo.language_model("llama", **SURE).bfloat16()
    zoo.save(model, root / "source")
    model.model.layers[1].mlp.down_proj.weight.data *= 1.5
    zoo.save(model.float(), root / "worse")
    for scheme in ("fp8-channel", "nvfp4"):
        fpconv.cast_file(root / "source", root / scheme, scheme)
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    return root


@pytest.fixture(autouse=True)
def models(saved, here):
    shutil.copytree(saved, here, dirs_exist_ok=True)


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(result):
    return result.json["models"][0]["outputs"][0]


@torch.no_grad()
def test_the_figures_are_those_of_whole_models_and_scipy(run, monkeypatch):
    monkeypatch.setattr(predictions, "_SLICE", 300 * 200)
    rows = torch.tensor(zoo.tokenizer()(TEXT)["input_ids"]).split(corpus.WINDOW)
    assert len(rows) > 2
    assert len(rows[-1]) < corpus.WINDOW
    sides, perplexities = [], []
    for model in map(whole, ("source", "worse")):
        outputs = [model(row[None], labels=row[None]) for row in rows]
        sides.append(torch.cat([output.logits[0] for output in outputs]).double().softmax(1))
        losses, counts = [output.loss for output in outputs], [len(row) - 1 for row in rows]
        perplexities.append(np.exp(np.average(losses, weights=counts)))
    kl = stats.entropy(*sides, axis=1)
    wanted = {
        "kl_divergence": kl.mean(),
        "kl_standard_error": stats.sem(kl),
        "kl_p99": np.percentile(kl, 99),
        "top1_agreement": float((sides[0].argmax(1) == sides[1].argmax(1)).double().mean()),
        "reference_perplexity": perplexities[0],
        "perplexity": perplexities[1],
    }
    found = logits_of(run("check", "source", "worse", "--text", "text.txt", "--json"))
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert 0 < found["bfloat16"]["kl_divergence"] < found["kl_divergence"] / 20


def test_a_tiny_divergence_is_not_lost_in_float32_s_rounding():
    torch.manual_seed(0)
    expected = 5 * torch.randn(40, 50_000) - 100
    found = expected + 1e-3 * torch.randn_like(expected)
    gathered = predictions.Predictions()
    gathered.add(expected, found)
    exact = stats.entropy(*(x.double().softmax(1) for x in (expected, found)), axis=1).mean()
    assert exact < 1e-6
    assert gathered.result().kl == pytest.approx(exact, rel=0.02)


def test_max_kl_is_the_gate_in_check_and_in_cast(run):
    kl = logits_of(run("check", "source", "nvfp4", "--json"))["kl_divergence"]
    assert run("check", "source", "nvfp4", "--max-kl", 1.01 * kl).code == 0
    refusal = run("cast", "source", "--to", "nvfp4", "-o", "out", "--max-kl", 0.99 * kl)
    refusal.refused("KL divergence", "nothing was written", code=3)
    assert not Path("out").exists()
    run("check", "source", "--max-kl", "-1").refused("--max-kl", code=2)


def test_a_text_counts_the_same_however_it_was_saved(run):
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    clean, windows = (
        logits_of(run("check", "source", "--text", name, "--json"))
        for name in ("text.txt", "windows.txt")
    )
    assert clean == windows


@pytest.mark.parametrize(
    ("content", "words"),
    [(TEXT.encode("utf-16"), "not UTF-8"), (b"", "too short"), (b"a" * 8_000_001, "has over")],
    ids=["utf-16", "empty", "huge"],
)
def test_a_text_that_cannot_serve_is_refused(run, content, words):
    Path("bad.txt").write_bytes(content)
    run("check", "source", "--text", "bad.txt").refused("bad.txt", words)


def test_text_is_only_for_language_models(run):
    zoo.save(zoo.build("BertForMaskedLM"), Path("bert"))
    run("check", "bert", "--text", "text.txt").refused("not a causal language model", code=2)
    run("cast", "source", "--to", "fp16", "--check", "--text", "none").refused("none: cannot read")


def test_candidates_are_ranked_with_one_pass_of_the_reference(run, monkeypatch):
    passes, run_body = [], LayerwiseModel._run_body

    def counting(model, *args, **kwargs):
        passes.append((model.saved.label, kwargs["input_ids"].shape[1]))
        return run_body(model, *args, **kwargs)

    monkeypatch.setattr(LayerwiseModel, "_run_body", counting)
    command = ("check", "source", "worse", "fp8-channel", "nvfp4", "--max-kl", "1")
    ranking = run(*command, "--json").json["ranking"]
    # Two batches, in float32 and for the noise floor.
    assert (
        passes.count(("source", corpus.WINDOW)) == 2 * passes.count(("nvfp4", corpus.WINDOW)) == 4
    )
    assert [each["name"] for each in ranking] == ["nvfp4", "fp8-channel", "worse"]
    assert [each["beaten_by"] for each in ranking] == [None, None, "fp8-channel"]
    assert ranking[0]["size"] == Path("nvfp4/model.safetensors").stat().st_size
    alone = logits_of(run("check", "source", "nvfp4", "--json"))
    assert ranking[0]["kl_divergence"] == alone["kl_divergence"]
    shown = run(*command[:-2])
    shown.refused("worse: output 'logits'", code=3)
    assert max(map(len, shown.out.splitlines())) <= 80


def test_other_kinds_of_model_are_ranked_too(run):
    model = zoo.build("ViTForImageClassification")
    zoo.save(model, Path("vit"))
    zoo.save(model.half(), Path("fp16"))
    zoo.save(model.bfloat16(), Path("bf16"))
    ranking = run("check", "vit", "bf16", "fp16", "--json").json["ranking"]
    assert {each["name"]: each["ok"] for each in ranking} == {"fp16": True, "bf16": True}
    errors = {each["name"]: each["relative_error"] for each in ranking}
    assert 0 < errors["fp16"] < errors["bf16"]


def test_verbose_shows_what_each_writes_and_which_layer_adds_the_error(run):
    flags = ("check", "source", "worse", "--prompt", "The ferry leaves", "--verbose")
    (model,) = run(*flags, "--json").json["models"]
    ids = zoo.tokenizer()("The ferry leaves", return_tensors="pt")["input_ids"]
    for key, folder in (("reference", "source"), ("tested", "worse")):
        written = whole(folder).generate(ids, max_new_tokens=24, eos_token_id=None)
        assert model["generation"][key] == zoo.tokenizer().decode(written[0, ids.shape[1] :])
    added = {x["name"]: x["added_error"] for x in model["layers"] if x["added_error"] is not None}
    assert added.keys() == {"model.layers.0", "model.layers.1"}
    assert added["model.layers.0"] == 0 < added["model.layers.1"]
    lines = run(*flags).out.splitlines()
    assert any(line.split() == ["the", "source", "worse"] for line in lines)
    assert any(line.startswith("model.layers.1 ") and "█" * 30 in line for line in lines)


def test_the_page_explains_its_figures(run, browser):  # noqa: F811
    result = run("cast", "source", "--to", "nvfp4", "-o", "out", "--check", "--html", "page.html")
    assert result.code == 0, result.err
    open_page(browser, Path("page.html"))
    text = browser.find_element("css selector", "body").text
    for words in ("a KL of 0.5", "Top-1 is how often", "noise floor", "What each writes"):
        assert words in text
    assert "the other" not in text
    written = browser.find_elements("xpath", "//section[h2='What each writes']//td")
    assert {cell.value_of_css_property("text-align") for cell in written} == {"left"}
    chart = "[aria-label='Which layers add the error'] circle"
    assert len(browser.find_elements("css selector", chart)) >= 2


def test_the_bar_ends_where_the_work_does():
    class Counting(Progress):
        def stage(self, words, total=None):
            stages.append([total, 0])

        def advance(self, steps=1):
            stages[-1][1] += steps

    stages = []
    fpconv.check("source", other="nvfp4", generate=True, progress=Counting())
    counted = [stage for stage in stages if stage[0]]
    assert len(counted) == 2
    assert all(total == done for total, done in counted)


@pytest.fixture
def large_scores():
    """One bias of 300 in each head's queries and keys."""
    model = zoo.language_model("qwen2")
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data[3::8] = layer.self_attn.k_proj.bias.data[3::8] = 300
    zoo.save(model, Path("qwen"))
    model.half().set_attn_implementation("eager")
    assert model(torch.arange(8)[None]).logits.isnan().any()
    zoo.save(model, Path("qwen-half"))


def test_scores_that_only_fused_attention_holds_fail(run, large_scores):
    result = run("check", "qwen", "--to", "fp16", "--json")
    result.refused("self_attn overflows", code=3)
    assert result.json["models"][0]["attention_scores_peak"] == pytest.approx(90_000, rel=0.02)
    assert result.json["suggested_command"] is None
    assert run("cast", "qwen", "--to", "fp16", "--check").code == 3


def test_scores_are_only_reported_where_no_conversion_is_to_blame(run, large_scores):
    for command in (("qwen-half", "--to", "fp16"), ("qwen", "qwen-half")):
        result = run("check", *command)
        assert result.code == 0
        assert "attention scores reach" in result.err


def test_a_cast_fails_if_the_plain_loader_decodes_it_wrongly(run, monkeypatch):
    command = ("cast", "source", "--to", "nvfp4", "-o", "out", "--check", "--force", "--json")
    plain = run(*command).json["check"]["models"][0]["plain_load"]
    assert plain == {"calls": "from_pretrained, then generate", "skipped": None, "failure": None}

    def losing_scales(saved, *args, **kwargs):
        if saved.quantisation:
            path = Path(shutil.copytree(saved.folder, "lost"), "model.safetensors")
            lost = {
                k: v * (1 + 9 * ("global" in k)) if v.itemsize == 4 else v.clone()
                for k, v in load_file(path).items()
            }
            save_file(lost, path)
            saved = type(saved)(**vars(saved) | {"folder": path.parent})
        return load(saved, *args, **kwargs)

    load = plain_load.load
    monkeypatch.setattr(plain_load, "load", losing_scales)
    run(*command).refused("then generate: its logits are off by", code=3)


def test_it_says_where_memory_does_not_allow_the_plain_load(run, monkeypatch):
    monkeypatch.setattr(plain_load, "free_memory", lambda: 50_000)
    monkeypatch.setattr(plain_load, "load", lambda *args, **kwargs: pytest.fail("it was loaded"))
    result = run("cast", "source", "--to", "fp16", "--check")
    assert result.code == 0
    assert "not tried the plain way, as it takes" in result.out
    scaled = run("cast", "source", "--to", "mxfp4", "--check", "--quiet")
    assert "transformers was not seen to load the output" in scaled.err


def test_a_scaled_encoder_decoder_that_cannot_generate_fails(run):
    zoo.save(zoo.build("T5ForConditionalGeneration").bfloat16(), Path("t5"))
    fpconv.cast_file("t5", "scaled", "fp8-channel", layout="compressed-tensors")
    settings = transformers.AutoConfig.from_pretrained("scaled").quantization_config
    zoo.edit_config(Path("scaled"), quantization_config=settings | {"dequantize": False})
    with pytest.raises(RuntimeError):
        transformers.T5ForConditionalGeneration.from_pretrained("scaled").generate(
            torch.ones(1, 4).long()
        )
    run("check", "t5", "scaled").refused("then generate: it raises RuntimeError", code=3)
    assert "it is for vllm" in run("check", "t5", "scaled", "--for", "vllm").out
    zoo.edit_config(Path("scaled"), quantization_config=settings | {"dequantize": True})
    assert run("check", "t5", "scaled").code == 0


def test_a_vision_tower_that_the_inputs_reach_is_not_called_unchecked(run):
    text = zoo.language_model("gemma3_text").config
    config = transformers.Gemma3Config(
        text_config=text, vision_config=zoo.VISION, mm_tokens_per_image=4, image_token_index=7
    )
    zoo.save(transformers.Gemma3ForConditionalGeneration(config), Path("gemma"))
    ids = np.array([[1, 7, 7, 7, 7, 20, 21]])
    pixels = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype("f")
    np.savez("both.npz", input_ids=ids, pixel_values=pixels)
    np.savez("text.npz", input_ids=ids[:, 5:])
    unchecked = run("check", "gemma", "--inputs", "text.npz").err
    assert "never reached" in unchecked
    assert "vision_tower" in unchecked
    assert run("check", "gemma", "--inputs", "text.npz", "--inputs", "both.npz").err == ""


@pytest.mark.models
@pytest.mark.parametrize(("to", "code"), [("bf16", 3), ("fp16", 0)])
def test_pythia_needs_float16_s_precision(run, to, code):
    result = run("check", "hf://EleutherAI/pythia-160m", "--to", to, "--tolerance", "0.01")
    assert result.code == code, result.err


@pytest.mark.models
def test_smollm2_passes_in_bfloat16_and_in_nvfp4(run):
    source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    assert run("check", source, "--to", "bf16").code == 0
    result = run("cast", source, "--to", "nvfp4", "-o", "out", "--check", "--json")
    assert result.code == 0, result.err
    assert 0.05 < result.json["check"]["models"][0]["outputs"][0]["kl_divergence"] < 0.2
