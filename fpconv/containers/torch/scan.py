"""Which classes and functions a pickle names, found by parsing it and never by running it."""

import pickletools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

_MARK = object()
_FILLS = {"SETITEM": dict, "SETITEMS": dict, "APPEND": list, "APPENDS": list}
_KEEPS_ITS_FIRST = (*_FILLS, "BUILD", "REDUCE", "NEWOBJ")


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class NewerProtocolError(Exception):
    """Torch's restricted loader only knows what `torch.save` writes by default."""


def globals_in(stream: IO[bytes]) -> Iterator[tuple[Global, type | None]]:
    """Each global of one pickle, and again with dict or list if its objects are filled as one.

    The stack is followed with a global in place of each object that was made from it.
    """
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.proto > 2:
            raise NewerProtocolError
        if opcode.name == "GLOBAL":
            stack.append(Global(*str(argument).split(" ", 1)))
            yield stack[-1], None
        elif opcode.name == "MARK":
            stack.append(_MARK)
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            taken = len(opcode.stack_before)
            if pickletools.markobject in opcode.stack_before:
                taken = opcode.stack_before.index(pickletools.markobject)
                while stack.pop() is not _MARK:
                    pass
            first = None
            for _ in range(taken):
                first = stack.pop()
            if opcode.name in _FILLS and first:
                yield first, _FILLS[opcode.name]
            stack += [first if opcode.name in _KEEPS_ITS_FIRST else None] * len(opcode.stack_after)
