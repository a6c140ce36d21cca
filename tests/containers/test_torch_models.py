"""Whole modules, TorchScript, and finding the weights in a training checkpoint."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fpconv
from tests.checkpoints import as_dtype, assert_equal, saved, weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        self.register_buffer("inv_freq", weights(3))
        self.register_buffer("cache", weights(3), persistent=False)
        self.table = weights(3)

    def forward(self, x):
        return self.model(x) + self.cache + self.table


def flat(source, here, **options):
    saved(here / "c.pt", source)
    report = fpconv.cast_file("c.pt", "w.safetensors", to="fp32", force=True, **options)
    return sorted(load_file("w.safetensors")), " ".join(report.warnings)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_whole_module_runs(here, zipped, protocol):
    net, x = Net().eval(), weights(4, 2).bfloat16()
    source = {"net": net, "optimizer": torch.optim.SGD(net.parameters(), momentum=0.5)}
    net(weights(4, 2)).sum().backward()
    source["optimizer"].step()
    torch.save(source, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    report = fpconv.cast_file("m.pt", "w.safetensors", to="fp32")
    assert "leaving out net.cache, net.table, optimizer;" in report.warnings[0]
    assert_equal(load_file("w.safetensors"), dict(net.state_dict()))

    fpconv.cast_file("m.pt", to="bf16")
    result = torch.load("m.bf16.pt", weights_only=False)
    net.bfloat16().table = net.table.bfloat16()
    assert torch.equal(result["net"](x), net(x))
    assert result["net"].inv_freq.dtype == torch.float32
    assert "momentum_buffer" in result["optimizer"].state[result["net"].model[0].weight]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamically_quantised_layers_still_load_and_run(here, dtype):
    def make():
        layers = nn.Linear(4, 4), nn.LayerNorm(4), nn.LSTM(4, 4)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(*layers), dtype=dtype)

    model, other, x = make(), make(), weights(2, 1, 4)
    fpconv.cast_file(saved(here / "state.pt", model.state_dict()), to="bf16")
    state = torch.load("state.bf16.pt", weights_only=False)
    assert state["1.weight"].dtype == torch.bfloat16 and state["0.scale"].dtype == torch.float32
    other.load_state_dict(state)
    assert torch.equal(other(x)[0], model(x)[0])
    fpconv.cast_file(saved(here / "whole.pt", model), to="bf16")
    assert torch.equal(torch.load("whole.bf16.pt", weights_only=False)(x)[0], model(x)[0])


def test_quantised_and_nested_tensors_are_copied(run, here):
    scales, zeros = torch.tensor([0.1, 0.3]), torch.tensor([0, 1])
    source = {
        "q": torch.quantize_per_channel(weights(2, 3), scales, zeros, 0, torch.qint8),
        "n": torch.nested.nested_tensor([weights(2), weights(3)]),
    }
    fpconv.cast_file(saved(here / "m.pt", source), to="bf16")
    result = torch.load("m.bf16.pt")
    assert torch.equal(result["q"].dequantize(), source["q"].dequantize())
    assert_equal(result["n"].values(), source["n"].values())
    run("cast", "m.pt", "--to", "bf16", "-o", "m.safetensors").refused("q is q")


def test_torchscript_is_read_but_not_written(run, here):
    net = Net().eval()
    script = torch.jit.trace(net, weights(4, 2))
    script.save("s.pt")
    wanted = dict(script.state_dict())
    assert_equal({k: torch.from_numpy(v) for k, v in fpconv.load("s.pt").items()}, wanted)
    tip = run("cast", "s.pt", "--to", "bf16")
    tip.refused("TorchScript", "-o weights.safetensors")
    run("cast", "s.pt", "--to", "bf16", "--all", "-o", "weights.safetensors")
    assert_equal(load_file("weights.safetensors"), as_dtype(wanted, torch.bfloat16))
    assert fpconv.diff("s.pt", "weights.safetensors").is_rounding

    net.table[0] = torch.nan
    torch.jit.freeze(torch.jit.trace(net, weights(4, 2), check_trace=False)).save("frozen.pt")
    run("stats", "frozen.pt", "--fail-on", "nan").refused("CONSTANTS.c", code=3)
    assert "frozen" in run("cast", "frozen.pt", "--to", "bf16", "-o", "f.safetensors").err


STATE = {"a.w": weights(2), "b": weights(2)}
OPTIMIZER = {"state": {0: {"exp_avg": weights(2)}}}


@pytest.mark.parametrize(
    "source",
    [
        {"model": {"state_dict": STATE, "anchors": weights(2)}, "epoch": 3},
        {"ema": STATE},
        {"params_ema": STATE},
        {"generator": STATE, "optimizer_G": OPTIMIZER, "step": torch.tensor(5)},
        {"app": {"model": STATE, "optim": OPTIMIZER}},
        {"model": None, "ema": STATE},
        STATE | {"optimizer": OPTIMIZER},
    ],
)
def test_one_subtree_of_weights_gets_bare_names(here, source):
    assert flat(source, here)[0] == ["a.w", "b"]


def test_several_subtrees_of_weights(here):
    names, warnings = flat({"params": STATE, "params_ema": STATE}, here)
    assert names == ["a.w", "b"] and "under params" in warnings and "params_ema; --key" in warnings
    rivals = {"model": {"net": STATE, "head": {"c": weights(1)}}}
    names, warnings = flat(rivals, here)
    assert names == ["head.c", "net.a.w", "net.b"]
    assert "--key one of: model.net, model.head" in warnings
    assert flat(rivals, here, key="model.net")[0] == ["a.w", "b"]


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        torch.optim.swa_utils.AveragedModel,
        lambda net: nn.ModuleDict({"_orig_mod": nn.DataParallel(net)}),
    ],
)
@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"ema": state, "epoch": 1}])
def test_the_tip_for_a_wrapped_model_gives_its_plain_names(here, wrap, nest):
    net = Net()
    source = nest(wrap(net).state_dict())
    key = flat(source, here)[1].rpartition("give --key ")[2]
    names, warnings = flat(source, here, key=key)
    assert names == sorted(net.state_dict()) and "names start with" not in warnings
    fpconv.cast_file("c.pt", "plain.pt", to="fp16", key=key, all=True)
    assert_equal(torch.load("plain.pt"), as_dtype(dict(net.state_dict()), torch.float16))


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_a_key_that_ends_inside_names_keeps_other_values_and_drops(here, protocol):
    tied, plain = weights(3), {"x": 0.5, "b": b"\xff", "t": (1.5, "a"), "l": [bytearray(2)]}
    inner = {"v": tied, "w": tied, "u": tied, "y": weights(1), "a": bytearray(b"a"), **plain}
    source = {"mine": weights(9999)} | {f"m.{name}": value for name, value in inner.items()}
    torch.save(source, "c.pt", pickle_protocol=protocol)
    assert fpconv.cast_file("c.pt", "m.pt", to="fp16", key="m", drop=["v", "m.y"]).bytes_out < 2000
    result = torch.load("m.pt", weights_only=protocol == 2)
    assert result["w"].data_ptr() == result["u"].data_ptr()
    assert_equal({name: result.pop(name) for name in "wu"}, dict.fromkeys("wu", tied.half()))
    assert result == {"a": bytearray(b"a"), **plain}


def test_a_wrong_key_is_answered_with_keys_that_work(run, here):
    saved(here / "c.pt", {"ema": {"lr": 0.1, "net.a": weights(1), "net.b": weights(1)}})
    assert run("stats", "c.pt", "--key", "ema.nett").err.strip().endswith("one of: ema.net")
    assert list(fpconv.load("c.pt", key="ema.net")) == ["a", "b"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_subtree_that_shares_objects_with_what_is_left_behind(here, protocol):
    shared, settings = nn.Parameter(weights(3)), {"lr": [0.1]}
    ema = {"w": shared, "own": weights(2), "settings": settings, "again": shared}
    source = {"model": {"w": shared, "large": weights(9999)}, "settings": settings, "ema": ema}
    torch.save(source, "c.pt", pickle_protocol=protocol)
    assert fpconv.cast_file("c.pt", "ema.pt", to="e5m2", key="ema").bytes_out < 2000
    result = torch.load("ema.pt", weights_only=protocol == 2)
    assert result.pop("settings") == settings and result["w"] is result["again"]
    del ema["settings"]
    assert_equal(result, as_dtype(ema, torch.float8_e5m2))


def test_dropping_prunes_the_tree(here):
    shared = weights(3)
    source = {
        "optimizer": {"params": [shared], "state": weights(9999), "lr": 0.1},
        "model": {"w": shared, "head.w": weights(2), "layers": [shared, weights(2), (shared, 1)]},
        "config": {"token": "secret", "depth": 3},
        "lone": {"x": weights(1)},
    }
    saved(here / "c.pt", source)
    drop = ["optimizer", "head", "layers.0", "layers.2.0", "config.token", "lone.x"]
    report = fpconv.cast_file("c.pt", to="e5m2", drop=drop)
    assert report.bytes_out < 2000 and b"secret" not in (here / "c.e5m2.pt").read_bytes()
    result = torch.load("c.e5m2.pt")
    assert_equal(result["model"].pop("w"), shared.to(torch.float8_e5m2))
    assert_equal(result["model"]["layers"].pop(1), weights(2).to(torch.float8_e5m2))
    assert result == {"model": {"layers": [None, (None, 1)]}, "config": {"depth": 3}, "lone": {}}
    assert flat({"model": {"x": shared}, "ema": STATE}, here, drop=["model", "b"])[0] == ["a.w"]


def test_a_module_runs_without_what_was_dropped(here):
    layer, x = nn.Linear(2, 3), weights(2)
    fpconv.cast_file(saved(here / "m.pt", layer), "out.pt", to="fp32", drop="bias")
    layer.bias = None
    assert torch.equal(torch.load("out.pt", weights_only=False)(x), layer(x))


def test_a_bare_tensor_is_cast_whatever_its_file_is_called(here):
    fpconv.cast_file(saved(here / "betas.pt", weights(3)), to="bf16")
    assert_equal(torch.load("betas.bf16.pt"), weights(3).bfloat16())


@pytest.mark.models
def test_a_real_model_pickled_whole(here):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    model.to(memory_format=torch.channels_last)
    fpconv.cast_file(saved(here / "m.pt", model), to="bf16")
    image = weights(1, 3, 64, 64).bfloat16()
    got = torch.load("m.bf16.pt", weights_only=False)(image).logits
    assert torch.equal(got, model.bfloat16()(image).logits)


def test_the_way_out_for_torchscript_in_a_folder(run, here):
    net = Net().eval()
    (here / "m").mkdir()
    torch.save(net.state_dict(), "m/weights.pt")
    torch.jit.trace(net, weights(4, 2)).save("m/traced.pt")
    run("cast", "m", "--to", "bf16").refused("traced.pt", "--drop")
    run("cast", "m", "--to", "bf16", "--all", "--drop", "traced.pt")
    assert_equal(torch.load("m-bf16/weights.pt"), as_dtype(net.state_dict(), torch.bfloat16))
