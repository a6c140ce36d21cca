"""Several sources, --drop, --container, --variant and --max-shard-size."""

import json
from argparse import Namespace
from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import load_file, load_model

import fpconv
from tests.checkpoints import as_dtype, assert_equal, contents, saved, sharded, weights

X = np.random.default_rng(0).standard_normal((6, 5)).astype("f4")


def gpt2():
    from transformers import AutoModelForCausalLM, GPT2Config

    return AutoModelForCausalLM.from_config(
        GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99, n_positions=32)
    )


def unet():
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=8,
        norm_num_groups=4,
    )


def test_several_sources(run, here):
    np.save("a.npy", X)
    saved(here / "sub/b.safetensors", {"w": weights(3)})
    sharded(here / "m", [{"w": weights(3)}])
    sources = ("a.npy", "sub/b.safetensors", "m")
    names = ["a.npy", "sub/b.safetensors/w", "m/w"]
    outcome = run("cast", *sources, "--to", "fp16", "--keep", "m/*", "-o", "out/", "--json")
    assert outcome.err == "" and outcome.json["outputs"] == [
        "out/a.npy",
        "out/b.safetensors",
        "out/m",
    ]
    assert [(t["name"], t["to"]) for t in outcome.json["tensors"]] == list(
        zip(names, ["float16", "float16", "float32"], strict=True)
    )
    assert_array_equal(np.load("out/a.npy"), X.astype("f2"), strict=True)
    assert_equal(load_file("out/b.safetensors"), {"w": weights(3).half()})
    beside = fpconv.cast_file(sources, to="fp16").outputs
    assert beside == ["a.fp16.npy", "sub/b.fp16.safetensors", "m-fp16"]
    report = fpconv.stats(sources)
    assert [t.name for t in report.tensors] == names and " ".join(sources) in report.command
    run("cast", *sources, "--to", "fp16", "-o", "all.npz").refused("-o FOLDER/", code=2)
    run("cast", "a.npy", "out/a.npy", "--to", "fp16", "-o", "new/").refused(
        "two of the sources", code=2
    )
    assert not list(here.rglob(".*"))


def test_one_file_into_a_folder(run, here):
    np.save("a.npy", X)
    for folder, written in (("new/", "new/a.npy"), (".", "a.fp16.npy")):
        assert (
            run("cast", "a.npy", "--to", "fp16", "-o", folder, "--json").json["output"] == written
        )
    assert np.load("a.npy").dtype == np.float32


def test_drop(run, here):
    model = {"w": weights(3), "ema.w": weights(3), "email": weights(1)}
    torch.save(
        {"model": model, "optimizer": {"state": {0: weights(3)}, "lr": 0.1}, "epoch": 3}, "c.pt"
    )
    flags = ("--to", "bf16", "--drop", "optimizer", "--drop", "ema")
    assert run("cast", "c.pt", *flags).err == ""
    wanted = as_dtype({"w": model["w"], "email": model["email"]}, torch.bfloat16)
    tree = torch.load("c.bf16.pt")
    assert list(tree) == ["model", "epoch"]
    assert_equal(tree["model"], wanted)

    folder = sharded(
        here / "m", [{"ema.w": model["ema.w"]}, {"w": model["w"], "email": model["email"]}]
    )
    saved(folder / "optimizer.pt", {"state": {}})
    outcome = run("cast", "m", *flags, "--json")
    assert (outcome.err, outcome.json["dropped"]) == ("", ["ema.w", "optimizer.pt"])
    assert (
        json.loads((here / "m-bf16/model.safetensors.index.json").read_text())["weight_map"].keys()
        == wanted.keys()
    )
    assert fpconv.diff("m", "m-bf16", drop=["ema", "optimizer"], tolerance=0.01).is_rounding


FLAGS = {"container": "safetensors", "variant": "fp16", "max_shard_size": "9kB", "drop": "ema"}


@pytest.mark.parametrize(
    "names", [*combinations(FLAGS, 1), *combinations(FLAGS, 3), tuple(FLAGS)], ids="+".join
)
def test_transformers_loads_each_arrangement(here, names):
    model = gpt2()
    state = model.state_dict() | ({"ema.w": weights(3)} if "drop" in names else {})
    ends = {name: state.pop(name) for name in ("transformer.wte.weight", "lm_head.weight")}
    sharded(here / "m", [ends, state], name="pytorch_model.bin")
    model.config.dtype = torch.float32
    model.config.save_pretrained("m")
    fpconv.cast_file("m", "out", "fp16", **{name: FLAGS[name] for name in names})
    loaded, found = type(model).from_pretrained(
        "out", variant="fp16" if "variant" in names else None, output_loading_info=True
    )
    assert not any(found.values())
    assert_equal(loaded.state_dict(), as_dtype(model.state_dict(), torch.float16))
    files = [path for path in (here / "out").iterdir() if path.suffix != ".json"]
    assert {path.suffix for path in files} == {".safetensors" if "container" in names else ".bin"}
    if {"container", "max_shard_size"} <= set(names):
        assert len(files) > 2 and max(path.stat().st_size for path in files) <= 9000


