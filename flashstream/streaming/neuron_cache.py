"""The cache of one layer's neurons, which evicts the lowest scores first."""

import numpy as np

EMPTY_SCORE = -1.0


class NeuronCache:
    """Keeps its state in arrays, and admits all of a pass's neurons at once.

    The first slots are static, one for each of `hot_neurons`, and the others are shared. The slots'
    `addresses` ascend, and only those below the limit are usable.
    """

    def __init__(
        self, addresses: np.ndarray, slot_bytes: int, hot_neurons: np.ndarray, neuron_count: int
    ) -> None:
        self.addresses, self.slot_bytes = addresses, slot_bytes
        self.scores = np.full(len(addresses), EMPTY_SCORE)
        self.usable_count, self._static_count = len(addresses), len(hot_neurons)
        self._static_slot_of = np.full(neuron_count, len(addresses), np.int32)
        self._static_slot_of[hot_neurons] = np.arange(len(hot_neurons))
        self.slot_of = np.full(neuron_count, -1, np.int32)
        self._neuron_of = np.full(len(addresses), -1, np.int32)

    @property
    def has_shared_slots(self) -> bool:
        return self.usable_count > self._static_count

    def _free_slots(self, slots: np.ndarray | slice) -> None:
        neurons = self._neuron_of[slots]
        self.slot_of[neurons[neurons >= 0]] = -1
        self._neuron_of[slots], self.scores[slots] = -1, EMPTY_SCORE

    def set_limit(self, limit: int) -> None:
        self.usable_count = int(np.searchsorted(self.addresses, limit - self.slot_bytes, "right"))
        self._free_slots(slice(self.usable_count, None))

    def clear(self) -> None:
        self.slot_of[:], self._neuron_of[:], self.scores[:] = -1, -1, EMPTY_SCORE

    def _find_victims(self, max_score: float, count: int) -> np.ndarray:
        """Return up to `count` shared slots with the lowest scores below `max_score`."""
        scores = self.scores[self._static_count : self.usable_count]
        if not (count := min(count, int(np.count_nonzero(scores < max_score)))):
            return np.arange(0)
        return self._static_count + np.argpartition(scores, count - 1)[:count]

    def admit(self, neurons: np.ndarray, scores: np.ndarray, in_use_score: float) -> np.ndarray:
        """Set the `scores` of `neurons`, and allocate slots for as many missing ones as fit.

        A score of at least `in_use_score` is not evicted. Return a mask of those that were missing.
        """
        slots = self.slot_of[neurons]
        is_missing = slots < 0
        self.scores[slots[~is_missing]] = scores[~is_missing]
        neurons, scores = neurons[is_missing], scores[is_missing]
        slots = self._static_slot_of[neurons]
        unassigned = np.flatnonzero(slots >= min(self._static_count, self.usable_count))
        slots[unassigned] = -1
        if count := len(victims := self._find_victims(in_use_score, len(unassigned))):
            if count < len(unassigned):
                unassigned = unassigned[np.argpartition(-scores[unassigned], count - 1)[:count]]
            self._free_slots(victims)
            slots[unassigned] = victims
        self.slot_of[neurons], has_slot = slots, slots >= 0
        slots = slots[has_slot]
        self._neuron_of[slots], self.scores[slots] = neurons[has_slot], scores[has_slot]
        return is_missing

    def deprioritize(self, neurons: np.ndarray) -> None:
        """Make `neurons` the first to be evicted."""
        slots = self.slot_of[neurons]
        self.scores[slots[slots >= 0]] = EMPTY_SCORE
