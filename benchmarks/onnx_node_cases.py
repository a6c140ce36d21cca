"""The ONNX standard's node cases, converted to float16 by each converter with nothing run."""

import logging
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from onnxconverter_common import float16
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from fpconv.onnx import cast_model
from tests.onnx.node_cases import score, usable_cases


def with_onnxruntime(model):
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort()
    return converted.model


CONVERTERS = {
    "onnxconverter-common": lambda model: float16.convert_float_to_float16(
        model, keep_io_types=True
    ),
    "onnxruntime": with_onnxruntime,
    "fpconv": lambda model: cast_model(model, "fp16", verify=False)[0],
}


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    cases = usable_cases()
    print(
        f"{len(cases):,} cases{'right':>26}{'in 16 bits':>12}{'crash':>7}{'invalid':>9}{'wrong':>7}"
    )
    for name, convert in CONVERTERS.items():
        result = score(convert, cases)
        print(
            f"  {name:<22}{result.right:>6,}{result.right / len(cases):>7.1%}"
            f"{result.narrow / len(cases):>12.1%}"
            f"{len(result.crashed):>7}{len(result.invalid):>9}{len(result.wrong):>7}"
        )


if __name__ == "__main__":
    main()
