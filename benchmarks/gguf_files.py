"""GGUF: the time and memory of writing it, and the KL and speed of our file beside Q4_K_M's.

    python benchmarks/gguf_files.py write [MODEL]
    python benchmarks/gguf_files.py quality TEXT [MODEL]...

A model is 135M, 360M or 1.7B, of SmolLM2-Instruct. `quality` needs llama.cpp on the PATH, and real
text to judge by. Our file is calibrated on what the model writes itself, so neither has seen that.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
from pathlib import Path

from harness import FPCONV, measure, race
from huggingface_hub import snapshot_download
from models import workspace

import fpconv

THREADS = os.environ.get("OMP_NUM_THREADS", os.cpu_count())


def download(size):
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files))


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + (done.stderr if program == "perplexity" else "")


def write(size):
    with workspace() as space:
        cast = [FPCONV, "cast", download(size), "--force", "--to", "bf16", "-o"]
        outputs = {"safetensors": "model.safetensors", "GGUF": "model.gguf"}
        race(f"SmolLM2-{size} in bf16", {k: [*cast, space.out / v] for k, v in outputs.items()})


def judge(path, scoring):
    """Measure a file's KL and its speed, as a row of the table."""
    found = llama("perplexity", "-m", path, *scoring, "--kl-divergence")
    kl, error = map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", found).groups())
    same = float(re.search(r"Same top p: +(\S+)", found)[1])
    timed = llama("bench", "-m", path, "-p", 0, "-n", 16, "-r", 3, "-t", THREADS, "-o", "json")
    speed = statistics.median(json.loads(timed)[0]["samples_ts"])
    size = path.stat().st_size / 1e6
    return f"  {path.stem:8}{size:8.1f}{kl:9.4f} ± {error:.4f}{same:9.1f}%{speed:10.1f}"


def quality(size, given, root):
    folder = root / f"{size}-{Path(given.text).stem}-{given.chunks}"
    dense, peer, ours = (folder / f"{name}.gguf" for name in ("bf16", "Q4_K_M", "fpconv"))
    source, peer_row = download(size), peer.with_suffix(".txt")
    scoring = ("-f", given.text, "-c", 512, "-b", 512, "--chunks", given.chunks, "-t", THREADS)
    scoring += ("--no-escape", "--kl-divergence-base", folder / "logits")
    if not peer_row.exists():
        folder.mkdir(parents=True, exist_ok=True)
        fpconv.cast_file(source, dense, "bf16", force=True)
        llama("quantize", dense, peer, "Q4_K_M", THREADS)
        llama("perplexity", "-m", dense, *scoring)
        peer_row.write_text(judge(peer, scoring))
    print(f"\nSmolLM2-{size}, on {given.chunks * 255:,} tokens")
    print(f"  {'':8}{'MB':>8}{'mean KL':>18}{'same top':>10}{'tokens/s':>10}")
    print(peer_row.read_text(), flush=True)
    text = ["--calibrate-on", given.calibrate_on] if given.calibrate_on else []
    fit = ["--to", "nvfp4", "--fit", peer.stat().st_size, *text]
    took = measure([FPCONV, "cast", source, *fit, "-o", ours, "--force"])
    print(f"  (fpconv took {took.cpu_seconds:.0f} s of CPU, and {took.peak_mb:.0f} MB)", flush=True)
    print(judge(ours, scoring), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    jobs.add_parser("write").add_argument("model", nargs="?", default="1.7B")
    judged = jobs.add_parser("quality")
    judged.add_argument("text")
    judged.add_argument("models", nargs="*", default=["135M", "360M", "1.7B"])
    judged.add_argument("--chunks", type=int, default=8, help="of 512 tokens; half are scored")
    judged.add_argument("--calibrate-on", help="other text, in place of the model's own")
    judged.add_argument("--keep", type=Path, help="a folder that keeps the peer's for next time")
    given = parser.parse_args()
    if given.job == "write":
        write(given.model)
    for size in given.models if given.job == "quality" else ():
        with workspace() as space:
            quality(size, given, given.keep or space.out)


if __name__ == "__main__":
    main()
