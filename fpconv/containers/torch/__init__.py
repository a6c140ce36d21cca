"""PyTorch's .pt, .pth, .bin and .ckpt, read and written without torch."""

from fpconv.containers.torch.reader import read
from fpconv.containers.torch.writer import Output

__all__ = ["Output", "read"]
