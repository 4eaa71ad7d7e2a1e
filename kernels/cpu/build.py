"""Compile kernels to object files: `python -m flashstream.kernels.cpu.build UNIT...`.

This runs in a subprocess, so that the process that runs a model never imports Numba. It prints
each object file as a line of base64, so it needs no writable directory.
"""

import base64
import gc
import inspect
import sys
from collections.abc import Callable, Iterable
from itertools import islice

import llvmlite.binding as llvm
from llvmlite import ir
from numba import cfunc, config, types
from numba.core.cgutils import pack_array
from numba.core.registry import cpu_target

from flashstream.kernels.cpu import checksums, pointwise, residual_streams
from flashstream.kernels.cpu.attention import (
    cached_rows,
    convolutions,
    delta_net,
    kv_pages,
    paged_attention,
    row_attention,
)
from flashstream.kernels.cpu.cache.exports import CACHE_KERNELS
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target, choose_target
from flashstream.kernels.cpu.drives.exports import DRIVE_FUNCTIONS
from flashstream.kernels.cpu.matmul import column_kernels, float_kernels, row_kernels
from flashstream.kernels.cpu.matmul.column_routines import ColumnRoutines
from flashstream.kernels.cpu.matmul.row_routines import LineRoutines, RowRoutines
from flashstream.kernels.cpu.moe.exports import MOE_KERNELS
from flashstream.kernels.cpu.runtime import scheduler
from flashstream.store.encodings import ENCODINGS, get_block_format
from flashstream.systems import system

Kernel = Callable[..., None]

_PACKAGE_KERNELS: dict[str, Iterable[Kernel]] = {
    "cache": CACHE_KERNELS,
    "drives": DRIVE_FUNCTIONS,
    "moe": MOE_KERNELS,
}
_ROUTINES = {"rows": RowRoutines, "lines": LineRoutines, "columns": ColumnRoutines}
# The loader maps an object's call table with its writable data, and aborts if there is none.
_WRITABLE_WORD = "@flashstream_word_{} = global i64 1"


def _list_fixed_kernels(unit: str, target: Target) -> Iterable[Kernel]:
    """Return the kernels of `unit` that are exported under their function names."""
    if unit == "pool":
        return scheduler.make_pool_functions(target)
    if unit in _PACKAGE_KERNELS:
        return _PACKAGE_KERNELS[unit]
    if unit == "recurrence":
        return [delta_net.run_delta_net]
    if unit == "convolutions":
        return [convolutions.convolve, convolutions.scan]
    if unit == "streams":
        streams = residual_streams
        return [streams.collapse_streams, streams.match_streams, streams.spread_streams]
    if unit == "cached_rows":
        attend = row_attention.create_attention_kernel(target)
        kernels = cached_rows.pool_rows, cached_rows.rotate_rows, cached_rows.store_rows
        return [*kernels, attend, row_attention.create_selection_kernel(target)]
    return [
        *(row_kernels.quantize, row_kernels.embed, row_kernels.matmul_rows, row_kernels.tile_rows),
        *(column_kernels.matmul_columns, column_kernels.tile_columns, float_kernels.pad_inputs),
        *(pointwise.add, pointwise.clear, pointwise.copy, pointwise.gate, pointwise.norm),
        pointwise.mask_neurons,
        checksums.make_checksum_kernel(target),
    ]


def _collect_kernels(unit: str, target: Target) -> dict[str, Kernel]:
    """Return the Numba kernels of `unit` by their exported names."""
    form, _, name = unit.partition("_")
    if form == "columns":
        return {unit: float_kernels.make_columns_kernel(ENCODINGS[name], target)}
    if form == "rows":
        rows = float_kernels.make_rows_kernel(ENCODINGS[name], target)
        return {unit: rows, f"embed_{name}": float_kernels.make_embed_kernel(ENCODINGS[name])}
    if unit.startswith("kv"):
        bits = int(unit[2:])
        attend = paged_attention.create_attention_kernel(bits, target)
        return {f"store_kv_{bits}": kv_pages.create_store_kernel(bits), f"attend_{bits}": attend}
    kernels = {kernel.__name__: kernel for kernel in _list_fixed_kernels(unit, target)}
    for name in pointwise.ACTIVATIONS if unit == "common" else ():
        for rows_per_neuron in (1, 2):
            kernel = pointwise.make_activation_kernel(name, is_gated=rows_per_neuron == 2)
            kernels[f"{name}_{rows_per_neuron}"] = kernel
    return kernels


def _parse_module(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _compile_with_numba(name: str, kernel: Kernel, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return a module that exports `kernel` as a C function of int64 arguments.

    A parameter that is annotated with a NamedTuple takes one argument for each field.
    """
    classes = [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]
    sizes = [len(getattr(cls, "_fields", ())) for cls in classes]
    pairs = zip(sizes, classes, strict=True)
    kinds = [types.NamedUniTuple(types.int64, *pair) if pair[0] else types.int64 for pair in pairs]
    compiled = cfunc(types.void(*kinds), error_model="numpy", _nrt=False)(kernel)

    def emit_entry(*values: v.Value) -> None:
        words, builder = (value.ir for value in values), v.get_builder()
        packed = [pack_array(builder, [*islice(words, n)]) if n else next(words) for n in sizes]
        v.call(compiled.native_name, v.I8.as_pointer(), *map(v.Value, packed))

    module, entry = _parse_module(compiled.inspect_llvm(), machine), ir.Module()
    v.define_function(entry, f"flashstream_{name}", sum(size or 1 for size in sizes), emit_entry)
    module.link_in(_parse_module(str(entry), machine))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != f"flashstream_{name}":
            symbol.linkage = "internal"
    return module


def compile_unit(unit: str, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Compile "kv8", "kv16", or one from `BASE_UNITS`, `OPTIONAL_UNITS` or `get_unit_name`."""
    form, _, name = unit.partition("_")
    if form in _ROUTINES and ENCODINGS[name].has_integer_levels:
        routines = _ROUTINES[form](get_block_format(name), target)
        module = _parse_module(str(routines.build_module(unit)), machine)
    else:
        module = _parse_module(_WRITABLE_WORD.format(unit), machine)
        for name, kernel in _collect_kernels(unit, target).items():
            module.link_in(_compile_with_numba(name, kernel, machine))
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            raise TypeError(f"a kernel in {unit} can raise or allocate: it needs {function.name}")
    return module


def create_target_machine(
    triple: str, cpu: str, features: str
) -> tuple[llvm.TargetMachine, Target]:
    target = choose_target(triple, cpu, features)
    features = ",".join(filter(None, [features, target.implied_features]))
    if "windows" in triple:
        triple += "-elf"  # the only format that llvmlite loads there
    # LLVM turns some loops into calls to the C library. Its loader for Mach-O has no stubs for
    # those, and aborts unless they go through a table, as they do in the large code model.
    model = "large" if "apple" in triple else "small"
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=3, reloc="pic", codemodel=model, jit=True
    )
    return machine, target


def main(units: list[str]) -> None:
    gc.freeze()  # or every collection scans all of Numba's objects
    # Numba's choice of CPU, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES apply.
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    if config.CPU_FEATURES is None:
        features = ",".join([features, *(f"+{name}" for name in system.list_arm_features())])
    machine, target = create_target_machine(triple, cpu, features)
    for code in [machine.emit_object(compile_unit(unit, target, machine)) for unit in units]:
        print(base64.b64encode(code).decode())


if __name__ == "__main__":
    main(sys.argv[1:])
