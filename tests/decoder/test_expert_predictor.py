"""The predictor inside the decoder, for each kind of router."""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import tiny

import flashstream
from flashstream.decoder.expert_dispatch import ExpertDispatcher
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.layer import DecoderLayer
from flashstream.decoder.probe import Probe
from flashstream.decoder.spans import Span
from flashstream.planning.planner import _Planner
from flashstream.streaming.usage import get_usage_path

TOKENS = tiny.make_tokens(40)
SLOWLY_CHANGING = {"num_local_experts": 64, "num_hidden_layers": 6, "residual_multiplier": 0.02}


@pytest.fixture(autouse=True)
def usage_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)


def load_predicting(root):
    """Load a model that has all its weights in RAM, and predicts as if half the experts missed."""
    with mock.patch.object(_Planner, "_compute_cached_fraction", lambda _: 0.5):
        model = flashstream.load(root, draft=False, threads=1)
    model.decoder.weights.experts.should_prefetch = lambda token_count: True
    return model


def record_lookups(model, pass_sizes):
    """Return each lookup's selected experts [expert], and all probabilities [layer, expert]."""
    decoder, lookups, resolve = model.decoder, defaultdict(list), ExpertDispatcher.resolve_experts
    tables, kv = decoder.weights.experts.tables, KvCache(decoder.pools)

    def record_lookup(dispatcher, batch, x, h, routes, overlap):
        layer, experts = dispatcher.router.layer, dispatcher.router.view_routes(routes, x.row_count)
        is_selected = np.isin(np.arange(len(tables[layer].records)), experts[0])
        probabilities = {i: table.records["probability"].copy() for i, table in tables.items()}
        lookups[layer].append((is_selected, probabilities))
        return resolve(dispatcher, batch, x, h, routes, overlap)

    with mock.patch.object(ExpertDispatcher, "resolve_experts", record_lookup):
        for size in pass_sizes:
            start = len(kv.tokens)
            decoder.forward([Span(kv, start, TOKENS[start : start + size])], 1, probe=Probe())
    return lookups


@pytest.mark.parametrize(
    ("name", "copies_routers"),
    [
        ("gpt-oss", True),  # a bias on the logits
        ("deepseek-v3", True),  # sigmoids with a bias, groups, and a dense first layer
        ("gemma4-moe", True),  # a norm of its own
        ("deepseek-v4", False),  # hashed layers, and residual streams
    ],
)
def test_depth_0_predicts_the_routing_when_mixers_add_nothing(store, name, copies_routers):
    with (
        load_predicting(store(name, "none")) as model,
        mock.patch.object(DecoderLayer, "run_mixer", lambda *_: None),
    ):
        assert model.plan.copies_routers == copies_routers
        lookups = record_lookups(model, [1] * 20 + [2, 1, 3])
        assert lookups.keys() == model.decoder.architecture.routed_ffns.keys()
    for layer, records in lookups.items():
        errors = [is_selected != (p[layer] > 0.5) for is_selected, p in records[3:]]
        assert np.sum(errors) <= 2


def test_decoding_predicts_three_layers_beyond_the_current_one(store):
    with load_predicting(store("granitemoe", **SLOWLY_CHANGING)) as model:
        lookups = record_lookups(model, [1] * 24)
    for depth in range(4):
        is_selected = np.array([mask for mask, _ in lookups[1 + depth]])
        is_predicted = np.array([p[1 + depth] > 0.5 for _, p in lookups[1]])
        assert is_selected[is_predicted].mean() > 0.7
        assert is_predicted[is_selected].mean() > 0.6
    assert not any(p[5].any() for _, p in lookups[1])


def test_last_mixture_layer_is_predicted_only_for_the_rows_that_it_routes(store):
    with load_predicting(store("granitemoe", **SLOWLY_CHANGING)) as model:
        lookups, top_k = record_lookups(model, [40]), model.decoder.ffns[0].router.spec.top_k
    for layer, ((is_selected, probabilities),) in lookups.items():
        assert (is_selected.sum() == top_k) == (layer == 5)
        assert probabilities[layer].sum() == pytest.approx(is_selected.sum(), rel=0.4, abs=4)
        assert probabilities[layer][is_selected].mean() > 0.4


def test_parameters_persist_and_a_corrupt_file_is_ignored(store):
    def get_parameters(pass_sizes=()):
        with load_predicting(store("granitemoe", **SLOWLY_CHANGING)) as model:
            record_lookups(model, pass_sizes)
            path = get_usage_path(model.stored).with_suffix(".predictor")
            return model.decoder.expert_predictor.table.parameters.copy(), path

    (initial, path), (trained, _) = get_parameters(), get_parameters([1, 1, 1])
    assert not np.array_equal(initial, trained)
    np.testing.assert_array_equal(get_parameters()[0], trained)
    path.write_bytes(path.read_bytes()[::-1])
    np.testing.assert_array_equal(get_parameters()[0], initial)


def test_routers_are_copied_only_if_experts_stream(store):
    root = store("granitemoe", **SLOWLY_CHANGING)
    with flashstream.load(root) as resident, tiny.load_streamed(root, 0.5) as streamed:
        assert streamed.plan.copies_routers
        assert not resident.plan.copies_routers
