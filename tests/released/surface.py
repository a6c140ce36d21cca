"""What a program can depend on, as data.

Run on a release, this writes that release's record: python -m tests.released.surface FOLDER
"""

import inspect
import json
import sys
from importlib import import_module
from pathlib import Path

import click
import numpy as np

import fpconv
from fpconv.cli import COMMANDS

FIXTURE = Path(__file__).parents[2] / "fixtures/tiny.safetensors"


def signatures():
    functions = {name: getattr(fpconv, name) for name in fpconv.__all__}
    functions["onnx.cast_model"] = fpconv.onnx.cast_model
    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
        if inspect.isfunction(function)
    }


def flags():
    """Whether each flag takes a value."""
    return {
        name: {
            flag: not option.is_flag
            for option in import_module(f"fpconv.cli.{name}").command.params
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name in COMMANDS
    }


def graph():
    from onnx import TensorProto, helper, numpy_helper

    w = np.random.default_rng(0).standard_normal((16, 16)).astype("f4")
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 16]) for n in "xy")
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], "product"),
        helper.make_node("Softmax", ["h"], ["y"], "softmax"),
    ]
    body = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(w, "w")])
    return helper.make_model(body, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def results():
    cast = fpconv.cast_file(FIXTURE, to="fp16", dry_run=True)
    return {
        "cast": cast,
        "tensor": cast.tensors[0],
        "totals": cast.totals,
        "stats": fpconv.stats(FIXTURE),
        "diff": fpconv.diff(FIXTURE, FIXTURE),
        "onnx": fpconv.onnx.cast_model(graph(), "fp16", keep_op="Softmax")[1],
        "inspect": fpconv.inspect(3.14, "bf16"),
        "format": fpconv.get_format("fp16"),
    }


def attributes(objects):
    return {name: [a for a in dir(x) if not a.startswith("_")] for name, x in objects.items()}


def json_keys(objects):
    def paths(node, path):
        if isinstance(node, dict):
            for key, child in node.items():
                yield from (f"{path}.{key}", *paths(child, f"{path}.{key}"))
        elif isinstance(node, list):
            for child in node:
                yield from paths(child, f"{path}[]")

    documents = {name: x.to_dict() for name, x in objects.items() if hasattr(x, "to_dict")}
    return sorted(set(paths(documents, "")))


def write_release(folder):
    import onnx

    objects = results()
    record = {
        "names": fpconv.__all__,
        "signatures": signatures(),
        "flags": flags(),
        "attributes": attributes(objects),
        "json": json_keys(objects),
    }
    (folder / "surface.json").write_text(json.dumps(record) + "\n")
    for suffix in ("safetensors", "pt", "npz"):
        fpconv.cast_file(FIXTURE, folder / f"tiny.{suffix}", "bf16")
    onnx.save(fpconv.onnx.cast_model(graph(), "fp16", keep_op="Softmax")[0], folder / "net.onnx")


if __name__ == "__main__":
    write_release(Path(sys.argv[1]))
