"""Any corrupt entry in the cache directory is recreated."""

import gc
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny

import flashstream
from flashstream import StoreError
from flashstream.checkpoint.formats.base import CONVERTER_REVISION
from flashstream.cli import running
from flashstream.cli.options import GenerationFlags, RunFlags
from flashstream.kernels.cpu.runtime import library
from flashstream.library import stores
from flashstream.library.job_process import run_job
from flashstream.library.managed_store import ManagedStore
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import read_manifest, write_manifest
from flashstream.store.verify import find_corruption
from flashstream.streaming.usage import load_usage_counts
from flashstream.systems import machine
from flashstream.utils import cache_files

FFN = "weights/layers/1/ffn/c/0/0"
TOKENS = tiny.make_tokens(8)


def flip_bit(path):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_with_directory(path):
    cache_files.remove_path(path)
    (path / "inside").mkdir(parents=True)


def replace_with_file(path):
    cache_files.remove_path(path)
    path.write_text("not a directory")


def replace_with_dangling_link(path):
    cache_files.remove_path(path)
    path.symlink_to(path.with_name("nowhere"))


CORRUPTIONS = {
    "missing": os.remove,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "huge": lambda path: os.truncate(path, 20 << 20),
    "a flipped bit": flip_bit,
    "a directory": replace_with_directory,
    "a dead link": replace_with_dangling_link,
    "its directory is a file": lambda path: replace_with_file(path.parent),
}


