import errno
import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tiny

import flashstream
from flashstream import FlashStreamError, StoreError
from flashstream.measure import bandwidth
from flashstream.store.manifest import read_manifest
from flashstream.store.mirror import Mirror
from flashstream.store.shard import write_checksums
from flashstream.streaming import mirrors
from flashstream.systems import mounts
from flashstream.systems.hardware import DiskProfile

TOKENS = tiny.make_tokens(12)
DENSE_AND_ROUTED = pytest.mark.parametrize("name", ["llama", "mixtral"])


def load_mirrored(store, mirror):
    """Return a model, and its notices apart from the one that every test's mirror causes."""
    notices = []

    def add_notice(message):
        if "mirror" in message and "same drive" not in message:
            notices.append(message)

    return tiny.load_streamed(store, mirror=mirror, notify=add_notice), notices


@functools.cache
def compute_expected_logits(store, content_hash):
    with flashstream.load(store) as model:
        return model.logits(TOKENS)


def assert_exact_logits(model):
    expected = compute_expected_logits(model.stored.root, model.stored.weights.content_hash)
    np.testing.assert_array_equal(model.logits(TOKENS), expected)


def run_mirrored(store, mirror):
    """Check the logits against a run with no mirror, and return the notices."""
    model, notices = load_mirrored(store, mirror)
    with model:
        assert_exact_logits(model)
    return notices


def list_copies(directory):
    return sorted(directory.rglob("*.chunks"))


def get_file_versions(directory):
    return {path: path.stat().st_ctime_ns for path in directory.rglob("*")}


def list_copied_entries(store, directory):
    mirror, entries = Mirror(directory, store), read_manifest(store)["weights"].entries.values()
    return [(entry, copy.path) for entry in entries if (copy := mirror.find_copy(entry))]


@DENSE_AND_ROUTED
def test_first_run_copies_and_later_runs_write_nothing(store, tmp_path, name):
    directories = [tmp_path / "a", tmp_path / "b"]
    assert run_mirrored(store(name), directories) == []
    for directory in directories:
        copied = list_copied_entries(store(name), directory)
        assert copied
        for entry, path in copied:
            expected = (store(name) / entry.path / "c/0/0").read_bytes()[: entry.table.nbytes]
            assert path.read_bytes() == expected
    versions = get_file_versions(tmp_path)
    assert run_mirrored(store(name), directories) == []
    assert get_file_versions(tmp_path) == versions


def flip_bits(path, chunk_bytes):
    data = np.fromfile(path, np.uint8)
    data[::chunk_bytes] ^= 4
    data.tofile(path)


def write_foreign_chunks(path, chunk_bytes):
    """Each chunk passes its own checksum."""
    chunks = np.fromfile(path, np.uint8).reshape(-1, chunk_bytes) ^ 4
    write_checksums(chunks)
    chunks.tofile(path)


def truncate_file(path, chunk_bytes):
    os.truncate(path, 0)


@DENSE_AND_ROUTED
@pytest.mark.parametrize("corrupt", [flip_bits, write_foreign_chunks, truncate_file])
def test_corruption_during_a_run_is_harmless_and_then_repaired(store, tmp_path, name, corrupt):
    model, notices = load_mirrored(store(name), tmp_path)
    originals = {path: path.read_bytes() for path in list_copies(tmp_path)}
    for entry, path in list_copied_entries(store(name), tmp_path):
        corrupt(path, entry.table.chunk_bytes)
    model.decoder.weights.reader.on_corruption = invalidate_store = mock.Mock()
    with model:
        assert_exact_logits(model)
    assert len(notices) == 1
    assert "corrupt" in notices[0]
    invalidate_store.assert_not_called()

    assert run_mirrored(store(name), tmp_path) == []
    assert {path: path.read_bytes() for path in list_copies(tmp_path)} == originals


def test_corrupt_checksum_list_is_replaced(store, tmp_path):
    run_mirrored(store(), tmp_path)
    path = next(tmp_path.rglob("*.checksums"))
    original = path.read_bytes()
    path.write_bytes(bytes(len(original)))
    assert run_mirrored(store(), tmp_path) == []
    assert path.read_bytes() == original


def test_corrupt_store_is_not_copied(store_copy, tmp_path):
    entry = read_manifest(store_copy)["weights"].entries["layers/1/ffn"]
    with (store_copy / entry.path / "c/0/0").open("r+b") as file:
        file.write(b"corrupt!")
    with pytest.raises(StoreError, match="fails its checksum"):
        load_mirrored(store_copy, tmp_path / "mirror")
    assert not Mirror(tmp_path / "mirror", store_copy).find_copy(entry)


def test_interrupted_copy_resumes(store, tmp_path):
    verify_copy = Mirror.verify_copy

    def interrupt_second_copy(*arguments):
        if len(list_copies(tmp_path)) == 2:
            raise KeyboardInterrupt
        return verify_copy(*arguments)

    with (
        mock.patch.object(Mirror, "verify_copy", interrupt_second_copy),
        pytest.raises(KeyboardInterrupt),
    ):
        load_mirrored(store(), tmp_path)
    finished = {path: path.stat().st_ctime_ns for path in list_copies(tmp_path)}
    (partial := next(iter(finished)).with_name(f"{'0' * 32}.chunks.partial")).touch()
    assert run_mirrored(store(), tmp_path) == []
    assert finished.items() < get_file_versions(tmp_path).items()
    assert len(list_copies(tmp_path)) > 2
    assert not partial.exists()


