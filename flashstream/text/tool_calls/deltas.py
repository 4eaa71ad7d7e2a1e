"""Stream tool calls as JSON deltas before they are complete.

An incomplete call goes through the normal parsers with INCOMPLETE appended. They keep that sentinel
in the open value, so all the JSON before it is stable.
"""

import json
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from flashstream.text.markers import INCOMPLETE
from flashstream.text.tool_calls.syntax import ParsedCall

# Trailing whitespace or a partial tag may become a marker. A partial escape is no character yet.
_PARTIAL_TAG = re.compile(r"<[^<>\n]*\Z")
_MAX_TAG_LENGTH = 96
_ESCAPE_CHARACTERS = "\\u0123456789abcdefABCDEF"
# Each parse starts from the beginning, so these limit how often a long call is parsed again.
_MIN_GROWTH_FRACTION, _MAX_TIME_FRACTION = 1 / 32, 0.005


class CallDelta(NamedTuple):
    call_index: int  # within the reply
    name: str
    arguments: str  # the next fragment of their JSON
    is_final: bool  # never True if the call turns out to be malformed or truncated


def serialize_arguments(call: ParsedCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def mark_incomplete(text: str) -> str:
    """Drop the suffix of `text` whose meaning could still change, and append INCOMPLETE."""
    if tag := _PARTIAL_TAG.search(text, max(len(text) - _MAX_TAG_LENGTH, 0)):
        text = text[: tag.start()]
    text = text.rstrip()
    escape = text.find("\\", len(text.rstrip(_ESCAPE_CHARACTERS)))
    return (text[:escape].rstrip() if escape >= 0 else text) + INCOMPLETE


def _get_stable_json(call: ParsedCall) -> str:
    return serialize_arguments(call).partition(INCOMPLETE)[0].rstrip("\"'\\, ]}")


class ParseThrottle:
    """Keeps the total time spent on parsing a growing text linear in its length."""

    def __init__(self) -> None:
        self._next_length = self._next_time = self._start_time = 0.0

    def is_due(self, length: int) -> bool:
        self._start_time = time.perf_counter()
        return length >= self._next_length or self._start_time >= self._next_time

    def record_parse(self, length: int) -> None:
        elapsed_s = time.perf_counter() - self._start_time
        self._next_length = length * (1 + _MIN_GROWTH_FRACTION)
        self._next_time = self._start_time + elapsed_s / _MAX_TIME_FRACTION


class CallDeltaStream:
    def __init__(self) -> None:
        self._completed_count = 0
        self._started_count = 0
        self._name: str | None = None  # of the open call
        self._sent_arguments = ""

    def _is_continuation(self, call: ParsedCall, arguments: str) -> bool:
        return call.name == self._name and arguments.startswith(self._sent_arguments)

    def _create_delta(self, call: ParsedCall, arguments: str, is_final: bool) -> CallDelta:
        """Start a new call if `call` contradicts what was sent, which cannot be retracted."""
        if not self._is_continuation(call, arguments):
            self._started_count, self._sent_arguments = self._started_count + 1, ""
        fragment = arguments.removeprefix(self._sent_arguments)
        self._name, self._sent_arguments = (None, "") if is_final else (call.name, arguments)
        self._completed_count += is_final
        return CallDelta(self._started_count - 1, call.name, fragment, is_final)

    def complete_calls(self, calls: Sequence[ParsedCall]) -> list[CallDelta]:
        """Return the remaining deltas of `calls`, the list of all complete calls so far."""
        new_calls = calls[self._completed_count :]
        return [self._create_delta(call, serialize_arguments(call), True) for call in new_calls]

    def advance_calls(self, calls: Sequence[ParsedCall]) -> list[CallDelta]:
        """Return the new deltas of `calls`, of which the last is still incomplete."""
        if len(calls) <= self._completed_count:
            return []
        deltas, open_call = self.complete_calls(calls[:-1]), calls[-1]
        arguments = _get_stable_json(open_call)
        has_changed = arguments != self._sent_arguments
        has_grown = has_changed and self._is_continuation(open_call, arguments)
        if self._name is None or has_grown:
            deltas.append(self._create_delta(open_call, arguments, False))
        return deltas
