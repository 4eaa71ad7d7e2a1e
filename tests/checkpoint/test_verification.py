"""No store is committed unless the bytes that it was converted from match the Hub's hashes."""

import hashlib
import itertools
import json
import random
import shutil

import pytest
import tiny
import torch
from gguf_files import write_gguf
from safetensors.torch import load, save_file

from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.hub.hashing import ResumableSha256
from flashstream.checkpoint.hub.journal import PullJournal
from flashstream.checkpoint.resolve import locate_checkpoint
from flashstream.store.manifest import read_manifest

WEIGHTS = "model.safetensors"
MISMATCH = "does not match the Hub's"


@pytest.fixture
def pull(hub, tmp_path):
    return lambda **options: convert("a/b", tmp_path / "store", **options)


@pytest.fixture
def expected_hash(store):
    return read_manifest(store())["weights"].content_hash


@pytest.fixture
def assert_rejected(pull, tmp_path):
    def check(pattern=MISMATCH):
        with pytest.raises(CheckpointError, match=pattern):
            pull()
        assert not (tmp_path / "store/zarr.json").exists()

    return check


def interrupt_pull(hub, pull, after_bytes, status=503):
    hub.intercept = lambda method, path: sum(hub.sent_sizes) > after_bytes and (status,)
    with pytest.raises(CheckpointError):
        pull()
    hub.intercept = lambda method, path: None


def get_size(directory):
    return (directory / WEIGHTS).stat().st_size


def test_restored_sha256_matches_hashlib():
    generator, data, state = random.Random(0), b"", ResumableSha256().save_state()
    for _ in range(200):
        (hasher := ResumableSha256()).restore_state(state)
        hasher.update(block := generator.randbytes(generator.randrange(200)))
        data, state = data + block, hasher.save_state()
        assert hasher.hexdigest() == hashlib.sha256(data).hexdigest()


def test_journal_records_keep_their_format(tmp_path):
    journal = PullJournal(tmp_path / "journal")
    journal.open_file("f", "identity")
    journal.record_segment("f", 8, 7)
    journal.record_hashed("f", 16, "state")
    journal.record_verified("f")
    journal.record_table("stamps", {"f"})
    assert [line[8:] for line in (tmp_path / "journal").read_text().splitlines()] == [
        '["reset", "f", "identity"]',
        '["piece", "f", 8, 7]',
        '["hashed", "f", 16, "state"]',
        '["verified", "f"]',
        '["table", "stamps", ["f"]]',
    ]


def test_interrupted_pull_keeps_its_file_names(hub, checkpoint, pull, tmp_path):
    """A later release resumes from these."""
    hub.publish("a/b", checkpoint())
    interrupt_pull(hub, pull, get_size(checkpoint()) * 0.7)
    key = hashlib.sha256(b'[["a/b", null, null], "model"]').hexdigest()[:16]
    names = {path.name for path in (tmp_path / f"cache/downloads/b-{key}").iterdir()}
    assert names == {"commit", "files", "journal", "pieces", "samples"}
    marker = json.loads((tmp_path / "store/flashstream.pending").read_text())
    assert marker == {"part": "weights", "key": marker["key"], "folder": "weights"}


def test_corrupt_journal_replays_its_valid_prefix(tmp_path):
    journal = PullJournal(path := tmp_path / "journal")
    journal.open_file("file", "identity")
    first_record_bytes = path.stat().st_size
    for start in range(4):
        journal.record_segment("file", start, 7)
    data = path.read_bytes()
    for offset in range(first_record_bytes, len(data)):
        for corrupted in (data[:offset], data[:offset] + b"\0" + data[offset + 1 :]):
            path.write_bytes(corrupted)
            PullJournal(path).record_segment("file", 9, 7)
            expected = [*range(data[:offset].count(b"\n") - 1), 9]
            assert list(PullJournal(path).files["file"].checksums) == expected


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.93])
def test_zeroed_range_is_rejected_and_next_pull_succeeds(
    hub, checkpoint, pull, assert_rejected, expected_hash, fraction
):
    hub.publish("a/b", checkpoint())
    hub.corrupt_file(WEIGHTS, int(get_size(checkpoint()) * fraction), 64 << 10)
    assert_rejected(rf"model\.safetensors was corrupted in transit, and {MISMATCH} SHA-256")
    hub.repair_files()
    assert pull().content_hash == expected_hash


def test_unused_tensor_is_verified(hub, checkpoint_copy, assert_rejected):
    tensors = load((checkpoint_copy / WEIGHTS).read_bytes())
    tensors["vision_tower.weight"] = torch.ones(50_000).bfloat16()  # the last in the file
    save_file(tensors, checkpoint_copy / WEIGHTS, {"format": "pt"})
    hub.publish("a/b", checkpoint_copy)
    hub.corrupt_file(WEIGHTS, get_size(checkpoint_copy) - 64)
    assert_rejected()


def test_unverified_gguf_header_never_updates_a_store(hub, pull, assert_rejected, tmp_path):
    data = write_gguf(tiny.make_model("llama"), tmp_path / "m.gguf").read_bytes()
    hub.publish("a/b", {"m.gguf": data})
    template_offset = data.index(tiny.TEMPLATE.encode())
    hub.corrupt_file("m.gguf", template_offset, 4)
    assert_rejected()
    hub.repair_files()
    expected = pull().info["text"]
    hub.corrupt_file("m.gguf", template_offset, 4)
    with pytest.raises(CheckpointError, match=MISMATCH):
        pull()
    assert read_manifest(tmp_path / "store")["weights"].info["text"] == expected


