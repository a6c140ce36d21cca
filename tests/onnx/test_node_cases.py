"""The standard's node cases, generated from the onnx package."""

import onnx
import onnxruntime
import pytest
from packaging.version import Version

from fpconv import GateError
from fpconv.onnx import cast_model
from tests.onnx.node_cases import agrees, score, usable_cases
from tests.onnx.oracles import run

# Older releases generate, and can run, fewer cases.
HAS_ALL_CASES = Version(onnx.__version__) >= Version("1.24") and Version(
    onnxruntime.__version__
) >= Version("1.32")


@pytest.mark.parametrize(
    ("distinct", "count", "share"),
    [(True, 200, 0.87), pytest.param(False, 1200, 0.895, marks=pytest.mark.exhaustive)],
)
def test_static_rules(distinct, count, share):
    result = score(lambda model: cast_model(model, "fp16", verify=False)[0], usable_cases(distinct))
    assert result.cases > count * (1 if HAS_ALL_CASES else 0.7)
    assert (result.crashed, result.invalid, result.wrong) == ({}, {}, {})
    assert result.narrow >= share * result.cases


@pytest.mark.exhaustive
@pytest.mark.parametrize(("to", "convert_io"), [("fp16", True), ("bf16", False), ("bf16", True)])
def test_narrowing_and_widening_again(to, convert_io):
    def there_and_back(model):
        narrow, _ = cast_model(model, to, convert_io=convert_io, verify=False)
        assert cast_model(narrow, to, convert_io=convert_io, verify=False)[0] == narrow
        return cast_model(narrow, "fp32", convert_io=convert_io, verify=False)[0]

    cases = [case for case in usable_cases() if "16" not in case.name.upper().partition("FLOAT")[2]]
    result = score(there_and_back, cases)
    assert (result.crashed, result.invalid) == ({}, {})
    assert result.right >= 0.99 * result.cases, result.wrong


@pytest.mark.exhaustive
def test_with_verification():
    verified = refused = 0
    for case in usable_cases():
        try:
            model, report = cast_model(case.model, "fp16", inputs=case.feed)
        except GateError as error:  # some cases give only zeros, or nothing
            assert "gives nothing, or only 0" in str(error), case.name
            refused += 1
            continue
        verified += report.graphs[0].verified
        assert agrees(run(model, case.feed), case.wanted), case.name
    assert verified >= 0.75 * len(usable_cases()) and refused <= 0.02 * len(usable_cases())
