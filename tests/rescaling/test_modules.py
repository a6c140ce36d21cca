"""`fpconv.rescale` on plain modules, each with one kind of operator around a planted overflow."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fpconv
from fpconv.rescaling.report import RescaledModel, RescaleReport
from fpconv.shifts.tensors import Shift
from tests.rescaling.planted import BIG, Net, error, output, scale

D = 16
WAYS = {}


def way(shape=(8, D)):
    def register(make):
        WAYS[make.__name__] = make, shape
        return make

    return register


def linear(bias=True, width=D):
    return nn.Linear(D, width, bias=bias)


def through(middle, **parts):
    """The overflow is made by two layers, so that no weight is out of range."""
    net = Net(
        lambda m, x: m.out(middle(m, m.b(m.a(x)))), a=linear(), b=linear(), out=linear(), **parts
    )
    return scale(
        net, {"a.weight": BIG / 300, "a.bias": BIG / 300, "b.weight": 900, "b.bias": BIG / 3}
    )


@way()
def biases_and_relu():
    return scale(through(lambda m, x: x.relu()), {"out.weight": 1 / BIG})


@way()
def layer_norm():
    return through(lambda m, x: m.norm(x), norm=nn.LayerNorm(D))


@way()
def rms_norm():
    return through(lambda m, x: m.norm(x), norm=nn.RMSNorm(D, eps=1e-6))


@way()
def norm_written_out():
    def norm(m, x):
        x = x.float() - x.float().mean(-1, keepdim=True)
        return (x / (x.var(-1, keepdim=True) + 1e-5).sqrt()).to(m.out.weight.dtype)

    return through(norm)


@way()
def squares_left_in_16_bits():
    net = through(lambda m, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
    return scale(net, {"b.weight": 1e-2, "b.bias": 1e-2})


@way()
def in_place_operators():
    def middle(m, x):
        total = torch.zeros_like(x)
        total[:, :4] = x[:, 4:8]
        total[:, 4:] += m.c(x)[:, 4:]
        return m.norm(F.relu(total, inplace=True).mul_(0.5).add_(x))

    return through(middle, c=linear(), norm=nn.LayerNorm(D))


@way()
def gated_mlp():
    net = Net(
        lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), gate=linear(), up=linear(), down=linear()
    )
    return scale(net, {"gate.weight": 20, "up.weight": 3e4, "down.weight": 1e-4})


@way()
def fused_gate_and_up():
    def forward(m, x):
        gate, up = m.both(x).chunk(2, -1)
        return m.down(F.silu(gate) * up)

    net = Net(forward, both=linear(width=2 * D), down=linear())
    net.both.weight.data[:D] *= 20
    net.both.weight.data[D:] *= 3e4
    return scale(net, {"down.weight": 1e-4})


@way((2, 8, D))
def attention():
    def forward(m, x):
        return m.norm(m.attend(x, x, m.value(x), need_weights=False)[0])

    attend = nn.MultiheadAttention(D, 2, batch_first=True)
    net = Net(forward, attend=attend, value=linear(), norm=nn.LayerNorm(D))
    return scale(net, {"value.weight": 1e5, "out_proj.weight": 30})


@way((2, 8, D))
def fused_attention():
    def forward(m, x):
        q, k, v = m.qkv(x).reshape(2, 8, 3, 2, D // 2).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf)
        return m.norm((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    net = Net(forward, qkv=linear(width=3 * D), norm=nn.LayerNorm(D))
    net.qkv.weight.data[2 * D :] *= 2e5
    return net


def convolutions(norm):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.LeakyReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(8, 8, 3),
        norm,
        nn.SiLU(),
        nn.Conv2d(8, 3, 1),
    )
    return scale(net, {"0.weight": 1000, "4.weight": 900, "4.bias": 1e5})


@way((2, 3, 8, 8))
def group_norm():
    return convolutions(nn.GroupNorm(2, 8))


@way((2, 3, 8, 8))
def batch_norm():
    net = convolutions(nn.BatchNorm2d(8, momentum=1))
    net(torch.randn(8, 3, 8, 8))
    return net.eval()


@way()
def one_plus_w_norm():
    def forward(m, x):
        big = (F.rms_norm(x.float(), [D]) * (1.0 + m.w.float())).to(x.dtype)
        return m.norm(big + m.a(x))

    weight = nn.Parameter(torch.rand(D) * 6e4)
    return scale(Net(forward, w=weight, a=linear(), norm=nn.LayerNorm(D)), {"a.weight": 1e4})


def mixture(route):
    def forward(m, x):
        stream, total = m.a(x), torch.zeros_like(x)
        chosen = route(m, x)
        for index in chosen.unique().tolist():
            rows = (chosen == index).nonzero()[:, 0]
            total.index_add_(0, rows, m.experts[index](x[rows]))
        return m.norm(stream + total)

    experts = nn.ModuleList(nn.Sequential(linear(), nn.GELU(), linear()) for _ in range(4))
    net = Net(forward, a=linear(), experts=experts, norm=nn.LayerNorm(D))
    return scale(net, {"a.weight": 1e5, "2.weight": 1e5, "2.bias": 1e5})


def repaired(module, seen, unseen):
    expected = output(module, unseen, torch.float64)
    assert error(output(module, unseen, torch.float16), expected) > 0.05
    report = fpconv.rescale(module, seen)
    assert report.ok
    assert error(output(module, unseen, torch.float32), expected) < 1e-5
    assert error(output(module, unseen, torch.float16), expected) < 3e-3
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", WAYS)
def test_a_planted_overflow_is_repaired(name):
    make, shape = WAYS[name]
    module = make()
    report = repaired(module, torch.randn(shape), torch.randn(shape))
    assert {p.dtype for p in module.parameters()} == {torch.float32}
    assert "LoRAs" in report.warnings[0]
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "route",
    [lambda m, x: x[:, :4].topk(1).indices[:, 0], lambda m, x: (x[:, :4] > 4).long().argmax(1)],
    ids=["a router", "a rule"],
)
def test_experts_that_the_sample_never_reaches_move_with_the_others(route):
    seen, unseen = torch.randn(8, D), torch.randn(8, D)
    seen[:, 0] = 5
    unseen[range(8), [0, 1, 2, 3] * 2] = 5
    assert len(repaired(mixture(route), seen, unseen).warnings) == 1


def test_an_overflow_in_an_unreached_expert_alone_is_found():
    module = mixture(lambda m, x: x[:, :4].topk(1).indices[:, 0])
    scale(module, {"a.weight": 1e-2, "2.weight": 1e-2, "2.bias": 1e-2, "3.2.weight": 200})
    scale(module, {"3.0.weight": 20})
    seen, unseen = torch.randn(8, D), torch.randn(8, D)
    seen[:, 0], unseen[:, 3] = 5, 5
    repaired(module, seen, unseen)


def test_a_branch_that_the_sample_never_takes_is_warned_of():
    module = through(lambda m, x: m.norm(x), norm=nn.LayerNorm(D), spare=linear())
    assert "spare.weight" in fpconv.rescale(module, torch.randn(8, D)).warnings[1]


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def test_a_healthy_module_is_left_alone():
    module = nn.Sequential(linear(), nn.ReLU(), nn.Dropout(), linear())
    scale(module, {"0.weight": 5000})
    before = deepcopy(module)
    report = fpconv.rescale(module, (torch.randn(8, D),))
    assert (report.ok, report.shifts, report.warnings) == (True, {}, [])
    assert 4000 < report.models[0].peak < 32_000
    assert same_weights(module, before)
    assert module.training


def test_harmless_overflow_is_no_reason_to_shift_or_to_fail():
    def forward(m, x):
        x = m.a(x)
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))

    report = fpconv.rescale(scale(Net(forward, a=linear()), {"a.weight": 300}), torch.randn(8, D))
    assert (report.shifts, report.warnings) == ({}, [])


@pytest.mark.parametrize(
    ("middle", "operator"),
    [
        (F.gelu, "gelu"),
        (F.softplus, "softplus"),
        (lambda x: x + 1, "add"),
        (lambda x: x / (x.abs().mean(-1, keepdim=True) + 1.0), "add"),
        (lambda x: x.clamp(min=-3), "clamp"),
        (lambda x: x.new_tensor(x.tolist()), "tolist"),
        (lambda x: x - x.max().item(), "_local_scalar_dense"),
    ],
)
def test_where_no_shift_helps_the_operator_and_the_tensors_are_named(middle, operator):
    module = through(lambda m, x: m.norm(middle(x)), norm=nn.LayerNorm(D))
    before = deepcopy(module)
    with pytest.raises(fpconv.GateError) as caught:
        fpconv.rescale(module, {"x": torch.randn(8, D)})
    assert "addmm in b reaches" in str(caught.value)
    assert f"{operator} needs it unscaled; keep b.bias, b.weight" in str(caught.value)
    assert not caught.value.report.ok
    assert same_weights(module, before)


def test_a_stream_that_cannot_shrink_names_the_operator_that_starts_it():
    def forward(m, x):
        stream = F.gelu(m.stem(x)) + m.position(x)
        return m.norm(stream + m.b(m.a(m.norm(stream))))

    net = Net(forward, stem=linear(), position=linear(), a=linear(), b=linear(), norm=nn.RMSNorm(D))
    with pytest.raises(fpconv.GateError, match="its sum with the output of gelu"):
        fpconv.rescale(scale(net, {"a.weight": 900, "b.weight": 900}), torch.randn(8, D))


def test_the_report_s_counts_of_tensors_add_up():
    shifts = {f"w{n}": Shift((n // 2 + 1,)) for n in range(10)}
    (line, _) = (
        RescaleReport("m", "float16", [RescaledModel("", [], shifts)]).document().blocks[0].lines
    )
    assert line == (
        "10 tensors multiplied: 2 by 2^1, 2 by 2^2, 2 by 2^3 and 4 by other powers of two"
    )


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: torch.distributions.Normal(x, 1, False)])
def test_every_output_keeps_its_scale(wrap):
    def forward(m, x):
        hidden = m.a(x)
        return {"normed": m.norm(hidden), "more": wrap(hidden)}

    module = scale(Net(forward, a=linear(), norm=nn.LayerNorm(D)), {"a.weight": 1e5})
    with pytest.raises(fpconv.GateError, match="the output needs it unscaled"):
        fpconv.rescale(module, torch.randn(8, D))


def test_the_latents_of_an_autoencoder_keep_their_scale():
    class Autoencoder(Net):
        def encode(self, x):
            return self.b(self.a(x))

    net = layer_norm()
    module = Autoencoder(lambda m, x: m.norm(m.encode(x)), a=net.a, b=net.b, norm=net.norm)
    with pytest.raises(fpconv.GateError, match="encode needs it unscaled"):
        fpconv.rescale(module, torch.randn(8, D))


def test_an_epsilon_that_does_not_scale_is_measured():
    def forward(m, x):
        stream = m.a(x)  # small here, and large after the next layer
        return m.last(stream + m.b(m.first(stream)))

    module = Net(forward, a=linear(), b=linear(), first=nn.LayerNorm(D), last=nn.LayerNorm(D))
    x = torch.randn(8, D)
    expected = output(
        scale(module, {"b.weight": 1e5, "b.bias": 1e5, "a.weight": 0.2, "a.bias": 0.2}),
        x,
        torch.float64,
    )
    report = fpconv.rescale(module, x)
    change = error(output(module, x, torch.float32), expected)
    assert 1e-4 < change == pytest.approx(report.models[0].drift, rel=0.01)
    assert "native_layer_norm in first" in report.warnings[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_module_keeps_its_dtype_and_its_parameters(dtype):
    module = layer_norm().to(dtype)
    parameters, before = list(module.parameters()), deepcopy(module.state_dict())
    report = fpconv.rescale(module, torch.randn(8, D, dtype=dtype))
    assert all(
        a is b and a.requires_grad for a, b in zip(parameters, module.parameters(), strict=True)
    )
    assert report.shifts
    for name, value in module.state_dict().items():
        exponent = report.shifts[name].exponents[0] if name in report.shifts else 0
        assert torch.equal(value, before[name] * 2.0**exponent)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda m: torch.compile(m, backend="eager")])
def test_a_scripted_or_compiled_module_is_repaired(wrap):
    torch.manual_seed(0)
    module, x = nn.Sequential(linear(), linear(), nn.LayerNorm(D)), torch.randn(8, D)
    expected = output(scale(module, {"0.weight": 1e3, "1.weight": 1e3}), x, torch.float32)
    assert fpconv.rescale(wrap(module), x).shifts
    assert error(output(module, x, torch.float16), expected) < 5e-3


def test_weights_that_share_memory_are_shifted_once():
    module = through(
        lambda m, x: m.norm(m.c(x) + m.d(x)), c=linear(), d=linear(), norm=nn.LayerNorm(D)
    )
    module.d.weight.data = module.c.weight.data
    scale(module, {"b.weight": 1e-2, "b.bias": 1e-2, "c.weight": 300})
    repaired(module, torch.randn(8, D), torch.randn(8, D))


def test_the_example_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/rescale.md").read_text()
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert "tensors multiplied" in str(names["report"])
    assert "LoRAs" in names["report"]._repr_html_()


def test_values_that_become_subnormal_are_counted():
    module = layer_norm()
    module.b.bias.data[:3] = 1e-4
    (model,) = fpconv.rescale(module, torch.randn(8, D)).models
    assert model.cost.subnormals == 3


def test_bad_arguments_are_told_apart():
    with pytest.raises(fpconv.UsageError, match="give a torch module"):
        fpconv.rescale("folder", torch.ones(1))
    with pytest.raises(fpconv.UsageError, match="give --to fp16"):
        fpconv.rescale(linear(), torch.ones(D), to="e4m3")
    with pytest.raises(fpconv.UsageError, match="a tensor, a tuple or a dict"):
        fpconv.rescale(linear(), None)
    with pytest.raises(fpconv.InputError, match="does not run on your inputs"):
        fpconv.rescale(linear(), torch.ones(3))