def test_changed_store_replaces_only_its_own_copies(store, store_copy, tmp_path):
    directory = tmp_path / "mirror"
    run_mirrored(store("mixtral"), directory)
    other_copies = set(list_copies(directory))
    run_mirrored(store_copy, directory)
    old_copies = set(list_copies(directory)) - other_copies
    (user_file := Mirror(directory, store_copy).root / "notes.chunks").touch()
    shutil.rmtree(store_copy)
    shutil.copytree(store("mixtral"), store_copy)
    assert run_mirrored(store_copy, directory) == []
    assert old_copies
    assert old_copies.isdisjoint(list_copies(directory))
    assert other_copies | {user_file} < set(list_copies(directory))


def test_concurrent_starts_copy_each_table_once(store, tmp_path):
    with tiny.load_streamed(store()) as model:
        stored, plan = mirrors.attach_mirrors(model.stored, tmp_path), model.plan
    mirror_sets = [mirrors.MirrorSet(stored, lambda message: None) for _ in range(3)]
    spy = mock.patch.object(Mirror, "write_copy", autospec=True, side_effect=Mirror.write_copy)
    with spy as write_copy, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda mirror_set: mirror_set.update(plan), mirror_sets))
    assert write_copy.call_count > 0
    assert [len(mirror_set.copies[0]) for mirror_set in mirror_sets] == [write_copy.call_count] * 3


def test_full_disk_mirrors_what_fits(store, tmp_path):
    run_mirrored(store(), tmp_path / "large")
    half_bytes = sum(path.stat().st_size for path in list_copies(tmp_path / "large")) // 2
    free_bytes = mirrors.RESERVED_DISK_BYTES + half_bytes
    with mock.patch.object(mirrors, "get_free_disk_bytes", return_value=free_bytes):
        (notice,) = run_mirrored(store(), tmp_path / "small")
    assert os.strerror(errno.ENOSPC) in notice
    assert 0 < sum(path.stat().st_size for path in list_copies(tmp_path / "small")) <= half_bytes


def test_read_only_drive_serves_the_copies_that_it_has(store, tmp_path):
    run_mirrored(store(), tmp_path / "partial")
    list_copies(tmp_path)[0].unlink()
    error = OSError(errno.EROFS, "Read-only file system")
    with mock.patch.object(mirrors, "acquire_lock", side_effect=error):
        partial, empty = run_mirrored(store(), [tmp_path / "partial", tmp_path / "empty"])
    assert " holds " in partial
    assert empty.endswith("is not used: Read-only file system.")


@pytest.mark.parametrize("path", ["absent/mirror", "file", "my drive", "my drive/mirror"])
def test_absent_drive_is_a_notice_and_nothing_is_created(store, tmp_path, monkeypatch, path):
    (tmp_path / "file").touch()
    (tmp_path / "my drive").mkdir()
    mount_point = str(tmp_path / "my drive").replace(" ", r"\040")
    (tmp_path / "fstab").write_text(f"# comment\n/dev/a / ext4\n/dev/b {mount_point} ext4\n")
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    versions = get_file_versions(tmp_path)
    (notice,) = run_mirrored(store(), tmp_path / path)
    assert "is not used" in notice
    assert get_file_versions(tmp_path) == versions


@DENSE_AND_ROUTED
def test_nothing_is_copied_if_nothing_streams(store, tmp_path, name):
    flashstream.load(store(name), mirror=tmp_path / "mirror").close()
    assert not (tmp_path / "mirror").exists()


def test_invalid_mirrors_are_rejected(store):
    too_many = [f"mirror-{index}" for index in range(8)]
    cases = [(store() / "copy", "inside the store"), (3, "a path"), ([""], "a path")]
    for mirror, message in [*cases, (too_many, "at most")]:
        with pytest.raises(FlashStreamError, match=message):
            flashstream.load(store(), mirror=mirror)


def test_mirror_on_the_drive_of_the_store_is_pointed_out(store, tmp_path):
    notices = []
    tiny.load_streamed(store(), mirror=tmp_path, notify=notices.append).close()
    assert sum("same drive" in notice for notice in notices) == 1


def test_plan_counts_each_other_drive_once(tmp_path, monkeypatch):
    other_drive = mock.Mock(**{"stat.return_value.st_dev": -1})
    find_ancestor = {tmp_path / "a": other_drive, tmp_path / "b": other_drive}.get
    monkeypatch.setattr(bandwidth, "find_existing_ancestor", lambda p: find_ancestor(p, tmp_path))
    monkeypatch.setattr(bandwidth, "open_sample_shards", mock.MagicMock())
    monkeypatch.setattr(bandwidth, "measure_disk_profiles", lambda _: [DiskProfile(5e8, 1e-5)] * 3)
    directories = [tmp_path / name for name in ("a", "b", "same", "absent/mirror")]
    assert bandwidth.measure_mirror_rate(directories, tmp_path) == 5e8


def test_flag_is_repeatable(store, run):
    flags = ["--mirror", "a", "--mirror", "b", "--raw", "--max-tokens", 1, "--json"]
    result = run("generate", store(), "--prompt", "a", *flags)
    assert json.loads(result.stdout)["token_ids"]
    assert "No mirror is used" in result.stderr
