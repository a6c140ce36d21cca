"""Timing whole processes side by side, for the scripts in this folder."""

import compileall
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

FPCONV = str(Path(sys.executable).with_name("fpconv"))
Command = Sequence[object]

# A forked child starts with its parent's peak memory, so a small process does the measuring.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
print(time.perf_counter() - start, peak_mb, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Timing:
    seconds: float
    peak_mb: float
    cpu_seconds: float


def python(script: str, *args: object) -> Command:
    return [sys.executable, "-c", script, *args]


def measure(command: Command) -> Timing:
    launcher = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    done = subprocess.run(launcher, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return Timing(*map(float, done.stdout.split()))


def race(
    title: str,
    commands: Mapping[str, Command],
    runs: int = 5,
    between: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Run the commands in turn, after a warm-up. Print medians, and speed against the first."""
    # As after any install, fpconv's bytecode is cached like its peers'.
    compileall.compile_dir(Path(__file__).parents[1] / "fpconv", quiet=1)
    samples: dict[str, list[Timing]] = {name: [] for name in commands}
    for _ in range(runs + 1):
        for name, command in commands.items():
            samples[name].append(measure(command))
            between()
            os.sync()  # or the next command pays for this one's dirty pages
    medians = {
        name: Timing(
            statistics.median(run.seconds for run in timings[1:]),
            statistics.median(run.peak_mb for run in timings[1:]),
            statistics.median(run.cpu_seconds for run in timings[1:]),
        )
        for name, timings in samples.items()
    }
    peer = next(iter(medians.values()))
    print(f"\n{title} (median of {runs})")
    for name, timing in medians.items():
        speed = peer.seconds / timing.seconds
        print(
            f"  {name:<34}{timing.seconds:8.3f} s{speed:7.2f}x{timing.peak_mb:8.0f} MB"
            f"{timing.cpu_seconds:8.2f} s CPU"
        )
    sys.stdout.flush()
    return medians


def race_calls(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median CPU time of each call on one thread. They take turns, so noise hits all alike."""
    rough = {name: median_seconds(call, 1) for name, call in calls.items()}
    repeats = {name: max(1, int(2e-3 / each)) for name, each in rough.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, call in calls.items():
            if rough[name] < 0.02:
                call()  # or it would inherit the last one's caches
            samples[name].append(
                timeit.timeit(call, timer=time.process_time, number=repeats[name]) / repeats[name]
            )
    return {name: statistics.median(times) for name, times in samples.items()}


def median_seconds(call: Callable[[], object], runs: int = 9) -> float:
    """Time a call inside this process, after a warm-up."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
