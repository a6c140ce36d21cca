"""Real models, judged in true float16 on real text."""

import numpy as np
import onnx
import pytest

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import normal
from tests.onnx.real_models import (
    DINOV2,
    FLAN_T5,
    KOKORO,
    MINILM,
    PIPER,
    SENTENCES,
    T5,
    WHISPER,
    downloaded,
    optimised_bert,
    path_of,
    text_inputs,
    unseen_inputs,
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


@pytest.mark.parametrize("repo", [MINILM, DINOV2, WHISPER])
def test_a_healthy_model_has_no_islands(repo):
    result, report = cast_model(path_of(repo), "fp16")
    assert report.graphs[0].casts_added <= 2
    assert oracles.true_error(path_of(repo), result, unseen_inputs(repo)[-1]) <= 0.01


def test_rescaled_flan_t5_has_no_float32_product():
    result, report = cast_model(path_of(FLAN_T5), "fp16", rescale=True)
    assert "MatMul" not in {node.op for node in report.graphs[0].kept}
    twin, source = (
        oracles.session(oracles.rounding_twin(result), False),
        oracles.session(path_of(FLAN_T5)),
    )
    for feed in unseen_inputs(FLAN_T5):
        assert oracles.relative_error(twin.run(None, feed)[0], source.run(None, feed)[0]) < 3e-3


def test_a_model_of_onnxruntimes_own_operators():
    result, report = cast_model(optimised_bert(), "fp16")
    assert report.graphs[0].verified and report.bytes_out < 0.51 * report.bytes_in
    feed = text_inputs(MINILM, SENTENCES[0])
    got, wanted = (oracles.run(model, feed)[0] for model in (result, optimised_bert()))
    assert oracles.relative_error(got, wanted) < 0.01


def test_a_voice_model_with_its_real_scales():
    ids = np.array(
        [[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 62, 0, 17, 0, 2]]
    )
    feed = {"input": ids, "input_lengths": np.array([23]), "scales": np.float32([0.667, 1, 0.8])}
    result, report = cast_model(downloaded(*PIPER), "fp16", inputs=feed)
    assert report.graphs[0].verified and report.bytes_out < 0.8 * report.bytes_in
    assert oracles.run(result, feed)[0].std() > 0.01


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
    # Blame takes some 60 runs, and a made-up sample is four seconds of speech.
    ids, style = np.array([[0, 50, 83, 0]]), normal(1, 256, scale=0.1)
    feed = {"input_ids": ids, "style": style, "speed": np.float32([2])}
    result, report = cast_model(
        downloaded(KOKORO), "fp16", verify=verify, inputs=feed if verify else ()
    )
    assert report.graphs[0].nodes_converted > 200 and report.graphs[0].verified == verify
    assert [output.name for output in oracles.session(result).get_outputs()] == ["waveform"]
