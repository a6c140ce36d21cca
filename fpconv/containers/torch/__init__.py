"""PyTorch's .pt, .pth, .bin and .ckpt, read and written without torch."""

from fpconv.containers.torch.reader import read
from fpconv.containers.torch.writer import TorchWriter

__all__ = ["TorchWriter", "read"]
