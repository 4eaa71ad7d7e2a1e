"""Measure the bandwidth of this machine's disk and RAM, and the kernels' throughput."""

import errno
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import harmonic_mean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flashstream.assembly import load_base_kernels
from flashstream.kernels.device import Device
from flashstream.kernels.ops import Placement
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import BlockOrder, Matrix, Table
from flashstream.store.manifest import WEIGHTS, read_manifest
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.shard import Shard
from flashstream.streaming.disk_profile import measure_disk_profile
from flashstream.streaming.mirrors import require_available
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.files import find_existing_ancestor
from flashstream.utils.sizes import MIB
from flashstream.utils.terminal import print_note

SAMPLE_BYTES = 256 * MIB
RAM_SECONDS, DISK_SECONDS = 0.5, 1.0
BATCH_TOKENS = 48
_CHUNK_ROWS, _ROW_LENGTH = 64, 2048  # of a chunk


class KernelRates(NamedTuple):
    """Multiply-accumulates a second, for one token and for a batch."""

    gemv: float
    gemm: float


def measure_disk_profiles(shards: list[Any]) -> list[DiskProfile]:
    """Return three trials, from the slowest to the fastest."""
    kernels = load_base_kernels(print_note)
    profiles = [measure_disk_profile(kernels, shards, DISK_SECONDS, 1024 * MIB) for _ in range(3)]
    return sorted(profiles, key=lambda profile: profile.bytes_per_s)


def _list_largest_shards(store: Path) -> list[Shard]:
    entries = sorted(read_manifest(store)[WEIGHTS].entries.values(), key=lambda e: -e.table.nbytes)
    return [Shard(store, entry) for entry in entries[:24]]


def measure_disk(store: Path) -> list[DiskProfile]:
    return measure_disk_profiles(_list_largest_shards(store))


@contextmanager
def open_sample_shards(store: Path | None, directory: Path) -> Iterator[list[Any]]:
    """Yield the largest shards of `store`, or without one a temporary file in `directory`."""
    if store:
        yield _list_largest_shards(store)
        return
    matrix = Matrix("bytes", SAMPLE_BYTES // 8192, 8188, 1)
    table = Table(TableKey(TableRole.HEAD), {"rows": matrix})
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        path, noise = Path(scratch, "sample"), os.urandom(8 * MIB)
        with path.open("wb", buffering=0) as file:
            for _ in range(SAMPLE_BYTES // len(noise)):
                file.write(noise)
                os.fsync(file.fileno())
        yield [SimpleNamespace(path=path, table=table, chunk_bytes=table.chunk_bytes)]


def measure_mirror_rate(directories: Sequence[Path], store_directory: Path) -> float:
    """Return the total bytes a second of the drives of `directories`, other than the store's."""
    devices, total_rate = {find_existing_ancestor(store_directory).stat().st_dev}, 0.0
    for directory in directories:
        try:
            require_available(directory)
            if (device := (existing := find_existing_ancestor(directory)).stat().st_dev) in devices:
                raise OSError(errno.EEXIST, "its drive is already counted")
            with open_sample_shards(None, existing) as shards:
                total_rate += measure_disk_profiles(shards)[1].bytes_per_s
            devices.add(device)
        except OSError as error:
            print_note(f"The mirror {directory} is not counted: {error.strerror}.")
    return total_rate


def _measure_matmul_rates(
    device: Device, memory: np.ndarray, encoding: str, token_count: int, seconds: float
) -> np.ndarray:
    """Return the weights a second of each trial, for a matrix that fills `memory`."""
    chunk_bytes = Matrix(encoding, _CHUNK_ROWS, _ROW_LENGTH, _CHUNK_ROWS).end
    if (chunk_count := (len(memory) - 4096) // chunk_bytes) < 1:
        memory, chunk_count = np.ones(MIB, np.uint8), (MIB - 4096) // chunk_bytes
    addresses = memory.ctypes.data + chunk_bytes * np.arange(chunk_count)
    row_count = _CHUNK_ROWS * chunk_count
    order = BlockOrder.select(encoding, _CHUNK_ROWS)
    layout = Matrix(encoding, row_count, _ROW_LENGTH, _CHUNK_ROWS, order=order)
    matrix = device.ops.bind_matrix(layout, Placement(addresses))
    x = np.zeros((token_count, Tensor.get_stride(_ROW_LENGTH)), np.uint8)
    y = np.zeros((token_count, Tensor.get_stride(row_count)), np.uint8)
    packed, out = (Tensor(array.ctypes.data, token_count, 0, array.strides[0]) for array in (x, y))
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        device.ops.matmul(matrix, packed, out, 0, row_count)
        device.synchronize()
        times.append(time.perf_counter())
    return row_count * _ROW_LENGTH / np.diff(times)


def _get_bytes_per_weight(encoding: str) -> float:
    return Matrix(encoding, 1, _ROW_LENGTH, 1).end / _ROW_LENGTH


def measure_ram(device: Device, memory: np.ndarray) -> np.ndarray:
    """Return the q8 kernel's bytes a second in each trial. `memory` must exceed CPU caches."""
    rates = _measure_matmul_rates(device, memory, "q8", 1, RAM_SECONDS)
    return rates * _get_bytes_per_weight("q8")


def measure_contention(
    device: Device, memory: np.ndarray, shards: list[Any]
) -> tuple[float, float]:
    """Return the kernel seconds lost for each byte read meanwhile, and the disk's rate then.

    Any disk uses RAM bandwidth. An encrypted or virtual one uses the CPU too.
    """
    kernels, before = load_base_kernels(), measure_ram(device, memory)
    with ThreadPoolExecutor(1) as pool:
        read_future = pool.submit(measure_disk_profile, kernels, shards, RAM_SECONDS, 1 << 40)
        during = measure_ram(device, memory)
    idle_rate = np.median([*before, *measure_ram(device, memory)])
    # The time is lost in a few long interruptions, which a median would ignore.
    lost_fraction = max(1 - harmonic_mean(during.tolist()) / idle_rate, 0)
    bytes_per_s = read_future.result().bytes_per_s
    return float(lost_fraction / bytes_per_s), bytes_per_s


def measure_kernel(device: Device, memory: np.ndarray, encoding: str) -> KernelRates:
    """Return the median rates of `encoding`."""
    gemv_rates = _measure_matmul_rates(device, memory, encoding, 1, RAM_SECONDS / 2)
    weights = memory[: len(memory) // BATCH_TOKENS]
    gemm_rates = _measure_matmul_rates(device, weights, encoding, BATCH_TOKENS, RAM_SECONDS / 2)
    return KernelRates(float(np.median(gemv_rates)), float(np.median(gemm_rates)) * BATCH_TOKENS)