@pytest.fixture
def cache(store, tmp_path, monkeypatch):
    """A private cache directory, with compiled kernels."""
    flashstream.load(store()).close()
    shutil.copytree(machine.get_kernel_directory(), tmp_path / "cache/kernels")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("FLASHSTREAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def q8(cache):
    return cache / "kernels" / library.compute_fingerprint("cpu") / "rows_q8.o"


@pytest.fixture
def compiled(q8, monkeypatch):
    """Record the units that are compiled, with a fake for the slow compiler."""
    code, units = (
        {path.stem: cache_files.read_cache_file(path) for path in q8.parent.glob("*.o")},
        [],
    )
    monkeypatch.setattr(
        library, "_compile_units", lambda new: units.extend(new) or {u: code[u] for u in new}
    )
    return units


KERNEL_CORRUPTIONS = CORRUPTIONS | {
    "another unit's": lambda path: shutil.copy(path.with_name("common.o"), path),
    "all kernels are a file": lambda path: replace_with_file(path.parents[1]),
}


@pytest.mark.parametrize("corruption", KERNEL_CORRUPTIONS)
def test_a_corrupt_kernel_is_recompiled_once(store, q8, compiled, corruption):
    expected = flashstream.load(store()).logits(TOKENS)
    KERNEL_CORRUPTIONS[corruption](q8)
    for _ in range(2):
        np.testing.assert_array_equal(flashstream.load(store()).logits(TOKENS), expected)
    assert compiled.count("rows_q8") == 1


def test_a_command_survives_a_truncated_kernel(run, store, q8):
    original = q8.read_bytes()
    CORRUPTIONS["truncated"](q8)
    result = run("generate", store(), "--prompt", "the fox", "--max-tokens", 2)
    assert result.returncode == 0
    assert f"{q8} is corrupt" in result.stderr
    assert len(cache_files.read_cache_file(q8)) > 0.9 * len(original)


def test_a_store_runs_where_the_cache_cannot_be_written(store, cache, compiled):
    replace_with_file(cache)  # which stops root too
    notes = []
    with flashstream.load(store("granitemoe"), notify=notes.append) as model:
        assert len(model.logits(TOKENS)) == len(TOKENS)
    assert "cannot be kept" in notes[-1]
    assert cache.read_text() == "not a directory"


USAGE_CORRUPTIONS = CORRUPTIONS | {
    "one number": lambda path: np.float32([7]).tofile(path),
    "NaN": lambda path: np.full(30, np.nan, np.float32).tofile(path),
    "negative": lambda path: np.full(30, -1, np.float32).tofile(path),
    "enormous": lambda path: np.full(30, 3e38, np.float32).tofile(path),
    "another shape's": lambda path: cache_files.write_cache_file(path, bytes(range(8))),
}


@pytest.mark.parametrize("corruption", USAGE_CORRUPTIONS)
def test_a_corrupt_usage_record_is_reset(store, cache, corruption):
    def run_and_read_counts():
        with tiny.load_streamed(store("granitemoe"), 0.5, draft=False) as model:
            model.generate(TOKENS, max_tokens=5, ignore_eos=True).read()
        return load_usage_counts(StoredModel.open(store("granitemoe"))).usage_counts

    first = run_and_read_counts()
    for path in sorted((cache / "usage").iterdir()):  # the counts, and the predictor's parameters
        if path.exists():
            USAGE_CORRUPTIONS[corruption](path)
    assert first.sum() > 0
    np.testing.assert_array_equal(run_and_read_counts(), first)


@pytest.fixture
def generate(checkpoint, cache, monkeypatch, capsys):
    """Run `generate CHECKPOINT` and its conversion in this process. Return its tokens and notes."""

    def run_generate(model=None):
        options = {"run_flags": RunFlags(), "generation_flags": GenerationFlags(max_tokens=4)}
        running.generate(str(model or checkpoint()), prompt="the fox", as_json=True, **options)
        out, notes = capsys.readouterr()
        return json.loads(out.splitlines()[-1])["token_ids"], notes

    monkeypatch.setattr(stores, "run_in_subprocess", run_job)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, with torch's objects in this process
    monkeypatch.setattr(os, "fsync", lambda file: None)
    return run_generate


def mark_unfinished(root, marker=None):
    """As a killed conversion leaves it."""
    key = read_manifest(root)["weights"].key
    (root / "zarr.json").unlink()
    original = json.dumps({"part": "weights", "key": key, "folder": "weights"})
    (root / "flashstream.pending").write_text(original if marker is None else marker)
    return root


STORE_CORRUPTIONS = {
    **{
        f"shard: {corruption}": lambda root, f=CORRUPTIONS[corruption]: f(root / FFN)
        for corruption in (
            "missing",
            "truncated",
            "zeroed",
            "a flipped bit",
            "a directory",
            "its directory is a file",
        )
    },
    **{
        f"manifest: {corruption}": lambda root, f=CORRUPTIONS[corruption]: f(root / "zarr.json")
        for corruption in ("missing", "truncated", "a flipped bit", "a directory")
    },
    "a table's metadata": lambda root: flip_bit(root / "weights/head/zarr.json"),
    "the tokenizer": lambda root: flip_bit(root / "weights/tokenizer/c/0/0"),
    "swapped shards": lambda root: shutil.copy(root / FFN.replace("1", "2"), root / FFN),
    "the store is a file": replace_with_file,
    "all stores are a file": lambda root: replace_with_file(root.parent),
    "unfinished": mark_unfinished,
    "unfinished, with a bad shard": lambda root: flip_bit(mark_unfinished(root) / FFN),
    "unfinished, with a directory for a shard": lambda root: replace_with_directory(
        mark_unfinished(root) / FFN
    ),
    "unfinished, with a cut marker": lambda root: mark_unfinished(root, '{"part": "wei'),
    "unfinished, with another's marker": lambda root: mark_unfinished(
        root, '{"part": "weights", "key": "other", "folder": "weights"}'
    ),
}


@pytest.mark.parametrize("corruption", STORE_CORRUPTIONS)
def test_a_corrupt_managed_store_is_reconverted(generate, cache, corruption):
    expected, _ = generate()
    (root,) = (cache / "stores").iterdir()
    STORE_CORRUPTIONS[corruption](root)
    tokens, notes = generate()
    assert (tokens, "Converting" in notes) == (expected, True)
    assert not find_corruption(root, read_manifest(root)["weights"], lambda *_: None)
    assert ManagedStore(root, CONVERTER_REVISION).is_ready


def test_another_models_store_at_its_path_is_not_run(generate, cache, store):
    expected, _ = generate()
    (root,) = (cache / "stores").iterdir()
    shutil.rmtree(root)
    root.symlink_to(store("granitemoe"))
    assert generate()[0] == expected
    assert not find_corruption(
        store("granitemoe"), read_manifest(store("granitemoe"))["weights"], print
    )


def test_an_intact_store_survives_stale_markers(generate, cache):
    expected, _ = generate()
    (root,) = (cache / "stores").iterdir()
    (root / "flashstream.pending").write_text("stale")
    (root / FFN).touch()
    for name in (root.name, f"{root.name}.lock"):
        replace_with_directory(cache / "verified" / name)
    tokens, notes = generate()
    assert (tokens, "Converting" in notes) == (expected, False)


@pytest.mark.parametrize("phase", ["on loading", "while answering"])
def test_silent_corruption_is_repaired_in_the_same_run(generate, cache, monkeypatch, phase):
    monkeypatch.setattr(
        ManagedStore, "_hash_file_versions", lambda self: read_manifest(self.root) and b"same"
    )
    if phase == "while answering":
        monkeypatch.setattr("flashstream.streaming.weights.Weights.preload", lambda self: None)
    expected, _ = generate()
    flip_bit(next((cache / "stores").iterdir()) / FFN)
    tokens, notes = generate()
    assert tokens == expected
    assert "fails its checksum" in notes


def test_a_store_that_an_earlier_release_made_is_updated(generate, cache):
    expected, _ = generate()
    (root,) = (cache / "stores").iterdir()
    parts = read_manifest(root)
    revision = parts["weights"].info.pop("revision")
    write_manifest(root, parts)
    assert generate()[0] == expected
    assert read_manifest(root)["weights"].info["revision"] == revision


def test_a_store_outside_the_library_is_never_modified(generate, store_copy):
    flip_bit(store_copy / FFN)
    before = {path: path.stat().st_ctime_ns for path in store_copy.rglob("*")}
    with pytest.raises(StoreError, match="fails its checksum"):
        generate(store_copy)
    assert before == {path: path.stat().st_ctime_ns for path in store_copy.rglob("*")}


def test_concurrent_commands_share_one_conversion(checkpoint, cache, tmp_path):
    command = [sys.executable, "-m", "flashstream", "generate", checkpoint(), "--prompt", "the"]

    def run_command(_):
        line = [*command, "--max-tokens", "4"]
        return subprocess.run(line, capture_output=True, check=True, cwd=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_command, range(2))
    assert first.stdout == second.stdout
    assert (first.stderr + second.stderr).count(b" into ") == 1
