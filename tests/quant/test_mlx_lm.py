"""Our MLX folders in mlx-lm itself.

It runs in another process, and is installed once in an environment of its own under the temporary
folder, unless FPCONV_MLX_PYTHON names a Python that has it.
"""

import json
import os
import subprocess
import tempfile
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import fpconv
from fpconv.quant.layouts.mlx import ROPES, TIES
from tests.quant.architectures import model_class, tiny_config
from tests.quant.sweep import distance

pytestmark = pytest.mark.runtimes

REQUIREMENTS = ("mlx[cpu]==0.32.5", "mlx-lm==0.32.2")
TOKENS = list(range(3, 35))
TRAINED = {"original_max_position_embeddings": 16}
SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "longrope": TRAINED,
    "yarn": {"factor": 4.0, **TRAINED},
}
# mlx-lm has another GELU for these, or does some of their arithmetic in bfloat16 regardless.
LOOSER = ("gemma", "ministral3", "olmo2", "olmo3", "starcoder2")
AWKWARD = "  naïve café\r\n\t→ 你好 🙂 x+=1_000.5e-3 don't <|im_end|>"
PROSE = (
    "A river carries sand from the hills to the sea. Where the water slows, the sand settles, and "
    "over many years it builds a wide, flat delta. Farmers prize such land, because each flood "
    "leaves a new layer of rich soil on their fields."
)


