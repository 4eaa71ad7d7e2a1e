from collections.abc import Collection
from typing import NamedTuple

# Of the fastest core's capacity. Cores below it are efficiency cores; those above it only have a
# lower clock than the fastest.
MIN_PERFORMANCE_FRACTION = 0.6


class CoreCounts(NamedTuple):
    """The physical cores that this process may use."""

    performance: int
    efficiency: int = 0

    @classmethod
    def from_capacities(cls, capacities: Collection[float]) -> "CoreCounts":
        """Classify each core relative to the fastest of `capacities`."""
        threshold = MIN_PERFORMANCE_FRACTION * max(capacities)
        performance = sum(capacity >= threshold for capacity in capacities)
        return cls(performance, len(capacities) - performance)
