"""Real models in true float16, on text that no converter has seen.

fpconv runs with its defaults, so it calibrates on made-up inputs. The error is relative L2 under
the tests' own rounding twin, the worst over the batches.
"""

import logging
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import onnx
from onnx_node_cases import CONVERTERS

from fpconv.onnx import cast_model
from tests.onnx import oracles, real_models


def judged(result, source, feeds):
    try:
        oracles.session(result)
    except Exception:
        return "does not load"
    error = max(oracles.true_error(source, result, feed) for feed in feeds)
    return f"error {error:<9.2g} file {result.ByteSize() / source.ByteSize():.1%}"


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    converters = CONVERTERS | {"fpconv": lambda model: cast_model(model, "fp16")[0]}
    for repo in (real_models.MINILM, real_models.T5, real_models.FLAN_T5):
        path = real_models.path_of(repo)
        feeds = [real_models.text_inputs(repo, batch) for batch in real_models.SENTENCES]
        print(f"\n{repo}")
        for name, convert in converters.items():
            print(
                f"  {name:<22}{judged(convert(onnx.load(path)), onnx.load(path), feeds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
