"""Each layer imports only from the layers before it, late imports included."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "fpconv"
LAYERS = (
    "core",
    "options",
    "report",
    "scalar",
    "kernels",
    "arrays",
    "storage",
    "containers",
    "stream",
    "quant",
    "source",
    "shifts",
    "graph",
    "inference",
    "onnx",
    "checking",
    "rescaling",
    "casting",
    "survey",
    "compare",
    "render",
    "tui",
    "cli",
    "__main__",
)
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path != PACKAGE / "__init__.py":
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            own = [name for name in imports(path) if name.startswith("fpconv.")]
            yield ".".join(parts), [name for name in own if name != "fpconv.__version__"]


def test_imports_point_one_way():
    backward = [
        f"{module} imports {name}"
        for module, names in modules()
        for name in names
        if RANKS[name.split(".")[1]] > RANKS[module.split(".")[1]]
    ]
    assert backward == []


def test_the_manual_lists_every_layer():
    manual = (PACKAGE.parent / "docs/development.md").read_text()
    assert [name for name in RANKS if f"`{name}" not in manual] == ["__main__"]
