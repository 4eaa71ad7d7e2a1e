"""One name, one copy on disk, and no network needed to start."""

import json
import os
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
import tiny
from gguf_files import write_gguf

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.resolve import locate_checkpoint, make_local_source
from flashstream.measure.performance_model import HardwareRates
from flashstream.store.manifest import DRAFT, WEIGHTS, read_manifest, write_manifest
from flashstream.systems.hardware import DiskProfile

NAME = "acme/Tiny-1M-Instruct"


@pytest.fixture
def published(hub, checkpoint):
    return hub.publish(NAME, checkpoint())


def write_ggufs(directory):
    heads = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    for gguf_type in ("Q4_0", "Q8_0", "F16"):
        model = tiny.make_model("llama", hidden_size=256, intermediate_size=512, **heads)
        write_gguf(model, directory / f"m-{gguf_type}.gguf", lambda _, name=gguf_type: name)


@pytest.fixture
def ggufs(hub, build_once):
    hub.publish("acme/m-GGUF", directory := build_once("library ggufs", write_ggufs))
    return directory


def test_a_pulled_name_works_everywhere_with_no_network(
    hub, published, cli, answer, store, list_models
):
    assert f"{NAME} is ready" in cli("pull", f"https://huggingface.co/{NAME.lower()}/tree/main")
    hub.requests.clear()
    expected = answer(store())
    for name in (NAME, "Tiny-1M-Instruct", "tiny-1m", f"hf.co/{NAME}", f"{NAME}@{published[:7]}"):
        assert answer(name) == expected
    assert "intact" in cli("verify", "tiny")
    assert cli("inspect", "tiny", "--json")["name"] == "Tiny-1M-Instruct"
    assert cli("eval", "tiny", "--tokens", 20, "--reference", "tiny", "--json")["kl"] == 0
    with flashstream.load("tiny") as model:
        assert model.chat("the fox", max_tokens=5, ignore_eos=True).read()
    assert not hub.requests
    (only,) = list_models().values()
    assert (only["quant"], only["commit"], only["problem"]) == ("q8", published, None)
    assert only["size_bytes"] > read_manifest(store())[WEIGHTS].nbytes
    assert NAME in cli("list")


def test_only_pull_looks_for_a_newer_revision(
    hub, published, cli, answer, checkpoint, list_models, store
):
    first = answer(NAME, "--draft", checkpoint("llama-wide"))
    assert "up to date" in cli("pull", "Tiny-1M-Instruct")
    newer = hub.publish(NAME, checkpoint("qwen3"))
    assert answer(NAME) == first
    cli("pull", NAME)
    assert answer(NAME) == answer(store("qwen3")) != first
    assert [(entry["commit"], bool(entry["draft"])) for entry in list_models().values()] == [
        (newer, True)
    ]
    assert answer(f"{NAME}@{published}") == first
    assert set(list_models()) == {NAME, f"{NAME}@{published}"} and answer(NAME) != first


def test_quants_and_owners_are_distinguished(
    hub, published, ggufs, cli, answer, checkpoint, list_models
):
    hub.publish("other/Tiny-1M-Instruct", checkpoint("qwen3"))
    answer(NAME, "--quant", "q4")
    cli("pull", "acme/m-GGUF", "--quant", "q8_0")
    assert answer("m-GGUF") == answer(ggufs / "m-Q8_0.gguf")
    for name in (NAME, "other/Tiny-1M-Instruct", "m-GGUF:Q4_0", "acme/m-GGUF:m-Q4_0.gguf"):
        cli("pull", name)
    names = {NAME, f"{NAME}:q4", "other/Tiny-1M-Instruct", "acme/m-GGUF:Q8_0", "acme/m-GGUF:Q4_0"}
    assert set(list_models()) == {*names, "m-Q8_0"}
    assert "acme/m-GGUF:Q4_0, acme/m-GGUF:Q8_0" in cli("verify", "m-GGUF", fails=True)
    assert "other/Tiny-1M-Instruct" in cli("verify", "Tiny-1M-Instruct", fails=True)
    for name, entry in list_models().items():
        assert entry["path"] in cli("verify", name)
    for name in sorted(names):
        cli("rm", name)
    assert set(list_models()) == {"m-Q8_0"}


