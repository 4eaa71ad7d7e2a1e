"""The names that stores, cache files and JSON reports use must not follow a rename in the code."""

import hashlib
import struct
from dataclasses import fields
from types import SimpleNamespace

import google_crc32c
import numpy as np
import pytest
import tiny
from generation_helpers import generate

import flashstream
from flashstream.planning.expert_skipping import ExpertContributions
from flashstream.planning.miss_rates import MeasuredMissRate
from flashstream.planning.statistics import NeuronStatistics
from flashstream.sampling_settings import SamplingConstraints, SamplingParams


@pytest.mark.parametrize(
    ("field_name", "stored_name"),
    [
        ("neurons_by_frequency", "by_heat"),
        ("activation_rates", "firing"),
        ("scored_neurons", "covered"),
        ("activation_thresholds", "truth"),
        ("slot_counts", "held"),
        ("miss_counts", "misses"),
        *((name, name) for name in ("base", "slope", "thresholds", "losses", "clustering")),
    ],
)
def test_neuron_statistics_keep_their_matrix_names(field_name, stored_name):
    shard = SimpleNamespace(read_floats=lambda name: np.full(9 * 14, float(name == stored_name)))
    statistics = NeuronStatistics.read(shard)
    assert getattr(statistics, field_name).all()
    arrays = statistics.to_arrays()
    assert len(arrays) == 11
    assert [name for name, array in arrays.items() if array.any()] == [stored_name]


def test_expert_contributions_keep_their_matrix_names():
    arrays = {"sizes": np.arange(6.0), "quantiles": np.arange(3.0)}
    contributions = ExpertContributions.read(SimpleNamespace(read_floats=arrays.get), 2)
    actual = {name: array.ravel() for name, array in contributions.to_arrays().items()}
    np.testing.assert_equal(actual, arrays)


def test_miss_rate_record_keeps_its_field_order():
    record = MeasuredMissRate(0.25, 0.5)
    assert (record.cached_fraction, record.miss_rate) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        (SamplingParams, "repetition_penalty temperature top_k top_p min_p typical_p"),
        (SamplingParams, "epsilon_cutoff eta_cutoff"),
        (SamplingConstraints, "suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias"),
        (SamplingConstraints, "no_repeat_ngram_size min_length min_new_tokens"),
        (SamplingConstraints, "exponential_decay_length_penalty"),
    ],
)
def test_sampling_settings_accept_the_manifest_keys(settings, keys):
    assert {*keys.split()} <= {field.name for field in fields(settings)}


@pytest.mark.parametrize(
    ("name", "suffixes"), [("qwen3-next", [".page", ".state"]), ("gemma4-e", [".page", ".window"])]
)
def test_prompt_cache_keeps_its_file_names_and_checksums(store, tmp_path, name, suffixes):
    prompt = tiny.make_tokens(41)
    with flashstream.load(store(name), prompt_cache=tmp_path) as model:
        generate(model, prompt, 1)
        key = f"{model._prompt_cache._identity} False".encode() + struct.pack("32I", *prompt[:32])
    paths = sorted((tmp_path / "flashstream-prompts").iterdir())
    stem = hashlib.sha256(key).hexdigest()[:40]
    assert [path.name for path in paths] == [stem + suffix for suffix in suffixes]
    for path in paths:
        data = path.read_bytes()
        assert data[-4:] == struct.pack("<I", google_crc32c.value(path.name.encode() + data[:-4]))
    assert (tmp_path / "flashstream-prompts.index/files.sqlite").exists()
