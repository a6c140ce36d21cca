"""Which attributes of a TorchScript module are in its state dict. Its code is only searched."""

import re
from collections.abc import Mapping

from fpconv.containers.torch.archive import read_text
from fpconv.containers.torch.pickles import Global
from fpconv.containers.torch.records import Record

_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\]\n)?", re.M
)


def state_names(code: Mapping[str, Record]) -> dict[Global, frozenset[str]]:
    """The parameters and buffers of each class."""
    return {
        Global(file.removeprefix("code/").removesuffix(".py").replace("/", "."), name): frozenset(
            re.findall(r'"([^"]*)"', parameters + buffers)
        )
        for file, record in code.items()
        for name, parameters, buffers in _CLASS.findall(read_text(record))
    }
