"""Real models in true float16, on inputs that no converter has seen.

fpconv calibrates on made-up inputs, as it does by default. The error is relative L2 under the
tests' own rounding twin, the worst over the batches. Casts are those that a converter adds to the
model's own. Give parts of the models' names to run only those.
"""

import logging
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import onnx
from onnx_node_cases import CONVERTERS

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import all_nodes
from tests.onnx.real_models import DINOV2, FLAN_T5, MINILM, WHISPER, path_of, unseen_inputs


def casts_in(model):
    return sum(node.op_type == "Cast" for node in all_nodes(model))


def judged(result, source, feeds, wanted):
    try:
        oracles.session(result)
    except Exception:
        return "does not load"
    twin = oracles.session(oracles.rounding_twin(result), optimise=False)
    got = (twin.run(None, feed)[0] for feed in feeds)
    error = max(map(oracles.relative_error, got, wanted))
    casts, size = casts_in(result) - casts_in(source), result.ByteSize() / source.ByteSize()
    return f"casts {casts:<+5} file {size:.1%}  error {error:.2g}"


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    converters = CONVERTERS | {"fpconv": lambda model: cast_model(model, "fp16")[0]}
    rescaling = {"fpconv --rescale": lambda model: cast_model(model, "fp16", rescale=True)[0]}
    for repo in (MINILM, DINOV2, WHISPER, FLAN_T5):
        if sys.argv[1:] and not any(word in repo for word in sys.argv[1:]):
            continue
        path, feeds = path_of(repo), unseen_inputs(repo)
        source, session = onnx.load(path), oracles.session(path)
        wanted = [session.run(None, feed)[0] for feed in feeds]
        print(f"\n{repo}")
        for name, convert in (converters | (rescaling if repo == FLAN_T5 else {})).items():
            result = convert(onnx.load(path))
            print(f"  {name:<22}{judged(result, source, feeds, wanted)}", flush=True)


if __name__ == "__main__":
    main()
