"""The CPU that loops are compiled for."""

from typing import Any


def host_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    cpu, features = host_cpu()
    return target.create_target_machine(cpu, features, opt=3, codemodel="jitdefault", jit=True)


def host_cpu() -> tuple[str, str]:
    import llvmlite.binding as llvm

    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list their features
        return llvm.get_host_cpu_name(), ""
