"""What a cast costs beyond its copying: starting up, and finding a scheme's scales."""

from pathlib import Path

from gguf_files import download
from harness import FPCONV, python, race
from models import workspace

FIXTURE = Path(__file__).parents[1] / "fixtures/tiny.safetensors"

with workspace() as space:
    cast = [FPCONV, "cast", FIXTURE, "--to", "fp16", "-o", space.out / "tiny.safetensors"]
    commands = {"import numpy, click": python("import numpy, click"), "fpconv cast": cast}
    race("The fixture to fp16", commands, 21, space.clear)

    cast = [FPCONV, "cast", download("360M"), "-o", space.out / "model", "--to"]
    race("SmolLM2-360M-Instruct", {to: [*cast, to] for to in ("fp16", "nvfp4")}, 5, space.clear)
