"""Running torch models on the CPU. Every module here imports torch."""
