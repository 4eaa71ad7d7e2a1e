"""The interface between the compiled read queue and a platform's asynchronous reads."""

from typing import NamedTuple, Protocol

import numpy as np

MAX_REQUESTS = 256  # in flight on one drive

READ_REQUEST = np.dtype(
    [
        ("tag", "i8"),  # below `MAX_REQUESTS`, and unique among the drive's requests in flight
        ("file_index", "i8"),  # in the files with which the drive was opened
        ("offset", "i8"),  # this and the next two are multiples of SECTOR
        ("nbytes", "i8"),
        ("address", "i8"),
        ("iovec_count", "i8"),  # if not 0, `address` holds that many iovecs, until completion
    ]
)
READ_COMPLETION = np.dtype(
    [
        ("tag", "i8"),
        ("result", "i8"),  # the byte count, which is short only at EOF, or a negated error code
        ("is_file_changed", "i8"),  # whether its status differs from that at the last check
    ]
)


class DriveFunctions(NamedTuple):
    """C functions of int64 arguments. Any thread may call them, but only one at a time.

    `submit(context, requests, count)` starts `count` `READ_REQUEST`s, without waiting for them.
    `reap(context, completions, count_address, may_block)` stores the new `READ_COMPLETION`s and
    their count. With `may_block`, it first waits for one, for about 20 ms at most.
    """

    submit: int
    reap: int
    context: int


class Drive(Protocol):
    """Reads from one device's files. Every request completes, with any error as its result."""

    functions: DriveFunctions

    def describe_error(self, error_code: int) -> str:
        """Return the message for a completion's negated `result`."""

    def cancel(self) -> None:
        """Abandon all requests, and return once none can write to memory."""

    def close(self) -> None:
        """Cancel all requests, and release what the drive owns."""
