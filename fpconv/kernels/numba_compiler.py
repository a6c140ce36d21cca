"""Turning a loop into an object file that needs neither Numba nor Python to run."""

from importlib import import_module
from typing import Any

from fpconv.kernels import numba_target
from fpconv.kernels.numba_cache import LoopSpec

ENTRY = "fpconv_loop"


def compile_object(spec: LoopSpec) -> bytes:
    code: bytes = numba_target.host().machine().emit_object(optimised(spec))
    return code


def optimised(spec: LoopSpec) -> Any:
    """An LLVM module with the loop as ENTRY."""
    import llvmlite.binding as llvm

    home, builder = spec.builder.split(".")
    text, name = getattr(import_module(f"fpconv.kernels.{home}"), builder)(*spec.arguments)
    module = llvm.parse_assembly(text)
    module.verify()  # or LLVM would abort the process
    for value in (*module.functions, *module.global_variables):
        if value.name == name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    # With the rest private, LLVM proves that the loop cannot fail, and drops its calls to Python.
    machine = numba_target.host().machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # the builder's business
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    foreign = [
        f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")
    ]
    if foreign:
        raise RuntimeError(f"the compiled loop still calls {', '.join(foreign)}")
    return module