@pytest.mark.parametrize("fill", [b"\0", b"\xff"], ids=["zeros", "NaN"])
def test_hash_mismatch_refetches_only_that_file(
    hub, pull, assert_rejected, expected_hash, tmp_path, fill
):
    model = tiny.make_model("llama").bfloat16()
    directory = tiny.save_checkpoint(model, tmp_path / "model", max_shard_size="200KB")
    first, *_, last = sorted(directory.glob("*.safetensors"))
    hub.publish("a/b", directory)
    hub.corrupt_file(last.name, last.stat().st_size - 1000, fill=fill)
    assert_rejected("the Hub's SHA-256")
    hub.repair_files()
    hub.sent_by_file.clear()
    assert pull().content_hash == expected_hash
    assert hub.sent_by_file[last.name] == last.stat().st_size
    assert hub.sent_by_file[first.name] < first.stat().st_size / 2


@pytest.mark.parametrize("journal", ["kept", "deleted"])
def test_corruption_before_an_interruption_is_never_committed(
    hub, checkpoint, pull, assert_rejected, expected_hash, tmp_path, journal
):
    hub.publish("a/b", checkpoint())
    hub.corrupt_file(WEIGHTS, 10_000)
    interrupt_pull(hub, pull, get_size(checkpoint()) * 0.7)
    assert any(tmp_path.glob("store/weights/**/c/0/0"))
    hub.repair_files()
    if journal == "deleted":
        shutil.rmtree(tmp_path / "cache/downloads")
    else:
        assert_rejected()
    assert pull().content_hash == expected_hash


@pytest.mark.parametrize("is_persistent", [False, True])
def test_refetched_segment_must_match_the_hashed_one(
    hub, checkpoint_copy, pull, assert_rejected, tmp_path, is_persistent
):
    tensors = load((checkpoint_copy / WEIGHTS).read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"] *= 2.0**-20  # so its layer is converted twice
    save_file(tensors, checkpoint_copy / WEIGHTS, {"format": "pt"})
    hub.publish("a/b", checkpoint_copy)
    size, refetch_counter = get_size(checkpoint_copy), itertools.count()

    def corrupt_refetches(name, data):
        is_refetch = name == WEIGHTS and sum(hub.sent_sizes) >= size
        return bytes(size) if is_refetch and (next(refetch_counter) < 2 or is_persistent) else data

    hub.corrupt = corrupt_refetches
    if is_persistent:
        assert_rejected()
        hub.repair_files()
    assert pull().content_hash == convert(str(checkpoint_copy), tmp_path / "local").content_hash
    assert next(refetch_counter) > 2


def test_expired_token_loses_no_progress(hub, checkpoint, pull, expected_hash):
    hub.publish("a/b", checkpoint())
    for _ in range(2):  # while fetching, and then while resuming
        interrupt_pull(hub, pull, get_size(checkpoint()) * 0.7, status=401)
    assert pull().content_hash == expected_hash
    assert sum(hub.sent_sizes) < 1.5 * get_size(checkpoint())


@pytest.mark.parametrize("file_name", [WEIGHTS, "tokenizer.json"])
def test_corrupt_file_in_hub_cache_is_not_used(
    hub, checkpoint, pull, assert_rejected, expected_hash, file_name
):
    hub.publish("a/b", checkpoint())
    path = locate_checkpoint("a/b") / file_name
    data = path.read_bytes()
    corrupted = data[:-64] + bytes(64) if file_name == WEIGHTS else data.replace(b"fox", b"fax")
    path.write_bytes(corrupted)
    hub.intercept = lambda method, path: (503,)
    assert_rejected(f"in Hugging Face's cache, {MISMATCH}")
    hub.intercept = lambda method, path: None
    if file_name == WEIGHTS:
        assert_rejected(f"in Hugging Face's cache, {MISMATCH}")
    assert pull().content_hash == expected_hash
    assert path.read_bytes() == corrupted


def test_download_into_hub_cache_is_verified(hub, checkpoint):
    hub.publish("a/b", checkpoint())
    hub.corrupt_file(WEIGHTS, 10_000)
    with pytest.raises(CheckpointError, match=MISMATCH):
        locate_checkpoint("a/b")
    hub.repair_files()
    assert (locate_checkpoint("a/b") / WEIGHTS).read_bytes() == (
        checkpoint() / WEIGHTS
    ).read_bytes()


def test_weights_outside_lfs_are_verified_by_their_git_hash(
    hub, checkpoint, pull, assert_rejected, expected_hash, monkeypatch
):
    monkeypatch.setattr("mock_hub.LFS_SUFFIXES", ())
    hub.publish("a/b", checkpoint())
    hub.corrupt_file(WEIGHTS, 10_000)
    assert_rejected()
    hub.repair_files()
    assert pull().content_hash == expected_hash


def test_mirror_without_hashes_gives_an_unverified_store(hub, checkpoint, pull, expected_hash):
    hub.hashes[hub.publish("a/b", checkpoint()), WEIGHTS] = "opaque-etag"
    part = pull()
    assert (part.content_hash, part.info["verification"]) == (expected_hash, None)
