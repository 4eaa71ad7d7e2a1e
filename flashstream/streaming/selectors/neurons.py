"""The selector for neurons: those in a predictor's mask, and in its mask from a layer earlier.

A neuron's score is the time of its last use, so the cache holds a sliding window of tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flashstream.streaming.bundles import NeuronBatch
from flashstream.streaming.neuron_cache import NeuronCache
from flashstream.streaming.prefetcher import Prefetcher
from flashstream.streaming.reader import TableSource
from flashstream.streaming.staging import StagingBuffer

MAX_PREFETCH_TOKENS = 8  # longer passes use most neurons anyway
PROBE_INTERVAL = 16  # passes between measurements of a precision that is too low


@dataclass
class NeuronSelector:
    """Streams the neurons of one layer. Masks are bool [token, neuron]."""

    source: TableSource
    cache: NeuronCache
    staging: StagingBuffer
    prefetcher: Prefetcher
    max_gap_chunks: int
    min_precision: float  # at which prefetching saves time
    vram_addresses: np.ndarray | None  # [neuron]: 0 for those that are not in VRAM
    precision: float = 1.0  # of recent predictions of missing neurons
    selects_all: bool = False  # for a dry run, whose scores may select none and launch nothing
    _clock: int = 0  # in tokens
    _pass_count: int = 0
    _predicted: np.ndarray | None = None

    def _create_batch(self, neurons: np.ndarray, addresses: np.ndarray) -> NeuronBatch:
        sink_address = self.staging.sink_address
        return NeuronBatch(self.source, neurons, addresses, self.max_gap_chunks, sink_address)

    def should_prefetch(self, token_count: int) -> bool:
        self._pass_count += 1
        is_useful = self.precision >= self.min_precision or self._pass_count % PROBE_INTERVAL == 0
        return is_useful and self.cache.has_shared_slots and token_count <= MAX_PREFETCH_TOKENS

    def prefetch_neurons(self, mask: np.ndarray) -> None:
        """Queue reads for `mask`. Below `min_precision`, only record it to measure precision."""
        neurons, cache = np.flatnonzero(mask.any(0)), self.cache
        if self.vram_addresses is not None:
            neurons = neurons[self.vram_addresses[neurons] == 0]
        self._predicted = neurons[cache.slot_of[neurons] < 0]
        if self.precision >= self.min_precision:
            cache.admit(neurons, np.full(len(neurons), self._clock), self._clock)
            admitted = self._predicted[cache.slot_of[self._predicted] >= 0]
            batch = self._create_batch(admitted, cache.addresses[cache.slot_of[admitted]])
            self.prefetcher.add_predictions([batch])

    def _update_precision(self, is_used: np.ndarray) -> None:
        if self._predicted is not None and len(self._predicted):
            is_correct = is_used[self._predicted]
            self.precision += (is_correct.mean() - self.precision) / 4
            self.cache.deprioritize(self._predicted[~is_correct])
        self._predicted = None

    def _split_ranges(self, missing: np.ndarray) -> list[tuple[int, int]]:
        """Split the neurons into ranges whose `missing` ones fit half of the staging buffer."""
        table, bounds = self.source.table, [0]
        alignment = table.shuffle_window or table.block_chunks
        while True:
            end_index = np.searchsorted(missing, bounds[-1]) + self.staging.neurons_per_half
            if end_index >= len(missing):
                return list(pairwise([*bounds, table.chunk_count]))
            bounds.append(int(missing[end_index]) // alignment * alignment)

    def _get_last_use_times(self, mask: np.ndarray, neurons: np.ndarray) -> np.ndarray:
        times = np.full(len(neurons), self._clock + len(mask) - 1)
        return times - mask[::-1, neurons].argmax(0) if len(mask) > 1 else times

    def stream_neurons(self, mask: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield ranges of the staging tables, each once its neurons of `mask` are loaded."""
        if self.selects_all:
            mask[:] = True
        staging, is_used = self.staging, mask[0] if len(mask) == 1 else mask.max(0)
        neurons = np.flatnonzero(is_used)
        indices = staging.compact_neurons(neurons, self.source.table.scale_chunks)
        self.prefetcher.stats.used_bytes += len(neurons) * self.cache.slot_bytes
        if self.vram_addresses is not None:
            in_vram = self.vram_addresses[neurons] != 0
            staging.addresses[indices[in_vram]] = self.vram_addresses[neurons[in_vram]]
            neurons, indices = neurons[~in_vram], indices[~in_vram]
        is_missing = self.cache.admit(neurons, self._get_last_use_times(mask, neurons), self._clock)
        self._clock += len(mask)
        slots = self.cache.slot_of[neurons]
        staging.addresses[indices[slots >= 0]] = self.cache.addresses[slots[slots >= 0]]

        missing, indices = neurons[is_missing], indices[is_missing]
        ranges, batches, is_staged = self._split_ranges(missing), [], slots[is_missing] < 0
        for batch_index, bounds in enumerate(ranges):
            part = slice(*np.searchsorted(missing, bounds))
            staged = indices[part][is_staged[part]]
            staging.addresses[staged] = staging.half_addresses[batch_index % 2, : len(staged)]
            batches.append(self._create_batch(missing[part], staging.addresses[indices[part]]))
        for batch_index in self.prefetcher.stream_neuron_batches(batches):
            yield ranges[batch_index]
        self._update_precision(is_used)
