"""What a drive needs from the operating system, as calls that compiled code can make."""

from contextlib import ExitStack
from typing import Protocol

type Call = tuple[int, ...]  # a function's address, and up to four arguments


class SystemCalls(Protocol):
    """Implemented by the modules `posix` and `windows`. `resources` closes what they create."""

    ACCESS_TIME_WORDS: slice  # the int64s of a status that a read may change

    def get_functions(self) -> dict[str, int]:
        """Return addresses by the names of their fields in `THREAD_DRIVE_RECORD`."""

    def get_handle(self, descriptor: int) -> int: ...

    def prepare_status_call(self, handle: int, address: int) -> Call:
        """Return a call that stores, at `address`, bytes that any write to the file changes."""

    def create_worker_calls(self, resources: ExitStack) -> dict[str, Call]:
        """Create a semaphore and an event, and return the calls of `THREAD_DRIVE_RECORD`."""

    def create_read_event(self, resources: ExitStack) -> int:
        """Return the event on which one worker waits for its reads, or 0 if it needs none."""

    def describe_error(self, error_code: int) -> str: ...
