import platform
from contextlib import closing

import google_crc32c
import numpy as np
import pytest

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.systems.machine import get_kernel_directory


def test_checksum_kernel_matches_google_crc32c():
    random = np.random.default_rng(0)
    with closing(CpuDevice(KernelLibrary(get_kernel_directory(), [], print), 3)) as device:
        for sectors in [1, 511, 512, 513, 1024, *random.integers(2, 6000, 10).tolist()]:
            chunks = random.integers(0, 256, (random.integers(1, 5), 512 * sectors), np.uint8)
            actual = device.ops.compute_checksums(chunks.ctypes.data, 512 * sectors, len(chunks))
            assert list(actual) == [google_crc32c.value(chunk) for chunk in chunks]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_checksum_kernel_is_correct_without_a_crc_instruction(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "sandybridge")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx,+f16c,+fma")
    test_checksum_kernel_matches_google_crc32c()
