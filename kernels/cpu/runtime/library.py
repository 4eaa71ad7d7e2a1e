"""Load the compiled kernels for this machine, first compiling any that are missing or corrupt."""

import base64
import hashlib
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from flashstream.errors import UnsupportedError
from flashstream.store import bitfields, buffers, dequantize, descriptors, encodings, layouts
from flashstream.store.layouts import BlockOrder, Matrix
from flashstream.systems import system
from flashstream.systems.hardware import OptionalOperation
from flashstream.utils import activations
from flashstream.utils.cache_files import create_directory, read_cache_file, write_cache_file

# Modules outside `kernels` whose values are compiled into kernels.
_EXTERNAL_MODULES = (activations, bitfields, buffers, dequantize, descriptors, encodings, layouts)

BASE_UNITS = ("common", "pool", "moe", "cache", "drives")
OPTIONAL_UNITS = {
    OptionalOperation.RECURRENCE: "recurrence",
    OptionalOperation.CACHED_ROWS: "cached_rows",
    OptionalOperation.CONVOLUTIONS: "convolutions",
    OptionalOperation.STREAMS: "streams",
}
_REQUIRED_X86_FEATURES = ("avx", "fma", "f16c")


def check_cpu() -> None:
    """Reject an x86 CPU without the required features, on which LLVM would abort."""
    features = llvm.get_host_cpu_features()
    missing = [name.upper() for name in _REQUIRED_X86_FEATURES if not features.get(name)]
    if llvm.get_process_triple().startswith("x86_64") and missing:
        raise UnsupportedError(
            f"this CPU ({llvm.get_host_cpu_name()}) lacks {' and '.join(missing)}. FlashStream "
            "needs an Intel Core from Haswell (2013) on, an AMD from Piledriver (2012) on, or "
            "ARM64. In a virtual machine, pass the host's CPU through."
        )


def get_unit_name(matrix: Matrix) -> str:
    """Return the name of the compilation unit that multiplies by `matrix`."""
    form = "lines" if matrix.order is BlockOrder.LINES else "rows"
    return f"{'columns' if matrix.by_columns else form}_{matrix.encoding}"


def compute_fingerprint(backend: str) -> str:
    """Hash the sources of `backend` with its subpackages, the modules it compiles in, and
    the CPU.
    """
    digest = hashlib.sha256()
    root = Path(__file__).parents[2]
    sources = sorted([*root.glob("*.py"), *(root / backend).rglob("*.py")])
    for source in [*sources, *(Path(inspect.getfile(module)) for module in _EXTERNAL_MODULES)]:
        digest.update(source.read_bytes())
    cpu = [llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()]
    cpu += system.list_arm_features()
    overrides = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES")]
    digest.update(repr([llvmlite.__version__, cpu, overrides]).encode())
    return digest.hexdigest()[:20]


def _compile_units(units: list[str]) -> dict[str, bytes]:
    command = [sys.executable, "-P", "-m", "flashstream.kernels.cpu.build", *units]
    build = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if build.returncode:
        details = build.stderr.decode(errors="replace")
        raise OSError(f"compiling the kernels failed ({build.returncode}):\n{details}")
    lines = build.stdout.splitlines()[-len(units) :]  # Numba's debugging options print before them
    return {unit: base64.b64decode(line) for unit, line in zip(units, lines, strict=True)}


def _load_object_files(
    cache_directory: Path, units: list[str], notify: Callable[[str], None]
) -> list[bytes]:
    """Return the machine code of `units`, from `cache_directory` if intact, or else compiled."""
    directory = cache_directory / compute_fingerprint("cpu")
    paths = {unit: directory / f"{unit}.o" for unit in units}
    objects = {unit: code for unit, path in paths.items() if (code := read_cache_file(path))}
    if missing := [unit for unit in units if unit not in objects]:
        if corrupt := [paths[unit] for unit in missing if os.path.lexists(paths[unit])]:
            notify(f"Compiling kernels again, as {corrupt[0]} is corrupt.")
        else:
            notify("Compiling kernels for this CPU; later runs reuse them.")
        objects |= _compile_units(missing)
        try:
            create_directory(cache_directory)
            for unit in missing:
                write_cache_file(paths[unit], objects[unit])
        except OSError as error:
            notify(
                f"The kernels cannot be kept in {cache_directory} ({error.strerror}), so every run "
                "compiles them. FLASHSTREAM_CACHE names another cache directory."
            )
    return list(objects.values())


class KernelLibrary(dict[str, int]):
    """The addresses of kernels and routine tables by name, for `BASE_UNITS` and `units`."""

    def __init__(
        self, cache_directory: Path, units: Iterable[str], notify: Callable[[str], None]
    ) -> None:
        check_cpu()
        objects = _load_object_files(cache_directory, [*BASE_UNITS, *sorted(units)], notify)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        # llvmlite's memory manager keeps code within reach of its constants. LLVM's own may map
        # them gigabytes apart in a crowded process, and then aborts.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def find_symbol(self, name: str) -> int:
        """Return the address of `name`, or 0 if no loaded unit defines it."""
        return self._engine.get_global_value_address(f"flashstream_{name}")

    def __missing__(self, name: str) -> int:
        if not (address := self.find_symbol(name)):
            raise KeyError(name)
        self[name] = address
        return address
