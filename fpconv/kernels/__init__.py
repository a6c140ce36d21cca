"""Chunk in, chunk and statistics out, on NumPy or on code compiled by Numba."""
