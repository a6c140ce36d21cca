"""Folders of arrays, whose small files are read and written in bundles."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import load_file

import fpconv
from tests.checkpoints import contents

X = np.random.default_rng(0).standard_normal((6, 5)).astype("f4")


@pytest.fixture
def data(here):
    (here / "data/train").mkdir(parents=True)
    for n in range(300):
        np.save(f"data/train/{n}.npy", X * n)
    np.savez("data/step.npz", x=X, labels=np.arange(3))
    (here / "data/README.md").write_text("about")
    return here / "data"


def test_a_data_set(run, data, here):
    assert run("cast", "data", "--to", "fp16").err == ""
    assert contents(here / "data-fp16").keys() == contents(data).keys()
    for n in range(300):
        assert_array_equal(np.load(f"data-fp16/train/{n}.npy"), (X * n).astype("f2"), strict=True)
    assert np.load("data-fp16/step.npz")["x"].dtype == np.float16
    names = {tensor.name for tensor in fpconv.stats("data").tensors}
    assert len(names) == 302 and {"train/7", "step.npz/labels"} <= names
    assert fpconv.diff("data", "data-fp16", tolerance=1e-3).is_rounding
    fpconv.cast_file("data", "all.safetensors", "fp16")
    assert load_file("all.safetensors").keys() == names


def test_a_data_set_is_resumed(run, data, here):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpconv.cast_file("data", to="fp16", progress=stop)
    # Small files are flushed, and so count as done, in batches: here of 18, after the .npz.
    assert "resumed with 145 of 301" in run("cast", "data", "--to", "fp16", "--resume").err
    assert fpconv.diff("data", "data-fp16").is_rounding


def test_an_array_of_objects_does_not_stop_a_data_set(run, here):
    (here / "data").mkdir()
    np.save("data/x.npy", X)
    np.save("data/names.npy", np.array(["a", None], object))
    assert "not converted: names.npy" in run("cast", "data", "--to", "fp16").err
    assert np.load("data-fp16/names.npy", allow_pickle=True).tolist() == ["a", None]


def test_from_reads_a_data_set_that_also_has_labels(run, here):
    (here / "data").mkdir()
    np.save("data/x.npy", X)
    np.save("data/labels.npy", np.arange(3))
    np.savez("data/more.npz", labels=np.arange(3))
    fpconv.cast_file("data", "small", "e4m3")
    assert run("cast", "small", "--from", "e4m3", "--to", "fp32", "-o", "back").err == ""
    wanted = torch.from_numpy(X).to(torch.float8_e4m3fn).float().numpy()
    assert_array_equal(np.load("back/x.npy"), wanted, strict=True)
    assert_array_equal(np.load("back/labels.npy"), np.arange(3), strict=True)
    assert "--from did nothing" in run("stats", "data", "--from", "e4m3").err


@pytest.mark.parametrize("text", ["[1, 2]", '{"dtype": "float32"}'])
def test_a_data_sets_config_is_only_copied(run, here, text):
    (here / "data").mkdir()
    np.save("data/x.npy", X)
    (here / "data/config.json").write_text(text)
    assert run("cast", "data", "--to", "fp16", "-o", "small").code == 0
    assert (here / "small/config.json").read_text() == text


@pytest.fixture
def mixed(here):
    """Arrays of every kind in a seeded order, by name, and saved in the folder `mixed`."""
    random = np.random.default_rng(1)
    kinds = [
        lambda x: x,
        lambda x: x.astype(">f4"),
        lambda x: x.astype("f8"),
        lambda x: x.astype("f2"),
        np.asfortranarray,
        lambda x: x[:0],
        lambda x: x[0, 0],
        lambda x: np.where(x > 1, np.float32("nan"), x),
        lambda x: np.where(x > 1, x * 1e-9, x),
        lambda x: (x * 9).astype("i2"),
        lambda x: x.astype("U3"),
        lambda x: x.astype("c8"),
        lambda x: np.zeros(2, [(f"field{n}", "f4") for n in range(20)]),  # a long header
        lambda x: np.tile(x, 300),
    ]
    arrays = {
        f"{random.choice(['', 'a/', 'a/b c/'])}{n}.é": kinds[random.integers(len(kinds))](
            random.standard_normal((random.integers(1, 9), 16), "f4")
        )
        for n in range(160)
    }
    arrays["a/80 large"] = random.standard_normal((600, 512), "f4")
    (here / "mixed/a/b c").mkdir(parents=True)
    for name, array in arrays.items():
        np.save(f"mixed/{name}.npy", array)
    return arrays


def halved(array):
    return np.asarray(array, "f2" if array.dtype.kind == "f" else None, order="C")


@pytest.mark.parametrize("flags", [{}, {"backend": "numba"}, {"container": "npy"}])
def test_each_file_is_what_numpy_would_write_and_costs_what_it_does_alone(mixed, here, flags):
    report = fpconv.cast_file("mixed", "out", "fp16", **flags)
    assert [t.name for t in report.tensors] == sorted(mixed, key=lambda name: name.split("/"))
    assert len(contents(here / "out")) == len(contents(here / "mixed"))
    for tensor in report.tensors:
        written = np.load(f"out/{tensor.name}.npy")
        assert_array_equal(written, halved(mixed[tensor.name]), strict=True)
        (alone,) = fpconv.cast_file(f"mixed/{tensor.name}.npy", to="fp16", dry_run=True).tensors
        assert tensor.stats.to_dict() == pytest.approx(alone.stats.to_dict(), rel=1e-5)
    sizes = [sum(map(len, filter(None, contents(here / d).values()))) for d in ("mixed", "out")]
    assert [report.bytes_in, report.bytes_out] == sizes


def test_workers_and_threads_do_not_change_a_stochastic_cast(data, here):
    flags = {"to": "fp16", "rounding": "stochastic", "seed": 3}
    fpconv.cast_file("data", "here", threads=1, **flags)
    with ThreadPoolExecutor(3) as executor:
        fpconv.cast_file("data", "there", executor=executor, **flags)
    fpconv.cast_file("data/train/77.npy", "77.npy", **flags)
    assert contents(here / "here") == contents(here / "there")
    assert contents(here / "here")["train/77.npy"] == (here / "77.npy").read_bytes()


@pytest.mark.parametrize("output", ["new", "empty", "earlier", "data"])
def test_another_container_gives_a_file_for_each_array(run, data, here, output):
    (here / "empty").mkdir()
    fpconv.cast_file("data", "earlier", "bf16", container="safetensors")
    fpconv.cast_file("data", output, "fp16", container="safetensors", force=True)
    assert sorted(contents(here / output / "train")) == sorted(
        f"{n}.safetensors" for n in range(300)
    )
    for n in (0, 17, 299):
        (values,) = load_file(f"{output}/train/{n}.safetensors").values()
        assert_array_equal(values.numpy(), (X * n).astype("f2"), strict=True)


@pytest.mark.parametrize("output", ["empty", "earlier", "data"])
def test_a_folder_that_exists_gets_the_same_files(data, here, output):
    (here / "empty").mkdir()
    fpconv.cast_file("data", "earlier", "bf16")
    fpconv.cast_file("data", "new", "fp16")
    fpconv.cast_file("data", output, "fp16", force=output != "empty")
    assert contents(here / output) == contents(here / "new")


def test_an_output_may_not_replace_a_file_that_is_read_through_a_link(run, data, here):
    shutil.copytree(data, "store")
    (data / "train/150.npy").unlink()
    (data / "train/150.npy").symlink_to(here / "store/train/150.npy")
    before = contents(here / "store")
    run("cast", "data", "--to", "fp16", "-o", "store", "--force").refused("150.npy", "reads this")
    assert contents(here / "store") == before
    assert "out of the folder: train/150.npy" in run("cast", "data", "--to", "fp16").err


@pytest.mark.parametrize("pattern", ["150", "train/150", "train/150.npy"])
def test_a_dropped_array_takes_its_file_along(run, data, here, pattern):
    outcome = run("cast", "data", "--to", "fp16", "--drop", pattern, "--json")
    assert (outcome.err, outcome.json["dropped"]) == ("", ["train/150.npy"])
    assert contents(data).keys() - contents(here / "data-fp16").keys() == {"train/150.npy"}


def test_arrays_can_be_kept_one_by_one(data, here):
    np.save("data/train/150.npy", X * 1e6)
    fpconv.cast_file("data", "out", "fp16", keep="train/151", keep_on="overflow")
    wide = [n for n in range(300) if np.load(f"out/train/{n}.npy").dtype == "f4"]
    assert wide == [150, 151]
    assert_array_equal(np.load("out/train/150.npy"), X * 1e6, strict=True)


def test_hidden_arrays_stay_behind(run, data, here):
    np.save("data/train/.mine.npy", X)
    assert "may hold secrets: train/.mine.npy" in run("cast", "data", "--to", "fp16").err
    assert not (here / "data-fp16/train/.mine.npy").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\0", "longer than its one array"),
        (lambda content: content[:60], "damaged"),
        (lambda content: b"", "empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(run, data, here, damage, cause):
    file = data / "train/150.npy"
    file.write_bytes(damage(file.read_bytes()))
    run("cast", "data", "--to", "fp16").refused("train/150.npy", cause)
    assert list(here.iterdir()) == [data]


def test_a_file_that_changes_meanwhile_is_named(data, here):
    np.save(content := io.BytesIO(), -X)

    def replace(done, total):
        (here / "next").write_bytes(content.getvalue())
        (here / "next").replace(data / "train/150.npy")

    with pytest.raises(fpconv.InputError, match=r"150\.npy: it changed"):
        fpconv.cast_file("data", to="fp16", progress=replace, threads=1)
    assert list(here.iterdir()) == [data]


def test_a_data_set_has_no_subtrees(run, data):
    run("cast", "data", "--to", "fp16", "--key", "x").refused("--key", code=2)


def test_a_folder_called_token_is_data(run, data, here):
    (data / "train").rename(data / "token")
    (data / "token/token").write_text("secret")
    assert "secrets: token/token" in run("cast", "data", "--to", "fp16").err
    assert contents(data).keys() - contents(here / "data-fp16").keys() == {"token/token"}


@pytest.mark.parametrize("folder", ["wandb", ".mine", "secrets"])
def test_no_gate_passes_over_arrays_in_a_private_folder(run, data, folder):
    (data / folder / "run").mkdir(parents=True)
    (data / folder / "run/log.txt").write_text("nothing but words")
    gate = ("stats", "data", "--fail-on", "nan", "--quiet")
    assert run(*gate).code == 0
    np.save(data / folder / "run/x.npy", X * np.nan)
    run(*gate).refused(f"{folder} was not read", code=3)
    assert run(*gate, "--drop", folder).code == 0
    assert folder in run("cast", "data", "--to", "fp16").err
    assert [item.name for item in fpconv.diff("data", "data-fp16").unread] == [folder]


def test_labels_in_a_pytorch_file_do_not_make_it_a_model(run, data, here):
    torch.save({"0": torch.arange(300), "mean": torch.from_numpy(X)}, data / "train/labels.pt")
    assert run("stats", "data").out.startswith("Choose fp16")
    outcome = run("cast", "data", "--to", "fp16", "--json")
    names = {tensor["name"] for tensor in outcome.json["tensors"]}
    assert outcome.err == "" and len(names) == 304 and {"train/0", "train/labels.pt/0"} <= names
    assert_array_equal(np.load("data-fp16/train/9.npy"), (X * 9).astype("f2"), strict=True)
    assert torch.equal(torch.load("data-fp16/train/labels.pt")["0"], torch.arange(300))
    assert fpconv.diff("data", "data-fp16", tolerance=1e-3).is_rounding


@pytest.mark.parametrize(("name", "values"), [("pytorch_model.bin", 9), ("best.pt", 90_000)])
def test_the_arrays_beside_a_model_are_only_copied(run, data, here, name, values):
    torch.save({"w": torch.ones(values)}, data / name)
    assert "makes this a model's folder" in run("cast", "data", "--to", "fp16").err
    assert np.load("data-fp16/train/9.npy").dtype == "f4"


@pytest.mark.parametrize("flags", [{"to": "fp8-channel"}, {"container": "safetensors"}])
def test_diff_pairs_a_data_set_with_its_cast_in_another_container(data, flags):
    for name in ("a", "b", "train/c"):
        np.savez(data / name, x=X * len(name) + ord(name[0]), y=-X)
    report = fpconv.diff("data", fpconv.cast_file("data", **flags).output, tolerance=0.05)
    assert (len(report.tensors), report.only_in_a, report.only_in_b) == (308, [], [])


def test_a_cast_in_place_does_not_hide_what_lies_behind_a_link(run, data, here):
    (data / "train").rename(here / "store")
    (data / "train").symlink_to(here / "store")
    (data / "train/index.csv").write_text("0,1")
    command = ("cast", "data", "--to", "fp16", "-o", "data", "--force")
    run(*command).refused("train is a link", "train/index.csv", "-o")
    assert (data / "train/index.csv").exists()
    (data / "train/index.csv").unlink()
    assert run(*command).code == 0 and np.load("store/9.npy").dtype == "f4"


def test_arrays_that_an_earlier_cast_left_are_named(run, data):
    command = ("cast", "data", "--to", "fp16", "-o", "out", "--force")
    assert run(*command).err == run(*command).err == ""
    (data / "train/150.npy").unlink()
    assert run(*command).err.endswith("did not write: train/150.npy\n")


def test_a_scheme_is_not_advised_where_it_cannot_be_written(run, here):
    (here / "d").mkdir()
    np.savez("d/p.npz", x=np.tile(X, (9, 32)), text=np.array(["a", "b"]))
    assert "nvfp4 has no place for p.npz/text" in run("stats", "d", "--to", "nvfp4").out
    run("cast", "d", "--to", "nvfp4").refused("add --drop p.npz/text")
    assert run("cast", "d", "--to", "nvfp4", "--drop", "p.npz/text").code == 0


@pytest.mark.parametrize(
    ("values", "is_blurred"),
    [
        (1.7e9 + np.arange(100) / 2, True),
        (-1 - np.arange(300_000) * 1e-8, True),
        (1e30 + np.arange(5) * 1e26, True),
        (1 + np.arange(100) / 997, False),
        (np.full(100, 0.1), False),
        (np.resize([0.1, -0.1], 100), False),
        (np.array([0.1]), False),
    ],
)
def test_values_that_rounding_merges_are_named(run, data, values, is_blurred):
    np.save(data / "times.npy", values)
    error = torch.from_numpy(values).bfloat16().double().numpy() - values
    assert is_blurred == (np.ptp(values) > 0 and np.sqrt(np.mean(error**2)) > 0.3 * values.std())
    regardless = run("cast", "data", "--to", "bf16", "--all", "-o", "all")
    assert regardless.code == 0 and ("values differ in times;" in regardless.err) == is_blurred
    assert run("cast", "data", "--to", "bf16").code == 3 * is_blurred
    assert data.with_name("data-bf16").exists() != is_blurred


@pytest.mark.parametrize("step", [0.5, 1000])  # whole numbers too
@pytest.mark.parametrize("last", [1.7e9, np.nan])
def test_times_are_never_merged_by_default(run, data, here, step, last):
    times = np.append(1.7e9 + np.arange(100) * step, last)
    np.savez("both.npz", times=times, x=X)
    np.save("data/times.npy", times)
    for source in ("data", "data/times.npy"):
        outcome = run("cast", source, "--to", "bf16", "--quiet")
        assert outcome.code == 3 and "would merge in times, and" in outcome.err
    assert run("cast", "data", "--to", "bf16", "--keep", "times").code == 0
    assert_array_equal(np.load("data-bf16/times.npy"), times, strict=True)
    written = np.load(fpconv.cast_file("both.npz", to="bf16").output)
    assert_array_equal(written["times"], times, strict=True)
    assert written["x"].itemsize == 2


def test_the_paths_of_a_glob_are_sources(data):
    report = fpconv.cast_file(data.glob("train/29?.npy"), "out/", "fp16")
    assert len(report.outputs) == 10


@pytest.mark.parametrize("dense", "abc")
def test_scaled_files_with_the_same_names_all_load(here, dense):
    (here / "d").mkdir()
    for factor, name in enumerate("abc", 1):
        fpconv.save(
            {"x": X * factor}, f"d/{name}.safetensors", None if name == dense else "fp8-channel"
        )
    loaded = fpconv.load("d")
    assert list(loaded) == ["x", "b.safetensors/x", "c.safetensors/x"]
    for factor, values in enumerate(loaded.values(), 1):
        assert np.allclose(values, X * factor, rtol=0.07, atol=0.01)
