"""Records the inputs and activations of one layer's FFN on the calibration text."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flashstream.calibration.fit import LayerObservations
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import Probe
from flashstream.decoder.spans import Span
from flashstream.planning.stored_model import StoredModel
from flashstream.store.encode import decode_columns, decode_rows
from flashstream.store.roles import TableRole
from flashstream.store.shard import read_order

Windows = list[list[int]]


def read_disk_order(stored: StoredModel, layer: int) -> np.ndarray:
    """Return the index on disk of each neuron of `layer`."""
    if (table := stored.ffn_tables[layer]).shuffle_window:
        return read_order(stored.root, stored.entries[table.order_table.key])
    return np.arange(table.chunk_count)


def read_neuron_chunks(
    stored: StoredModel, layer: int, count: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start index and the chunks of each batch of `count` neurons, in logical order.

    `count` must be a multiple of the table's `shuffle_window`.
    """
    order = read_disk_order(stored, layer)
    for index, chunks in enumerate(stored.open_shard(TableRole.FFN, layer).iter_batches(count)):
        start, is_shuffled = index * count, stored.ffn_tables[layer].shuffle_window
        yield start, chunks[order[start : start + count] - start] if is_shuffled else chunks


def _read_weights(stored: StoredModel, layer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `up`, `bias` and `down_norms` of `LayerObservations`."""
    ffn, table = stored.architecture.dense_ffns[layer], stored.ffn_tables[layer]
    up, down, count = table.matrices["up"], table.matrices["down"], table.shuffle_window or 512
    row_count = 1 if ffn.has_exact_zeros else ffn.rows_per_neuron
    weights = np.empty((ffn.neuron_count, row_count, stored.architecture.hidden_size), "f")
    norms, scales = np.empty(ffn.neuron_count, "f"), None
    if table.side_scales:
        shard = stored.open_shard(TableRole.FFN_SCALES, layer)
        scales = shard.iter_batches(count // table.block_chunks)
    row_sources = [(table.gate, 0), (up, up.vectors_per_chunk - 1)][:row_count]
    for start, chunks in read_neuron_chunks(stored, layer, count):
        for row, (matrix, index) in enumerate(row_sources):
            offset = matrix.offset + index * matrix.vector_bytes
            vectors = chunks[:, offset : offset + matrix.vector_bytes]
            weights[start : start + count, row] = decode_rows(vectors, matrix)
        group_scales = next(scales) if scales else None
        columns = decode_columns(chunks[:, down.offset : down.end], group_scales, down)
        norms[start : start + count] = np.linalg.norm(columns, axis=1)
    shard, bias = stored.open_shard(TableRole.VECTORS, layer), np.zeros((ffn.neuron_count, 1), "f")
    if "up_bias" in shard.table.matrices:
        bias = shard.read_floats("up_bias").reshape(ffn.neuron_count, -1)[:, :row_count]
    return weights, bias, norms


class LayerObserver:
    """Accumulates the moments of the FFN's inputs on some windows, and keeps those of others."""

    def __init__(
        self, stored: StoredModel, decoder: Decoder, for_moments: Windows, for_sample: Windows
    ) -> None:
        self._stored, self._decoder, self._kv = stored, decoder, KvCache(decoder.pools)
        self._moment_windows, self._sample_windows = for_moments, for_sample

    def _on_input(self, layer: int, x: np.ndarray, mask: np.ndarray | None) -> None:
        if self._rows is None:
            self._mean += x.sum(0)
            self._covariance += x.T @ x
        else:
            self._sample[self._rows] = x

    def _on_neurons(self, layer: int, start: int, activations: np.ndarray) -> None:
        if self._rows is not None:
            values = np.abs(activations)
            np.clip(values, 1e-7, 6e4, out=values, where=values > 0)  # stays positive in float16
            self._magnitudes[self._rows, start : start + values.shape[1]] = values

    def observe_layer(self, layer: int, input_path: Path, output_path: Path) -> LayerObservations:
        """Run `layer` on the hidden states in `input_path`, and write them to `output_path`."""
        model, sample_count = self._stored.architecture, sum(map(len, self._sample_windows))
        ffn, width = model.dense_ffns[layer], model.hidden_size
        probe = Probe(on_input=self._on_input, on_neurons=self._on_neurons)
        self._mean, self._covariance = np.zeros(width, "f"), np.zeros((width, width), "f")
        self._sample = np.empty((sample_count, width), np.float32)
        self._magnitudes = np.empty((sample_count, ffn.neuron_count), np.float16)
        state_norms, row = np.empty(sample_count, np.float32), 0
        with output_path.open("wb") as output:
            for index, tokens in enumerate(self._moment_windows + self._sample_windows):
                is_sampled, state = index >= len(self._moment_windows), None
                self._rows = slice(row, row + len(tokens)) if is_sampled else None
                if layer:
                    values = np.fromfile(input_path, "f", len(tokens) * width, offset=output.tell())
                    state = values.reshape(len(tokens), width)
                state = self._decoder.forward_layer(Span(self._kv, 0, tokens), layer, state, probe)
                output.write(state.data)
                if self._rows:
                    state_norms[self._rows], row = np.linalg.norm(state, axis=1), self._rows.stop
        moment_count = sum(map(len, self._moment_windows))
        self._mean /= moment_count
        self._covariance /= moment_count
        self._covariance -= np.outer(self._mean, self._mean)
        weights = *_read_weights(self._stored, layer), self._stored.ffn_tables[layer].chunk_bytes
        inputs = self._mean, self._covariance, self._sample
        return LayerObservations(ffn, *weights, *inputs, self._magnitudes, state_norms)
