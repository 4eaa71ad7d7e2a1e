"""One request's deltas, queued from the scheduler's thread to the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from flashstream.chat.choice import ReplyDelta
from flashstream.server import footprint, limits
from flashstream.server.errors import ApiError

_ENTRY_BYTES = 512  # for a delta object and its queue entry


class DeltaQueue:
    """A queue with back-pressure. Only `deliver` may be called outside the event loop."""

    def __init__(self, choice_count: int, wake_scheduler: Callable[[], None]) -> None:
        self._unfinished_count, self._wake_scheduler = choice_count, wake_scheduler
        self._loop = asyncio.get_running_loop()
        self._entries: asyncio.Queue[tuple[ReplyDelta | ApiError, int]] = asyncio.Queue()
        self._unread_bytes, self._lock = 0, threading.Lock()
        self.is_disconnected = False
        self.stalled_since: float | None = None  # set while the backlog is over its limit

    def deliver(self, delta: ReplyDelta | ApiError) -> None:
        nbytes = _ENTRY_BYTES
        if isinstance(delta, ReplyDelta):
            nbytes += footprint.estimate_update_bytes(delta)
        with self._lock:
            self._unread_bytes += nbytes
            if self._unread_bytes > limits.MAX_BACKLOG_BYTES and not self.stalled_since:
                self.stalled_since = time.monotonic()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._entries.put_nowait, (delta, nbytes))

    def close(self, error: ApiError) -> None:
        """Cancel the choices. Iteration yields the queued deltas, and then raises `error`."""
        self.is_disconnected = True
        self._entries.put_nowait((error, 0))
        self._wake_scheduler()

    def _mark_consumed(self, nbytes: int) -> None:
        with self._lock:
            self._unread_bytes -= nbytes
            if self.stalled_since and self._unread_bytes <= limits.MAX_BACKLOG_BYTES // 2:
                self.stalled_since = None
                self._wake_scheduler()
            elif self.stalled_since:
                self.stalled_since = time.monotonic()

    async def iterate_deltas(
        self, get_timeout: Callable[[], float]
    ) -> AsyncIterator[ReplyDelta | None]:
        """Yield the deltas, and None after each `get_timeout()` seconds without one."""
        while self._unfinished_count:
            try:
                async with asyncio.timeout(get_timeout()):
                    delta, nbytes = await self._entries.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(delta, ApiError):
                raise delta
            self._unfinished_count -= bool(delta.finish_reason)
            yield delta
            self._mark_consumed(nbytes)
