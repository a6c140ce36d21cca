"""Choosing between NumPy and Numba for a job."""

from collections import defaultdict

from fpconv.core.errors import Error
from fpconv.kernels import numba_cache, numba_loader
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_loader import Loop
from fpconv.options import check_backend

# As with the savings, only their ratios matter, and those change little between machines.
_LOAD_SECONDS, _COMPILE_SECONDS = 0.05, 0.1
_seconds_lost: defaultdict[LoopSpec, float] = defaultdict(float)


def compiled_loop(spec: LoopSpec, backend: str, saving: float) -> Loop | None:
    """The compiled loop, or None for NumPy. `saving` is the time that a ready loop would save.

    `auto` loads or compiles a loop once that costs less than this process has lost for want of
    it, the present job included. So a large job gets it at once, and a stream of small ones soon.
    """
    if check_backend(backend) == "numpy":
        return None
    if backend == "numba" or numba_loader.is_loaded(spec):
        return numba_loader.load(spec, may_compile=True)
    before = _seconds_lost[spec]
    lost = _seconds_lost[spec] = before + saving
    # A look at the disk costs more than a small cast, so most of those take none.
    if lost // _LOAD_SECONDS <= max(before, 0) // _LOAD_SECONDS or not numba_loader.available():
        return None
    may_compile = lost > _LOAD_SECONDS + _COMPILE_SECONDS
    try:
        if may_compile or numba_cache.may_hold(spec):
            return numba_loader.load(spec, may_compile=may_compile)
    except (Error, OSError):  # a broken Numba must not stop a job that never asked for it
        _seconds_lost[spec] = -1e9
    return None