def test_a_draft_makes_no_second_copy(
    hub, published, cli, answer, checkpoint, list_models, tmp_path
):
    hub.publish("acme/small", checkpoint("llama-wide"))
    expected = answer(NAME)
    (root,) = (tmp_path / "cache/stores").iterdir()
    before = {path: path.stat().st_mtime_ns for path in (root / WEIGHTS).rglob("*")}
    hub.repos.pop(NAME)
    assert answer(NAME, "--draft", "acme/small") == expected
    assert "drafts: model" in cli.notes or "draft model" in cli.notes
    assert before == {path: path.stat().st_mtime_ns for path in (root / WEIGHTS).rglob("*")}
    assert [entry["draft"] for entry in list_models().values()] == ["small"]
    hub.requests.clear()
    assert answer(NAME, "--draft", "acme/small") == expected
    assert answer(NAME, "--draft", "tiny") == expected  # from the library
    assert read_manifest(root)[DRAFT].content_hash and not hub.requests


def test_rm_removes_only_what_is_in_the_library_and_not_in_use(
    published, cli, store_copy, list_models
):
    cli("pull", NAME)
    for outside in (store_copy, "..", "../stores", "tiny", ""):
        assert "not in the library" in cli("rm", outside, fails=True)
    for name in (NAME, list_models()[NAME]["path"]):
        with flashstream.load(name):
            assert "in use" in cli("rm", NAME, fails=True)
    assert "Removed" in cli("rm", "tiny-1m-instruct")
    assert not list_models() and (store_copy / "zarr.json").exists()


def test_an_impossible_budget_is_refused_before_any_weights(hub, published, cli, list_models):
    for command in ("pull", "chat"):
        assert "the smallest that works is" in cli(command, NAME, "--memory", "200M", fails=True)
    assert sum(hub.sent_sizes) < 20_000 and not list_models()


def test_a_corrupt_store_is_kept_until_it_can_be_repaired(
    hub, published, cli, answer, checkpoint, list_models
):
    expected = answer(NAME)
    shard = f"{list_models()[NAME]['path']}/weights/layers/1/ffn/c/0/0"
    os.truncate(shard, 1000)
    hub.intercept = lambda method, path: (503,)
    assert "cannot be repaired now" in cli("generate", "tiny", "--prompt", "a", fails=True)
    assert os.path.exists(shard)
    hub.intercept = lambda method, path: None
    hub.publish(NAME, checkpoint("qwen3"))
    assert answer("tiny") == expected and set(list_models()) == {NAME}


@pytest.mark.parametrize("network", ["up", "down"])
def test_deleting_a_download_costs_nothing(hub, published, cli, tmp_path, network):
    locate_checkpoint(NAME)
    hub.intercept = lambda method, path: network == "down" and (503,)
    cli("pull", NAME)
    shutil.rmtree(tmp_path / "hf")
    shutil.rmtree(tmp_path / "cache/verified")
    hub.intercept = lambda method, path: None
    assert "up to date" in cli("pull", NAME)
    assert sum(hub.sent_sizes) < 20_000


def test_an_old_download_never_replaces_a_newer_store(hub, published, cli, checkpoint, list_models):
    locate_checkpoint(NAME)
    newer = hub.publish(NAME, checkpoint("qwen3"))
    cli("pull", NAME)
    hub.intercept = lambda method, path: (503,)
    assert "status 503" in cli("pull", NAME, fails=True)
    assert [entry["commit"] for entry in list_models().values()] == [newer]


def make_legacy_store(source, directory, name):
    """It named a store by its key, and recorded no source."""
    root = directory / f"{name}-{make_local_source(str(source)).compute_keys('q8')[0][:16]}"
    convert(str(source), root)
    parts = read_manifest(root)
    for key in ("source", "other_sources", "verification", "revision"):
        del parts[WEIGHTS].info[key]
    parts[WEIGHTS].info["name"] = name
    write_manifest(root, parts)


@pytest.mark.parametrize("download", ["kept", "deleted"])
def test_a_released_versions_store_is_listed_and_used(
    hub, published, cli, answer, store, list_models, tmp_path, download
):
    make_legacy_store(locate_checkpoint(NAME), tmp_path / "cache/stores", "Tiny-1M-Instruct")
    if download == "deleted":
        shutil.rmtree(tmp_path / "hf")
    hub.requests.clear()
    assert set(list_models()) == {"Tiny-1M-Instruct"}
    assert answer("Tiny-1M-Instruct") == answer(store())
    assert not hub.requests and list_models()["Tiny-1M-Instruct"]["verified"] is False
    assert answer(NAME) == answer("Tiny-1M-Instruct")
    assert bool(hub.requests) == (download == "deleted")
    assert set(list_models()) == ({NAME} if download == "kept" else {NAME, "Tiny-1M-Instruct"})


