"""How long `fpconv inspect` takes, beside merely importing the two libraries that it prints with.

The target is at most twice as long. Run it as: python benchmarks/inspect_startup.py
"""

from harness import FPCONV, python, race

PEER = "import click, rich.table"
ARGUMENTS = ("3.14 -f bf16", "3.14", "3.14 --json", "1e999999999", "--help")

if __name__ == "__main__":
    commands = {f"inspect {text}": [FPCONV, "inspect", *text.split()] for text in ARGUMENTS}
    timings = race("Start to finish", {PEER: python(PEER), **commands}, runs=21)
    slowest = max(timings[name].seconds for name in commands) / timings[PEER].seconds
    print(f"\nThe slowest takes {slowest:.2f} times as long as the imports (target: at most 2).")
