"""Real models, judged in true float16 on real text."""

import onnx
import pytest

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.real_models import (
    FLAN_T5,
    KOKORO,
    MINILM,
    SENTENCES,
    T5,
    downloaded,
    path_of,
    text_inputs,
)

pytestmark = pytest.mark.models


@pytest.mark.parametrize("calibration", ["made up", "given"])
@pytest.mark.parametrize(("repo", "share"), [(MINILM, 0.55), (T5, 0.65), (FLAN_T5, 0.65)])
def test_text_models(repo, share, calibration):
    path = path_of(repo)
    first, *others = (text_inputs(repo, batch) for batch in SENTENCES)
    result, report = cast_model(path, "fp16", inputs=first if calibration == "given" else ())
    assert (report.graphs[0].verified, report.graphs[0].inputs) == (True, calibration)
    assert result.ByteSize() <= share * path.stat().st_size
    onnx.checker.check_model(result, full_check=True)
    twin, source = oracles.session(oracles.rounding_twin(result), False), oracles.session(path)
    for feed in others:
        assert oracles.relative_error(twin.run(None, feed)[0], source.run(None, feed)[0]) <= 0.01
    assert cast_model(result, "fp16")[0] == result


def test_flan_t5_needs_its_calibration():
    result, _ = cast_model(path_of(FLAN_T5), "fp16", verify=False)
    assert oracles.true_error(path_of(FLAN_T5), result, text_inputs(FLAN_T5, SENTENCES[0])) > 0.1


def test_flan_t5_in_bfloat16():
    result, _ = cast_model(path_of(FLAN_T5), "bf16", tolerance=0.02)
    assert oracles.true_error(path_of(FLAN_T5), result, text_inputs(FLAN_T5, SENTENCES[1])) <= 0.02


@pytest.mark.parametrize("verify", [False, True])
def test_an_int8_model(verify):
    result, report = cast_model(
        downloaded(MINILM, "onnx/model_quantized.onnx"), "fp16", verify=verify
    )
    assert report.graphs[0].nodes_converted
    assert oracles.run(result, text_inputs(MINILM, SENTENCES[0]))[0].std() > 0.1


@pytest.mark.parametrize("verify", [False, True])
def test_a_speech_model(verify):
    result, report = cast_model(downloaded(KOKORO), "fp16", verify=verify)
    assert report.graphs[0].nodes_converted > 200
    assert [output.name for output in oracles.session(result).get_outputs()] == ["waveform"]
