"""Turns LLVM IR into machine code."""

from __future__ import annotations

import os
import threading

import llvmlite.binding as llvm

from ...kernel.isa import HOST_ARCH, Isa
from ...kernel.llvm import LLVMBuilder

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# A child must not inherit LLVM in the middle of another thread's compilation.
_compiling = threading.Lock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def _machine(isa: Isa) -> llvm.TargetMachine:
    native = isa.arch in ("", HOST_ARCH)
    target = llvm.Target.from_triple(llvm.get_process_triple() if native else isa.arch)
    cpu = "x86-64-v4" if isa.has("avx512f") else "x86-64-v3" if isa.has("avx2") else ""
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _optimised(ir: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(ir: str, isa: Isa) -> str:
    """Also for an instruction set that this processor lacks."""
    with _compiling:
        machine = _machine(isa)
        return machine.emit_assembly(_optimised(ir, machine))


class Kernel:
    """Machine code, which lives as long as this object."""

    def __init__(self, k: LLVMBuilder) -> None:
        self.ir, self.isa, self.buffers = k.text(), k.isa, k.buffers
        self.parameters = {name: value.type for name, value in k.parameters.items()}
        with _compiling:
            machine = _machine(k.isa)
            self._engine = llvm.create_mcjit_compiler(_optimised(self.ir, machine), machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
