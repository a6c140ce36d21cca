"""Calibration: rounding a language model's weights so that its predictions move least."""

SLOW_TO_WRITE = 1_000_000_000  # weights, from which a model takes many minutes to write its text
