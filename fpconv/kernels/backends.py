"""Choosing between NumPy and Numba for a job."""

from fpconv.errors import Error, UsageError, did_you_mean
from fpconv.kernels import machine_code

BACKENDS = ("auto", "numpy", "numba")

# Rough costs in seconds. Only their ratios matter, and those change little between machines.
_LOAD = 0.05
_COMPILE = 3.0

_forgone: dict[machine_code.Request, float] = {}


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise UsageError(
            f"unknown back end {backend!r}{did_you_mean(str(backend), BACKENDS)}; "
            f"choose from {', '.join(BACKENDS)}"
        )
    return backend


def compiled_loop(
    request: machine_code.Request, backend: str, saving: float
) -> machine_code.Loop | None:
    """The Numba loop, or None for NumPy. `saving` is the time that a ready loop would save."""
    if check_backend(backend) == "numpy":
        return None
    if backend == "numba" or machine_code.is_loaded(request):
        return machine_code.load(request, compile_now=True)
    # Many small calls in one process add up to a job that is worth a loop.
    forgone = _forgone[request] = _forgone.get(request, 0.0) + saving
    if forgone < _LOAD or not machine_code.available():
        return None
    _forgone[request] = 0.0
    try:
        loop = machine_code.load(request, compile_now=saving > _COMPILE)
    except (Error, OSError):  # a broken Numba must not stop a job that never asked for it
        return None
    if loop is None:
        machine_code.compile_later(request)
    return loop
