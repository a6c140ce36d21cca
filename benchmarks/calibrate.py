"""`--calibrate` and `--fit` beside llmcompressor's GPTQ: KL divergence, CPU time and memory.

    python -m venv peer && peer/bin/pip install llmcompressor
    python benchmarks/calibrate.py peer/bin/python calibration.txt held-out.txt WORK [MODEL ...]

Both tools get about 8,192 tokens of the first text. transformers loads each output, and the KL is
from the source's predictions on the second text. Each cast takes minutes, so it is run once, and
kept in WORK with its figures; remove one from there to run it again.
"""

import argparse
import json
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch
import transformers
from harness import measure
from huggingface_hub import snapshot_download

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "EleutherAI/pythia-160m",
]
CELLS = [
    *(f"{scheme}-{way}" for scheme in ("nvfp4", "mxfp4") for way in ("peer", "plain", "given")),
    *("nvfp4-own", "nvfp4-fit"),
]
ROWS, WINDOW = 12, 256  # of the held-out text
OUR_TOKENS = 11_600  # fpconv keeps the rest of these back, to measure itself
FIT = 1.12  # times the size of plain nvfp4


class Bench:
    def __init__(self, name, args):
        files = ["*.json", "*.txt", "*.safetensors"]
        self.source, self.args = snapshot_download(name, allow_patterns=files), args
        self.stem = args.work / name.rpartition("/")[2]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        self.reference = cache(lambda: list(self.predict(self.source)))

    def tokens(self, path):
        return self.tokenizer(path.read_text(encoding="utf-8"))["input_ids"]

    def command(self, scheme, way, output):
        if way == "peer":
            script = Path(__file__).with_name("calibrate_peer.py")
            return [self.args.peer, script, self.source, scheme, self.args.text, output]
        text = Path(f"{self.stem}.txt")
        text.write_text(self.tokenizer.decode(self.tokens(self.args.text)[:OUR_TOKENS]), "utf-8")
        flags = {"plain": [], "own": ["--calibrate"]}.get(way, ["--calibrate-on", text])
        if way == "fit":
            flags += ["--fit", int(FIT * self.cast(f"{scheme}-plain")["bytes"])]
        cast = [sys.executable, "-m", "fpconv", "cast", self.source, "--force"]
        return [*cast, "--to", scheme, "-o", output, *flags]

    def cast(self, cell):
        output, record = Path(f"{self.stem}-{cell}"), Path(f"{self.stem}-{cell}.json")
        if not record.exists():
            timing = measure(self.command(*cell.split("-"), output))
            record.write_text(json.dumps(asdict(timing)))
        size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
        return json.loads(record.read_text()) | {"bytes": size}

    @torch.no_grad()
    def predict(self, folder):
        ids = torch.tensor(self.tokens(self.args.held_out)[: ROWS * WINDOW]).view(ROWS, WINDOW)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        # After the hook that decodes scaled weights. The `float` of such a model refuses.
        model.register_forward_pre_hook(lambda *_: torch.nn.Module.float(model) and None)
        for rows in ids.split(2):
            yield from model(rows, use_cache=False).logits.flatten(0, 1).split(8)

    def run(self, cell):
        figures = self.cast(cell)
        if "kl" not in figures:
            total = 0.0
            for pair in zip(self.reference(), self.predict(f"{self.stem}-{cell}"), strict=True):
                p, q = (logits.float().log_softmax(-1) for logits in pair)
                total += float((p.exp() * (p - q)).sum())
            figures["kl"] = total / (ROWS * WINDOW)
            Path(f"{self.stem}-{cell}.json").write_text(json.dumps(figures))
        return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peer", "text", "held_out", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    transformers.logging.set_verbosity_error()
    for name in args.models:
        bench, found = Bench(name, args), {}
        print(
            f"\n{name}\n"
            f"{'':14}{'MB':>7}{'KL':>9}{'':7}{'CPU s':>7}{'':7}{'wall s':>7}{'peak MB':>9}"
        )
        for cell in args.cells:
            own = found[cell] = bench.run(cell)
            # --fit is set beside our own calibration, and all else beside the peer's.
            other = found.get(cell.replace("fit", "given") if "fit" in cell else f"{cell[:5]}-peer")
            kl, cpu = (
                f"{own[k] / other[k]:6.2f}x" if other else " " * 7 for k in ("kl", "cpu_seconds")
            )
            print(
                f"{cell:14}{own['bytes'] / 1e6:7.1f}{own['kl']:9.4f}{kl}{own['cpu_seconds']:7.0f}"
                f"{cpu}{own['seconds']:7.0f}{own['peak_mb']:9.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
