"""One log line for each finished request. No line contains text of a prompt or an answer."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flashstream.server.errors import CLIENT_CLOSED_STATUS, ApiError

MAX_PENDING_LINES = 1000  # more are dropped, so that an unread log blocks no request
_MAX_PATH_LENGTH = 200
_PLAIN_NAME = re.compile(r"[\w.]{1,80}\Z", re.ASCII)  # a client may send any text as a key


@dataclass
class LogEntry:
    """The outcome of a request, stored in its ASGI scope as `entry`."""

    status: int = CLIENT_CLOSED_STATUS
    outcome: str = ""

    def record_error(self, error: ApiError) -> None:
        """Log only the code and parameter of a 400 or 500, whose message may quote the request."""
        if error.status in (400, 500):
            param = _PLAIN_NAME.match(error.param or "")
            self.outcome = f"{error.code or error.error_type} {param[0] if param else ''}"
        else:
            self.outcome = str(error)


class RequestLog(logging.Handler):
    """Also handles uvicorn's warnings, which report requests that never reach the app."""

    def __init__(self, write_line: Callable[[str], object]) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(MAX_PENDING_LINES)
        self._thread = threading.Thread(target=self._write_lines, args=(write_line,), daemon=True)
        self._thread.start()
        logging.getLogger("uvicorn.error").addHandler(self)

    def _write_lines(self, write_line: Callable[[str], object]) -> None:
        with suppress(OSError):  # the reader closed the pipe
            for line in iter(self._lines.get, None):
                write_line(line)

    def _enqueue_line(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{time.strftime('%H:%M:%S')} {line}")

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            self._enqueue_line(line)

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        async def run_with_log(scope: Scope, receive: Receive, send: Send) -> None:
            entry = scope["entry"] = LogEntry()
            start_time = time.perf_counter()

            async def record_status(message: Message) -> None:
                entry.status = message.get("status", entry.status)
                await send(message)

            try:
                await app(scope, receive, record_status)
            finally:
                path = scope["raw_path"][:_MAX_PATH_LENGTH].decode("latin-1")
                duration_s = time.perf_counter() - start_time
                line = f"{scope['method']} {path} {entry.status} {duration_s:.2f} s {entry.outcome}"
                self._enqueue_line(line.rstrip())

        return run_with_log

    def close(self) -> None:
        logging.getLogger("uvicorn.error").removeHandler(self)
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(timeout=1)
        super().close()
