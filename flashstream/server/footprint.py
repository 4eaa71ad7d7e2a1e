"""Estimates of the memory of the server and its requests, measured on Linux with a margin."""

import re
from dataclasses import replace
from functools import partial

from flashstream.chat.choice import Choice, ReplyDelta
from flashstream.chat.schemas.openai_request import MAX_CHOICES, OpenAiRequest
from flashstream.grammar.matcher import estimate_matcher_bytes
from flashstream.planning.options import CallerOverhead
from flashstream.planning.reservations import BYTES_PER_PROMPT_TOKEN
from flashstream.server import limits
from flashstream.utils.sizes import MIB

LIBRARY_BYTES = 29 * MIB  # FastAPI, pydantic and uvicorn
SMALL_REQUESTS_BYTES = 14 * MIB  # set aside, so that typical requests never wait for a reservation
REQUEST_BYTES = 64 << 10  # per request: its connection and its tasks
RECEIVE_BUFFER_BYTES = 320 << 10  # uvicorn's high-water mark, and one read of the socket
SEND_BUFFER_BYTES = limits.MAX_BACKLOG_BYTES + 4 * limits.SOCKET_BUFFER_BYTES
LOGPROB_BYTES = 800  # a log-probability, as objects and as JSON

_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([\[{:])|(,)', re.DOTALL)


def estimate_json_object_bytes(body: bytes) -> int:
    """Return the size of the Python objects that the JSON `body` parses into, without its text."""
    sizes = {None: 0, 1: 512, 2: 96}  # a string, an object or a field, an element
    return sum(sizes[match.lastindex] for match in _JSON_TOKEN.finditer(body))


def estimate_max_prompt_tokens(request: OpenAiRequest, body_bytes: int, context: int) -> int:
    """Return an upper bound on the tokens in all the prompts of `request`."""
    prompt = getattr(request, "prompt", None)
    is_batch = type(prompt) is list and int not in map(type, prompt[:1])
    return min(body_bytes, context * (MAX_CHOICES if is_batch else 1))


def estimate_prompt_bytes(token_count: int, choice_count: int) -> int:
    """Each choice has its own list, but the lists share the integer objects."""
    return token_count * (BYTES_PER_PROMPT_TOKEN + 8 * choice_count)


def estimate_echo_bytes(choices: list[Choice], top_logprobs: int) -> int:
    """A prompt's log-probabilities arrive all at once, so back-pressure cannot limit them."""
    token_count = sum(len(c.sequence.history) for c in choices if c.sequence.is_scoring)
    return token_count * (top_logprobs + 1) * LOGPROB_BYTES


def estimate_update_bytes(delta: ReplyDelta) -> int:
    """Return the size of the text, tokens and log-probabilities of `delta`."""
    length = len(delta.content) + len(delta.reasoning)
    length += sum(len(call.name) + len(call.arguments) for call in delta.calls)
    return 64 + 16 * length + LOGPROB_BYTES * sum(1 + len(token.top) for token in delta.logprobs)


def estimate_retained_bytes(delta: ReplyDelta, is_streamed: bool) -> int:
    """Return how much of `delta` lives until the request ends. A stream keeps only the tokens."""
    return estimate_update_bytes(replace(delta, logprobs=[]) if is_streamed else delta)


def get_server_overhead(parallel: int) -> CallerOverhead:
    get_matcher_bytes = partial(estimate_matcher_bytes, max_sequences=parallel)
    return CallerOverhead(LIBRARY_BYTES + SMALL_REQUESTS_BYTES, get_matcher_bytes)
