"""What every kind of drive guarantees. These tests need no torch, so guests can run them."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from drive_harness import PLATFORMS, get_kernels, open_reader, simulate_platform

import flashstream
from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, READ_REQUEST
from flashstream.kernels.records import bind_function
from flashstream.store.arena import Arena
from flashstream.store.reads import FileRead, GatherRead
from flashstream.store.uncached import open_files
from flashstream.streaming.drives import open_drive
from flashstream.utils.files import flush_to_disk

BLOCK = 4096


@pytest.fixture
def shard(tmp_path):
    path = tmp_path / "shard"
    np.random.default_rng(0).integers(256, size=MAX_REQUESTS * BLOCK, dtype=np.uint8).tofile(path)
    return path


@pytest.fixture(params=["auto", "threads"])
def drive(request, shard, monkeypatch):
    monkeypatch.setenv("FLASHSTREAM_READER", request.param)
    file = open_files([shard])[shard]
    with closing(file), closing(open_drive(get_kernels(), [file])) as drive:
        drive.arena = Arena(MAX_REQUESTS * BLOCK)
        yield drive


def submit_blocks(drive, indices):
    """Read each block to its own offset in the arena, with its index as the tag."""
    requests = np.zeros(len(indices), READ_REQUEST)
    requests["tag"], requests["nbytes"] = indices, BLOCK
    requests["offset"] = BLOCK * requests["tag"]
    requests["address"] = drive.arena.start + requests["offset"]
    submit, _, context = drive.functions
    bind_function(submit, 3)(context, requests.ctypes.data, len(requests))


def reap_completions(drive, may_block):
    completions, count = np.zeros(MAX_REQUESTS, READ_COMPLETION), np.zeros(1, np.int64)
    _, reap, context = drive.functions
    bind_function(reap, 4)(context, completions.ctypes.data, count.ctypes.data, may_block)
    return completions[: count[0]]


def read_first_block(drive):
    submit_blocks(drive, [0])
    while not len(completions := reap_completions(drive, True)):
        pass
    assert completions["result"].tolist() == [BLOCK]
    return completions[0]


def test_each_request_completes_once_with_its_bytes(drive, shard):
    random, in_flight, completed_count = np.random.default_rng(0), set(), 0
    blocks = drive.arena.view(drive.arena.start, MAX_REQUESTS * BLOCK).reshape(-1, BLOCK)
    expected = np.fromfile(shard, np.uint8).reshape(-1, BLOCK)
    while completed_count < 8 * MAX_REQUESTS or in_flight:
        free_tags = random.permutation([*set(range(MAX_REQUESTS)) - in_flight]).tolist()
        if completed_count < 8 * MAX_REQUESTS:
            submit_blocks(drive, tags := free_tags[: random.choice([0, 1, 7, MAX_REQUESTS])])
            in_flight.update(tags)
        for tag, result, _ in reap_completions(drive, int(random.integers(2))).tolist():
            in_flight.remove(tag)
            assert result == BLOCK and np.array_equal(blocks[tag], expected[tag])
            blocks[tag], completed_count = 0, completed_count + 1
    assert not len(reap_completions(drive, True))


def test_cancelled_requests_never_complete(drive):
    submit_blocks(drive, range(MAX_REQUESTS))
    drive.cancel()
    (memory := drive.arena.view(drive.arena.start, MAX_REQUESTS * BLOCK))[:] = 0
    assert not len(reap_completions(drive, True))
    assert read_first_block(drive)["tag"] == 0
    assert not memory[BLOCK:].any()


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_completion_reports_a_change_to_its_file(drive, shard, is_cancelled):
    assert not read_first_block(drive)["is_file_changed"]
    os.utime(shard, (0, time.time() + 1e6))  # from now on, every read updates the access time
    if is_cancelled:  # the completion that sees the change is discarded
        submit_blocks(drive, [1])
        drive.cancel()
    assert read_first_block(drive)["is_file_changed"]
    time.sleep(0.02)  # longer than a tick of the filesystem's clock
    assert not read_first_block(drive)["is_file_changed"]


def test_an_unlinked_file_is_still_read(drive, shard):
    expected = shard.read_bytes()[:BLOCK]
    shard.unlink()
    read_first_block(drive)
    assert drive.arena.view(drive.arena.start, BLOCK).tobytes() == expected


def test_a_failed_read_gives_the_systems_message(shard, monkeypatch):
    simulate_platform(monkeypatch, "threads")
    with closing(open_reader([shard])) as reader:
        reader.submit([read := FileRead(shard, 0, BLOCK, 0)])  # to a null pointer
        reader.wait(read)
    message = r"\w+ \w+" if sys.platform == "win32" else "Bad address"
    with pytest.raises(flashstream.StoreError, match=f"shard: (?!unexpected){message}"):
        read.raise_if_failed()


@pytest.mark.parametrize("platform", ["native", "threads"])
def test_closing_releases_files_and_threads(platform, shard, monkeypatch):
    def count_resources():
        process = psutil.Process()
        handle_count = process.num_handles() if sys.platform == "win32" else process.num_fds()
        return handle_count, threading.active_count()

    simulate_platform(monkeypatch, platform)
    open_reader([shard]).close()
    expected = count_resources()
    (reader := open_reader([shard])).close()
    reader.close()
    with pytest.raises(flashstream.StoreError, match=r"cannot read .*missing"):
        open_reader([shard, shard.with_name("missing")])
    assert count_resources() == expected


@pytest.mark.parametrize("platform", PLATFORMS)
def test_gather_reads_fill_the_requested_addresses(platform, tmp_path, monkeypatch):
    simulate_platform(monkeypatch, platform)
    random = np.random.default_rng(0)
    data = random.integers(256, size=(6 << 20) + 512, dtype=np.uint8)
    path = tmp_path / "shard"
    data.tofile(path)
    arena, reader = Arena(64 << 20), open_reader([path])
    assert platform == "native" or "threads" in reader.description
    chunks, reads = data[:-512].reshape(-1, 1536), []
    for index, (density, gap) in enumerate([(0.3, 0), (0.3, 2), (0.9, 8), (1.0, 0)], 1):
        indices = np.flatnonzero(random.random(len(chunks)) < density)
        addresses = arena.start + index * (7 << 20) + 1536 * random.permutation(len(indices))
        reads.append(
            (GatherRead(path, indices, addresses, 1536, gap, arena.start), indices, addresses)
        )
    assert len(reads[0][0].offsets) > 1.5 * len(reads[1][0].offsets) > 40 * len(reads[2][0].offsets)
    long_read = FileRead(path, 512, 3 << 20, arena.start + (40 << 20))
    past_the_end = FileRead(path, len(data) - 512, 1024, arena.start + (50 << 20))
    reader.submit([*(read for read, _, _ in reads), long_read, past_the_end])
    for read, indices, addresses in reversed(reads):
        reader.wait(read)
        read.raise_if_failed()
        np.testing.assert_array_equal(
            [arena.view(address, 1536) for address in addresses], chunks[indices]
        )
    reader.wait(long_read)
    np.testing.assert_array_equal(arena.view(long_read.address, 3 << 20), data[512:][: 3 << 20])
    reader.wait(past_the_end)
    with pytest.raises(flashstream.StoreError, match="unexpected end of file"):
        past_the_end.raise_if_failed()
    reader.close()


@pytest.mark.parametrize("platform", PLATFORMS)
def test_reading_leaves_nothing_in_the_page_cache(platform, tmp_path, monkeypatch):
    simulate_platform(monkeypatch, platform)
    if platform == "as on macOS" or not shutil.which("fincore"):
        pytest.skip("needs Linux's fincore")

    def get_cached_bytes():
        return int(subprocess.check_output(["fincore", "--bytes", "-n", "-o", "RES", path]))

    with (path := tmp_path / "shard").open("wb") as file:
        file.write(bytes(8 << 20))  # which a filesystem that compresses will compress
        flush_to_disk(file)
    if get_cached_bytes():
        pytest.skip("this filesystem is in RAM")
    arena, chunks = Arena(8 << 20), np.arange(0, 2000, 3)
    reads = [
        GatherRead(path, chunks, arena.start + 1536 * (1 + chunks), 1536, 2, arena.start),
        FileRead(path, (4 << 20) + 512, 3 << 20, arena.start + (4 << 20)),
    ]
    with closing(open_reader([path])) as reader:
        reader.submit(reads)
        for read in reads:
            reader.wait(read)
            read.raise_if_failed()
    # A page that two buffered reads share may be in use as the first is dropped.
    assert get_cached_bytes() <= (128 << 10) * (platform == "no direct I/O")


def test_unknown_reader_is_rejected(monkeypatch):
    monkeypatch.setenv("FLASHSTREAM_READER", "fast")
    with pytest.raises(flashstream.FlashStreamError, match="auto or threads, not 'fast'"):
        open_reader([])
