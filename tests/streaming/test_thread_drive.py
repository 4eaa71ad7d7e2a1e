"""The portable drive's concurrency, and its unaligned reads from files that refuse them."""

import ctypes
import errno
import sys
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
from drive_harness import get_kernels, stub_function

from flashstream.kernels.drive_records import BOUNCE_BYTES
from flashstream.store.arena import Arena
from flashstream.store.reads import FileRead, GatherRead
from flashstream.store.uncached import open_files
from flashstream.streaming.drives.reader import DriveReader
from flashstream.streaming.drives.threads import THREAD_COUNT, ThreadDrive

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="stubs preadv")

DATA = np.random.default_rng(0).integers(256, size=(3 << 20) + 700, dtype=np.uint8)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "shard").touch()
    return tmp_path / "shard"


@pytest.fixture
def open_stubbed(path):
    """Return an opener of a reader whose preadv is `read(offset, iovecs)`."""

    def open_reader(read, alignment=512, can_scatter=True):
        def preadv(real_preadv, descriptor, address, count, offset):
            iovecs = np.array((ctypes.c_int64 * (2 * count)).from_address(address))
            return read(offset, iovecs.reshape(-1, 2).tolist())

        file = open_files([path])[path]
        file.alignment, file.can_scatter = alignment, can_scatter
        stub_function(drive := ThreadDrive(get_kernels(), [file]), "preadv", 4, preadv)
        return readers.enter_context(closing(DriveReader(drive, {path: file})))

    with ExitStack() as readers:
        yield open_reader


def copy_data(offset, iovecs):
    position = offset
    for address, length in iovecs:
        data = DATA[position : position + length].tobytes()
        ctypes.memmove(address, data, len(data))
        position += len(data)
    return position - offset


def run_read(reader, read):
    reader.submit([read])
    reader.wait(read)
    return read


@pytest.mark.parametrize("can_scatter", [False, True])
@pytest.mark.parametrize("alignment", [512, 4096, 16384])
def test_read_fills_each_iovec_and_nothing_else(open_stubbed, path, alignment, can_scatter):
    def read_aligned(offset, iovecs):
        is_aligned = not np.any(np.append(iovecs, offset) % alignment)
        is_valid = is_aligned and (can_scatter or len(iovecs) == 1)
        return copy_data(offset, iovecs) if is_valid else -errno.EINVAL

    random, arena = np.random.default_rng(1), Arena(10 << 20)
    reader = open_stubbed(read_aligned, alignment, can_scatter)
    memory = arena.view(arena.start, 10 << 20)
    for _ in range(30):
        count, max_length = random.choice([1, 1, 5]), random.choice([20_000, 1_200_000])
        offset_unit, address_unit, length_unit = random.choice([512, alignment], 3).tolist()
        offset = int(random.integers(len(DATA) // offset_unit)) * offset_unit
        starts = (
            random.permutation(count) * (2 << 20) + random.integers(9, size=count) * address_unit
        )
        lengths = random.integers(1, max_length // length_unit + 1, count) * length_unit
        memory[:], expected = 0, np.zeros_like(memory)
        data = DATA[offset : offset + lengths.sum()]
        for start, part in zip(starts, np.split(data, lengths.cumsum()[:-1]), strict=True):
            expected[start : start + len(part)] = part
        read = GatherRead(path, np.array([offset]), np.array([0]), 1, 0, 0)  # of one request
        read.iovecs, read.nbytes = np.stack([arena.start + starts, lengths], 1), lengths.sum()
        read.iovec_bounds = np.array([0, count])
        assert (run_read(reader, read).read_bytes, read.error) == (len(data), "")
        assert np.array_equal(memory, expected)


@pytest.mark.parametrize(
    ("offset", "address", "nbytes", "copied"),
    [
        (8192, 4096, 1 << 20, 0),
        (8192, 4096, BOUNCE_BYTES + 512, 512),
        (512, 4096, 1 << 20, 1 << 20),
        (8192, 512, 1 << 20, 1 << 20),
    ],
)
def test_only_misaligned_bytes_are_copied(open_stubbed, path, offset, address, nbytes, copied):
    arena, iovecs = Arena(2 << 20), []

    def record_read(offset, request_iovecs):
        iovecs.extend(request_iovecs)
        return copy_data(offset, request_iovecs)

    reader = open_stubbed(record_read, 4096, False)
    run_read(reader, FileRead(path, offset, nbytes, arena.start + address)).raise_if_failed()
    direct_bytes = sum(length for start, length in iovecs if arena.start <= start < arena.end)
    assert nbytes - direct_bytes == copied


@pytest.mark.parametrize(("offset", "nbytes"), [(0, 4096), (512, 512), (0, BOUNCE_BYTES + 512)])
def test_an_interrupt_is_retried_and_an_error_is_reported(open_stubbed, path, offset, nbytes):
    results, arena = [-errno.EINTR, -errno.EINTR, -errno.EIO], Arena(1 << 20)
    reader = open_stubbed(lambda offset, iovecs: results.pop(0), 4096)
    read = run_read(reader, FileRead(path, offset, nbytes, arena.start))
    assert (read.error, results) == ("Input/output error", [])


def test_reads_are_concurrent_and_none_starts_after_cancel(open_stubbed, path):
    barrier, completed = threading.Barrier(THREAD_COUNT + 1, timeout=20), []

    def read(offset, iovecs):
        barrier.wait()
        while not reader._drive._context["cancelled_count"]:
            time.sleep(1e-3)
        completed.append(offset)
        return 512

    reader = open_stubbed(read)
    reader.submit([FileRead(path, 512 * index, 512, 0) for index in range(3 * THREAD_COUNT)])
    barrier.wait()
    reader.cancel()
    assert sorted(completed) == [512 * index for index in range(THREAD_COUNT)]
