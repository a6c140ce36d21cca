"""Rewrite fpconv/source/float32_modules.json from the installed transformers and diffusers.

It lists what each architecture's `_keep_in_fp32_modules`, and the strict form of that, name.
"""

import ast
import json
from collections import defaultdict
from pathlib import Path

import diffusers
import transformers
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

TABLE = Path(__file__).parents[1] / "fpconv/source/float32_modules.json"
KINDS = {"_keep_in_fp32_modules": "float16", "_keep_in_fp32_modules_strict": "always"}


def declarations(paths):
    """The class, the attribute and its names, wherever a class states one."""
    for path in sorted(paths):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if "_keep_in_fp32" in source else ():
            for line in node.body if isinstance(node, ast.ClassDef) else ():
                name = getattr(line.targets[0], "id", "") if isinstance(line, ast.Assign) else ""
                if name in KINDS and isinstance(line.value, ast.List) and line.value.elts:
                    yield node.name, name, ast.literal_eval(line.value)


def main():
    by_type = defaultdict(dict)
    models = Path(transformers.__file__).parent / "models"
    for kind in CONFIG_MAPPING_NAMES:
        folder = models / model_type_to_module_name(kind)
        for _, attribute, names in declarations(folder.glob("modeling_*.py")):
            entry = by_type[kind].setdefault(KINDS[attribute], [])
            entry += [name.replace("*", ".*") for name in names if name not in entry]
    sources = Path(diffusers.__file__).parent.rglob("*.py")
    by_class = {name: names for name, _, names in declarations(sources)}

    def section(entries):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(entries[k])}" for k in sorted(entries))

    versions = {"transformers": transformers.__version__, "diffusers": diffusers.__version__}
    TABLE.write_text(
        f'{{"versions": {json.dumps(versions)},\n"transformers": {{\n{section(by_type)}\n}},\n'
        f'"diffusers": {{\n{section(by_class)}\n}}}}\n'
    )


if __name__ == "__main__":
    main()
