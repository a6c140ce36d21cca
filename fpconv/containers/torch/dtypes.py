"""Torch's element types, and the storage classes that stand for the older ones."""

from fpconv.containers.base import DType
from fpconv.containers.torch.pickles import Global
from fpconv.core.formats import BY_NAME

_WITH_STORAGE_CLASS = {
    "Double": ("float64", 64),
    "Float": ("float32", 32),
    "Half": ("float16", 16),
    "BFloat16": ("bfloat16", 16),
    "Long": ("int64", 64),
    "Int": ("int32", 32),
    "Short": ("int16", 16),
    "Char": ("int8", 8),
    "Byte": ("uint8", 8),
    "Bool": ("bool", 8),
    "ComplexDouble": ("complex128", 128),
    "ComplexFloat": ("complex64", 64),
    "QInt32": ("qint32", 32),
    "QInt8": ("qint8", 8),
    "QUInt8": ("quint8", 8),
    "QUInt4x2": ("quint4x2", 8),
    "QUInt2x4": ("quint2x4", 8),
}
_BITS = {
    **dict(_WITH_STORAGE_CLASS.values()),
    **{f"float8_{kind}": 8 for kind in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz", "e8m0fnu")},
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 8),
    **{"bits16": 16, "complex32": 32, "uint16": 16, "uint32": 32, "uint64": 64},
}

DTYPES = {
    name: DType.of(BY_NAME[name]) if name in BY_NAME else DType(name, bits)
    for name, bits in _BITS.items()
}
UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
STORAGE_CLASSES = {
    name: Global("torch", f"{kind}Storage") for kind, (name, _) in _WITH_STORAGE_CLASS.items()
}
_BY_STORAGE_CLASS = {cls.name: DTYPES[name] for name, cls in STORAGE_CLASSES.items()}


def dtype_named(value: object) -> DType | None:
    return DTYPES.get(value.name) if isinstance(value, Global) and value.module == "torch" else None


def element_of(storage_class: Global) -> DType | None:
    """What a storage of this class is counted in."""
    if storage_class.name.endswith("UntypedStorage"):
        return DTYPES["uint8"]
    return _BY_STORAGE_CLASS.get(storage_class.name)


def holds_floats(dtype: DType) -> bool:
    return "float" in dtype.name or "complex" in dtype.name


def part_size(dtype: DType) -> int:
    """The bytes of one number, of which a complex value has two."""
    return dtype.bits // (16 if "complex" in dtype.name else 8)
