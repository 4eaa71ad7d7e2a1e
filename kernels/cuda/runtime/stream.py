"""Streams and events. A stream can capture its commands, and defer a launch in order to fuse it."""

from collections.abc import Callable, Sequence

from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.cuda.runtime.kernel import Command, Copy, Kernel, Launch


class Event:
    """Create events when loading, and record them again: a pass must allocate nothing."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.handle = driver, driver.create_event()

    def is_complete(self) -> bool:
        return self._driver.query_event(self.handle)

    def synchronize(self) -> None:
        self._driver.synchronize_event(self.handle)


class Stream:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.handle = driver, driver.create_stream()
        self.captured_commands: list[Command] | None = None  # launches and copies, but no events
        # A launch that the next operator may take and fuse into its own. Any command flushes it.
        self.deferred: Callable[[], None] | None = None

    def flush(self) -> None:
        if deferred := self.deferred:
            self.deferred = None
            deferred()

    def defer(self, launch: Callable[[], None]) -> None:
        """Make `launch` the deferred one, after running any earlier one."""
        self.flush()
        self.deferred = launch

    def launch(self, kernel: Kernel, grid: Sequence[int], *arguments: int | float) -> None:
        """Queue `kernel` on a `grid` of up to three dimensions. An empty one does nothing."""
        self.flush()
        if all(grid):
            x, y, z, *_ = *grid, 1, 1
            self._driver.launch(self.handle, command := Launch(kernel, (x, y, z), arguments))
            if self.captured_commands is not None:
                self.captured_commands.append(command)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.flush()
        if nbytes:
            self._driver.copy(self.handle, command := Copy(target, source, nbytes))
            if self.captured_commands is not None:
                self.captured_commands.append(command)

    def record(self, event: Event) -> None:
        self.flush()
        self._driver.record_event(self.handle, event.handle)

    def wait(self, event: Event) -> None:
        assert self.captured_commands is None, "a graph would not repeat this wait"
        self.flush()
        self._driver.wait_event(self.handle, event.handle)

    def synchronize(self) -> None:
        self.flush()
        self._driver.synchronize_stream(self.handle)
