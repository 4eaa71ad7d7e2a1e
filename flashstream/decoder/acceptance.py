"""A running estimate of the acceptance rate of draft tokens."""

_BIN_COUNT = 10
_PRIOR_WEIGHT = 6


def _get_bin_index(confidence: float) -> int:
    return min(int(confidence * _BIN_COUNT), _BIN_COUNT - 1)


class AcceptanceEstimator:
    """Maps a drafter's confidence to the fraction of such draft tokens that were accepted."""

    def __init__(self) -> None:
        self._accepted_counts, self._proposed_counts = [0.0] * _BIN_COUNT, [0.0] * _BIN_COUNT

    def estimate_probability(self, confidence: float) -> float:
        i, prior = _get_bin_index(confidence), _PRIOR_WEIGHT * min(confidence, 0.95)
        return (self._accepted_counts[i] + prior) / (self._proposed_counts[i] + _PRIOR_WEIGHT)

    def record_outcome(self, confidence: float, is_accepted: bool) -> None:
        i = _get_bin_index(confidence)
        self._accepted_counts[i] = self._accepted_counts[i] * 0.98 + is_accepted
        self._proposed_counts[i] = self._proposed_counts[i] * 0.98 + 1
