import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import flashstream
from flashstream import CheckpointError, StoreError
from flashstream.checkpoint import table_specs
from flashstream.checkpoint.convert import convert
from flashstream.store.writer import StoreWriter

TOKENS = tiny.make_tokens(12)
EXIT_HALFWAY_SCRIPT = """
import os, sys, pathlib
from flashstream.checkpoint.convert import convert
exit_halfway = lambda label, done, total: done > total // 2 and os._exit(9)
convert(sys.argv[1], pathlib.Path(sys.argv[2]), force=True, threads=1, progress=exit_halfway)
"""


def compute_logits(store):
    return flashstream.load(store).logits(TOKENS)


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(directory, change):
    save_file(change(load_file(directory / "model.safetensors")), directory / "edited")
    (directory / "edited").replace(directory / "model.safetensors")


def kill_halfway(source, target):
    assert (
        subprocess.run([sys.executable, "-c", EXIT_HALFWAY_SCRIPT, source, target]).returncode == 9
    )


def test_conversion_resumes_after_kill(checkpoint, store, tmp_path):
    before = read_files(checkpoint())
    kill_halfway(checkpoint(), tmp_path)
    with pytest.raises(StoreError, match="did not finish"):
        flashstream.load(tmp_path)
    with pytest.raises(StoreError, match="--force"):
        convert(str(checkpoint()), tmp_path, "q4")
    head = tmp_path / "weights/head/c/0/0"
    mtime_ns = head.stat().st_mtime_ns
    convert(str(checkpoint()), tmp_path)
    assert head.stat().st_mtime_ns == mtime_ns
    assert read_files(tmp_path) == read_files(store())
    assert read_files(checkpoint()) == before


def test_conversion_resumes_after_disk_full(checkpoint, store, tmp_path, monkeypatch):
    calls = iter(range(60))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=r"No space.*resume"):
        patch.setattr(os, "fsync", fsync)
        convert(str(checkpoint()), tmp_path)
    convert(str(checkpoint()), tmp_path)
    assert read_files(tmp_path) == read_files(store())


def test_conversion_checks_free_space_before_writing(checkpoint, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StoreError, match="MiB free"):
        convert(str(checkpoint()), tmp_path)
    assert not list(tmp_path.rglob("c"))


def test_old_store_stays_valid_until_replacement_commits(checkpoint, store, store_copy):
    other = checkpoint("llama-biased")
    (store_copy / "notes.txt").write_text("user data")
    with pytest.raises(StoreError, match="--force"):
        convert(str(other), store_copy)
    kill_halfway(other, store_copy)
    np.testing.assert_array_equal(compute_logits(store_copy), compute_logits(store()))
    convert(str(other), store_copy, force=True)
    np.testing.assert_array_equal(compute_logits(store_copy), compute_logits(store("llama-biased")))
    assert {p.name for p in store_copy.iterdir()} == {"notes.txt", "weights-2", "zarr.json"}


@pytest.mark.parametrize("name", ["layouts.py", "zarr.json"])
def test_non_store_directory_is_rejected(checkpoint, tmp_path, name):
    (tmp_path / name).write_text("{}")
    before = read_files(tmp_path)
    with pytest.raises(StoreError, match="not a"):
        convert(str(checkpoint()), tmp_path, force=True)
    assert read_files(tmp_path) == before


def test_second_writer_is_rejected(checkpoint, tmp_path):
    with StoreWriter(tmp_path), pytest.raises(StoreError, match="another process"):
        convert(str(checkpoint()), tmp_path)


def test_changed_weights_require_force(checkpoint_copy, tmp_path):
    convert(str(checkpoint_copy), tmp_path / "store")
    edit_weights(checkpoint_copy, lambda t: {**t, "model.norm.weight": t["model.norm.weight"] * 2})
    with pytest.raises(StoreError, match="--force"):
        convert(str(checkpoint_copy), tmp_path / "store")


@pytest.mark.parametrize("name", ["llama", "granitemoe", "gpt2"])
def test_sharding_and_slab_size_do_not_change_logits(store, tmp_path, monkeypatch, name):
    monkeypatch.setattr(table_specs, "SLAB_WEIGHTS", 500)
    source = tiny.save_checkpoint(
        tiny.make_model(name).bfloat16(), tmp_path / "in", max_shard_size="50KB"
    )
    assert len(list(source.glob("*.safetensors"))) > 3
    convert(str(source), tmp_path / "out")
    np.testing.assert_array_equal(compute_logits(tmp_path / "out"), compute_logits(store(name)))


def test_bom_crlf_and_unprefixed_names_are_accepted(checkpoint_copy, store, tmp_path):
    edit_weights(checkpoint_copy, lambda t: {k.removeprefix("model."): v for k, v in t.items()})
    (checkpoint_copy / "adapter.safetensors").write_text("something else")
    for path in checkpoint_copy.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    convert(str(checkpoint_copy), tmp_path / "my störe")
    np.testing.assert_array_equal(compute_logits(tmp_path / "my störe"), compute_logits(store()))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "auto_map"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"hidden_size": 10**12}, "hidden_size"),
        ({"num_hidden_layers": "3"}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ({"num_hidden_layers": 1000}, "layers.3"),
        ({"vocab_size": 1 << 24}, "lm_head"),
        ({"hidden_size": 1 << 22, "intermediate_size": 1 << 22}, "claims about"),
        ({"auto_map": ["code.Model"]}, "auto_map"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"intermediate_size": 301}, "gate_proj"),
    ],
)
def test_unsupported_config_error_names_the_key(checkpoint_copy, tmp_path, changes, pattern):
    edit_config(checkpoint_copy, **changes)
    with pytest.raises(CheckpointError, match=pattern):
        convert(str(checkpoint_copy), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def insert_nan(tensors):
    tensors["model.layers.2.mlp.down_proj.weight"][5, 7] = torch.nan
    return tensors


def write_escaping_index(directory):
    (directory / "model.safetensors").unlink()
    (directory / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x"}}')


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (
            lambda f: os.truncate(f / "model.safetensors", 90_000),
            r"model\.safetensors is truncated",
        ),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs..."), "git lfs"),
        (lambda f: (f / "model.safetensors").unlink(), "missing"),
        (lambda f: (f / "config.json").write_text("{"), r"config\.json is not valid"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), r"tokenizer\.json"),
        (lambda f: edit_weights(f, insert_nan), r"layers\.2\.mlp\.down_proj.*NaN"),
        (lambda f: edit_weights(f, lambda t: dict(list(t.items())[1:])), "lacks the tensor"),
        (write_escaping_index, "outside"),
    ],
)
def test_corrupt_checkpoint_error_names_the_file(checkpoint_copy, tmp_path, corrupt, pattern):
    corrupt(checkpoint_copy)
    with pytest.raises(CheckpointError, match=pattern):
        convert(str(checkpoint_copy), tmp_path / "store")
