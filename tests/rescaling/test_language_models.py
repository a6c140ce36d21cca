"""`fpconv.rescale` on small models from transformers' own classes."""

import pytest
import torch

import fpconv
from tests.checking import zoo
from tests.rescaling.planted import error, language_model, output, planted, scale, tokens


@pytest.mark.parametrize("name", ["(1 + w) norms that feed the stream", "fused experts"])
def test_a_planted_overflow_is_repaired(name):
    model, unseen = planted(name), tokens(1)
    expected = output(model, unseen, torch.float32)
    assert error(output(model, unseen, torch.float16), expected) > 0.05
    fpconv.rescale(model, {"input_ids": tokens(0, count=12)})
    assert error(output(model, unseen, torch.float32), expected) < 3e-4
    assert error(output(model, unseen, torch.float16), expected) < 5e-3


@pytest.mark.parametrize("epsilon", [1e-3, 0.05])
def test_an_epsilon_in_the_config_is_scaled_with_the_stream(epsilon, tmp_path):
    model = language_model("llama", rms_norm_eps=epsilon)
    scale(model, {"up_proj.weight": 100, "down_proj.weight": 2000})
    expected = output(model, tokens(1), torch.float32)
    report = fpconv.rescale(model, tokens(0))
    (exponent,) = report.shifts["model.embed_tokens.weight"].exponents
    assert model.config.rms_norm_eps == epsilon * 4.0**exponent
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert error(output(each, tokens(1), torch.float32), expected) < 1e-6


def test_a_projected_picture_moves_with_the_stream_that_it_joins():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**zoo.TEXT),
        vision_config=transformers.CLIPVisionConfig(**zoo.VISION),
        image_token_index=2,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    scale(model, {"up_proj.weight": 2000, "down_proj.weight": 20_000, "embed_tokens.weight": 10})
    ids, pictures = tokens(0), torch.randn(2, 3, 32, 32)
    ids[:, :16] = 2
    with torch.no_grad():
        expected = model(ids, pictures).logits
        report = fpconv.rescale(model, (ids, pictures))
        assert any("projector" in name for name in report.shifts)
        assert error(model.half()(ids, pictures.half()).logits, expected) < 5e-3
