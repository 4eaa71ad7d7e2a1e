"""`Driver`: the part of CUDA's driver API that the backend uses. Handles are opaque."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from flashstream.kernels.cuda.runtime.kernel import Command, Copy, Launch


class DeviceProperties(NamedTuple):
    capability: int  # 86 for sm_86
    multiprocessor_count: int
    max_shared_bytes: int  # per program
    is_integrated: bool = False  # whether VRAM and RAM are the same memory
    is_interpreted: bool = False  # the time per program is then constant, so tiles should be large
    name: str = ""
    uuid: str = ""


class Driver(Protocol):
    """A stream runs its commands in order, and only events order one stream after another.

    A failure raises `FlashStreamError`. That of a queued command surfaces in a later call.
    """

    @property
    def properties(self) -> DeviceProperties: ...

    def allocate_vram(self, nbytes: int) -> int:
        """Return the address of uninitialised memory, which lives until `close`."""

    def allocate_pinned(self, nbytes: int) -> int:
        """As `allocate_vram`, in RAM. The host and kernels use the same address."""

    def register_host(self, address: int, nbytes: int) -> int:
        """Pin RAM for copies until `close`, and return the address at which kernels see it."""

    def create_stream(self) -> Any: ...

    def create_event(self) -> Any:
        """An event that was never recorded is complete."""

    def launch(self, stream: Any, launch: Launch) -> None: ...

    def copy(self, stream: Any, copy: Copy) -> None: ...

    def record_event(self, stream: Any, event: Any) -> None: ...

    def wait_event(self, stream: Any, event: Any) -> None:
        """Delay the later commands of `stream` until the latest record of `event` so far."""

    def query_event(self, event: Any) -> bool: ...

    def synchronize_event(self, event: Any) -> None: ...

    def synchronize_stream(self, stream: Any) -> None: ...

    def create_graph(self, commands: Sequence[Command]) -> Any:
        """Return a graph that runs `commands` in order. It is freed with its last reference."""

    def launch_graph(self, stream: Any, graph: Any) -> None: ...

    def close(self) -> None:
        """Wait for all streams, and free everything."""
