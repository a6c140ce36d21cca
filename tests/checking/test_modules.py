"""`fpconv.check` on modules in memory."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fpconv


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def scaled(gain):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data = gain * torch.eye(8)
    return layer


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 8)


def test_it_names_the_first_module_that_overflows_and_its_peak(x):
    report = fpconv.check(nn.Sequential(scaled(300), scaled(300), nn.LayerNorm(8)), x, to="fp16")
    (model,) = report.models
    assert not report.ok
    assert (model.overflow.module, model.overflow.kind) == ("1", "Linear")
    assert model.layers[1].peak == pytest.approx(90_000 * float(x.abs().max()))
    assert "not finite" in report.failure
    assert "fpconv.rescale(" in report.advice[-1]
    assert "first in 1 (Linear, at mm)" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_the_error_is_that_of_half(x):
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    (output,) = fpconv.check(module, x).models[0].outputs
    wanted = module(x).detach()
    for dtype, found in ((torch.float16, output.found), (torch.bfloat16, output.bfloat16)):
        theirs = copy.deepcopy(module).to(dtype)(x.to(dtype)).detach()
        error = float((theirs - wanted).norm() / wanted.norm())
        assert found.error == pytest.approx(error, rel=0.05)


def test_an_overflow_that_leaves_finite_outputs_is_found(x):
    norm = Of(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt())
    (model,) = fpconv.check(nn.Sequential(scaled(1000), norm), x).models
    assert not model.ok
    assert (model.overflow.module, model.overflow.operator) == ("1", "pow")


def test_the_cube_in_a_tanh_is_harmless_and_a_mask_is_no_overflow(x):
    def attend(x):
        mask = torch.zeros_like(x).masked_fill(x < -20, torch.finfo(x.dtype).min)
        return (x / 100 + x.clamp(max=0) + mask).softmax(-1)

    module = nn.Sequential(scaled(100), Of(lambda x: x * (x**3).tanh().abs()), Of(attend))
    (model,) = fpconv.check(module, x).models
    assert model.ok
    assert model.overflow is None
    assert [overflow.module for overflow in model.harmless_overflows] == ["1"]


def test_a_weight_that_overflows_is_blamed_on_its_module(x):
    (model,) = fpconv.check(nn.Sequential(scaled(1e-3), scaled(1e5)), x).models
    assert model.overflow.module == "1"


def test_no_worse_than_bfloat16_passes_unless_a_tolerance_is_given(x):
    cancelling = Of(lambda x: (x + 200) - 200)
    (output,) = fpconv.check(cancelling, x).models[0].outputs
    assert output.ok
    assert 0.01 < output.found.error < output.bfloat16.error
    strict = fpconv.check(cancelling, x, tolerance=0.01)
    assert not strict.ok
    assert "--tolerance" in strict.advice[0]
    assert fpconv.check(cancelling, x, tolerance=0.5).ok


def test_a_pass_does_not_claim_to_beat_bfloat16(x):
    report = fpconv.check(
        Of(lambda x: (x + 20) - 20), x, "bf16", other=Of(lambda x: 1.02 * ((x + 20) - 20))
    )
    (output,) = report.models[0].outputs
    assert 0.01 < output.bfloat16.error < output.found.error
    assert "about as close as in bfloat16" in str(report)


def test_bfloat16_does_not_excuse_an_output_that_is_far_off(x):
    report = fpconv.check(Of(lambda x: (x + 2000) - 2000), x)
    (output,) = report.models[0].outputs
    assert 0.1 < output.found.error < output.bfloat16.error
    assert not report.ok


def test_scores_inside_fused_attention_are_measured_and_judged(x):
    attend = Of(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    given = x[None, None]
    peak = float((x @ x.T).abs().max()) / 8**0.5
    (model,) = fpconv.check(attend, 100 * given).models
    assert model.ok
    assert model.layers[0].peak == pytest.approx(1e4 * peak, rel=1e-4)
    report = fpconv.check(attend, 300 * given)
    assert report.models[0].overflow.operator == "attention"
    assert not report.ok
    assert not any("rescale" in point for point in report.advice)


def test_a_limit_on_kl_that_has_nothing_to_judge_does_not_pass(x):
    assert "no logits for --max-kl" in fpconv.check(scaled(1), x, max_kl=1).failure
    assert fpconv.check(Of(lambda x: {"logits": x}), x, max_kl=1).ok


def test_underflow_fails_as_bfloat16_does_better(x):
    module = nn.Sequential(scaled(1e-4), scaled(1e-3), scaled(1e4))
    report = fpconv.check(module, x)
    assert not report.ok
    assert report.models[0].overflow is None
    assert any("bfloat16" in point for point in report.advice)
    assert fpconv.check(module, x, "bf16").ok


def test_the_module_its_inputs_and_the_seed_are_left_as_they_were(x):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Dropout())
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.body[0].weight.data.mul_(2)
            self.cache = x.add_(1)
            self.body.register_forward_hook(lambda *_: None)
            return self.body(x) + torch.randn_like(x)

    module = Restless()
    state, given, seed = copy.deepcopy(module.state_dict()), x.clone(), torch.get_rng_state()
    parameters = list(map(id, module.parameters()))
    assert fpconv.check(module, x).ok
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, module.parameters())) == parameters
    assert [part.training for part in module.body] == [True, False, True]
    assert not hasattr(module, "cache")
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    assert torch.equal(x, given)
    assert torch.equal(seed, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 8),
        lambda: nn.GRU(8, 8),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.Sequential(nn.ConvTranspose1d(4, 4, 3), nn.GroupNorm(2, 4), nn.PReLU()),
        lambda: nn.Linear(8, 8).bfloat16(),
        lambda: nn.Linear(8, 8).double(),
        lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU())),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 8))),
    ],
)
def test_any_module_really_runs_in_float16(x, make):
    module = make()
    (model,) = fpconv.check(module, x[None]).models
    assert model.ok
    assert 1e-5 < model.worst.found.error < 5e-3
    assert not model.warnings
    module(x[None].to(next(module.parameters()).dtype))


def test_a_compiled_module_is_checked_and_keeps_its_weights_and_its_mode(x):
    module = scaled(1e5)
    weight, compiled = module.weight, torch.compile(module, backend="eager")
    assert fpconv.check(compiled, x).models[0].overflow.operator == "mm"
    assert module.weight is weight
    assert module.training


def test_offloaded_weights_are_not_written_to(x):
    from compressed_tensors.offload.module import offload_module

    module = nn.Linear(8, 8)
    before = module.weight.detach().clone()
    offload_module(module, "cpu", "cpu")
    assert fpconv.check(module, x).ok
    assert torch.equal(module.weight, before)


def test_inputs_are_a_tensor_a_tuple_or_a_dict_and_outputs_are_named(x):
    module = Of(lambda a, b=1: {"sum": a + b, "parts": (a, a.argmax(-1))})
    for inputs in (x, (x, 2), {"a": x, "b": x}):
        (model,) = fpconv.check(module, inputs).models
        assert [output.name for output in model.outputs] == ["sum", "parts.0", "parts.1"]
        assert model.ok


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: SimpleNamespace(inner=SimpleNamespace(y=y)),
        lambda y: torch.distributions.Normal(y, 1, validate_args=False),
        lambda y: y.float().numpy(),
        lambda y: y.max().item(),
        torch.Tensor.to_sparse,
    ],
)
def test_an_output_is_judged_whatever_holds_it(x, wrap):
    assert not (x.half() * 300 * 300).isfinite().all()
    assert "not finite" in fpconv.check(Of(lambda x: (x, wrap(x * 300 * 300))), x).failure
    assert fpconv.check(Of(lambda x: (x, wrap(x * 300))), x).ok


def test_code_that_cannot_run_in_float16_fails(x):
    report = fpconv.check(nn.Sequential(Of(lambda x: x.float()), nn.Linear(8, 8)), x)
    assert "does not run in float16: 1 fails" in report.failure


def test_a_module_that_is_broken_in_float32_does_not_pass(x):
    assert "even in the reference" in fpconv.check(Of(torch.log), x).failure


def test_weights_that_the_inputs_never_reach_are_named(x):
    module = Of(torch.tanh)
    module.spare = nn.Linear(8, 8)
    assert "spare.weight" in fpconv.check(module, x).warnings[0]


def test_two_modules_are_compared_as_they_are(x):
    assert fpconv.check(scaled(3), x, other=scaled(3).half()).ok
    (output,) = fpconv.check(scaled(4), x, other=scaled(5)).models[0].outputs
    assert output.found.error == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: fpconv.check(scaled(1)), fpconv.UsageError, "give the inputs"),
        (lambda x: fpconv.check(scaled(1), 3), fpconv.UsageError, "a tensor, a tuple or a dict"),
        (lambda x: fpconv.check({}, x), fpconv.UsageError, "cannot check dict"),
        (lambda x: fpconv.check(scaled(1), x, "fp8"), fpconv.UsageError, "do not compute in"),
        (lambda x: fpconv.check(scaled(1), x, tolerance=-1), fpconv.UsageError, "tolerance"),
        (lambda x: fpconv.check(scaled(1), x.T), fpconv.InputError, "does not run on"),
        (lambda x: fpconv.check(Of(len), x), fpconv.InputError, "no tensors"),
        (lambda x: fpconv.check(scaled(1).to("meta"), x), fpconv.InputError, "no values"),
    ],
)
def test_refusals(x, call, kind, words):
    with pytest.raises(kind, match=words):
        call(x)