def test_arranging_is_resumed(run, here):
    sharded(
        here / "m",
        [{f"w{n}{k}": weights(999, seed=n) for k in "abc"} for n in range(4)],
        name="pytorch_model.bin",
    )
    how = FLAGS | {"max_shard_size": "5kB", "drop": "w0a"}
    fpconv.cast_file("m", "whole", "fp16", **how)

    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpconv.cast_file("m", "out", "fp16", progress=stop, **how)
    with pytest.raises(fpconv.OutputError, match="the options changed"):
        fpconv.cast_file("m", "out", "fp16", resume=True, **how | {"drop": "w0b"})
    assert (
        "resumed with 2 of 6"
        in fpconv.cast_file("m", "out", "fp16", resume=True, **how).warnings[-1]
    )
    assert contents(here / "out") == contents(here / "whole")


def test_shards_are_joined_in_place_and_a_file_is_split(run, here):
    model = gpt2()
    model.save_pretrained("m", max_shard_size="9KB")
    assert (
        run("cast", "m", "--to", "bf16", "--max-shard-size", "1GiB", "-o", "m", "--force").code == 0
    )
    assert [path.name for path in (here / "m").glob("model*")] == ["model.safetensors"]
    assert (
        run(
            "cast", "m/model.safetensors", "--to", "bf16", "--max-shard-size", "9kB", "-o", "split"
        ).code
        == 0
    )
    model.config.save_pretrained("split")
    loaded = type(model).from_pretrained("split", dtype=torch.bfloat16)
    assert_equal(loaded.state_dict(), as_dtype(model.state_dict(), torch.bfloat16))
    run("cast", "m", "--to", "bf16", "--max-shard-size", "big").refused("5GB", code=2)


def test_a_variant_is_added_beside_the_source(run, here):
    model = unet()
    model.save_pretrained("m")
    before = contents(here / "m")
    flags = (
        "cast",
        "m",
        "--to",
        "fp16",
        "--variant",
        "fp16",
        "--max-shard-size",
        "20kB",
        "-o",
        "m",
    )
    assert run(*flags).code == 0 and before.items() < contents(here / "m").items()
    loaded = type(model).from_pretrained("m", variant="fp16", torch_dtype=torch.float16)
    assert_equal(loaded.state_dict(), as_dtype(model.state_dict(), torch.float16))
    run(*flags).refused("--force")
    assert run(*flags, "--force").code == 0


