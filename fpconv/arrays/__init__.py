"""Casts of values in memory: NumPy arrays, torch tensors, and trees of them."""
