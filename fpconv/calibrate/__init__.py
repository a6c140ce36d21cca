"""Calibration: rounding a language model's weights so that its predictions move least."""
