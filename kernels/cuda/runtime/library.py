"""The cache of compiled kernels on disk, which subprocesses fill."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from flashstream.errors import FlashStreamError
from flashstream.kernels.cuda.runtime.kernel import Cubin, Kernel
from flashstream.store import buffers, descriptors, layouts
from flashstream.utils import activations
from flashstream.utils.cache_files import read_cache_file, write_cache_file

COMPILE_TIMEOUT_S = 1800

_unsaved_files: dict[Path, bytes] = {}  # those for a cache directory that is not writable


@cache
def compute_source_fingerprint() -> str:
    """Hash all that is compiled in. A cubin is valid whichever version of Triton built it."""
    root = Path(__file__).parents[2]
    modules = (Path(m.__file__ or "") for m in (activations, buffers, descriptors, layouts))
    sources = [*sorted([*root.glob("*.py"), *(root / "cuda").rglob("*.py")]), *modules]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:20]


def _run_compiler(kernels: Sequence[Kernel], capability: int) -> list[Cubin]:
    command = [sys.executable, "-P", "-m", "flashstream.kernels.cuda.runtime.compiler"]
    with tempfile.TemporaryDirectory() as directory:
        environment = {"TRITON_CACHE_DIR": directory, **os.environ, "TRITON_INTERPRET": "0"}
        request = pickle.dumps((capability, kernels))
        result = subprocess.run(
            command, input=request, capture_output=True, env=environment, timeout=COMPILE_TIMEOUT_S
        )
    if result.returncode:
        details = result.stderr.decode(errors="replace").strip()
        summary = details.rpartition("\n")[2]
        raise FlashStreamError(f"compiling the GPU's kernels failed: {summary}\n{details}")
    return pickle.loads(result.stdout)


def get_cubin_name(kernel: Kernel) -> str:
    return f"{hashlib.sha256(repr(kernel).encode()).hexdigest()[:24]}.cubin"


class CubinLibrary:
    def __init__(self, cache_directory: Path, capability: int) -> None:
        self._directory = cache_directory / f"sm_{capability}-{compute_source_fingerprint()}"
        self._capability, self.run_compiler = capability, _run_compiler

    def _write_file(self, name: str, data: bytes) -> None:
        try:
            write_cache_file(self._directory / name, data)
        except OSError:
            _unsaved_files[self._directory / name] = data

    def _read_file(self, name: str) -> bytes | None:
        """Return None if the file is absent or corrupt."""
        return read_cache_file(path := self._directory / name) or _unsaved_files.get(path)

    def _compile_and_save(self, kernels: Sequence[Kernel]) -> None:
        for kernel, cubin in zip(
            kernels, self.run_compiler(kernels, self._capability), strict=True
        ):
            header = json.dumps(cubin[:-1]).encode()
            self._write_file(get_cubin_name(kernel), header + b"\n" + cubin.code)

    def find_missing(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        return [kernel for kernel in kernels if not self._read_file(get_cubin_name(kernel))]

    def compile_missing(self, kernels: Iterable[Kernel], process_count: int = 1) -> None:
        missing = self.find_missing(kernels)
        batches = [missing[index::process_count] for index in range(process_count)]
        with ThreadPoolExecutor(process_count) as pool:
            list(pool.map(self._compile_and_save, filter(None, batches)))

    def read_cubin(self, name: str) -> Cubin:
        if not (data := self._read_file(name)):
            raise FlashStreamError(f"{self._directory / name} was deleted while it was in use")
        header, _, code = data.partition(b"\n")
        return Cubin._make([*json.loads(header), code])

    def read_name_list(self, key: str) -> list[str]:
        """Return the names that were saved under `key`, if all their cubins are intact."""
        names = (self._read_file(f"{key}.list") or b"").decode().split()
        return names if all(map(self._read_file, names)) else []

    def write_name_list(self, key: str, kernels: Iterable[Kernel]) -> list[str]:
        names = [*map(get_cubin_name, kernels)]
        self._write_file(f"{key}.list", "\n".join(names).encode())
        return names
