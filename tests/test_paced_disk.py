"""The benchmarks' paced disk. Only lower bounds on time are checked, which no load can break."""

import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tiny
from drive_harness import open_reader

import flashstream
from flashstream.store.arena import Arena
from flashstream.store.reads import FileRead

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="a Linux tool")]

BLOCK, RATE = 1 << 16, 2e7


@pytest.fixture
def pace_disks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from tools.benchmark.paced_disk import pace_disks

    return pace_disks


def test_readers_of_one_disk_share_its_rate_and_idle_time_is_lost(pace_disks, tmp_path):
    data, arena = np.random.default_rng(0).bytes(BLOCK), Arena(8 * BLOCK)
    (mirror := tmp_path / "mirror").mkdir()
    for path in (paths := [tmp_path / "first", tmp_path / "second", mirror / "first"]):
        path.write_bytes(data)
    with pace_disks([mirror]) as (disk, mirror_disk):
        readers = [open_reader([path]) for path in paths]
    disk.bytes_per_s = RATE
    for round_count in (1, 2):
        time.sleep(0.02)
        start_time = time.perf_counter()
        reads = [FileRead(p, 0, BLOCK, arena.start + i * BLOCK) for i, p in enumerate(paths)]
        for reader, read in zip(readers, reads, strict=True):
            reader.submit([read])
        readers[1].wait(reads[1])
        assert time.perf_counter() - start_time > 2 * BLOCK / RATE
        for reader, read in zip(readers, reads, strict=True):
            reader.wait(read)
        assert disk.busy_s == pytest.approx(round_count * 2 * BLOCK / RATE)
    assert arena.view(arena.start, 3 * BLOCK).tobytes() == 3 * data
    assert (mirror_disk.read_bytes, mirror_disk.busy_s) == (2 * BLOCK, 0)
    for reader in readers:
        reader.close()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_every_read_of_a_model_is_paced(pace_disks, store, family):
    tokens, directory = tiny.make_tokens(20), store(family)
    with pace_disks() as (disk,), closing(tiny.load_streamed(directory, 0.2)) as model:
        disk.bytes_per_s = RATE
        actual = model.logits(tokens)
        assert disk.busy_s > 0 and disk.read_bytes >= model.read_bytes > 0
    np.testing.assert_array_equal(actual, flashstream.load(directory).logits(tokens))
