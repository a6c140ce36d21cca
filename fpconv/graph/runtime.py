"""Starting processes that import onnxruntime, and reading its operators' schemas in one.

fpconv's own process never imports it. Its telemetry is on by default, and only a variable that is
set before it starts turns that wholly off:
https://github.com/microsoft/onnxruntime/blob/main/docs/Privacy.md
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fpconv.core.errors import MissingExtraError, needs_extra

_PRINT_SCHEMAS = """
import json, onnxruntime
onnxruntime.disable_telemetry_events()
def formals(listed):
    return [(f.name, f.typeStr * f.isHomogeneous, list(f.types)) for f in listed]
print(json.dumps([
    (s.domain, s.name, s.since_version, formals(s.inputs), formals(s.outputs), list(s.attributes))
    for s in onnxruntime.capi._pybind_state.get_all_operator_schema()
]))
"""


def start_python(purpose: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
    """Start a Python that finds what this one does, and in which onnxruntime sends nothing."""
    with needs_extra("onnx", purpose):
        if not find_spec("onnxruntime"):
            raise ImportError("No module named 'onnxruntime'")
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1"},
    )


@cache
def read_runtime_schemas() -> dict[tuple[str, str], dict[int, Any]]:
    """List the inputs, outputs and attributes of each operator, by domain, name and version."""
    with start_python("an operator from outside the standard", "-c", _PRINT_SCHEMAS) as process:
        listed, _ = process.communicate()
    if process.returncode:
        raise MissingExtraError(
            "onnxruntime does not import; run pip install --force-reinstall onnxruntime"
        )
    schemas: dict[tuple[str, str], dict[int, Any]] = {}
    for domain, name, version, *schema in json.loads(listed.splitlines()[-1]):
        schemas.setdefault((domain, name), {})[version] = schema
    return schemas
