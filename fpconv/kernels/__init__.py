"""The arithmetic on chunks of values: converting, scaling and profiling.

Each job has two back ends, which give the same bits and counts. NumPy is always there. The
`numba_*` modules build compiled loops, which `compiled.py` caches and loads when they pay.
"""
