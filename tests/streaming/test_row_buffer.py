"""A lookup table's buffer caches its most recently used chunks."""

from unittest import mock

import numpy as np
import pytest
import tiny

import flashstream
from flashstream.errors import StoreError
from flashstream.planning import requirements
from flashstream.store.roles import TableRole

SLOT_COUNT = 3


@pytest.fixture
def store_path(store):
    return store("llama", tie_word_embeddings=False, vocab_size=4096)


@pytest.fixture
def model(store_path):
    with (
        mock.patch.object(requirements, "MAX_LOOKUP_SLOTS", SLOT_COUNT),
        tiny.load_streamed(store_path, 0.5, draft=False) as model,
    ):
        yield model


def get_chunk_rows(model):
    table = model.decoder.executor.get_table(TableRole.EMBEDDING).table
    assert table.chunk_count > 2 * SLOT_COUNT
    return table.matrices["rows"].vectors_per_chunk


def list_chunk_reads(model, chunks):
    """Run a pass with a token from each of `chunks`, and return the embedding chunks it read."""
    reader = model.decoder.weights.reader
    with mock.patch.object(reader, "submit_reads", wraps=reader.submit_reads) as submit_reads:
        model.logits([chunk * get_chunk_rows(model) for chunk in chunks])
    reads = [read for call in submit_reads.call_args_list for read in call.args[0]]
    return [read.first_chunk for read in reads if read.source.table.role is TableRole.EMBEDDING]


def test_least_recently_used_chunk_is_evicted(model):
    assert list_chunk_reads(model, [0, 1, 2]) == [0, 1, 2]
    assert list_chunk_reads(model, [0, 2]) == []
    assert list_chunk_reads(model, [3]) == [3]
    assert list_chunk_reads(model, [0, 1, 2]) == [1]


def test_cached_chunks_give_the_same_logits(model, store_path):
    random, reference = np.random.default_rng(0), flashstream.load(store_path, draft=False)
    for _ in range(20):
        tokens = random.integers(2 * SLOT_COUNT * get_chunk_rows(model), size=random.integers(1, 9))
        np.testing.assert_array_equal(model.logits(tokens), reference.logits(tokens))


def test_chunk_of_a_failed_read_is_not_cached(model):
    reader = model.decoder.weights.reader
    with (
        mock.patch.object(reader, "complete_read", side_effect=StoreError("corrupt chunk")),
        pytest.raises(StoreError),
    ):
        list_chunk_reads(model, [4])
    assert list_chunk_reads(model, [4]) == [4]
