"""Folders that torch.distributed.checkpoint wrote, and other checkpoints of many ranks."""
