"""Choosing between NumPy and Numba for a job."""

from fpconv.errors import Error, UsageError, did_you_mean
from fpconv.kernels import numba_loader
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_loader import Loop

BACKENDS = ("auto", "numpy", "numba")

# Rough costs in seconds. Only their ratios matter, and those change little between machines.
_LOAD = 0.05
_COMPILE = 3.0

_time_lost: dict[LoopSpec, float] = {}


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise UsageError(
            f"unknown back end {backend!r}{did_you_mean(str(backend), BACKENDS)}; "
            f"choose from {', '.join(BACKENDS)}"
        )
    return backend


def compiled_loop(spec: LoopSpec, backend: str, saving: float) -> Loop | None:
    """The Numba loop, or None for NumPy. `saving` is the time that a ready loop would save."""
    if check_backend(backend) == "numpy":
        return None
    if backend == "numba" or numba_loader.is_loaded(spec):
        return numba_loader.load(spec, compile_now=True)
    # Many small calls in one process add up to a job that is worth a loop.
    lost = _time_lost[spec] = _time_lost.get(spec, 0.0) + saving
    if lost < _LOAD or not numba_loader.available():
        return None
    _time_lost[spec] = 0.0
    try:
        loop = numba_loader.load(spec, compile_now=saving > _COMPILE)
    except (Error, OSError):  # a broken Numba must not stop a job that never asked for it
        return None
    if loop is None:
        numba_loader.compile_later(spec)
    return loop
