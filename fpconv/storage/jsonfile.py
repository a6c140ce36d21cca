"""The JSON files of a model's folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fpconv.core.errors import InputError, first_line

MAX_BYTES = 100_000_000
MAX_DEPTH = 100

CONFIG = "config.json"
DTYPE_KEYS = ("dtype", "torch_dtype")  # what new and old releases of transformers call it


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"over the limit of {MAX_BYTES:,} bytes")
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict):
            raise ValueError("not a JSON object")
        list(objects_in(document))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot read it as JSON ({first_line(error)}); mend it, or download it again"
        ) from error
    return document


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def objects_in(node: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield every JSON object, outermost first. The caller may change each as it comes."""
    if depth >= MAX_DEPTH:
        raise ValueError(f"nested over the limit of {MAX_DEPTH} levels")
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list):
            yield from objects_in(child, depth + 1)
