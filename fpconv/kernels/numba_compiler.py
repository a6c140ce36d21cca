"""Turn a loop into an object file that needs neither Numba nor Python to run.

Importing Numba takes longer than casting a large model, so it is needed here only. Run as a
module, this compiles one loop into the cache, for `numba_loader.compile_later`.
"""

import os
import pickle
import sys
from importlib import import_module

from fpconv.kernels import numba_cache
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_target import host_machine

ENTRY = "fpconv_loop"


def compile_object(spec: LoopSpec) -> bytes:
    import llvmlite.binding as llvm

    home, builder = spec.builder.split(".")
    text, name = getattr(import_module(f"fpconv.kernels.{home}"), builder)(*spec.arguments)
    module = llvm.parse_assembly(text)
    for value in (*module.functions, *module.global_variables):
        if value.name == name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    # With the rest private, LLVM proves that the loop cannot fail, and drops its calls to Python.
    machine = host_machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # done already
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    foreign = [
        f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")
    ]
    if foreign:
        raise RuntimeError(f"the compiled loop still calls {', '.join(foreign)}")
    code: bytes = machine.emit_object(module)
    return code


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    wanted = pickle.loads(bytes.fromhex(sys.argv[1]))
    numba_cache.store(wanted, compile_object(wanted))
