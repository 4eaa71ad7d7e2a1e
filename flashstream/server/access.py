"""Access control. Without an API key, only local programs and the allowed origins may connect."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Collection, Mapping

from flashstream.errors import FlashStreamError
from flashstream.server.errors import ApiError
from flashstream.server.limits import SOCKET_BUFFER_BYTES

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it in the Origin header."""
    if not (match := _ORIGIN.fullmatch(origin.lower().removesuffix("/"))):
        raise FlashStreamError(
            f"--allow-origin takes one app's scheme, host and any port, such as "
            f"http://localhost:3000, and not {origin!r}"
        )
    return match[0].removesuffix(_DEFAULT_PORTS.get(match[1], ""))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bind_socket(host: str, port: int, key: str | None) -> socket.socket:
    """Call this before the model loads, so that an invalid `host` or `port` fails at once."""
    if not key and not is_loopback(host):
        raise FlashStreamError(f"other machines can reach {host!r}, so it needs --api-key")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise FlashStreamError(
            f"cannot listen on {host} port {port}: {error.strerror}; try another --port or --host"
        ) from error
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)  # inherited
    # asyncio skips this for a socket of protocol 0, and each response would wait for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_host_and_origin(headers: Mapping[str, str], origins: Collection[str]) -> None:
    """Reject DNS rebinding, and cross-origin requests from outside `origins`."""
    host = headers.get("host", "")
    name, _, port = host.rpartition(":")
    if not is_loopback(name if port.isdigit() else host):
        raise ApiError("the Host header must name this machine's loopback address", status=403)
    origin = headers.get("origin")
    if origin not in (None, f"http://{host}", *origins):
        raise ApiError(f"the origin {origin!r:.200} is refused; see --allow-origin", status=403)


def check_api_key(headers: Mapping[str, str], key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    candidates = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    encoded = (candidate.encode("latin-1") for candidate in candidates)
    if not any(secrets.compare_digest(candidate, key.encode()) for candidate in encoded):
        raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
