"""The statistics that calibration stores for a layer, beside its predictor's matrices."""

from dataclasses import dataclass

import numpy as np

from flashstream.store.shard import Shard

HOT_FRACTIONS = np.array([0, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
WINDOW_TOKEN_COUNTS = (0, 1, 2, 3, 4, 6, 8, 16, 32)
# The matrix that holds each field, in the fields' order. These names are part of the store format.
_STORED_NAMES = "by_heat firing covered base slope thresholds losses truth held misses clustering"


@dataclass
class NeuronStatistics:
    """A neuron is selected if its score exceeds `base + slope * thresholds[threshold_index]`.

    Thresholds go from dense to sparse. For ReLU, the curves' last row is for the exact gate.
    """

    neurons_by_frequency: np.ndarray  # neuron indices, the most often used first
    activation_rates: np.ndarray  # [neuron]: the fraction of tokens for which it is active
    scored_neurons: np.ndarray  # the neurons that have a score; the others are always selected
    base: np.ndarray
    slope: np.ndarray
    thresholds: np.ndarray
    losses: np.ndarray  # [threshold]: the skipped output's squared norm, over the hidden state's
    activation_thresholds: np.ndarray  # [neuron]: the score above which it counts as active
    slot_counts: np.ndarray  # [threshold, window, hot fraction]: slots in use
    miss_counts: np.ndarray  # [threshold, window, hot fraction]: neurons read per token
    clustering: np.ndarray  # [1]: read requests with the stored order, over those of a random one

    def __post_init__(self) -> None:
        self.neurons_by_frequency = self.neurons_by_frequency.astype(np.int32)
        self.scored_neurons = self.scored_neurons.astype(np.int32)
        shape = -1, len(WINDOW_TOKEN_COUNTS), len(HOT_FRACTIONS)
        self.slot_counts = self.slot_counts.reshape(shape)
        self.miss_counts = self.miss_counts.reshape(shape)

    def compute_cutoffs(self, threshold_index: int) -> np.ndarray:
        return self.base + self.slope * self.thresholds[threshold_index]

    def compute_density(self, threshold_index: int) -> float:
        return float(self.miss_counts[threshold_index, 0, 0]) / len(self.neurons_by_frequency)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(_STORED_NAMES.split(), vars(self).values(), strict=True))

    @classmethod
    def read(cls, shard: Shard) -> "NeuronStatistics":
        return cls(*map(shard.read_floats, _STORED_NAMES.split()))
