"""Hashed n-gram embeddings, which a layer adds to the residual streams."""

from collections.abc import Sequence

import numpy as np

from flashstream.architecture import NgramEmbedding
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers.recurrent import create_convolution_params
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole
from flashstream.streaming.selectors.rows import RowLookup


def hash_ngrams(spec: NgramEmbedding, history: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
    """Return the table rows [token, head] of `tokens`, which follow `history`."""
    lookback, sizes = len(spec.multipliers) - 1, np.array(spec.table_sizes)
    text = np.array([*[spec.boundary_token] * lookback, *history, *tokens], np.int64)
    hashed, hashes = text[-len(tokens) :] * spec.multipliers[0], []
    is_cut_off = np.zeros(len(tokens), np.bool_)
    for age, multiplier in enumerate(spec.multipliers[1:], 1):
        earlier = text[-len(tokens) - age : -age]
        is_cut_off |= earlier == spec.boundary_token
        hashed = hashed ^ np.where(is_cut_off, spec.boundary_token, earlier) * multiplier
        hashes.append(hashed)
    return np.stack(hashes, 1).repeat(len(sizes) // lookback, 1) % sizes + (sizes.cumsum() - sizes)


class NgramEmbedder:
    def __init__(self, executor: Executor, layer: int, spec: NgramEmbedding) -> None:
        self._executor, self._spec, self._vectors = executor, spec, executor.get_vectors(layer)
        self._table = executor.get_table(TableRole.NGRAMS, layer)
        self._inputs = executor.get_table_parts(TableRole.NGRAM_IN, layer)
        state_end = executor.plan.kv_layout.get_state_offset(layer + 1)
        offset = state_end - 4 * spec.convolution.state_floats
        taps = self._vectors["ngram_taps"]
        self._convolution = create_convolution_params(spec.convolution, taps, None, True, offset)
        self._lookup: RowLookup | None = None

    def start_lookup(self, batch: Batch) -> None:
        """Start reading the rows of `batch`, which then load while the earlier layers run."""
        spans = zip(batch.metadata.spans, batch.metadata.histories, strict=True)
        rows = np.vstack([hash_ngrams(self._spec, past.tokens, s.tokens) for s, past in spans])
        self._lookup = self._executor.weights.start_row_lookup(self._table, rows.ravel().tolist())

    def _embed(self, batch: Batch, y: Tensor) -> None:
        if not self._lookup:
            self.start_lookup(batch)
        lookup, self._lookup = self._lookup, None
        assert lookup
        count, size = len(self._spec.table_sizes), self._spec.head_dim
        lookup.embed(1, lambda n: y.slice_rows(n // count, 1).slice_columns(n % count * size, size))

    def __call__(self, batch: Batch, x: Tensor) -> None:
        executor, ops, vectors = self._executor, self._executor.ops, self._vectors
        normed, added = batch.workspace.stream_scratch
        embedded, projected = batch.workspace.ngrams
        embedded = embedded.slice_columns(0, self._spec.embedding_size)
        batch.graph.run_on_host(lambda: self._embed(batch, embedded))
        projected = executor.linear_concat(batch, self._inputs, embedded, projected)
        keys, values = projected.split_columns(x.width, executor.model.hidden_size)
        executor.norm_streams(vectors["ngram_key_norm"], keys, keys)
        executor.norm_streams(vectors["ngram_query_norm"], x, normed)
        ops.streams.gate_by_similarity(normed, keys, values, added)
        ops.add(x, added, 1.0)
        executor.norm_streams(vectors["ngram_convolution_norm"], added, normed)
        for span in batch.span_slots:
            ops.convolutions.convolve(self._convolution, normed, span, added)
        ops.add(x, added, 1.0)
