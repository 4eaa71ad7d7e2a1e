"""A running estimate of the duration of a pass."""

from bisect import bisect
from itertools import pairwise

import numpy as np

MAX_TOKENS = 144  # in a speculative pass
_TOKEN_COUNTS = (1, 2, 3, 4, 6, 9, 12, 18, 24, 36, 48, 72, 96, MAX_TOKENS)
_BIN_EDGES = [(low * high) ** 0.5 for low, high in pairwise(_TOKEN_COUNTS)]
_MEMORY_BOUND_TOKENS = 9  # reading weights from RAM takes as long as computing this many tokens


class PassTimeEstimator:
    """Every pass is recorded, so that uses no NumPy, whose code the weights flush from cache."""

    def __init__(self, is_sparse: bool) -> None:
        """`is_sparse` means that a pass with more tokens uses more weights."""
        self._is_sparse = is_sparse
        # The weights decay, so that a size with one slow sample is tried again.
        self._mean_s, self._weights = [0.0] * len(_TOKEN_COUNTS), [0.0] * len(_TOKEN_COUNTS)
        self._latest_pass = 1, 0.0, 0.0  # the arguments of `record_pass`

    @property
    def has_samples(self) -> bool:
        return any(self._weights)

    def _extrapolate_seconds(self, token_count: int) -> float:
        """Predict the duration of a pass of `token_count` from the latest pass alone."""
        latest_count, elapsed_s, disk_wait_s = self._latest_pass
        if self._is_sparse:
            return elapsed_s * (token_count / latest_count) ** 0.75
        extra_s = (elapsed_s - disk_wait_s) * (token_count - latest_count)
        extra_s /= latest_count + _MEMORY_BOUND_TOKENS
        # Waiting for the disk overlaps most of the computation on additional tokens.
        return elapsed_s + (max(extra_s / 4, extra_s - disk_wait_s) if extra_s > 0 else extra_s)

    def record_pass(self, token_count: int, elapsed_s: float, disk_wait_s: float) -> None:
        self._latest_pass = token_count, elapsed_s, disk_wait_s
        index, mean_s = bisect(_BIN_EDGES, token_count), self._mean_s
        self._weights = weights = [weight * 0.97 for weight in self._weights]
        weights[index] = min(weights[index] + 1, 5)
        error_s = self._extrapolate_seconds(_TOKEN_COUNTS[index]) - mean_s[index]
        mean_s[index] += error_s / weights[index]

    def estimate_seconds(self, token_counts: np.ndarray) -> np.ndarray:
        bins = zip(_TOKEN_COUNTS, self._weights, self._mean_s, strict=True)
        seconds = [
            (weight * mean_s + 0.2 * self._extrapolate_seconds(count)) / (weight + 0.2)
            for count, weight, mean_s in bins
        ]
        return np.interp(token_counts, _TOKEN_COUNTS, np.minimum.accumulate(seconds[::-1])[::-1])
