"""The server's limits and timeouts."""

from flashstream.utils.sizes import MIB

MAX_QUEUED_CHOICES = 32  # in addition to those that are running
MAX_CONNECTIONS = 256
BODY_TIMEOUT_S = 30
MAX_RECEIVED_BYTES = 1024 * MIB  # of a body with its media, which are discarded as they arrive
KEEP_ALIVE_INTERVAL_S = 2.0
MAX_BACKLOG_BYTES = 256 << 10  # of unread deltas, above which a request pauses
STALL_TIMEOUT_S = 300  # for a paused request
SOCKET_BUFFER_BYTES = 64 << 10  # the system's own would grow to megabytes


def get_max_body_bytes(context: int) -> int:
    """Return the size limit of a body without its media."""
    return (128 << 10) + 16 * context


def get_max_logprob_count(context: int) -> int:
    """Return how many log-probabilities one response may hold at a time."""
    return max(16384, 2 * (context + 1))
