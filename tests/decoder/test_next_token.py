"""The head's first rows draft the next token, whose first experts are then prefetched."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny

import flashstream
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.next_token import DRAFT_STAGES, draft_next_token
from flashstream.decoder.spans import Span
from flashstream.store.roles import TableRole

VOCAB_SIZE = 2048
TOKENS = tiny.make_tokens(24)


def make_metadata(*spans):
    return SimpleNamespace(
        spans=spans,
        tokens=[token for span in spans for token in span.tokens],
        positions=[span.start + n for span in spans for n in range(len(span.tokens))],
    )


def make_logits(*peaks):
    """Return a row for each (token, logit) of `peaks`. All other logits are 0."""
    logits = np.zeros((len(peaks), 32), np.float32)
    for row, (token, logit) in enumerate(peaks):
        logits[row, token] = logit
    return logits


def test_draft_is_that_of_the_most_confident_sequence():
    spans = Span(object(), 0, [1, 2, 3]), Span(object(), 7, [4]), Span(object(), 20, [5])
    draft = draft_next_token(make_metadata(*spans), make_logits((10, 2), (11, 9), (12, 5)), 1.0)
    assert (draft.position, draft.token) == (8, 11)


@pytest.mark.parametrize(
    ("top_tokens", "expected"),
    [
        ([9, 20, 21, 22], (5, 9)),  # no speculative token is accepted
        ([2, 20, 21, 22], (6, 20)),
        ([2, 3, 21, 22], (7, 21)),
        ([4, 3, 21, 22], (6, 22)),  # the second branch
    ],
)
def test_draft_continues_the_accepted_path_of_a_tree(top_tokens, expected):
    kv = object()
    metadata = make_metadata(Span(kv, 4, [1]), Span(kv, 5, [2, 3], True), Span(kv, 5, [4], True))
    draft = draft_next_token(metadata, make_logits(*((token, 5) for token in top_tokens)), 1.0)
    assert (draft.position, draft.token) == expected


@pytest.mark.parametrize("logit", [math.nan, math.inf, 0])
def test_confidence_is_in_range_for_degenerate_logits(logit):
    draft = draft_next_token(make_metadata(Span(object(), 0, [1])), make_logits((3, logit)), 1.0)
    assert 0 <= draft.confidence <= 1


def get_store(store, is_tied=False):
    """As in a real model, a layer changes the hidden state little, so predictions are accurate."""
    shape = {"num_local_experts": 32, "intermediate_size": 128, "residual_multiplier": 0.02}
    return store("granitemoe", vocab_size=VOCAB_SIZE, tie_word_embeddings=is_tied, **shape)


def load_streamed(store_path):
    """Load with every dense weight resident, and only some of the experts."""
    model = tiny.load_streamed(store_path, 0.4, draft=False)
    model.logits(TOKENS[:1])
    assert model.decoder.weights.dense.all_resident
    assert model.decoder.plan.cached_expert_fraction < 1
    return model


def decode_tokens(model, choose_token, count=20):
    """Yield the logits of each of `count` passes, whose tokens `choose_token(logits)` gives."""
    kv, token = KvCache(model.decoder.pools), TOKENS[0]
    for position in range(count):
        logits = model.decoder.forward([Span(kv, position, [token])], 1)[0].copy()
        yield token, logits
        token = choose_token(logits)


def choose_among_first_rows(logits):
    return int(logits[: int(DRAFT_STAGES[0][0] * VOCAB_SIZE)].argmax())


def choose_among_last_rows(logits):
    return VOCAB_SIZE // 2 + int(logits[VOCAB_SIZE // 2 :].argmax())


def spy_on_drafts(model):
    """Return a list that receives the stage and the probability of each prediction."""
    prefetcher, drafts = model.decoder.next_token_prefetcher, []
    prefetch_draft = prefetcher._prefetch_draft

    def spy(batch, stage, y, predict):
        def record_and_predict():
            drafts.append((stage, float(prefetcher._probability[0])))
            predict()

        prefetch_draft(batch, stage, y, record_and_predict)

    prefetcher._prefetch_draft = spy
    model.decoder._graphs.clear()
    return drafts


@pytest.mark.parametrize("is_tied", [True, False])
def test_drafting_leaves_the_logits_unchanged(store, is_tied):
    store_path = get_store(store, is_tied)
    with load_streamed(store_path) as model:
        drafts = spy_on_drafts(model)
        tokens, logits = zip(*decode_tokens(model, choose_among_first_rows), strict=True)
        batch_logits = model.logits(tokens)
    assert len(drafts) >= len(tokens)
    expected = flashstream.load(store_path, draft=False).logits(tokens)
    np.testing.assert_array_equal(logits, expected)
    np.testing.assert_array_equal(batch_logits, expected)


def test_probability_follows_the_acceptance_rate(store):
    def get_final_probability(choose_token):
        with load_streamed(get_store(store)) as model:
            drafts = spy_on_drafts(model)
            list(decode_tokens(model, choose_token, count=60))
        return np.mean([probability for stage, probability in drafts if not stage][-10:])

    assert get_final_probability(choose_among_first_rows) > 0.7
    assert get_final_probability(choose_among_last_rows) < 0.1


def test_accepted_draft_predicts_the_first_layer_and_caches_its_row(store):
    with load_streamed(get_store(store)) as model:
        decoder, probabilities = model.decoder, []
        records = decoder.weights.experts.tables[0].records
        kv, token = KvCache(decoder.pools), TOKENS[0]
        reader, is_selected = decoder.weights.reader, []
        for position in range(60):
            usage_counts = records["usage_count"].copy()
            probabilities.append(records["probability"].copy())
            logits = decoder.forward([Span(kv, position, [token])], 1)[0]
            is_selected.append(records["usage_count"] > usage_counts)
            token = decoder.next_token_prefetcher._drafts[-1].token
            assert logits[token] >= logits[: VOCAB_SIZE // 3].max()
        with mock.patch.object(reader, "submit_reads") as submit_reads:
            decoder.weights.start_row_lookup(
                decoder.executor.get_table(TableRole.EMBEDDING), [token]
            )
        submit_reads.assert_called_once_with([])
    probabilities, is_selected = np.array(probabilities[30:]), np.array(is_selected[30:])
    assert probabilities[is_selected].mean() > 0.4 > 10 * probabilities[~is_selected].mean()


def test_head_is_not_split_if_all_experts_are_resident(store):
    with flashstream.load(get_store(store), draft=False) as model:
        drafts = spy_on_drafts(model)
        list(decode_tokens(model, choose_among_first_rows, count=5))
    assert not drafts


@pytest.mark.parametrize("name", ["gpt-oss", "qwen4-moe", "qwen3-next", "gemma4-moe"])
def test_drafting_leaves_the_logits_of_other_families_unchanged(store, name):
    with flashstream.load(store(name, "none"), draft=False) as model:
        expected, drafts = model.logits(TOKENS), spy_on_drafts(model)
        tokens = iter(TOKENS[1:])
        with mock.patch.object(model.decoder.weights.experts, "should_prefetch", lambda _: True):
            _, logits = zip(*decode_tokens(model, lambda _: next(tokens), 8), strict=True)
    assert len(drafts) >= len(logits)
    np.testing.assert_array_equal(logits, expected[:8])
