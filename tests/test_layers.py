"""The shape of the package: which way imports point, and what lives in one place only."""

import ast
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from fpconv.containers.registry import CONTAINERS

ROOT = Path(__file__).parents[1]
LAYERS = (
    *("core", "options", "report", "scalar", "kernels", "arrays", "storage", "containers"),
    *("stream", "quant", "source", "llamacpp", "shifts", "graph", "inference", "onnx", "checking"),
    *("rescaling", "calibrate", "casting", "survey", "compare", "tui", "cli", "__main__"),
)
# These only re-export, so they stand above every layer.
NAMESPACES = ("fpconv", "fpconv.onnx")
PRODUCERS = {
    *("compressed-tensors", "deepseek", "comfyui", "modelopt", "torchao", "gpt-oss"),
    *("fbgemm", "fbgemm_fp8", "mlx"),
}


def dotted_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {
    dotted_name(path): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("fpconv/**/*.py"))
}


def find_nodes(*kinds):
    """Yield each module's name with each of its nodes of these kinds."""
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def last_name(node):
    """Return `c` for `c` or `a.b.c`, and None for any other expression."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_inside(module, *packages):
    return any(f"{module}.".startswith(f"fpconv.{package}.") for package in packages)


def find_imports(tree):
    """Yield the modules of ours that code imports: at once, late, for types, or by a string."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import hides its layer"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and last_name(node.func) in ("import_module", "__import__"):
            assert len(node.args) + len(node.keywords) == 1, "a relative import hides its layer"
            names += [arg.value for arg in node.args if is_text(arg)]
        elif is_text(node) and node not in docstrings:
            # A whole name, the start of an f-string, or a line of code for a child process.
            for name in re.findall(r"(?:^|from |import |-m )(fpconv\.[\w.]*)", node.value):
                names += [name] if name == "fpconv." or owner_of(name) != "fpconv" else []
    for name in names:
        if name.split(".")[0] == "fpconv" and name != "fpconv.__version__":
            yield owner_of(name)


def owner_of(name):
    """Return the module that a dotted name is, or is in."""
    while name not in MODULES:
        name = name.rpartition(".")[0]
    return name


def rank(module):
    return len(LAYERS) if module in NAMESPACES else LAYERS.index(module.split(".")[1])


def has_layer(module):
    return module in NAMESPACES or is_inside(module, *LAYERS)


def test_every_module_is_in_a_layer():
    assert [module for module in MODULES if not has_layer(module)] == []


def test_imports_point_one_way():
    backward = {
        f"{module} imports {imported}"
        for module in filter(has_layer, MODULES)
        for imported in find_imports(MODULES[module])
        if not has_layer(imported) or rank(imported) > rank(module)
    }
    assert not backward, "\n".join(sorted(backward))


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("def late():\n  from fpconv.cli import inspect", ["fpconv.cli.inspect"]),
        ("if TYPE_CHECKING:\n  import fpconv.tui.app", ["fpconv.tui.app"]),
        ("from fpconv import cast_file", ["fpconv"]),
        ("import_module('fpconv').cast_file", ["fpconv"]),
        ("import_module(f'fpconv.cli.{name}')", ["fpconv.cli"]),
        ("import_module(f'fpconv.{name}')", ["fpconv"]),
        ("HOMES = {'app': 'fpconv.tui.app'}", ["fpconv.tui.app"]),
        ("run([python, '-c', 'from fpconv.cli import main; main()'])", ["fpconv.cli"]),
        ("'fpconv.cli, in a docstring'\nKEY = 'fpconv.kept'", []),
    ],
)
def test_no_kind_of_import_is_missed(code, found):
    assert list(find_imports(ast.parse(code))) == found


@pytest.mark.parametrize("module", NAMESPACES)
def test_the_public_namespaces_only_export(module):
    kinds = (ast.FunctionDef, ast.ClassDef)
    defined = {node.name for node in ast.walk(MODULES[module]) if isinstance(node, kinds)}
    assert defined <= {"__getattr__", "__dir__"}


def test_the_manual_lists_every_layer():
    manual = (ROOT / "docs/development.md").read_text(encoding="utf-8")
    present = [name for name in LAYERS if f"fpconv.{name}" in MODULES and name != "__main__"]
    assert [name for name in present if f"`{name}" not in manual] == []


def test_only_enforce_raises_gate_error():
    def count_made(tree):
        made = (getattr(node, "func", getattr(node, "exc", None)) for node in ast.walk(tree))
        return sum(last_name(node) == "GateError" for node in made)

    gates = MODULES["fpconv.core.gates"].body
    (enforce,) = (node for node in gates if getattr(node, "name", None) == "enforce")
    assert count_made(enforce) == 1
    assert {m: n for m in MODULES if (n := count_made(MODULES[m]))} == {"fpconv.core.gates": 1}
    bases = [last_name(base) for _, node in find_nodes(ast.ClassDef) for base in node.bases]
    assert "GateError" not in bases


def find_compared_strings():
    """Yield the module, line and text of each string that a comparison or a `case` tests for."""
    for module, node in find_nodes(ast.Compare, ast.MatchValue):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else [node.value]
        for side in sides:
            for item in filter(is_text, getattr(side, "elts", [side])):
                yield module, item.lineno, item.value


@pytest.mark.parametrize(
    ("names", "home"),
    [(PRODUCERS, "quant"), (CONTAINERS.keys(), "containers")],
    ids=["producers", "containers"],
)
def test_a_variant_is_known_by_name_only_in_its_own_folder(names, home):
    """Other code asks a layout or a container what it can do."""
    strays = [
        f"{module}:{line} tests for {text!r}"
        for module, line, text in find_compared_strings()
        if text in names and not is_inside(module, home) and module not in NAMESPACES
    ]
    assert not strays, "\n".join(strays)


def test_no_class_name_repeats():
    homes = defaultdict(list)
    for module, node in find_nodes(ast.ClassDef):
        homes[node.name.lstrip("_")].append(module)
    repeated = [f"{name}: {', '.join(found)}" for name, found in homes.items() if found[1:]]
    assert not repeated, "\n".join(repeated)


def test_a_plain_cast_imports_little(here):
    shutil.copy(ROOT / "fixtures/tiny.safetensors", here)
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "from fpconv.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "cast", "tiny.safetensors", "--to", "bf16"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert (here / "tiny.bf16.safetensors").exists()
    assert not {"torch", "onnx", "numba", "ml_dtypes", "hashlib", "tempfile"} & set(loaded)
    ours = sorted(name for name in loaded if name in MODULES)
    unused = ("quant.layouts", "graph", "onnx", "shifts", "rescaling", "inference", "calibrate")
    assert [name for name in ours if is_inside(name, *unused) or "onnx" in name] == []
    assert "fpconv.source.folder" not in ours and len(ours) <= 65, " ".join(ours)
