"""The ONNX standard's own node cases, as a test of a converter."""

import warnings
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tests.onnx.oracles import narrow_nodes, run, tensor_type


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    wanted: list


@dataclass
class Score:
    cases: int = 0
    narrow: int = 0  # right, and really computing in 16 bits
    crashed: dict = field(default_factory=dict)
    invalid: dict = field(default_factory=dict)
    wrong: dict = field(default_factory=dict)

    @property
    def right(self):
        return self.cases - len(self.crashed) - len(self.invalid) - len(self.wrong)


def _value(value):
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def agrees(got, want):
    if isinstance(want, list):
        return isinstance(got, list) and len(got) == len(want) and all(map(agrees, got, want))
    if want is None or got is None:
        return got is want
    if got.shape != want.shape or (got.dtype != want.dtype and want.dtype.kind not in "OU"):
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    allowed = 0.01 * (np.abs(want[finite]) + np.abs(want[finite]).max(initial=0))
    return np.array_equal(got[~finite], want[~finite], equal_nan=True) and bool(
        np.all(np.abs(got[finite] - want[finite]) <= allowed)
    )


@cache
def _generated():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        np.random.seed(0)
        return collect_testcases(None)


@cache
def usable_cases(distinct=False):
    """List those with a float32 input that onnxruntime gets right in float32.

    With `distinct`, list only the first for each set of operators.
    """
    cases, seen = [], set()
    for generated in _generated():
        model = generated.model
        operators = frozenset(node.op_type for node in model.graph.node)
        if distinct and operators in seen:
            continue
        if all(tensor_type(v.type).elem_type != TensorProto.FLOAT for v in model.graph.input):
            continue
        inputs, outputs = generated.data_sets[0]
        feed = {v.name: _value(x) for v, x in zip(model.graph.input, inputs, strict=False)}
        case = Case(generated.name, model, feed, _value(list(outputs)))
        try:
            onnx.checker.check_model(model, full_check=True)
            if agrees(run(model, feed), case.wanted):
                cases.append(case)
                seen.add(operators)
        except Exception:  # onnxruntime lacks the operator, the type or the opset
            continue
    return cases


def score(convert, cases):
    result = Score(len(cases))
    for case in cases:
        faults = result.crashed
        try:
            model = convert(onnx.ModelProto.FromString(case.model.SerializeToString()))
            faults = result.invalid
            onnx.checker.check_model(model, full_check=True)
            faults = result.wrong
            if agrees(run(model, case.feed), case.wanted):
                result.narrow += bool(narrow_nodes(model))
            else:
                faults[case.name] = "other values"
        except Exception as error:
            faults[case.name] = f"{type(error).__name__}: {error}"[:300]
    return result
