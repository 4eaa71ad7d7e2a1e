"""Retry the Hub's transient failures, and translate the others into one-sentence errors."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, parse_ratelimit_headers

from flashstream.errors import CheckpointError, HubError
from flashstream.utils.hub_names import HubName
from flashstream.utils.terminal import print_note

MAX_TIMEOUT_S = 86_400  # a timeout of over 24 days, set to mean none, overflows in the HTTP client
RATE_LIMIT_WINDOW_S = 300  # the Hub's; a server that asks for a longer delay is not waited for
_MAX_SILENT_DELAY_S = 15


class UnexpectedResponseError(Exception):
    """A response that does not match the request, as from a proxy or a login page."""


class AccessError(CheckpointError):
    """The Hub refuses the credentials, so the same request may succeed with others."""


def get_status_code(error: Exception) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _get_headers(error: Exception) -> httpx2.Headers:
    return getattr(getattr(error, "response", None), "headers", httpx2.Headers())


def _get_requested_delay(error: Exception) -> int:
    """Return the seconds that `Retry-After` or an exhausted `RateLimit` asks for, or 0."""
    headers = _get_headers(error)
    limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    reset_s = limit.reset_in_seconds if limit and not limit.remaining else 0
    return max(reset_s, int(retry_after) if retry_after.isdecimal() else 0)


class Backoff:
    """The delays between the attempts of one request."""

    _announced_until = 0.0  # shared, so that concurrent requests print one note

    def __init__(self, delays_s: tuple[float, ...], stopped: threading.Event | None = None) -> None:
        self._delays_s, self._stopped = delays_s, stopped or threading.Event()
        self.attempt_count = 0

    def wait_to_retry(self, error: Exception) -> bool:
        """Return False at once if `error` is permanent, or the attempts are used up."""
        status = get_status_code(error)
        is_transient = isinstance(error, httpx2.TransportError) or status in (408, 429)
        if not (is_transient or status >= 500) or self.attempt_count == len(self._delays_s):
            return False
        if (requested_s := _get_requested_delay(error)) >= RATE_LIMIT_WINDOW_S:
            return False
        if requested_s > _MAX_SILENT_DELAY_S and time.monotonic() > Backoff._announced_until:
            Backoff._announced_until = time.monotonic() + requested_s
            print_note(f"The Hub answered with status {status}; retrying in {requested_s} s")
        backoff_s = self._delays_s[self.attempt_count] * random.uniform(0.5, 1)
        self.attempt_count += 1
        return not self._stopped.wait(requested_s + backoff_s)

    def call[Result](self, request: Callable[[], Result], *, fail_fast: bool = False) -> Result:
        """Call `request` with retries. With `fail_fast`, network failures are not retried."""
        while True:
            try:
                return request()
            except httpx2.HTTPError as error:
                if (fail_fast and not get_status_code(error)) or not self.wait_to_retry(error):
                    raise


def _describe_proxies() -> str:
    """Name the configured proxies, without their credentials."""
    return ", ".join(
        f"{scheme.upper()}_PROXY={url.rpartition('@')[2]}"
        for scheme, url in getproxies().items()
        if scheme in ("all", "http", "https")
    )


def _translate_error(name: HubName, error: Exception) -> CheckpointError:
    host, status = urlsplit(constants.ENDPOINT).netloc, get_status_code(error)
    server_message = _get_headers(error).get("X-Error-Message", "").rstrip(".")[:300]
    page = f"{constants.ENDPOINT}/{name.repo}"
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(f"{name.repo} has no branch, tag or commit {name.revision}.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubError(f"{name} is not on this machine, and HF_HUB_OFFLINE forbids fetching it.")
    if isinstance(error, errors.GatedRepoError) and status != 403:
        return AccessError(
            f"{name.repo} is gated: accept its terms at {page}, and then run `hf auth login`."
        )
    if status == 403:
        is_gated = isinstance(error, errors.GatedRepoError) or "gated" in server_message
        return AccessError(
            f"{name.repo} is {'gated' if is_gated else 'restricted'}, and {host} denies access "
            f"(403{server_message and ': '}{server_message}): check at {page} that your account "
            "has been granted access, and that your token may read gated repositories."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 404):
        return AccessError(
            f"{name} is neither on this machine nor on {host}: check the name, or for a private "
            "model run `hf auth login`."
        )
    if status == 429:
        delay = f"{delay_s} s" if (delay_s := _get_requested_delay(error)) else "some minutes"
        cause = f"{host} is limiting your requests (429): wait {delay}, or `hf auth login`"
    elif status:
        cause = f"{host} failed with status {status}: try again later"
    elif isinstance(error, UnexpectedResponseError):
        cause = f"{host} sent {error}: a proxy or a Wi-Fi login page may be intercepting requests"
    else:
        is_timeout = isinstance(error, httpx2.TimeoutException)
        cause = f"{host} {'timed out' if is_timeout else 'cannot be reached'}: check the network"
        if (proxies := _describe_proxies()) and not proxy_bypass(host):
            cause += f" and the proxy ({proxies})"
    return HubError(f"cannot fetch {name}, as {cause}.")


@contextmanager
def translate_errors(name: HubName) -> Iterator[None]:
    """Wrap requests for the model `name`, so that they fail with a CheckpointError."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    try:
        get_session()  # which parses the proxy settings
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        cause = "is not an http://, https:// or socks5:// address"
        if isinstance(error, ImportError):
            cause = "is a SOCKS proxy, which needs a package: run `pip install socksio`"
        message = f"cannot fetch {name}, as the proxy ({_describe_proxies()}) {cause}."
        raise HubError(message) from None
    try:
        yield
    except (
        httpx2.HTTPError,
        errors.HFValidationError,
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        UnexpectedResponseError,
    ) as error:
        raise _translate_error(name, error) from error
