import os
import re
import shutil

import numpy as np
import pytest
import tiny

import flashstream
from flashstream import StoreError
from flashstream.checkpoint.convert import convert
from flashstream.store.manifest import read_manifest

TOKENS = list(range(2, tiny.VOCAB_SIZE, 4))
FFN = os.path.normpath("weights/layers/1/ffn/c/0/0")


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def test_flipped_bit_is_reported_or_harmless(store, tmp_path):
    store_copy = shutil.copytree(store(num_hidden_layers=1), tmp_path / "store")
    expected = flashstream.load(store_copy).logits(TOKENS)
    random, error_count = np.random.default_rng(0), 0
    for path in sorted(filter(os.path.isfile, store_copy.rglob("*"))):
        for offset in (int(random.integers(path.stat().st_size)), -1):
            flip_bit(path, offset)
            try:
                np.testing.assert_array_equal(flashstream.load(store_copy).logits(TOKENS), expected)
                assert path.name == "zarr.json"  # a group's, which has no data
            except StoreError as error:
                assert str(path) in str(error)
                error_count += 1
            flip_bit(path, offset)
    assert error_count >= 4 * len(read_manifest(store_copy)["weights"].entries)  # 2 flips, 2 files


@pytest.mark.parametrize(
    "corrupt",
    [
        os.remove,
        lambda path: os.truncate(path, 5000),
        lambda path: shutil.copy(path.as_posix().replace("layers/1", "layers/2"), path),
    ],
)
def test_missing_truncated_or_swapped_shard_fails_to_load(store_copy, corrupt):
    corrupt(store_copy / FFN)
    with pytest.raises(StoreError, match=re.escape(FFN)):
        flashstream.load(store_copy)


def test_failed_read_aborts_generation_and_model_recovers(store_copy):
    model = tiny.load_streamed(store_copy)
    expected = model.generate(TOKENS[:5], max_tokens=20, ignore_eos=True).read()
    answer = model.generate(TOKENS[:5], max_tokens=20, ignore_eos=True)
    next(answer)
    data = (store_copy / FFN).read_bytes()
    os.truncate(store_copy / FFN, 1024)
    with pytest.raises(StoreError, match=re.escape(FFN)):
        answer.read()
    (store_copy / FFN).write_bytes(data)
    assert model.generate(TOKENS[:5], max_tokens=20, ignore_eos=True).read() == expected


def test_verify_detects_corruption_and_convert_repairs_it(run, checkpoint, store_copy):
    flip_bit(store_copy / FFN, 2000)
    result = run("verify", store_copy)
    assert result.returncode == 1
    assert FFN in result.stderr
    convert(str(checkpoint()), store_copy)
    result = run("verify", store_copy)
    assert result.returncode == 0 and "intact" in result.stdout


def test_newer_format_is_rejected(store_copy):
    path = store_copy / "zarr.json"
    path.write_text(path.read_text().replace('"format": 4', '"format": 99'))
    with pytest.raises(StoreError, match="format 99"):
        flashstream.load(store_copy)


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_corruption_in_either_half_of_a_large_expert_aborts_generation(store, tmp_path, fraction):
    sizes = {"intermediate_size": 1024, "num_local_experts": 4}
    shutil.copytree(store("granitemoe", "none", **sizes), tmp_path / "store")
    path = tmp_path / "store/weights/layers/2/experts/c/0/0"
    data = bytearray(path.read_bytes())
    assert len(data) > 1 << 20
    for expert in range(4):
        data[int((expert + fraction) * len(data) / 4)] ^= 1
    path.write_bytes(data)
    with pytest.raises(flashstream.StoreError, match="fails its checksum"):
        tiny.load_streamed(tmp_path / "store", 0.4).generate([5], max_tokens=3).read()
