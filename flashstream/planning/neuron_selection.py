"""Choose for each layer between streaming its FFN and selecting its neurons.

A byte of RAM has a price in seconds per token. Each layer takes the option with the lowest cost in
time plus RAM at that price, and the price is the lowest at which all the options fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flashstream.planning.statistics import HOT_FRACTIONS, WINDOW_TOKEN_COUNTS, NeuronStatistics
from flashstream.store.layouts import Table
from flashstream.systems.hardware import DiskProfile

MAX_TIME_RATIO = 0.85  # of dense streaming's time; the margin covers the estimate's error
SELECTION_OVERHEAD_S = 3e-4  # per layer and token


class TransferRates(NamedTuple):
    disk: DiskProfile
    ram_bytes_per_s: float


@dataclass(frozen=True)
class PredictorSpec:
    """One way to predict the neurons that a token uses in a layer."""

    stages: Sequence[Table]
    statistics: NeuronStatistics
    threshold_index: int | None  # None if the stage is the gate itself, which is exact
    audit_table: Table | None = None  # for ReLU: the gate rows of the first few neurons

    @property
    def is_exact(self) -> bool:
        return self.threshold_index is None

    @property
    def cutoffs(self) -> np.ndarray:
        stats, index = self.statistics, self.threshold_index
        return stats.activation_thresholds if index is None else stats.compute_cutoffs(index)


@dataclass(frozen=True)
class NeuronChoice:
    predictor: PredictorSpec
    hot_count: int  # neurons that are never evicted
    window_tokens: int  # tokens for which the other neurons stay cached
    slot_count: int
    read_s: float = 0.0  # expected, per token
    compute_s: float = 0.0


NeuronChoices = Mapping[int, NeuronChoice]  # by layer


class _PredictorCosts:
    """The per-token costs of `predictor`, in flattened [window, hot fraction] arrays."""

    def __init__(self, predictor: PredictorSpec, ffn: Table, rates: TransferRates) -> None:
        self._predictor, self._ffn, statistics = predictor, ffn, predictor.statistics
        index = -1 if predictor.threshold_index is None else predictor.threshold_index
        tables = *predictor.stages, predictor.audit_table, ffn.side_scales
        resident_bytes = sum(table.nbytes for table in tables if table)
        self._slot_counts = statistics.slot_counts[index].astype(float).ravel()
        self.memory_bytes = resident_bytes + self._slot_counts * ffn.chunk_bytes
        used_bytes = resident_bytes + statistics.compute_density(index) * ffn.nbytes
        self.compute_s = SELECTION_OVERHEAD_S + used_bytes / rates.ram_bytes_per_s

        misses, disk = statistics.miss_counts[index].astype(float).ravel(), rates.disk
        rate, gap = (misses / ffn.chunk_count).clip(0, 1), disk.get_max_gap_chunks(ffn.chunk_bytes)
        request_counts = misses * (1 - rate) ** (gap + 1) * float(statistics.clustering[0])
        gap_chunks = sum(size * misses * rate * (1 - rate) ** size for size in range(gap + 1))
        transfer_s = (misses + gap_chunks) * ffn.chunk_bytes / disk.bytes_per_s
        self.read_s = transfer_s + request_counts * disk.request_s

    def create_choice(self, index: int, spare_bytes: float) -> NeuronChoice:
        """Return the option at `index`, with `spare_bytes` of additional slots."""
        window_index, hot_index = divmod(index, len(HOT_FRACTIONS))
        hot_count = int(HOT_FRACTIONS[hot_index] * self._ffn.chunk_count)
        slot_count = int(self._slot_counts[index] + spare_bytes / self._ffn.chunk_bytes)
        slot_count = min(self._ffn.chunk_count, max(hot_count, slot_count))
        hot_count = hot_count if window_index else slot_count
        window, read_s = WINDOW_TOKEN_COUNTS[window_index], float(self.read_s[index])
        return NeuronChoice(self._predictor, hot_count, window, slot_count, read_s, self.compute_s)


def choose_sparse_layers(
    ffns: Sequence[Table],
    predictors: Sequence[Sequence[PredictorSpec]],
    other_bytes: int,
    available_bytes: int,
    rates: TransferRates,
) -> NeuronChoices:
    """Return the layers that should select neurons, or none if streaming is about as fast.

    `other_bytes` of weights are used by every token, and share `available_bytes` with `ffns`.
    """
    byte_s, ram_rate = 1 / rates.disk.bytes_per_s, rates.ram_bytes_per_s
    sizes = [sum(table.nbytes for table in (ffn, ffn.side_scales) if table) for ffn in ffns]
    total_bytes = other_bytes + sum(sizes)
    layer_costs = [
        [_PredictorCosts(predictor, ffn, rates) for predictor in candidates]
        for ffn, candidates in zip(ffns, predictors, strict=True)
    ]

    def choose_options(price: float) -> tuple[dict[int, tuple[_PredictorCosts, int]], float, int]:
        """Return each sparse layer's option, their total RAM, and the bytes that stay dense."""
        options = {}
        for layer, size in enumerate(sizes):
            min_s = size * (min(price, byte_s) + 1 / ram_rate)
            for costs in layer_costs[layer]:
                total_s = costs.read_s + price * costs.memory_bytes + costs.compute_s
                if total_s.min() < min_s:
                    min_s, options[layer] = total_s.min(), (costs, int(total_s.argmin()))
        dense_bytes = total_bytes - sum(sizes[layer] for layer in options)
        return options, sum(costs.memory_bytes[i] for costs, i in options.values()), dense_bytes

    low, high = byte_s / 1e4, byte_s * 1e3
    for _ in range(20):
        price = (low * high) ** 0.5
        _, sparse_bytes, dense_bytes = choose_options(price)
        fits = sparse_bytes + dense_bytes * (price < byte_s) <= available_bytes
        low, high = (low, price) if fits else (price, high)
    options, sparse_bytes, dense_bytes = choose_options(high)
    if not options or sparse_bytes > available_bytes:
        return {}

    spare_bytes = available_bytes - sparse_bytes - dense_bytes
    dense_s = max((total_bytes - available_bytes) * byte_s, total_bytes / ram_rate)
    sparse_s = max(-spare_bytes * byte_s, 0) + dense_bytes / ram_rate
    sparse_s += sum(costs.read_s[i] + costs.compute_s for costs, i in options.values())
    if sparse_s > MAX_TIME_RATIO * dense_s:
        return {}
    spare_bytes = max(spare_bytes, 0) / len(options)
    return {layer: costs.create_choice(i, spare_bytes) for layer, (costs, i) in options.items()}
