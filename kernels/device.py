"""`Device`: a backend's memory, its stream of launches, events, and graph capture and replay.

A device has one in-order stream. Operators (`Device.ops`) queue launches on it and return at once.
Memory that a queued launch uses, weights included, must not change until `synchronize`, or until
`wait_for_event` on a later event. Only one thread may call a device, except for `copy_to_host`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from flashstream.kernels.ops import Ops
from flashstream.store.arena import Arena


class MemoryRange(Protocol):
    """One allocation: the addresses from `start` up to `end`."""

    start: int
    end: int


class Graph(Protocol):
    """Captured launches, which `Device.replay_graph` runs again with no Python between them.

    A launch's arguments are fixed at capture; the memory that they point to is read at replay. So
    `embed`, `select_neurons`, and `run_neurons` on selected neurons, must not be captured.
    """

    @property
    def launch_count(self) -> int:
        """The number of launches captured so far."""

    def resume_capture(self) -> None:
        """Append the device's later launches to this graph. They also run normally."""

    def pause_capture(self) -> None: ...

    def add_break(self, flag: np.ndarray | None = None, awaited_count: int = 0) -> None:
        """Make replay return to the host at this point.

        With an int64 `flag`, it returns only if `flag[0]` is set once the first `awaited_count`
        launches have run. The caller keeps `flag` alive. A graph must end with a plain break.
        """


class ReadService(NamedTuple):
    """What the CPU's threads call between tasks, so that reads advance with no Python."""

    function: int  # the address of `service_reads`
    # The first is its state, whose first int64 is set when it needs the host. The threads may read
    # these arrays even after the service has stopped.
    arrays: Sequence[np.ndarray]
    handle_stall: Callable[[], None]  # returns once a launch that waits for a read may proceed


class Device(Protocol):
    @property
    def ops(self) -> Ops: ...

    @property
    def memory(self) -> MemoryRange:
        """Device memory, which holds the workspace, the KV cache and recurrent states."""

    @property
    def host_memory(self) -> Arena:
        """The RAM into which weights are read. On the CPU it is also `memory`."""

    @property
    def is_repeatable(self) -> bool:
        """Whether a token's result is independent of its pass and of where weights are cached."""

    def get_host_view(self, address: int, nbytes: int) -> np.ndarray:
        """Return writable uint8 [nbytes] of workspace that only the host uses: routes or masks."""

    def read_bytes(self, address: int, nbytes: int) -> np.ndarray:
        """Wait for queued launches, and return uint8 [nbytes], valid until the next call."""

    def copy_to_host(self, address: int, nbytes: int) -> np.ndarray:
        """Copy bytes that no pass is writing, without waiting. Any thread may call this."""

    def write_array(self, address: int, values: np.ndarray) -> None:
        """Copy `values` to memory that no queued launch uses."""

    def publish_spans(self, tables: Sequence[np.ndarray], pool_count: int) -> list[int]:
        """Return the address at which this pass's kernels read each of its span `tables`.

        The records point to host arrays: state rows, and block tables of `pool_count` rows. A
        table that is a pass's first has the same address in every pass, as a graph requires.
        """

    def set_repeatable(self, is_repeatable: bool) -> None:
        """Set `is_repeatable` for later passes, at a cost in speed. A device may keep it True."""

    def submit(self) -> None:
        """Start the queued launches, and return at once."""

    def record_event(self) -> int:
        """Return an event that completes when all launches queued so far have run."""

    def wait_for_event(self, event: int) -> None:
        """Wait for `event`. Later launches may still be running."""

    def synchronize(self) -> None:
        """Wait until no queued launch uses host memory."""

    def discard_queue(self) -> None:
        """Drop the launches that have not started, after an error, and wait for the others."""

    def create_graph(self) -> Graph | None:
        """Return an empty graph, or None if the device cannot capture."""

    def replay_graph(self, graph: Any, break_index: int) -> int:
        """Run `graph` from just after the break before `break_index`; return the break taken."""

    def get_ticks(self) -> tuple[int, int]:
        """Return CPU clock ticks: in total, and in launches that the threads ran in parallel."""

    def get_stall_ticks(self) -> int:
        """Return the CPU clock ticks for which launches have waited for reads."""

    def attach_service(self, service: ReadService) -> float:
        """Have the CPU's threads call `service`. Return the CPU clock's ticks per second."""

    def close(self) -> None:
        """Stop the device's threads and free its memory."""
