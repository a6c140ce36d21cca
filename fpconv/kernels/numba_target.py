"""The CPU that loops are compiled for. All that depends on its features is here."""

import os
from functools import cache
from typing import Any, NamedTuple


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """Narrower CPUs take two registers for a vector, which hides their latency."""
        return 64 if "+avx512bw" in self.features else 32

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def prefetches(self) -> bool:
        """Zen 4 is a quarter faster from memory when left to its own prefetcher."""
        return self.cpu != "znver4"

    @property
    def prefetches_output(self) -> bool:
        """A line is read before it is written. Asking early helps Ice Lake, and slows Zen."""
        return not self.cpu.startswith("znver")

    def machine(self) -> Any:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=2, codemodel="jitdefault", jit=True
        )


@cache
def host() -> Target:
    """This CPU, or the one that Numba's own settings name."""
    import llvmlite.binding as llvm

    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems do not list their features
            features = ""
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)
