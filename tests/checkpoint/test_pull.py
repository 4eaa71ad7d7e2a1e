"""Converting while streaming from the Hub gives the same store as converting a download."""

import itertools
import json
import random
import shutil
import threading

import pytest
import tiny
import torch
from gguf_files import write_gguf
from safetensors.torch import load, save_file

from flashstream import CheckpointError, StoreError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.hub import segments, spool
from flashstream.checkpoint.resolve import locate_checkpoint
from flashstream.store.manifest import read_manifest
from flashstream.store.verify import find_corruption
from flashstream.utils.files import get_directory_bytes

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000)


def get_weight_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("*.safetensors"))


def assert_same_weights(store, expected):
    actual, reference = (read_manifest(root)["weights"] for root in (store, expected))
    assert (actual.content_hash, actual.info["quant"]) == (
        reference.content_hash,
        reference.info["quant"],
    )
    assert not find_corruption(store, actual, lambda *_: None)
    assert len(list(store.rglob("c/0/0"))) == len(actual.entries)


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe", "gpt-oss", "qwen3.5"])
def test_pull_fetches_each_byte_once_and_keeps_none(hub, checkpoint, store, tmp_path, name):
    hub.publish("a/b", checkpoint(name))
    reports = []
    convert("a/b", tmp_path / "store", progress=lambda *report: reports.append(report))
    assert_same_weights(tmp_path / "store", store(name))
    assert sum(hub.sent_sizes) <= get_weight_bytes(checkpoint(name))
    assert not list((tmp_path / "cache/downloads").glob("*/")) and not (tmp_path / "hf").exists()
    labels, done, totals = zip(*reports, strict=True)
    assert (set(labels), list(done), done[-1]) == ({"Pulling"}, sorted(done), totals[0])


def test_split_gguf_is_pulled(hub, tmp_path):
    (directory := tmp_path / "repository").mkdir()
    model = tiny.make_model(
        "llama",
        hidden_size=256,
        head_dim=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=512,
    )
    write_gguf(model, directory / "m-Q4_0.gguf", lambda name: "Q4_0", split_max_tensors=12)
    assert len(list(directory.iterdir())) > 1
    hub.publish("a/b-GGUF", directory)
    convert("https://huggingface.co/a/b-GGUF", tmp_path / "store")
    convert(str(directory), tmp_path / "local")
    assert_same_weights(tmp_path / "store", tmp_path / "local")


def test_pickle_is_downloaded_and_then_deleted(hub, checkpoint_copy, store, tmp_path):
    torch.save(
        load((checkpoint_copy / WEIGHTS).read_bytes()), checkpoint_copy / "pytorch_model.bin"
    )
    (checkpoint_copy / WEIGHTS).unlink()
    hub.publish("a/b", checkpoint_copy)
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", store())
    assert not list(tmp_path.glob("cache/**/*.bin"))


