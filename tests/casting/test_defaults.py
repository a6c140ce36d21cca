"""With no flag, a cast destroys no value: it keeps the tensor, or fails and names a way out."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fpconv
from fpconv.casting.write import FileWriter
from tests.checkpoints import contents, saved, sharded, tensors_in, weights
from tests.quantised import loaded, logits, tiny_model

FINE = weights(8, 8)
HUGE = torch.cat([weights(7), torch.tensor([1e5])])
TINY = weights(16) * 1e-10


@pytest.fixture
def writes(monkeypatch):
    """The name of each file that is written, once for each time."""
    names, write = [], FileWriter.write

    def record(self, file, path):
        names.append(file.path.name)
        return write(self, file, path)

    monkeypatch.setattr(FileWriter, "write", record)
    return names


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_a_tensor_that_would_be_ruined_keeps_its_type_and_its_counts(run, here, suffix):
    saved(here / "m.safetensors", {"fine": FINE, "huge": HUGE, "tiny": TINY})
    outcome = run("cast", "m.safetensors", "--to", "fp16", "-o", f"o.{suffix}", "--json")
    assert outcome.code == 0
    written = fpconv.load(f"o.{suffix}")
    assert np.array_equal(written["fine"], FINE.half().numpy())
    assert written["huge"].tobytes() == HUGE.numpy().tobytes()
    assert written["tiny"].tobytes() == TINY.numpy().tobytes()
    rows = {row["name"]: row for row in outcome.json["tensors"]}
    assert (rows["huge"]["to"], rows["huge"]["overflow"]) == ("float32", 1)
    assert "overflow" in rows["huge"]["kept"] and "vanish" in rows["tiny"]["kept"]
    assert (outcome.json["totals"]["overflow"], outcome.json["totals"]["underflow"]) == (1, 16)


def test_a_few_lost_values_do_not_keep_a_tensor(here):
    saved(here / "m.safetensors", {"w": torch.cat([weights(4), TINY])})
    (tensor,) = fpconv.cast_file("m.safetensors", to="fp16").tensors
    assert (tensor.kept, tensor.stats.underflow) == (None, 16)


@pytest.mark.parametrize(
    ("flag", "largest", "tiny_type"),
    [("--all", float("inf"), torch.float16), ("--saturate", 65504, torch.float32)],
)
def test_the_plain_result_can_be_asked_for(run, here, flag, largest, tiny_type):
    saved(here / "m.safetensors", {"huge": HUGE, "tiny": TINY})
    assert run("cast", "m.safetensors", "--to", "fp16", flag).code == 0
    written = load_file("m.fp16.safetensors")
    assert (written["huge"].dtype, written["huge"][-1]) == (torch.float16, largest)
    assert written["tiny"].dtype == tiny_type


def test_gates_see_what_would_have_happened_but_a_tolerance_sees_the_output(run, here):
    saved(here / "m.safetensors", {"fine": FINE, "huge": HUGE})
    cast = ("cast", "m.safetensors", "--to", "fp16", "--quiet", "--force")
    run(*cast, "--fail-on", "overflow").refused("1 value overflows in huge", code=3)
    assert not (here / "m.fp16.safetensors").exists()
    assert run(*cast, "--keep-on", "overflow", "--fail-on", "overflow").code == 0
    passed = run(*cast, "--tolerance", "0.001")
    assert passed.code == 0 and "huge, which kept their types" in passed.err


def test_only_the_files_that_change_are_written_twice(here, writes):
    sharded(here / "fine", [{"a": FINE}, {"b": FINE}, {"c": FINE}])
    fpconv.cast_file("fine", to="fp16")
    assert len(writes) == len(set(writes)) == 3
    writes.clear()
    sharded(here / "m", [{"a": FINE}, {"b": HUGE}, {"c": FINE}])
    seen = []
    fpconv.cast_file("m", to="fp16", progress=lambda *both: seen.append(both))
    assert [name[6:11] for name in writes] == ["00001", "00002", "00003", "00002"]
    assert seen[-1][0] == seen[-1][1]
    types = {name: tensor.dtype for name, tensor in tensors_in(here / "m-fp16").items()}
    assert types == {"a": torch.float16, "b": torch.float32, "c": torch.float16}


def test_new_shards_leave_no_file_of_the_first_plan(here):
    tensors = {name: weights(500) * 1e6 for name in "abcd"}
    saved(here / "m.safetensors", tensors)
    fpconv.cast_file("m.safetensors", "o", "fp16", max_shard_size=2300)
    index = json.loads((here / "o/model.safetensors.index.json").read_text())
    files = set(index["weight_map"].values())
    assert len(files) == 4 and files == {file.name for file in (here / "o").glob("*.safetensors")}
    assert all(torch.equal(t, tensors[name]) for name, t in tensors_in(here / "o").items())


@pytest.mark.parametrize("output", ["o.npy", "o.safetensors", "o.raw"])
@pytest.mark.parametrize("values", [HUGE, TINY], ids=["overflow", "underflow"])
def test_a_lone_array_fails_with_a_way_out_that_works(run, here, values, output):
    np.save("a.npy", values.numpy())
    before = contents(here)
    outcome = run("cast", "a.npy", "--to", "fp16", "-o", output, "--json")
    outcome.refused("a.npy", "lone array", "--to bf16", "--all", code=3)
    assert contents(here) == before and outcome.json["output"] is None
    assert [gate["passed"] for gate in outcome.json["gates"]] == [False]
    assert fpconv.cast_file("a.npy", output, "bf16").totals.relative_error < 2**-8


def test_one_bad_array_fails_a_data_set(run, here):
    (here / "d").mkdir()
    np.save("d/a.npy", FINE.numpy())
    np.save("d/b.npy", HUGE.numpy())
    run("cast", "d", "--to", "fp16", "--quiet").refused("overflow in b,", code=3)
    assert not (here / "d-fp16").exists()


@pytest.mark.parametrize("name", ["e.npy", "e.safetensors"])
def test_unit_vectors_in_plain_fp4_are_refused_for_a_scheme(run, here, name):
    fpconv.save({"e": torch.nn.functional.normalize(weights(50, 384))}, name)
    outcome = run("cast", name, "--to", "fp4", "--quiet")
    outcome.refused("vanish", "--to nvfp4", code=3)
    assert [file.name for file in here.iterdir()] == [name]
    assert fpconv.cast_file(name, to="nvfp4").totals.relative_error < 0.1


def test_positions_in_a_model_are_kept_exact(here):
    positions = torch.arange(4096.0)
    saved(here / "m.safetensors", {"w": FINE, "positions": positions})
    fpconv.cast_file("m.safetensors", "o.safetensors", "bf16")
    assert torch.equal(load_file("o.safetensors")["positions"], positions)
    report = fpconv.cast_file("m.safetensors", "all.safetensors", "bf16", all=True)
    assert load_file("all.safetensors")["positions"].dtype == torch.bfloat16
    assert "collide" in report.warnings[0]


def test_in_memory_a_cast_stays_plain_ieee():
    assert torch.equal(fpconv.cast(HUGE, "fp16"), HUGE.half())
    assert torch.equal(fpconv.cast({"w": HUGE}, "fp16", fail_on="nan")["w"], HUGE.half())


@pytest.mark.parametrize("scale", [2.0**24, 2.0**-26], ids=["overflow", "underflow"])
def test_a_kept_tensor_survives_a_plain_load(here, scale):
    model = tiny_model().float()
    with torch.no_grad():  # the same function, with two weights far out of float16's range
        model.model.layers[0].mlp.up_proj.weight.mul_(scale)
        model.model.layers[0].mlp.down_proj.weight.div_(scale)
    model.save_pretrained("m")
    fpconv.cast_file("m", "o", "fp16")
    from transformers import AutoModelForCausalLM

    wanted, got = logits(model), logits(AutoModelForCausalLM.from_pretrained("o"))
    assert (got - wanted).norm() / wanted.norm() < 0.01


@pytest.mark.parametrize("to", ["fp4", "e2m3", "e4m3", "e5m2", "e4m3fnuz", "tf32"])
def test_a_model_folder_in_a_plain_format_loads_or_is_refused(run, here, to):
    tiny_model().save_pretrained("m")
    outcome = run("cast", "m", "--to", to, "-o", "o", "--all")
    if fpconv.get_format(to).bits < 8:
        outcome.refused("--to nvfp4", code=2)
        assert not (here / "o").exists()
    else:
        name = "model.layers.0.mlp.up_proj.weight"
        wanted = fpconv.cast(load_file("m/model.safetensors")[name].float().numpy(), to)
        got = loaded("o").state_dict()[name].float().numpy()
        assert np.array_equal(got, wanted.astype("f4"))


@pytest.mark.parametrize(
    "state", ["optimizer.pt", "global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt"]
)
def test_a_trainers_config_keeps_its_type_while_the_optimizer_is_there(here, state):
    sharded(here / "m", [{"w": FINE}], {"model_type": "llama", "dtype": "float32"})
    (here / "m" / state).parent.mkdir(exist_ok=True)
    torch.save({"state": {0: {"exp_avg": FINE}}}, here / "m" / state)

    def dtype(folder):
        return json.loads((here / folder / "config.json").read_text())["dtype"]

    report = fpconv.cast_file("m", "resumable", "fp16")
    assert dtype("resumable") == "float32" and "training resumes" in str(report)
    fpconv.cast_file("m", "release", "fp16", drop=state.partition("/")[0])
    assert dtype("release") == "float16"


@pytest.mark.parametrize(("to", "beside"), [("fp8", "notes.txt"), ("fp16", "optimizer.pt")])
def test_a_config_that_names_no_type_is_given_the_sources(here, to, beside):
    from transformers import AutoModelForCausalLM

    tiny_model().float().save_pretrained("m")
    config = json.loads((here / "m/config.json").read_text())
    del config["dtype"]
    (here / "m/config.json").write_text(json.dumps(config))
    torch.save({}, here / "m" / beside)
    fpconv.cast_file("m", "o", to, all=True)
    assert AutoModelForCausalLM.from_pretrained("o").dtype == torch.float32


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8-tensor"])
def test_a_weight_that_an_outlier_would_flatten_stays_dense(here, scheme):
    model, name = tiny_model(), "model.layers.0.mlp.down_proj.weight"
    model.state_dict()[name][0, 0] = 1e7
    model.save_pretrained("m")
    report = fpconv.cast_file("m", "o", scheme)
    assert torch.equal(loaded("o").state_dict()[name], model.state_dict()[name].bfloat16().float())
    (row,) = (tensor for tensor in report.tensors if tensor.name == name)
    assert "vanish" in row.kept and row.stats.underflow > 0.9 * row.stats.elements


def test_the_report_says_what_differs_in_loading(here):
    sharded(here / "m", [{"w": FINE}], {"model_type": "vit", "dtype": "float32"})
    (here / "m/preprocessor_config.json").write_text("{}")
    text = str(fpconv.cast_file("m", "o", "fp16", variant="half"))
    assert "cast its output to float16" in text and 'variant="half"' in text


def test_stochastic_noise_is_fresh_so_its_bias_averages_out():
    x = np.full(64, 1 + 2**-9, np.float32)  # a quarter of the way to the next bfloat16
    for flags in ({}, {"fail_on": "nan"}):
        draws = [fpconv.cast(x, "bf16", rounding="stochastic", **flags) for _ in range(200)]
        assert np.abs(np.mean(np.float64(draws), axis=0) - x).max() < 2**-9 * 0.9
    once, again = (fpconv.cast(x, "bf16", rounding="stochastic", seed=5) for _ in range(2))
    assert np.array_equal(once, again)


def test_a_file_cast_reports_a_seed_that_repeats_it(run, here):
    saved(here / "m.safetensors", {"w": weights(4096)})
    cast = ("cast", "m.safetensors", "--to", "bf16", "--rounding", "stochastic", "-o")
    first, second = (run(*cast, f"{name}.safetensors", "--json").json["seed"] for name in "ab")
    assert first != second
    assert f"--seed {first}" in run(*cast, "c.safetensors", "--seed", first).out
    a, b, c = ((here / f"{name}.safetensors").read_bytes() for name in "abc")
    assert a == c != b


def test_a_resumed_cast_goes_on_with_the_seed_that_it_drew(here):
    sharded(here / "m", [{name: weights(4096)} for name in "abc"])

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fpconv.cast_file("m", "o", rounding="stochastic", progress=interrupt)
    report = fpconv.cast_file("m", "o", rounding="stochastic", resume=True)
    assert "resumed with 1 of 3" in report.warnings[0]
    fpconv.cast_file("m", "whole", rounding="stochastic", seed=report.seed)
    assert contents(here / "o") == contents(here / "whole")
