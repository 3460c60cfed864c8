"""Turns LLVM IR into machine code."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from ...kernel.isa import HOST_ARCH, Isa
from ...kernel.llvm import LLVMBuilder

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# llvmlite holds this lock during every call. A child must not inherit it from another thread.
_lock = llvm.ffi.lib._lock
os.register_at_fork(
    before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__
)


def _machine(isa: Isa) -> llvm.TargetMachine:
    native = isa.arch in ("", HOST_ARCH)
    target = llvm.Target.from_triple(llvm.get_process_triple() if native else isa.arch)
    cpu = "x86-64-v4" if isa.has("avx512f") else "x86-64-v3" if isa.has("avx2") else ""
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


_compiler = functools.cache(_machine)


@contextmanager
def _optimised(ir: str, isa: Isa) -> Iterator[llvm.ModuleRef]:
    """A module must be freed before its context, and the garbage collector keeps no such order."""
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        machine = _compiler(isa)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        llvm.NewPassManager._dispose(manager)  # its own `close` misses this, and leaks 70 kB
        manager.detach()
        yield module


def assembly(ir: str, isa: Isa) -> str:
    """Also for an instruction set that this processor lacks."""
    with _optimised(ir, isa) as module:
        return _compiler(isa).emit_assembly(module)


class Kernel:
    """Machine code, which lives as long as this object."""

    def __init__(self, k: LLVMBuilder) -> None:
        self.ir, self.isa, self.buffers = k.text(), k.isa, k.buffers
        self.parameters = {name: value.type for name, value in k.parameters.items()}
        with _optimised(self.ir, k.isa) as module:
            code = llvm.ObjectFileRef.from_data(_compiler(k.isa).emit_object(module))
            # An engine only loads the code. One that compiled it would hold on to a megabyte.
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(k.isa))
            self._engine.add_object_file(code)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")