def test_layer_with_out_of_range_sample_is_reconverted(hub, checkpoint_copy, tmp_path):
    tensors = load((checkpoint_copy / WEIGHTS).read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"] *= 2.0**-20
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 2.0**16
    save_file(tensors, checkpoint_copy / WEIGHTS, {"format": "pt"})
    hub.publish("a/b", checkpoint_copy)
    convert("a/b", tmp_path / "store")
    convert(str(checkpoint_copy), tmp_path / "local")
    assert_same_weights(tmp_path / "store", tmp_path / "local")
    assert sum(hub.sent_sizes) > 1.2 * get_weight_bytes(checkpoint_copy)


def test_layer_that_fails_precision_audit_is_refetched(hub, checkpoint_copy, tmp_path):
    tensors = load((checkpoint_copy / WEIGHTS).read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][0] *= 2.0**14  # a row that is not sampled
    tensors["model.layers.1.mlp.down_proj.weight"][:, 0] *= 2.0**-14
    save_file(tensors, checkpoint_copy / WEIGHTS, {"format": "pt"})
    hub.publish("a/b", checkpoint_copy)
    entries = convert("a/b", tmp_path / "store").entries
    encodings = [entries[f"layers/{n}/ffn"].table.matrices["up"].encoding for n in range(3)]
    assert encodings == ["q8", "bf16", "q8"]
    convert(str(checkpoint_copy), tmp_path / "local")
    assert_same_weights(tmp_path / "store", tmp_path / "local")


def write_safetensors(path, tensors):
    """Write bfloat16 tensors in the order of the dict. The library would sort them by name."""
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
    encoded = json.dumps(header).encode()
    data = (tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors.values())
    path.write_bytes(b"".join([len(encoded).to_bytes(8, "little"), encoded, *data]))


@pytest.fixture(scope="module")
def deep_moe(tmp_path_factory):
    """A checkpoint with a tensor for each expert, and its store."""
    sizes = {"num_hidden_layers": 12, "num_experts": 12, "moe_intermediate_size": 64}
    directory = tmp_path_factory.mktemp("mixture")
    tiny.save_checkpoint(tiny.make_model("qwen3-moe", **sizes).bfloat16(), directory / "model")
    convert(str(directory / "model"), directory / "store")
    return directory


@pytest.mark.parametrize("order", ["by name", "reversed", "unused tensor first", "shuffled"])
def test_disk_use_is_bounded_in_any_file_order(hub, deep_moe, tmp_path, monkeypatch, order):
    directory = shutil.copytree(deep_moe / "model", tmp_path / "model")
    tensors = sorted(load((directory / WEIGHTS).read_bytes()).items(), reverse=order == "reversed")
    capacity = get_weight_bytes(directory) // 6
    if order == "shuffled":
        random.Random(0).shuffle(tensors)
    if order == "unused tensor first":
        tensors.insert(0, ("vision_tower.weight", torch.ones(2 * capacity).bfloat16()))
    write_safetensors(directory / WEIGHTS, dict(tensors))
    spooled_sizes, total_sizes, fetch_segment = [], [], spool.Spool._fetch_segment

    def fetch_and_measure(self, segment):
        fetch_segment(self, segment)
        with self._changed:
            paths = tmp_path.glob("cache/downloads/*/pieces/*-*")
            spooled_sizes.append(sum(path.stat().st_size for path in paths))
            total_sizes.append(spooled_sizes[-1] + get_directory_bytes(tmp_path / "store"))

    monkeypatch.setattr(spool.Spool, "_fetch_segment", fetch_and_measure)
    monkeypatch.setattr(spool, "CAPACITY_BYTES", capacity)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", capacity // 16)
    monkeypatch.setattr("flashstream.checkpoint.table_specs.SLAB_WEIGHTS", 1 << 13)
    hub.publish("a/b", directory)
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", deep_moe / "store")
    assert max(total_sizes) <= get_directory_bytes(tmp_path / "store") + 1.3 * capacity
    if order == "shuffled":  # every table needs the end of the file
        assert max(spooled_sizes) > 1.3 * capacity
    else:
        assert max(spooled_sizes) <= 1.3 * capacity
        assert sum(hub.sent_sizes) == get_weight_bytes(directory)


def test_dropped_connections_and_expired_urls_refetch_nothing(hub, checkpoint, store, tmp_path):
    hub.publish("a/b", checkpoint())
    counter, lock = itertools.count(), threading.Lock()

    def should_truncate(name, start, last):
        with lock:
            index = next(counter)
            hub.signature += index == 20
        return index % 3 == 0 and last - start > 100

    hub.should_truncate = should_truncate
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", store())
    assert hub.signature and sum(hub.sent_sizes) <= get_weight_bytes(checkpoint())


def test_pull_resumes_at_its_pinned_commit(hub, checkpoint, store, tmp_path):
    commit, size = hub.publish("a/b", checkpoint()), get_weight_bytes(checkpoint())
    hub.intercept = lambda method, path: sum(hub.sent_sizes) > size * 0.6 and (503,)
    with pytest.raises(CheckpointError, match="status 503"):
        convert("a/b", tmp_path / "store")
    corrupted = max(tmp_path.glob("cache/downloads/*/pieces/*-*"), key=lambda p: p.stat().st_size)
    corrupted.write_bytes(bytes(corrupted.stat().st_size))  # as after a power failure
    hub.intercept = lambda method, path: None
    hub.publish("a/b", checkpoint("qwen3"))
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", store())
    assert read_manifest(tmp_path / "store")["weights"].info["source"]["commit"] == commit
    assert (
        sum(hub.sent_sizes)
        < size + (spool.MAX_CONNECTIONS + 1) * segments.SEGMENT_BYTES
        < 1.5 * size
    )


def test_hub_cache_is_read_and_not_modified(hub, store, tmp_path):
    directory = tiny.save_checkpoint(
        tiny.make_model("llama").bfloat16(), tmp_path / "m", max_shard_size="200KB"
    )
    hub.publish("a/b", directory)
    shards = sorted(locate_checkpoint("a/b").glob("*.safetensors"))
    hub.requests.clear()
    convert("a/b", tmp_path / "cached")
    assert not hub.sent_sizes and not any("/signed" in path for _, path, _ in hub.requests)
    for path in {shards[0].resolve(), shards[0]}:
        path.unlink(missing_ok=True)
    convert("a/b", tmp_path / "partly")
    assert 0 < sum(hub.sent_sizes) <= (directory / shards[0].name).stat().st_size
    assert all(shard.exists() for shard in shards[1:])
    assert_same_weights(tmp_path / "cached", store())
    assert_same_weights(tmp_path / "partly", store())


def test_complete_store_is_not_refetched(hub, checkpoint_copy, tmp_path):
    hub.publish("a/b", checkpoint_copy)
    convert("a/b", tmp_path / "store")
    (checkpoint_copy / "README.md").write_text("A newer commit")
    hub.publish("a/b", checkpoint_copy)
    hub.sent_sizes.clear()
    convert("a/b", tmp_path / "store")
    header = int.from_bytes((checkpoint_copy / WEIGHTS).read_bytes()[:8], "little")
    assert sum(hub.sent_sizes) == 8 + header


def test_stale_index_is_ignored(hub, store, tmp_path):
    model = tiny.make_model("llama").bfloat16()
    directory = tiny.save_checkpoint(model, tmp_path / "model", max_shard_size="500KB")
    index_path = directory / "model.safetensors.index.json"
    index_path.write_text(index_path.read_text().replace("-of-0000", "-of-0001"))
    hub.publish("a/b", directory)
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", store())


def test_compat_tokenizer_is_fetched(hub, checkpoint_copy, store, tmp_path):
    (checkpoint_copy / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (checkpoint_copy / name).rename(checkpoint_copy / "tokenizer-compat" / name)
    (checkpoint_copy / "tiktoken.model").write_text("YQ== 0\n")
    hub.publish("a/b", checkpoint_copy)
    convert("a/b", tmp_path / "store")
    assert_same_weights(tmp_path / "store", store())


def test_insufficient_disk_is_reported_before_download(hub, checkpoint, tmp_path, monkeypatch):
    hub.publish("a/b", checkpoint())
    usage = shutil.disk_usage(tmp_path)._replace(free=get_weight_bytes(checkpoint()) + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StoreError, match="more, and its disk has"):
        convert("a/b", tmp_path / "store")
    assert len(hub.sent_sizes) == 2  # the header's length, and the header
