"""One value at a time, in exact arithmetic. Nothing here imports NumPy."""
