"""Turning a loop into an object file that needs no Python to run."""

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
    module.get_function(name).name = ENTRY
    # A builder has done the vectorising, so LLVM's whole pipeline would only double the wait.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    tuning = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(numba_target.host().machine(), tuning))
    return module
