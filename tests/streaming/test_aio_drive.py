"""The AIO drive survives EAGAIN, EINTR and the exhaustion of AIO contexts."""

import errno
import itertools
from contextlib import closing

import numpy as np
import pytest
from drive_harness import open_reader, stub_function

from flashstream import StoreError
from flashstream.store.reads import FileRead, GatherRead
from flashstream.streaming.drives import aio

SECTORS = 3000


@pytest.fixture
def shard(tmp_path):
    path = tmp_path / "shard"
    np.random.default_rng(0).integers(256, size=SECTORS * 512, dtype=np.uint8).tofile(path)
    return path


@pytest.fixture
def reader(shard):
    with closing(open_reader([shard])) as opened:
        if not isinstance(opened._drive, aio.AioDrive):
            pytest.skip("no native AIO here")
        yield opened


def stub_syscall(reader, name, results):
    """Make syscall `name` cycle through `results`: negated errnos, or limits on the count."""
    results = itertools.cycle(results)

    def syscall(real_syscall, number, context, count, *rest):
        if number != reader._drive._context[name]:
            return real_syscall(number, context, count, *rest)
        if (result := next(results)) < 0:
            return result
        return real_syscall(number, context, min(count, result), *rest)

    stub_function(reader._drive, "syscall", 6, syscall)


def assert_reads_succeed(reader, shard):
    memory = np.zeros((2 * SECTORS + 1) * 512, np.uint8)
    memory = memory[-memory.ctypes.data % 512 :][: 2 * SECTORS * 512].reshape(-1, 512)
    indices, start = np.arange(0, SECTORS, 2), memory.ctypes.data
    reads = [
        GatherRead(shard, indices, start + 512 * np.arange(len(indices)), 512, 0, 0),
        FileRead(shard, 0, SECTORS * 512, start + SECTORS * 512),
    ]
    reader.submit(reads)
    for read in reads:
        reader.wait(read)
        read.raise_if_failed()
    expected = np.fromfile(shard, np.uint8).reshape(-1, 512)
    np.testing.assert_array_equal(memory[: len(indices)], expected[indices])
    np.testing.assert_array_equal(memory[SECTORS:], expected)


@pytest.mark.parametrize(
    "results",
    [[-errno.EAGAIN], [-errno.EAGAIN, 512], [7, -errno.EAGAIN], [-errno.EINTR, 100], [0, 1, 50]],
)
def test_rejected_requests_are_retried(reader, shard, results):
    stub_syscall(reader, "io_submit", results)
    assert_reads_succeed(reader, shard)


def test_interrupted_wait_is_retried(reader, shard):
    stub_syscall(reader, "io_getevents", [-errno.EINTR, 512])
    assert_reads_succeed(reader, shard)


def test_io_error_names_the_file(reader, shard):
    stub_syscall(reader, "io_submit", [-errno.EIO])
    with pytest.raises(StoreError, match="shard: Input/output error"):
        assert_reads_succeed(reader, shard)


def test_threads_are_used_when_io_setup_fails(reader, shard, monkeypatch):
    monkeypatch.setattr(aio, "MAX_REQUESTS", 0)  # which io_setup rejects
    with closing(open_reader([shard])) as fallback:
        assert "threads" in fallback.description
        assert_reads_succeed(fallback, shard)
