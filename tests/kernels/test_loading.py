import subprocess
import sys

import pytest

# Small holes between huge mappings, as in a process that has loaded torch's CUDA libraries.
FRAGMENTED_SCRIPT = """
import mmap
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.systems.machine import get_kernel_directory

mappings = []
for _ in range(40):
    mappings += [mmap.mmap(-1, 4096) for _ in range(3)]
    mappings += [mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, 0)]
    mappings += [mmap.mmap(-1, 4096) for _ in range(30)]
    mappings.pop(-9).close()
    mappings.append(KernelLibrary(get_kernel_directory(), ["rows_q8", "kv16"], print))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="depends on where Linux puts mappings")
def test_kernels_load_in_a_fragmented_address_space():
    subprocess.run([sys.executable, "-P", "-c", FRAGMENTED_SCRIPT], check=True)
