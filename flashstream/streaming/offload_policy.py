"""The time estimates that divide misses between the CPU and uploads, and that limit prefetching."""

import time

from flashstream.kernels.expert_split import SplitState
from flashstream.kernels.gpu_experts import OffloadEstimator

SMOOTHING = 1 / 4  # of the moving average of the time between layers
PREFETCH_TIME_FACTOR = 1.15  # over that average, as an idle link costs more than a short delay
MIN_WAIT_FRACTION = 0.1  # of the CPU's time. After a shorter wait, it may have finished earlier
_MANY_ROWS = 64


class OffloadPolicy:
    """Keeps the inputs of `state` current, from the measured rates and the uploads so far."""

    def __init__(self, rates: OffloadEstimator) -> None:
        self._rates, self.get_time, self.state = rates, time.perf_counter, SplitState()
        self._intervals_s: dict[int, float] = {}  # by the size class of the batch
        self._interval_start: tuple[float, int] | None = None  # a time, and that size class
        self._expert_bytes = 0

    def prepare_split(self, expert_bytes: int, uses_cpu: bool) -> None:
        rates, state = self._rates, self.state
        self._expert_bytes = expert_bytes
        state.upload_s = rates.estimate_upload_s(expert_bytes)
        state.cpu_s = rates.estimate_cpu_s(expert_bytes)
        state.cpu_row_s = rates.estimate_cpu_s(expert_bytes, _MANY_ROWS) / _MANY_ROWS
        fraction = rates.forced_cpu_fraction if uses_cpu else 0
        state.cpu_fraction = -1 if fraction is None else fraction

    def add_cpu_sample(self, elapsed_s: float, waited_s: float) -> None:
        """Record that the last split's experts took the CPU at most `elapsed_s`."""
        state, rates = self.state, self._rates
        work = state.cpu_count * self._expert_bytes, state.cpu_row_count / state.cpu_count
        if waited_s >= MIN_WAIT_FRACTION * elapsed_s or elapsed_s < rates.estimate_cpu_s(*work):
            rates.add_cpu_sample(*work, elapsed_s)

    def reserve_link(self) -> float:
        """Record that an upload is queued, and return the time at which it will end."""
        state = self.state
        state.link_idle_time = max(state.link_idle_time, self.get_time()) + state.upload_s
        return state.link_idle_time

    def count_prefetches(self, token_count: int) -> int:
        """Return how many uploads would end sooner than if the next layer missed their experts."""
        state, now = self.state, self.get_time()
        ready_time, size_class = max(now, state.upload_end_time), token_count.bit_length()
        self._interval_start = ready_time, size_class
        interval_s = PREFETCH_TIME_FACTOR * self._intervals_s.get(size_class, 0.0)
        miss_s = min(state.cpu_s, state.upload_s) if state.cpu_fraction else state.upload_s
        idle_s = ready_time + interval_s + miss_s - max(state.link_idle_time, now)
        return int(idle_s / state.upload_s)

    def record_routing(self) -> float:
        """Record that a layer's routing is known, and return the time."""
        self.state.time = now = self.get_time()
        if self._interval_start:
            (ready_time, size_class), self._interval_start = self._interval_start, None
            elapsed_s = max(now - ready_time, 0.0)
            average_s = self._intervals_s.get(size_class, elapsed_s)
            self._intervals_s[size_class] = average_s + (elapsed_s - average_s) * SMOOTHING
        return now
