"""What an operator accepts, according to its schema. Types are spelled as schemas spell them,
such as "seq(tensor(float))"."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import TensorProto, defs

from fpconv.core.errors import needs_extra


@dataclass(frozen=True)
class Parameter:
    name: str
    variable: str | None  # parameters with the same variable have the same type
    allowed: frozenset[str]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: frozenset[str]
    is_standard: bool

    def input(self, index: int) -> Parameter:
        return _parameter(self.inputs, index)

    def output(self, index: int) -> Parameter:
        return _parameter(self.outputs, index)


def _parameter(parameters: tuple[Parameter, ...], index: int) -> Parameter:
    """The last parameter may be variadic."""
    if not parameters:
        return Parameter("", None, frozenset())
    return parameters[min(index, len(parameters) - 1)]


def tensor_of(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


@cache
def signature_of(domain: str, operator: str, opset: int) -> Signature | None:
    """From the standard, or else from onnxruntime, whose own operators are common in models."""
    try:
        schema = defs.get_schema(operator, min(opset, 1 << 30), domain)
    except (defs.SchemaError, TypeError):
        every = _runtime_schemas().get((domain, operator), ())
        if not (candidates := [s for s in every if s.since_version <= opset]):
            return None
        schema = max(candidates, key=lambda s: s.since_version)
    is_standard = isinstance(schema, defs.OpSchema)

    def parameters(formals: Any) -> tuple[Parameter, ...]:
        listed = []
        for formal in formals:
            variable = formal.type_str if is_standard else formal.typeStr
            uniform = formal.is_homogeneous if is_standard else formal.isHomogeneous
            listed.append(
                Parameter(formal.name, variable if uniform else None, frozenset(formal.types))
            )
        return tuple(listed)

    return Signature(
        parameters(schema.inputs),
        parameters(schema.outputs),
        frozenset(schema.attributes),
        is_standard,
    )


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    with needs_extra("onnx", "an operator from outside the standard"):
        from onnxruntime.capi import _pybind_state

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