def find_python():
    if named := os.environ.get("FPCONV_MLX_PYTHON"):
        return named
    root = Path(tempfile.gettempdir(), "fpconv-test-mlx")
    python, stamp = root / "bin" / "python", root / "installed"
    if not (stamp.is_file() and stamp.read_text() == str(REQUIREMENTS)):
        venv.create(root, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        stamp.write_text(str(REQUIREMENTS))
    return python


@pytest.fixture(scope="module")
def mlx():
    """Calls a function of mlx_lm_worker.py."""
    command = [find_python(), "-P", Path(__file__).with_name("mlx_lm_worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:

        def call(name, *arguments):
            print(json.dumps([name, arguments], default=str), file=job.stdin, flush=True)
            line = next(line for line in job.stdout if line.startswith("reply "))
            reply = json.loads(line.removeprefix("reply "))
            assert "error" not in reply, reply["error"]
            return reply["result"]

        yield call


def save_tiny(folder, kind, rope=None, saving=None, **changes):
    """Save a model in which RoPE, norms and biases all matter."""
    config = tiny_config(kind, **changes)
    if stated := getattr(config, "rope_parameters", None):
        own = stated.get("full_attention", stated)
        own["rope_theta"] = 50.0
        if "sliding_attention" in stated:
            stated["sliding_attention"]["rope_theta"] = 300.0 if "gemma" in kind else 50.0
    if rope:
        own |= {"rope_type": rope, **SCALINGS[rope]}
        config.max_position_embeddings = 64
    if rope == "longrope":
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        own |= {"short_factor": [1.5] * (width // 2), "long_factor": [3.0] * (width // 2)}
        config.original_max_position_embeddings = 16
    torch.manual_seed(0)
    model = model_class(kind)._from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model


def mlx_logits(mlx, folder, tokens=TOKENS, dtype="float32"):
    mlx("logits", folder, tokens, folder.with_name("logits.npy"), dtype)
    return torch.from_numpy(np.load(folder.with_name("logits.npy")))


def load_decoded(folder):
    """Have fpconv decode an MLX folder, and transformers load that."""
    dense = folder.with_name("dense")
    fpconv.cast_file(folder, dense, "fp32", force=True, threads=1)
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        dense, output_loading_info=True
    )
    assert not any(found.values()), found
    return model


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_agrees(mlx, original, folder, scheme, **flags):
    """The output holds the model's weights, and mlx-lm computes with them as transformers does."""
    fpconv.cast_file(folder / "source", folder / "out", scheme, for_="mlx", threads=1, **flags)
    decoded = load_decoded(folder / "out")
    weights = decoded.state_dict()
    for name, wanted in original.state_dict().items():
        assert distance(weights[name], wanted) < (0.03 if scheme == "mxfp8" else 0.13), name
    limit = 1e-2 if original.config.model_type.startswith(LOOSER) else 1e-4
    assert distance(mlx_logits(mlx, folder / "out"), logits_of(decoded)) < limit


@pytest.mark.parametrize("kind", sorted(ROPES))
@pytest.mark.parametrize(("scheme", "is_tied"), [("mxfp4", True), ("nvfp4", False)])
def test_each_architecture_gives_the_logits_of_transformers(mlx, tmp_path, kind, scheme, is_tied):
    model = save_tiny(tmp_path / "source", kind, tie_word_embeddings=TIES.get(kind, is_tied))
    assert_agrees(mlx, model, tmp_path, scheme)


@pytest.mark.parametrize(("kind", "rope"), [(k, rope) for k in sorted(ROPES) for rope in ROPES[k]])
def test_each_rope_scaling_that_is_allowed_is_applied(mlx, tmp_path, kind, rope):
    assert_agrees(mlx, save_tiny(tmp_path / "source", kind, rope), tmp_path, "mxfp8")


@pytest.mark.parametrize(
    ("kind", "saving", "flags"),
    [
        ("qwen3_moe", {"max_shard_size": "40KB"}, {}),
        ("qwen3_moe", {"save_original_format": False}, {}),
        ("mixtral", {}, {"max_shard_size": "100KB", "rule": "*.1.*experts*=mxfp8"}),
        ("llama", {}, {"keep": "*.0.*", "rule": ["*embed*=nvfp4", "*.v_proj.*=mxfp8"]}),
    ],
)
def test_shards_stacks_and_mixtures_run(mlx, tmp_path, kind, saving, flags):
    model = save_tiny(tmp_path / "source", kind, saving=saving)
    assert_agrees(mlx, model, tmp_path, "mxfp4", **flags)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_tied_head_that_was_saved_too_does_not_stop_it(mlx, tmp_path, name):
    model = save_tiny(tmp_path / "source", "qwen3", tie_word_embeddings=True)
    (tmp_path / "source" / "model.safetensors").unlink()
    if name.endswith(".bin"):
        torch.save(model.state_dict(), tmp_path / "source" / name)
    else:
        copies = {key: value.clone() for key, value in model.state_dict().items()}
        fpconv.save(copies, tmp_path / "source" / name, "bf16")
    assert_agrees(mlx, model, tmp_path, "mxfp4")


@pytest.mark.parametrize("kind", ["olmoe", "mixtral"])
@pytest.mark.parametrize("mode", ["mxfp8", "mxfp4", "nvfp4"])
def test_fpconv_reads_what_mlx_lm_wrote(mlx, tmp_path, kind, mode):
    save_tiny(tmp_path / "source", kind)
    config = json.loads((tmp_path / "source" / "config.json").read_text())
    (tmp_path / "source" / "config.json").write_text(json.dumps(config | {"rope_theta": 50.0}))
    mlx("quantize", tmp_path / "source", tmp_path / "out", mode, False)
    assert (
        distance(logits_of(load_decoded(tmp_path / "out")), mlx_logits(mlx, tmp_path / "out"))
        < 1e-4
    )


def test_fpconv_reads_the_global_scales_of_mlx_lm(mlx, tmp_path):
    model = save_tiny(tmp_path / "source", "olmoe")
    mlx("quantize", tmp_path / "source", tmp_path / "out", "nvfp4", True)
    assert b"global_scale" in (tmp_path / "out" / "model.safetensors").read_bytes()
    weights = load_decoded(tmp_path / "out").state_dict()
    for name, wanted in model.state_dict().items():
        assert distance(weights[name], wanted) < 0.12, name


def perplexity(logits, tokens):
    return float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp())


@pytest.mark.models
def test_a_real_model_has_its_tokens_and_its_perplexity(mlx, tmp_path):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    fpconv.cast_file(source, tmp_path / "out", "nvfp4", for_="mlx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    assert mlx("encode", tmp_path / "out", AWKWARD) == tokenizer.encode(AWKWARD)
    tokens = tokenizer.encode(PROSE)
    got = perplexity(mlx_logits(mlx, tmp_path / "out", tokens, dtype=None), tokens)
    wanted = perplexity(logits_of(load_decoded(tmp_path / "out"), tokens), tokens)
    print(f"perplexity: {got:.2f} in mlx-lm, {wanted:.2f} in transformers")
    assert got == pytest.approx(wanted, rel=0.03)


@pytest.mark.models
def test_granite_is_under_850_megabytes_and_answers(mlx, tmp_path):
    source = snapshot_download(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        allow_patterns=["*.json", "*.txt", "*.safetensors"],
    )
    fpconv.cast_file(source, tmp_path / "out", "mxfp4", for_="mlx")
    size = sum(path.stat().st_size for path in (tmp_path / "out").iterdir())
    answer = mlx("answer", tmp_path / "out", "What is the capital of France?", 10)
    print(f"{size / 1e6:.0f} MB: {answer}")
    assert size < 850e6
    assert "Paris" in answer
