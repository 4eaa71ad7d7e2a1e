"""Select a checkpoint's weights when its index lists missing files."""

import json

import numpy as np
import pytest
from safetensors.torch import load, save_file

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.formats.files import INDEX, SINGLE, select_weight_layout


def make_series(count, stem="model", suffix="safetensors", start=1):
    return [f"{stem}-{n:05}-of-{count:05}.{suffix}" for n in range(start, start + count)]


INDEXED, RESHARDED = make_series(5), make_series(2)


def write_index(directory, file_names):
    weight_map = {f"model.layers.{n}.weight": name for n, name in enumerate(file_names)}
    (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        ([SINGLE], [SINGLE]),
        (RESHARDED, RESHARDED),
        (RESHARDED + INDEXED[:3], RESHARDED),
        (RESHARDED + make_series(3)[:2], RESHARDED),
        (make_series(2, start=0), make_series(2, start=0)),
        (make_series(2, "model.safetensors"), make_series(2, "model.safetensors")),
        (["weights.safetensors", "adapter_model.safetensors"], ["weights.safetensors"]),
        (["pytorch_model.bin", "training_args.bin"], ["pytorch_model.bin"]),
        (RESHARDED + INDEXED, INDEXED),
        # An incomplete set is returned in full, so that the caller reports the missing file.
        ([], INDEXED),
        (INDEXED[1:], INDEXED),
        ([*INDEXED[1:], "value_head.safetensors"], INDEXED),
        (RESHARDED[:1], RESHARDED),
    ],
)
def test_complete_weight_set_is_selected(tmp_path, present, expected):
    write_index(tmp_path, INDEXED)
    layout = select_weight_layout(tmp_path, {INDEX, *present})
    assert layout == (expected, INDEX if expected == INDEXED else None)


def test_two_complete_weight_sets_are_rejected(tmp_path):
    write_index(tmp_path, INDEXED)
    with pytest.raises(CheckpointError, match=r"of-00002\.safetensors and .*of-00003"):
        select_weight_layout(tmp_path, {INDEX, *RESHARDED, *make_series(3)})


@pytest.fixture(params=[[SINGLE], RESHARDED], ids=["single", "resharded"])
def stale_checkpoint(checkpoint_copy, request):
    weights = list(load((checkpoint_copy / SINGLE).read_bytes()).items())
    (checkpoint_copy / SINGLE).unlink()
    for number, name in enumerate(request.param):
        save_file(dict(weights[number :: len(request.param)]), checkpoint_copy / name)
    write_index(checkpoint_copy, INDEXED)
    return checkpoint_copy


def assert_same_logits(actual_store, expected_store):
    logits = (flashstream.load(path).logits([2, 3, 4]) for path in (actual_store, expected_store))
    np.testing.assert_array_equal(*logits)


def test_directory_with_stale_index_converts(stale_checkpoint, store, tmp_path):
    convert(str(stale_checkpoint), tmp_path / "store")
    assert_same_logits(tmp_path / "store", store())
