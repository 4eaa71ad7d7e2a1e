"""A Hub on loopback that serves one directory or file, at a set rate and with a set latency."""

import functools
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY_S = 0.05
_SLICE_BYTES = 256 << 10


@functools.cache
def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, source: Path, bytes_per_s: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {p.name: p for p in (source.iterdir() if source.is_dir() else [source])}
        self.hashes = {name: _compute_sha256(path) for name, path in self.files.items()}
        self.sent_bytes = 0
        self._bytes_per_s, self._busy_until, self._lock = bytes_per_s, 0.0, threading.Lock()

    def wait_for_bandwidth(self, nbytes: int) -> None:
        """All connections share one line, whose idle time is lost."""
        with self._lock:
            self.sent_bytes += nbytes
            self._busy_until = max(self._busy_until, time.monotonic()) + nbytes / self._bytes_per_s
            end_time = self._busy_until
        time.sleep(max(end_time - time.monotonic(), 0))


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: _Hub

    def log_message(self, *_: object) -> None:
        pass

    def _send_headers(self, status: int, headers: dict[str, object]) -> None:
        time.sleep(LATENCY_S)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_HEAD(self) -> None:
        name = Path(self.path).name
        size = self.server.files[name].stat().st_size
        self._send_headers(200, {"Content-Length": size, "ETag": f'"{self.server.hashes[name]}"'})

    def do_GET(self) -> None:
        files = self.server.files
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": p.stat().st_size} for name, p in files.items()]
            body = json.dumps({"id": "paced/model", "sha": "0" * 40, "siblings": siblings}).encode()
            self._send_headers(200, {"Content-Length": len(body)})
            self.wfile.write(body)
            return
        path = files[Path(self.path).name]
        first_byte, last_byte = map(int, re.findall(r"\d+", self.headers["Range"]))
        span = f"bytes {first_byte}-{last_byte}/{path.stat().st_size}"
        self._send_headers(
            206, {"Content-Length": last_byte + 1 - first_byte, "Content-Range": span}
        )
        with path.open("rb") as file, suppress(ConnectionError):
            for start in range(first_byte, last_byte + 1, _SLICE_BYTES):
                self.server.wait_for_bandwidth(count := min(_SLICE_BYTES, last_byte + 1 - start))
                os.sendfile(self.connection.fileno(), file.fileno(), start, count)


@contextmanager
def serve_paced_hub(source: Path, bytes_per_s: float) -> Iterator[_Hub]:
    with _Hub(source, bytes_per_s) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
