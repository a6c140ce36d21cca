"""Running a model to see whether it still works. Only `torch_models` imports torch."""
