"""Derives cache curves and a disk order from traces, which are bool [token, neuron]."""

import numpy as np

from flashstream.planning.statistics import HOT_FRACTIONS, WINDOW_TOKEN_COUNTS

SHUFFLE_RANGE = 512  # neurons move only within ranges this long, so that dense blocks stay intact


def _compute_ages(trace: np.ndarray) -> np.ndarray:
    """Return [token, neuron]: the tokens since the neuron was last selected, up to 255."""
    ages = np.full(trace.shape, 255, np.uint8)
    for token in range(1, len(trace)):
        ages[token] = (np.minimum(ages[token - 1], 254) * ~trace[token - 1]) + 1
    return ages


def compute_cache_curves(trace: np.ndarray, by_frequency: np.ndarray) -> np.ndarray:
    """Return [2, window, hot fraction]: the slots in use, and the neurons read per token."""
    warmup_count = min(WINDOW_TOKEN_COUNTS[-1], len(trace) // 2)
    ages, trace = _compute_ages(trace)[warmup_count:], trace[warmup_count:]
    hot_counts = (HOT_FRACTIONS * len(by_frequency)).astype(int)

    def count_cold(events: np.ndarray) -> np.ndarray:
        rates = events.view(np.uint8).sum(0, np.int32)[by_frequency] / len(events)
        return rates[::-1].cumsum()[::-1][hot_counts]

    # A window also needs slots for the current token's new neurons.
    slots = [hot_counts + count_cold((ages <= k) | trace) * bool(k) for k in WINDOW_TOKEN_COUNTS]
    return np.array([slots, [count_cold(trace & (ages > k)) for k in WINDOW_TOKEN_COUNTS]])


def compute_typical_misses(trace: np.ndarray, by_frequency: np.ndarray) -> np.ndarray:
    """Return the misses with the hottest quarter resident and, if sparse, a short window."""
    misses = trace & (_compute_ages(trace) > (4 if trace.mean() < 0.3 else 0))
    misses[:, by_frequency[: len(by_frequency) // 4]] = False
    return misses


def count_requests(misses: np.ndarray, order: np.ndarray) -> float:
    """Return the mean number of runs of consecutive `misses` per token, with this disk `order`."""
    on_disk = misses[:, order]
    return float((on_disk[:, 1:] > on_disk[:, :-1]).sum() + on_disk[:, 0].sum()) / len(misses)


def order_by_coactivation(misses: np.ndarray) -> np.ndarray:
    """Return an order in which each neuron is followed by the one most often read with it."""
    order = []
    for start in range(0, misses.shape[1], SHUFFLE_RANGE):
        reads = misses[:, start : start + SHUFFLE_RANGE].astype(np.float32)
        pair_counts = reads.T @ reads
        neuron = int(pair_counts.diagonal().argmax())
        for _ in range(len(pair_counts)):
            order.append(start + neuron)
            pair_counts[:, neuron] = -1
            neuron = int(pair_counts[neuron].argmax())
    return np.array(order)
