"""Checkpoints whose fp8 or fp4 weights have scales, presented as ordinary tensors."""
