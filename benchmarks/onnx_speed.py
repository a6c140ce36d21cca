"""Whole processes, file to file: flan-t5-small, then a model with 2.4 GB of external data.

The peers need about 6 GB of memory for the second. Give a number to change the runs of each, and
then "small" to leave the second out.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import FPCONV, python, race

from tests.onnx import real_models

PEER = """
import sys, warnings, onnx
from {module} import convert_float_to_float16
warnings.simplefilter("ignore")
source, output, large = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
model = convert_float_to_float16(onnx.load(source), keep_io_types=True, disable_shape_infer=large)
onnx.save(model, output, save_as_external_data=large)
"""
PEERS = {
    "onnxruntime": "onnxruntime.transformers.float16",
    "onnxconverter-common": "onnxconverter_common.float16",
}


def compare(title, source, folder, runs, large):
    output = folder / "model.onnx"
    ours = [FPCONV, "cast", source, "--to", "fp16", "-o", output, "--quiet"]
    commands = {
        **{n: python(PEER.format(module=m), source, output, large) for n, m in PEERS.items()},
        "fpconv --no-verify": [*ours, "--no-verify"],
        **({} if large else {"fpconv": ours}),
    }

    def clear():
        shutil.rmtree(folder)
        folder.mkdir()

    timings = race(title, commands, runs, between=clear)
    share = timings["fpconv --no-verify"].peak_mb / timings["onnxruntime"].peak_mb
    print(f"  --no-verify takes {share:.0%} of onnxruntime's memory")
    if not large:
        ratio = timings["onnxruntime"].seconds / timings["fpconv"].seconds
        print(f"  with verification, fpconv is {ratio:.2f}x as fast as onnxruntime")


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "out")
        folder.mkdir()
        compare(
            "flan-t5-small", real_models.path_of(real_models.FLAN_T5), folder, runs, large=False
        )
        if "small" not in sys.argv:
            compare("2.4 GB of external data", real_models.large_model(), folder, runs, large=True)


if __name__ == "__main__":
    main()
