import os
import random
from unittest import mock

import pytest

from flashstream.generation.prompt_cache_index import update_index

MAX_BYTES = 200


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "pages").mkdir()
    return tmp_path / "pages"


def write_page(path, size, timestamp_s):
    path.write_bytes(bytes(size))
    os.utime(path, (timestamp_s, timestamp_s))


def save_pages(directory, sizes, timestamp_s, error=None):
    paths = [directory / name for name in sizes]
    max_other_bytes = MAX_BYTES - sum(sizes.values())
    with update_index(directory.with_name("index"), directory, paths, max_other_bytes):
        for offset, path in enumerate(paths):
            write_page(path, sizes[path.name], timestamp_s + offset)
            if error:
                raise error


def test_eviction_is_least_recently_used_and_lists_the_directory_once(directory):
    generator, expected = random.Random(0), {}
    with mock.patch("os.scandir", wraps=os.scandir) as scandir:
        for step in range(40):
            sizes = {f"{number}.page": number for number in generator.sample(range(1, 30), 3)}
            save_pages(directory, sizes, 10 * step)
            expected = {name: expected[name] for name in expected if name not in sizes} | sizes
            while sum(expected.values()) > MAX_BYTES:
                del expected[next(iter(expected))]
            assert sorted(os.listdir(directory)) == sorted(expected)
    assert scandir.call_count == 1


def test_files_that_another_program_added_or_deleted_are_counted(directory):
    save_pages(directory, {"kept": 50, "deleted": 100}, 100)
    (directory / "deleted").unlink()
    write_page(directory / "oldest", 60, 1)
    write_page(directory / "added", 50, 200)
    os.utime(directory, (300, 300))  # the file system's clock may not have ticked
    save_pages(directory, {"new": 100}, 400)
    assert sorted(os.listdir(directory)) == ["added", "kept", "new"]


def test_cancelled_save_leaves_its_finished_files_indexed(directory):
    with pytest.raises(InterruptedError):
        save_pages(directory, {"written": 100, "skipped": 100}, 1, InterruptedError)
    save_pages(directory, {"second": 100}, 10)
    assert sorted(os.listdir(directory)) == ["second", "written"]
    save_pages(directory, {"third": 100}, 20)
    assert sorted(os.listdir(directory)) == ["second", "third"]


def test_a_corrupt_index_is_rebuilt(directory):
    save_pages(directory, {"old": 150}, 1)
    directory.with_name("index").write_bytes(b"corrupt" * 999)
    with pytest.raises(OSError, match="index"):
        save_pages(directory, {"new": 150}, 10)
    save_pages(directory, {"new": 150}, 10)
    assert os.listdir(directory) == ["new"]
