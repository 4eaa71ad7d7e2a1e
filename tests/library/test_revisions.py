"""A store's names, what a newer revision fetches and deletes, and checking an older store."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from gguf_files import convert_model
from safetensors.torch import load, save_file

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.store.manifest import DRAFT, PREDICTORS, WEIGHTS, read_manifest, write_manifest
from flashstream.store.verify import find_corruption

NAME, PINNED, WEIGHT_FILE = "acme/m", "acme/m@v1", "model.safetensors"


@pytest.fixture
def commit(hub, checkpoint):
    """Both main and v1 point at it."""
    hub.repos[NAME]["v1"] = (commit := hub.publish(NAME, checkpoint()))
    return commit


@pytest.fixture
def get_names(list_models):
    return lambda: sorted(model["names"] for model in list_models().values())


@pytest.fixture
def get_root(list_models):
    return lambda name=NAME: Path(list_models()[name]["path"])


def mark_unverified(root):
    """Remove what release 0.3 did not record."""
    parts = read_manifest(root)
    for name in parts.keys() - {PREDICTORS}:
        del parts[name].info["verification"], parts[name].info["other_sources"]
    write_manifest(root, parts)


def add_calibration(root, calibrated_store):
    """Make `root` as `calibrate` would, from a calibrated store of the same weights."""
    parts, pulled_part = read_manifest(calibrated_store), read_manifest(root)[WEIGHTS]
    parts[WEIGHTS].key, parts[WEIGHTS].info = pulled_part.key, pulled_part.info
    shutil.copytree(calibrated_store, root, dirs_exist_ok=True)
    write_manifest(root, parts)
    assert any(entry.table.shuffle_window for entry in parts[WEIGHTS].entries.values())


@pytest.fixture
def calibrated_pull(hub, cli, calibrated, get_root, monkeypatch, tmp_path):
    """Pull a ReLU model, and return a copy of its checkpoint."""
    monkeypatch.setattr("flashstream.library.conversion.add_predictors", lambda *_, **__: None)
    directory = shutil.copytree(calibrated().parent / "model", tmp_path / "model")
    hub.publish(NAME, directory)
    cli("pull", NAME)
    add_calibration(get_root(), calibrated())
    hub.sent_sizes.clear()
    return directory


@pytest.mark.parametrize(
    "steps",
    [
        [("pull", PINNED), ("pull", NAME)],
        [("pull", PINNED), ("pull", "m")],
        [("pull", NAME), ("generate", PINNED, "--prompt", "a", "--max-tokens", 1)],
    ],
)
def test_a_pinned_revision_stays_and_main_moves_on(
    hub, commit, cli, answer, checkpoint, store, get_names, steps
):
    for step in steps:
        cli(*step)
    assert get_names() == [[NAME, PINNED]]
    assert sum(hub.sent_sizes) < 1.1 * (checkpoint() / WEIGHT_FILE).stat().st_size
    hub.publish(NAME, checkpoint("qwen3"))
    assert f"{NAME} is ready" in cli("pull", "m")
    assert get_names() == [[NAME], [PINNED]]
    hub.requests.clear()
    assert (answer("m"), answer(PINNED)) == (answer(store("qwen3")), answer(store()))
    assert not hub.requests


def test_running_a_commit_pins_it(hub, commit, cli, answer, checkpoint, get_names):
    cli("pull", NAME)
    answer(f"{NAME}@{commit[:8]}")
    hub.publish(NAME, checkpoint("qwen3"))
    cli("pull", NAME)
    assert get_names() == [[NAME], [f"{NAME}@{commit[:8]}"]]


def test_rm_deletes_a_store_with_its_last_name(commit, cli, get_names, get_root):
    for name in (PINNED, NAME):
        cli("pull", name)
    root = get_root()
    assert f"{NAME}, {PINNED} (in {root.parent})" in cli("rm", "m", fails=True)
    assert f"stays, as {PINNED}" in cli("rm", NAME)
    assert get_names() == [[PINNED]]
    cli("pull", NAME)
    assert "frees" in cli("rm", root.name) and not root.exists()


def test_a_store_in_use_is_deleted_by_a_later_pull(hub, commit, cli, answer, checkpoint, store):
    with flashstream.load(NAME):
        hub.publish(NAME, checkpoint("qwen3"))
        cli("pull", NAME)
    assert len(cli("list", "--json")["models"]) == 2
    assert answer(NAME) == answer(store("qwen3"))
    cli("pull", NAME)
    assert len(cli("list", "--json")["models"]) == 1


def test_a_corrupt_revision_leaves_the_older_store(hub, commit, cli, answer, checkpoint, store):
    cli("pull", NAME)
    hub.publish(NAME, checkpoint("qwen3"))
    hub.corrupt_file(WEIGHT_FILE, 20_000)
    assert "SHA-256" in cli("pull", NAME, fails=True)
    assert answer(NAME) == answer(store())


def test_a_draft_and_a_loaded_name_are_verified(hub, commit, cli, checkpoint, get_root):
    cli("pull", NAME)
    hub.publish("acme/small", checkpoint("llama-wide"))
    hub.corrupt_file(WEIGHT_FILE, 20_000)
    assert "SHA-256" in cli("generate", NAME, "--prompt", "a", "--draft", "acme/small", fails=True)
    assert DRAFT not in read_manifest(get_root())
    with pytest.raises(flashstream.CheckpointError, match="SHA-256"):
        flashstream.load("acme/small")


@pytest.mark.parametrize("changed", ["template", "tokenizer", "config"])
def test_a_revision_with_the_same_weights_fetches_none_and_keeps_calibration(
    hub, calibrated_pull, cli, get_root, tmp_path, changed
):
    old_root, old_parts = get_root(), read_manifest(get_root())
    if changed == "template":
        (calibrated_pull / "chat_template.jinja").write_text("New " + tiny.TEMPLATE)
    elif changed == "tokenizer":
        path = calibrated_pull / "tokenizer.json"
        tokenizer = json.loads(path.read_text())
        tokenizer["model"]["merges"].pop()
        path.write_text(json.dumps(tokenizer))
    else:
        path = calibrated_pull / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"use_cache": False}))
    hub.publish(NAME, calibrated_pull)
    cli("pull", NAME)
    assert sum(hub.sent_sizes) < 20_000 and not old_root.exists()
    parts, local_part = read_manifest(get_root()), convert(str(calibrated_pull), tmp_path / "local")
    assert parts[WEIGHTS].info["text"] == json.loads(json.dumps(local_part.info["text"]))
    assert parts[WEIGHTS].entries["tokenizer"].stamp == local_part.entries["tokenizer"].stamp
    assert parts[PREDICTORS].content_hash == old_parts[PREDICTORS].content_hash
    assert parts[PREDICTORS].info["weights"] == parts[WEIGHTS].content_hash
    assert "matched the Hub's SHA-256" in cli("verify", NAME)


def test_a_new_template_does_not_fetch_a_pickle_again(hub, checkpoint_copy, cli):
    path = checkpoint_copy / WEIGHT_FILE
    torch.save(load(path.read_bytes()), checkpoint_copy / "pytorch_model.bin")
    path.unlink()
    for template in ("First", "Second"):
        (checkpoint_copy / "chat_template.jinja").write_text(template + tiny.TEMPLATE)
        hub.publish(NAME, checkpoint_copy)
        hub.sent_sizes.clear()
        cli("pull", NAME)
    assert not hub.sent_sizes


@pytest.mark.parametrize("setting", [{"max_position_embeddings": 999}, {"rms_norm_eps": 0.5}])
def test_a_new_config_gives_the_store_of_a_fresh_conversion(
    hub, commit, checkpoint_copy, cli, get_root, tmp_path, setting
):
    cli("pull", NAME)
    path = checkpoint_copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    hub.publish(NAME, checkpoint_copy)
    hub.sent_sizes.clear()
    cli("pull", NAME)
    convert(str(checkpoint_copy), tmp_path / "local")
    actual, expected = (read_manifest(root)[WEIGHTS] for root in (get_root(), tmp_path / "local"))
    assert (actual.content_hash, actual.info["model"]) == (
        expected.content_hash,
        expected.info["model"],
    )
    assert (sum(hub.sent_sizes) < 20_000) == ("max_position_embeddings" in setting)


@pytest.mark.parametrize("file_format", ["safetensors", "gguf"])
def test_only_the_changed_shard_and_its_neighbours_are_fetched(
    hub, cli, get_root, tmp_path, file_format
):
    model, directory = tiny.make_model("llama", num_hidden_layers=6), tmp_path / "model"
    if file_format == "gguf":
        directory.mkdir()
        (gguf_file := convert_model(model)).write(directory / "m.gguf", split_max_tensors=10)
    else:
        tiny.save_checkpoint(model.bfloat16(), directory, max_shard_size="300KB")
    shards = sorted(directory.glob(f"*.{file_format}"))
    hub.publish(NAME, directory)
    cli("pull", NAME)
    if file_format == "gguf":
        gguf_file.keys["tokenizer.chat_template"] = "New " + tiny.TEMPLATE
        gguf_file.write(directory / "m.gguf", split_max_tensors=10)
    else:
        tensors = load(shards[0].read_bytes())
        save_file({n: 2 * tensor for n, tensor in tensors.items()}, shards[0], {"format": "pt"})
    hub.publish(NAME, directory)
    hub.sent_by_file.clear()
    cli("pull", NAME)
    assert hub.sent_by_file[shards[0].name] == shards[0].stat().st_size
    assert hub.sent_by_file[shards[-2].name] <= 32 << 10 < shards[-2].stat().st_size
    convert(str(directory), tmp_path / "local")
    (root,) = (tmp_path / "cache/stores").iterdir()
    actual, expected = (read_manifest(path)[WEIGHTS] for path in (root, tmp_path / "local"))
    assert (actual.content_hash, actual.info["text"]) == (
        expected.content_hash,
        expected.info["text"],
    )


def test_pull_checks_an_older_store_in_place(
    hub, calibrated_pull, cli, answer, list_models, get_root
):
    mark_unverified(root := get_root())
    hub.repos[NAME]["v1"] = hub.repos[NAME]["main"]
    answer(PINNED)
    assert sum(hub.sent_sizes) < 20_000  # only pull checks
    assert list_models()[NAME]["verified"] is False and "unverified" in cli("list")
    assert "never verified" in cli("verify", NAME)
    versions = {path: path.stat().st_mtime_ns for path in root.rglob("c/0/0")}
    size = (calibrated_pull / WEIGHT_FILE).stat().st_size
    hub.intercept = lambda method, path: sum(hub.sent_sizes) > 0.7 * size and (503,)
    cli("pull", NAME, fails=True)
    assert list_models()[NAME]["verified"] is False
    hub.intercept = lambda method, path: None
    assert "up to date" in cli("pull", NAME)
    assert size < sum(hub.sent_sizes) < 1.5 * size
    assert (list_models()[NAME]["verified"], list_models()[NAME]["names"]) == (True, [NAME, PINNED])
    assert versions == {path: path.stat().st_mtime_ns for path in root.rglob("c/0/0")}
    assert PREDICTORS in read_manifest(root)
    hub.sent_sizes.clear()
    cli("pull", NAME)
    assert sum(hub.sent_sizes) < 20_000


def test_pull_repairs_an_older_store_that_was_converted_from_corrupt_bytes(
    hub, commit, cli, checkpoint, store, get_root, monkeypatch
):
    hub.publish("acme/small", checkpoint("llama-wide"))
    hub.corrupt_file(WEIGHT_FILE, 300_000)
    with monkeypatch.context() as patch:
        patch.setattr("flashstream.checkpoint.hub.client.HubFile.expected_hash", None)
        cli("pull", NAME, "--draft", "acme/small")
    mark_unverified(root := get_root())
    hub.repair_files()
    assert "is ready" in cli("pull", NAME, "--draft", "acme/small")
    parts = read_manifest(root)
    assert parts[WEIGHTS].content_hash == read_manifest(store())[WEIGHTS].content_hash
    assert parts[DRAFT].info["verification"] and parts[WEIGHTS].info["verification"]
    assert not find_corruption(root, parts[WEIGHTS], lambda *_: None)


def test_a_corrupt_store_is_deleted_only_when_its_replacement_is_complete(
    hub, commit, cli, answer, checkpoint, get_names, get_root
):
    cli("pull", PINNED)
    expected = answer(NAME, "--draft", checkpoint("llama-wide"))
    cli("pull", NAME)
    os.truncate((root := get_root()) / "weights/layers/1/ffn/c/0/0", 1000)
    paths = set(root.rglob("*"))
    hub.corrupt_file(WEIGHT_FILE, 20_000)
    assert "cannot be repaired now" in cli("generate", NAME, "--prompt", "a", fails=True)
    assert set(root.rglob("*")) == paths
    hub.repair_files()
    assert answer(NAME) == expected
    assert get_names() == [[NAME, PINNED]] and DRAFT in read_manifest(root)
    assert list(root.parent.iterdir()) == [root]