@pytest.mark.parametrize("download", ["kept", "absent"])
def test_another_models_old_store_of_the_same_name_is_not_used(
    published, answer, checkpoint, store, tmp_path, download
):
    make_legacy_store(checkpoint("qwen3"), tmp_path / "cache/stores", "Tiny-1M-Instruct")
    if download == "kept":
        locate_checkpoint(NAME)
    assert answer(NAME) == answer(store())


def test_python_loads_a_gguf_and_names_what_is_missing(cli, ggufs, tmp_path):
    convert(str(ggufs / "m-Q4_0.gguf"), tmp_path / "store")
    with (
        flashstream.load(ggufs / "m-Q4_0.gguf") as from_gguf,
        flashstream.load(tmp_path / "store") as from_store,
    ):
        assert (from_gguf.logits([5, 9]) == from_store.logits([5, 9])).all()
    for missing in ("acme/nothing", "./nothing", tmp_path / "nothing"):
        with pytest.raises(flashstream.StoreError):
            flashstream.load(missing)


def test_a_killed_pull_is_listed_and_resumes(hub, published, run, checkpoint, tmp_path):
    size, halfway = (checkpoint() / "model.safetensors").stat().st_size, threading.Event()

    def fail_halfway(method, path):
        if sum(hub.sent_sizes) > size * 0.6 and not resumed:
            halfway.set()
            return (503,)

    resumed, hub.intercept = False, fail_halfway
    command = [sys.executable, "-P", "-m", "flashstream", "pull", NAME]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as pull:
        assert halfway.wait(100)
        for process in [*psutil.Process(pull.pid).children(recursive=True), pull]:
            process.kill()
    (entry,) = json.loads(run("list", "--json").stdout)["models"]
    assert (entry["name"], entry["problem"]) == ("Tiny-1M-Instruct", "unfinished")
    resumed = True
    result = run("generate", NAME, "Go on:", "--max-tokens", 2, "--json", input="the fox\r\n")
    assert json.loads(result.stdout)["prompt_tokens"] > 12
    assert sum(hub.sent_sizes) < 1.6 * size
    assert not list(tmp_path.glob("cache/downloads/*/"))
    assert not {"Warning", "Fetching", "HTTP"} & set(result.stderr.replace(":", " ").split())


def test_plan_compares_quants_from_one_header(hub, ggufs, cli, monkeypatch, checkpoint, tmp_path):
    weights = checkpoint() / "model.safetensors"
    rates = HardwareRates(DiskProfile(1e9, 1e-5), 2e10)
    monkeypatch.setattr("flashstream.library.model_plans.measure_rates", lambda *_: rates)
    sizes = {
        gguf_type: (ggufs / f"m-{gguf_type}.gguf").stat().st_size
        for gguf_type in ("Q4_0", "Q8_0", "F16")
    }
    report = cli("plan", "acme/m-GGUF:F16", "--json")
    assert sum(hub.sent_sizes) < sizes["F16"] / 10 and hub.get_fetched_names() == {"m-F16.gguf"}
    assert {entry["quant"]: entry["download_bytes"] for entry in report["quants"]} == sizes
    speeds = [entry["decode_tok_s"] for entry in report["quants"]]
    assert speeds == sorted(speeds, reverse=True) and report["suggestion"] is None
    assert cli("plan", "acme/m-GGUF").startswith("m-GGUF:Q8_0 will run here, at about ")

    free_bytes = (report["needed_disk_bytes"] * 2 + sizes["Q8_0"] * 2) // 3
    monkeypatch.setattr(
        "flashstream.library.model_plans.get_free_disk_bytes", lambda directory: free_bytes
    )
    summary, disk, suggestion = cli("plan", "acme/m-GGUF:F16").splitlines()[:3]
    assert "will not fit on this disk" in summary and disk.count("MiB") == 4
    assert suggestion.endswith("flashstream pull acme/m-GGUF:Q8_0")
    hub.publish(NAME, checkpoint())
    assert cli("plan", NAME, "--json")["download_bytes"] == weights.stat().st_size
    assert "will not run in 100 MiB" in cli("plan", "acme/m-GGUF:F16", "--memory", "100M")
    assert not (tmp_path / "cache/stores").exists()
