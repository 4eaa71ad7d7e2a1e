"""The staging buffer and the kernels' tables, which all layers that select neurons share."""

import numpy as np

from flashstream.planning.requirements import StagingLayout
from flashstream.store.layouts import MIN_GROUP, ceil_div


class StagingBuffer:
    """A double buffer for neurons that get no cache slot, and tables of the selected neurons."""

    def __init__(self, address: int, layout: StagingLayout) -> None:
        self.neurons_per_half = layout.neurons_per_half
        addresses = address + layout.chunk_bytes * np.arange(2 * layout.neurons_per_half + 2)
        self.half_addresses = addresses[:-2].reshape(2, -1)
        self.zero_address, self.sink_address = addresses[-2:].tolist()
        self.addresses = np.full(layout.max_neuron_count, self.zero_address)
        self.neurons = np.full(layout.max_neuron_count, -1)
        self.selected_counts = np.zeros(ceil_div(layout.max_neuron_count, MIN_GROUP), np.int64)

    def compact_neurons(self, neurons: np.ndarray, group_size: int) -> np.ndarray:
        """Move `neurons` to the front of their groups in the tables, and return their indices.

        A group is `group_size` consecutive neurons that share their scales.
        """
        groups, counts = neurons // group_size, self.selected_counts
        counts[:] = np.bincount(groups, minlength=len(counts))
        indices = groups * group_size + np.arange(len(neurons)) - (counts.cumsum() - counts)[groups]
        self.addresses[:], self.neurons[:] = self.zero_address, -1
        self.neurons[indices] = neurons
        return indices
