"""Other processes modify a store's files while a model streams from them."""

import os
import re
import shutil
from unittest import mock

import pytest
import tiny

from flashstream import StoreError
from flashstream.checkpoint.convert import convert
from flashstream.store import guard
from flashstream.store.manifest import read_manifest
from flashstream.store.shard import Shard
from flashstream.store.verify import find_corruption

TABLE = "layers/1/ffn"


@pytest.fixture(params=["native", "threads"])
def reader(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setenv("FLASHSTREAM_READER", "threads")


@pytest.fixture
def other_checkpoint(checkpoint):
    return checkpoint(seed=1)


def open_shard(store, name=TABLE):
    return Shard(store, read_manifest(store)["weights"].entries[name])


def start_generation(model):
    return model.generate(tiny.make_tokens(5), max_tokens=6, ignore_eos=True)


def generate_tokens(model):
    with start_generation(model) as generation:
        generation.read()
    return generation.token_ids


def write_at(path, offset, data):
    """Overwrite in place and restore the mtime, as `rsync --inplace --times` does."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_in_each_block(shard, get_data):
    """Overwrite the start of every block, since one that is resident is never read again."""
    for offset in range(0, shard.table.nbytes, 32 * shard.chunk_bytes):
        write_at(shard.path, offset, get_data(offset))


def copy_chunks(shard, source, shift=0):
    size, data = shard.chunk_bytes, source.path.read_bytes()
    write_in_each_block(shard, lambda offset: data[offset + shift * size :][:size])


def write_garbage(shard):
    write_in_each_block(shard, lambda offset: b"garbage")


OVERWRITES = {
    "another store's file": lambda shard, other: shutil.copyfile(other.path, shard.path),
    "another store's chunks": copy_chunks,
    "its own chunks, moved": lambda shard, other: copy_chunks(shard, shard, shift=1),
    "garbage inside chunks": lambda shard, other: write_garbage(shard),
    "truncation": lambda shard, other: os.truncate(shard.path, 1024),
}


def assert_overwrite_is_detected(shard, model, overwrite):
    expected = generate_tokens(model)  # this verifies every chunk
    generation = start_generation(model)
    next(generation)
    overwrite()
    with pytest.raises(StoreError, match=re.escape(str(shard.path))):
        generation.read()
    assert generation.token_ids == expected[: len(generation.token_ids)]
    with pytest.raises(StoreError, match=re.escape(str(shard.path))):
        generate_tokens(model)
    return expected


@pytest.mark.parametrize("touched_before", [False, True])
@pytest.mark.parametrize("case", OVERWRITES)
def test_overwrite_is_an_error_until_reverted(store_copy, store, case, touched_before, monkeypatch):
    monkeypatch.setattr(guard, "WRITE_TIMEOUT_S", 0)
    model, shard = tiny.load_streamed(store_copy), open_shard(store_copy)
    original = shard.path.read_bytes()
    if touched_before:
        shard.path.touch()
    expected = assert_overwrite_is_detected(
        shard, model, lambda: OVERWRITES[case](shard, open_shard(store(seed=1)))
    )
    shard.path.write_bytes(original)
    assert generate_tokens(model) == expected


def test_overwritten_experts_and_selected_neurons_are_detected(store, calibrated, tmp_path):
    def rotate(shard):
        data = shard.path.read_bytes()[: shard.table.nbytes]
        return lambda: write_at(shard.path, 0, data[shard.chunk_bytes :])

    mixture = shutil.copytree(store("granitemoe"), tmp_path / "mixture")
    shard = open_shard(mixture, "layers/1/experts")
    assert_overwrite_is_detected(shard, tiny.load_streamed(mixture), rotate(shard))
    sparse = shutil.copytree(calibrated(), tmp_path / "sparse")
    shard = open_shard(sparse)
    assert_overwrite_is_detected(
        shard, tiny.load_with_predictors(sparse, 0, 0, exact=True), rotate(shard)
    )


def test_write_is_detected_after_its_timestamp_update(store_copy):
    model, shard = tiny.load_streamed(store_copy), open_shard(store_copy)
    shard.path.touch()
    generate_tokens(model)
    version = guard.get_file_version(shard.path.stat())
    with mock.patch.object(guard, "get_file_version", lambda status: version):
        assert_overwrite_is_detected(shard, model, lambda: write_garbage(shard))


def test_changes_that_preserve_open_file_contents_are_tolerated(
    reader, store_copy, other_checkpoint, tmp_path
):
    model, shard = tiny.load_streamed(store_copy), open_shard(store_copy)
    expected = generate_tokens(model)
    for modify in (
        shard.path.touch,
        lambda: shard.path.chmod(0o600),
        lambda: os.link(shard.path, tmp_path / "backup"),
        lambda: write_at(shard.path, 0, shard.path.read_bytes()),
        lambda: convert(str(other_checkpoint), store_copy, force=True),
    ):
        generation = start_generation(model)
        next(generation)
        modify()
        generation.read()
        assert generation.token_ids == expected
    model.close()
    convert(str(other_checkpoint), store_copy)  # some systems delete nothing while it is open
    assert not shard.path.exists()


def test_chunk_is_verified_once_while_file_is_unchanged(store_copy, monkeypatch):
    monkeypatch.setattr(guard, "WRITE_TIMEOUT_S", 0)
    model = tiny.load_streamed(store_copy)
    for _ in range(2):
        generate_tokens(model)
        before = model.read_bytes
        with mock.patch.object(Shard, "verify_chunks", side_effect=AssertionError):
            generate_tokens(model)
        assert model.read_bytes > before
        open_shard(store_copy).path.touch()
        generate_tokens(model)


def test_verify_detects_valid_chunks_at_wrong_offsets(store_copy):
    copy_chunks(open_shard(store_copy), open_shard(store_copy), shift=1)
    (message,) = find_corruption(store_copy, read_manifest(store_copy)["weights"], lambda *_: None)
    assert os.path.normpath(TABLE) in message


def test_undeletable_directory_is_removed_by_next_writer(store_copy, other_checkpoint):
    with mock.patch("flashstream.store.writer.shutil"):  # as on exFAT, while it is in use
        convert(str(other_checkpoint), store_copy, force=True)
    assert (store_copy / "weights").exists()
    expected = generate_tokens(tiny.load_streamed(store_copy))
    convert(str(other_checkpoint), store_copy)
    assert {path.name for path in store_copy.iterdir() if path.is_dir()} == {"weights-2"}
    assert generate_tokens(tiny.load_streamed(store_copy)) == expected
