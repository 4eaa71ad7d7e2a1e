"""Print the assembly of the kernels for another CPU: cross_compile.py TRIPLE FEATURES UNIT..."""

import sys

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from flashstream.kernels.cpu.build import compile_unit, create_target_machine

# Numba would also make machine code for this CPU, which lacks the other's instructions.
JITCodeLibrary._finalize_specific = lambda self: None
JITCodeLibrary.get_pointer_to_function = lambda self, name: self._ensure_finalized() or 0
JITCPUCodegen.set_env = lambda self, name, environment: None

triple, features, *units = sys.argv[1:]
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine, target = create_target_machine(triple, "apple-m1" if "apple" in triple else "", features)
for unit in units:
    print(machine.emit_assembly(compile_unit(unit, target, machine)))
