"""Stores that earlier commits wrote, with the logits that those commits computed from them.

The archives are frozen: never regenerate one to make a test pass.
"""

import shutil
import tarfile
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny

import flashstream
from flashstream import architecture
from flashstream.architecture.serialization import deserialize_architecture, serialize_architecture
from flashstream.checkpoint.convert import convert
from flashstream.cli import inspection
from flashstream.measure import forecast
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import BlockOrder
from flashstream.store.manifest import read_manifest

# Format 3 is from commit 70e7bd3 and format 4 from 8bdc4db. Every eighth row is recorded.
TOKENS = list(range(2, 282, 7))
STORE_NAMES = {
    3: "neurons experts gguf opt gemma3 gpt-oss qwen3.5",
    4: """neurons experts qwen4 gemma4-e gemma4-moe glm5 deepseek-v4 nemotron-h lfm2 ministral3
        muse-glimmer""",
}
STORES = [(version, name) for version, names in STORE_NAMES.items() for name in names.split()]


@pytest.fixture
def extract(build_once):
    """Return a getter of the read-only directory that holds a format's stores."""

    def get_directory(version):
        def build(directory):
            with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
                archive.extractall(directory, filter="data")

        return build_once(("released", version), build)

    return get_directory


@pytest.fixture(autouse=True)
def fixed_rates(monkeypatch):
    """Skip the seconds of hardware measurements that `inspect` makes for its page."""
    rates = forecast.HardwareRates(tiny.FAST_DISK, 2e10)
    monkeypatch.setattr(forecast, "measure_rates", lambda *_: rates)


def assert_recorded_logits(model, path):
    """Logits differ slightly between CPUs, and more so where activations are quantised."""
    max_kl = 2e-5 if model.stored.weights.info["quant"] == "none" else 1e-3
    assert tiny.compute_median_kl(np.load(path), model.logits(TOKENS)[7::8]) < max_kl


@pytest.mark.parametrize("name", ["dense", "experts"])
@pytest.mark.parametrize("version", [1, 2])
def test_formats_1_and_2_give_recorded_logits(extract, tmp_path, version, name):
    store = extract(version) / name
    inspection.verify(store)
    inspection.inspect(store, tmp_path / "page.html")
    model = flashstream.load(store)
    np.testing.assert_allclose(model.logits([5, 80, 200]), np.load(f"{store}.npy"), atol=1e-4)
    assert model.chat("the fox", max_tokens=8, ignore_eos=True).read()
    if (version, name) == (1, "dense"):
        assert (model.drafting, bool(model.stored.predictors)) == ("model", True)


@pytest.mark.parametrize(("version", "name"), STORES)
def test_formats_3_and_4_give_recorded_logits(extract, version, name):
    store = extract(version) / name
    inspection.verify(store)
    inspection.inspect(store)
    model = flashstream.load(store)
    assert_recorded_logits(model, f"{store}.npy")
    assert model.chat("the fox", max_tokens=8, ignore_eos=True).read()
    assert (model.drafting == "model") == (name == "neurons")
    assert model.stored.has_mtp == (name == "qwen4")
    fields = model.stored.weights.info["model"]
    assert serialize_architecture(deserialize_architecture(fields)) == fields


def iter_part_classes(value):
    if is_dataclass(value):
        yield type(value)
        value = tuple(vars(value).values())
    for element in value if isinstance(value, tuple) else ():
        yield from iter_part_classes(element)


def test_format_4_archive_has_every_architecture_class(extract):
    infos = (read_manifest(extract(4) / name)["weights"].info for name in STORE_NAMES[4].split())
    trees = tuple(deserialize_architecture(i["model"]) for i in infos if "parts" in i["model"])
    assert set(iter_part_classes(trees)) == set(filter(is_dataclass, vars(architecture).values()))


@pytest.mark.parametrize("version", [3, 4])
def test_neuron_calibration_gives_recorded_predicted_logits(extract, version):
    model = tiny.load_with_predictors(extract(version) / "neurons", 8, 64, max_kl=9)
    assert model.mode.startswith("predicting")
    assert_recorded_logits(model, extract(version) / "neurons-predicted.npy")


@pytest.mark.parametrize("version", [3, 4])
def test_expert_calibration_enables_skipping(extract, tmp_path, version):
    stored = StoredModel.open(store := extract(version) / "experts")
    routed = stored.architecture.routed_ffns
    assert stored.read_contributions().sizes.shape == (len(routed), 6)
    inspection.inspect(store, tmp_path / "page.html", max_kl=9)
    with tiny.patch_disk_profile(tiny.SLOW_DISK):
        model = tiny.load_streamed(store, max_kl=9)
    assert model.mode.startswith("favouring cached experts")
    assert model.chat("the fox", max_tokens=8, ignore_eos=True).read()


@pytest.mark.parametrize("version", [3, 4])
def test_unfinished_conversion_resumes(extract, tmp_path, version):
    store = shutil.copytree(extract(version) / "unfinished", tmp_path / "store")
    mtimes = {path: path.stat().st_mtime_ns for path in store.rglob("c/0/0")}
    part = convert(str(extract(version) / "checkpoint"), store)
    assert 0 < len(mtimes) < len(part.entries) - 1
    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes
    inspection.verify(store)
    assert_recorded_logits(flashstream.load(store), extract(version) / "unfinished.npy")


def get_block_orders(store):
    entries = read_manifest(store)["weights"].entries.values()
    return {matrix.order for entry in entries for matrix in entry.table.matrices.values()}


@pytest.mark.parametrize("name", ["llama-wide", "granitemoe"])
def test_earlier_format_is_rewritten_only_with_force(checkpoint, tmp_path, monkeypatch, name):
    source, tokens = str(checkpoint(name)), tiny.make_tokens(40)
    with monkeypatch.context() as patch:
        patch.setattr(BlockOrder, "select", lambda *_: BlockOrder.LINES)
        patch.setattr("flashstream.checkpoint.convert.CONVERTER_REVISION", 1)
        convert(source, tmp_path, "q4")
    convert(source, tmp_path, "q4")
    assert BlockOrder.LINES in get_block_orders(tmp_path)
    expected = flashstream.load(tmp_path).logits(tokens)
    np.testing.assert_array_equal(tiny.load_streamed(tmp_path).logits(tokens), expected)

    convert(source, tmp_path, "q4", force=True)
    assert get_block_orders(tmp_path) == {BlockOrder.PLAIN, BlockOrder.BANDS}
    np.testing.assert_array_equal(flashstream.load(tmp_path).logits(tokens), expected)
