"""PyTorch's .pt, .pth, .bin and .ckpt, read through torch's restricted loader."""

from fpconv.containers.torch.reader import read
from fpconv.containers.torch.writer import Output

__all__ = ["Output", "read"]
