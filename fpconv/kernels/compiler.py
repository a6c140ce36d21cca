"""Turn a loop into an object file that needs neither Numba nor Python to run.

Importing Numba takes longer than casting a large model, so it is needed here only. Run as a
module, this compiles one request into the cache, for `machine_code.compile_later`.
"""

import os
import pickle
import sys

from fpconv.kernels import machine_code


def compile_object(request: machine_code.Request) -> bytes:
    import llvmlite.binding as llvm

    from fpconv.kernels import loops

    function = getattr(loops, request.loop)(*request.arguments)
    module = llvm.parse_assembly(function.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == function.native_name:
            value.name = machine_code.ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    # With the rest private, LLVM proves that the loop cannot fail, and drops its calls to Python.
    machine = machine_code.host_machine()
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
    machine_code.store(wanted, compile_object(wanted))