def test_a_pipeline_runs_with_and_without_a_dtype(here):
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
    from transformers import CLIPTextConfig, CLIPTextModel

    text = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=9,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
    )
    parts = dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor"))
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    StableDiffusionPipeline(
        vae,
        text,
        unet=unet(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **parts,
    ).save_pretrained("p", safe_serialization=False)
    fpconv.cast_file("p", "out", "bf16", container="safetensors", variant="bf16")
    for dtype in (None, torch.bfloat16):
        pipeline = StableDiffusionPipeline.from_pretrained(
            "out", variant="bf16", torch_dtype=dtype, **parts
        )
        assert {part.dtype for part in (pipeline.text_encoder, pipeline.unet, pipeline.vae)} == {
            dtype or torch.float32
        }
        embeds = pipeline.text_encoder(torch.tensor([[1, 2]]))[0]
        images = pipeline(
            prompt_embeds=embeds, guidance_scale=1, num_inference_steps=1, output_type="pt"
        ).images
        assert images.isfinite().all()


def test_tied_weights_load_from_safetensors(here):
    model = gpt2()
    torch.save(model.state_dict(), "tied.pt")
    assert "written once" in fpconv.cast_file("tied.pt", "tied.safetensors", "fp32").warnings[0]
    load_model(twin := gpt2(), "tied.safetensors")
    assert_equal(twin.state_dict(), model.state_dict())
    assert fpconv.diff("tied.pt", "tied.safetensors", tolerance=0).is_rounding
    fpconv.cast_file("tied.pt", "head.safetensors", drop="*.wte")
    assert "lm_head.weight" in load_file("head.safetensors")


def test_a_bare_tensor_is_compared_with_its_cast(here):
    torch.save(weights(5), "a.pt")
    assert fpconv.diff("a.pt", fpconv.cast_file("a.pt").output, tolerance=0.01).is_rounding


def test_each_variant_comes_from_the_plain_weights(run, here):
    tensors = {"w": torch.tensor([1e5])}
    for name in ("m", "copy"):
        sharded(here / name, [tensors, {"v": weights(2)}], name="pytorch_model.bin")
    for to, folder in (("fp16", "m"), ("bf16", "m"), ("fp16", "copy")):
        flags = ("--to", to, "--variant", to, "--container", "safetensors", "-o", folder)
        assert run("cast", "m", *flags).code == 0
        assert json.loads((here / folder / "config.json").read_text()) == {"dtype": "float32"}
    assert_equal(
        load_file("m/model.bf16-00001-of-00002.safetensors"), as_dtype(tensors, torch.bfloat16)
    )


def test_which_files_a_pattern_drops(run, here):
    folder = sharded(here / "m", [{"embed_tokens": weights(2), "w": weights(2)}, {"v": weights(2)}])
    for name in ("tokenizer.json", "README.md", "old/state.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    patterns = ("*token*", "*.md", "old", "*00002-of*")
    assert run("cast", "m", "--to", "bf16", *(f"--drop={p}" for p in patterns)).err == ""
    assert list(fpconv.load("m-bf16")) == ["w"]
    assert [n for n in sorted(contents(here / "m-bf16")) if "model" not in n] == [
        "config.json",
        "tokenizer.json",
    ]


def test_what_is_dropped_by_its_full_name_is_not_in_the_output(run, here):
    bad = torch.tensor([float("nan")])
    saved(here / "m/a.pt", {"w": weights(2), "v": weights(2)})
    saved(here / "m/b.pt", {"w": bad, "v": weights(2)})
    fpconv.cast_file("m", drop="b.pt/w", fail_on="nan")
    assert [list(torch.load(f"m-bf16/{name}.pt")) for name in "ab"] == [["w", "v"], ["v"]]
    (here / "data").mkdir()
    np.savez("data/a.npz", x=X, odd=np.array([np.nan], object))
    fpconv.cast_file("data", drop="a.npz/odd", fail_on="nan")
    assert list(np.load("data-bf16/a.npz")) == ["x"]
    noted = weights(2)
    noted.note = bad
    saved(here / "n.pt", {"w": noted})
    run("cast", "n.pt", "--to", "bf16", "--drop", "*note").refused("w.note", code=2)


def test_a_pattern_that_drops_everything_is_warned_of(run, here):
    saved(here / "m.safetensors", {"model.w": weights(2)})
    assert "leaves no tensor" in run("cast", "m.safetensors", "--to", "bf16", "--drop", "model").err


def test_an_array_of_records_with_no_fields(here):
    np.savez("a.npz", empty=np.zeros(3, []), x=X)
    written = np.load(fpconv.cast_file("a.npz", to="fp16").output)
    assert (written["empty"].shape, written["x"].dtype) == ((3,), np.float16)


@pytest.mark.parametrize(("output", "variant"), [(None, "fp16"), ("out/", None)])
def test_a_lone_file_gets_the_name_that_loaders_look_for(here, output, variant):
    model = gpt2()
    source = saved(here / "m/pytorch_model.bin", model.state_dict())
    fpconv.cast_file(source, output, "fp16", container="safetensors", variant=variant)
    model.config.save_pretrained(folder := output or "m")
    loaded = type(model).from_pretrained(
        folder, variant=variant, use_safetensors=True, dtype=torch.float16
    )
    assert_equal(loaded.state_dict(), as_dtype(model.state_dict(), torch.float16))


def test_the_path_of_one_of_several_sources_makes_nothing_fragile(here):
    state = {"w": weights(3), "optimizer.m": weights(3)}
    names = ("a.safetensors", "best_optim.safetensors")
    fpconv.cast_file([saved(here / name, state) for name in names], "out/")
    for name in names:
        assert_equal(load_file(f"out/{name}"), state | {"w": state["w"].bfloat16()})


def test_drop_does_not_empty_a_dict_under_its_other_name(run, here):
    state = {"w": weights(2), "b": weights(1)}
    saved(here / "c.pt", {"model": state, "best": state})
    run("cast", "c.pt", "--to", "bf16", "--drop", "best.*").refused("also take out model.w", code=2)
    tree = torch.load(fpconv.cast_file("c.pt", drop=["best", "*.b"]).output)
    assert_equal(tree, {"model": {"w": state["w"].bfloat16()}})


@pytest.mark.parametrize(
    "wrap", [lambda state: (state, 5), lambda state: Namespace(model=state, optimizer=[weights(1)])]
)
def test_the_weights_are_found_under_a_top_that_is_no_dict(here, wrap):
    layer = torch.nn.Linear(2, 2)
    fpconv.cast_file(saved(here / "c.pt", wrap(layer.state_dict())), "m.safetensors", "fp32")
    load_model(twin := torch.nn.Linear(2, 2), "m.safetensors")
    assert_equal(twin.state_dict(), layer.state_dict())


@pytest.mark.parametrize("flags", [(), ("--container", "safetensors")])
def test_numbered_files_with_the_same_names_are_a_data_set(run, here, flags):
    parts = {f"part-0000{n}-of-00003": {"x": weights(4, 3, seed=n)} for n in range(3)}
    (here / "data").mkdir()
    for stem, tensors in parts.items():
        torch.save(tensors, f"data/{stem}.pt")
    run("cast", "data", "--to", "bf16", "-o", "small", *flags)
    load, suffix = (load_file, "safetensors") if flags else (torch.load, "pt")
    assert len(contents(here / "small")) == 3
    for stem, tensors in parts.items():
        assert_equal(load(f"small/{stem}.{suffix}"), as_dtype(tensors, torch.bfloat16))
    difference = fpconv.diff("data", "small")
    assert difference.is_rounding and len(difference.tensors) == 3
