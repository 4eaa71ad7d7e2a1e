"""Parse a reply into reasoning, answer and tool calls, incrementally."""

from collections.abc import Sequence
from functools import partial

from flashstream.text.dialects import Dialect
from flashstream.text.reasoning import (
    ChannelSplitter,
    PassthroughSplitter,
    ReasoningSplitter,
    ReplyParts,
    TagSplitter,
)
from flashstream.text.scanning import StopStringMatcher
from flashstream.text.tool_calls.extractor import CallExtractor
from flashstream.text.tool_calls.parser import CallValidator, ToolSchemas
from flashstream.text.tool_calls.syntax import ParsedCall


def create_splitter(dialect: Dialect, prompt: str, tools: ToolSchemas) -> ReasoningSplitter:
    if not dialect.answer_header:
        return TagSplitter(dialect, prompt)
    # A call in a custom syntax contains its tool's name.
    return ChannelSplitter(dialect, () if dialect.syntax else tools)


class ReplyParser:
    """Splits off the reasoning, then searches for stop strings, then extracts calls."""

    def __init__(
        self,
        splitter: ReasoningSplitter | None = None,
        tools: ToolSchemas | None = None,
        stop_strings: Sequence[str] = (),
        is_json_answer: bool = False,
        call_separator: str | None = None,
        validate_call: CallValidator | None = None,
    ) -> None:
        """With no arguments, all text is answer.

        If `is_json_answer`, a call is recognized only at the start of the answer. `call_separator`
        is `ChatFormat.call_separator`. A call that fails `validate_call` remains text.
        """
        self._splitter = splitter or PassthroughSplitter()
        self._stop_matcher = StopStringMatcher(stop_strings)
        create_extractor = partial(CallExtractor, tools or {}, validate_call=validate_call)
        self._reasoning_extractor = create_extractor(allow_bare_json=False)
        self._answer_extractor = create_extractor(
            only_at_start=is_json_answer, call_separator=call_separator
        )
        self.is_reasoning_truncated = False  # by a token budget, perhaps inside a call
        self._reasoning_calls: list[ParsedCall] = []
        self._has_answered = False
        self.calls: list[ParsedCall] = []  # set by `finish`

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if any."""
        return self._stop_matcher.matched_string

    @property
    def is_in_call(self) -> bool:
        """Whether the answer appears to have started a call."""
        return self._answer_extractor.is_buffering

    def parse_partial_calls(self, throttle: bool = True) -> list[ParsedCall]:
        return self._answer_extractor.parse_partial_calls(throttle)

    def feed(self, text_delta: str) -> ReplyParts:
        return self._route_parts(self._splitter.feed(text_delta))

    def _route_parts(self, parts: ReplyParts) -> ReplyParts:
        if self.stop_string:
            return ReplyParts("", "")
        reasoning = self._reasoning_extractor.feed(parts.reasoning)
        if parts.answer:
            reasoning += self._finish_reasoning(is_truncated=False)
        answer = self._answer_extractor.feed(self._stop_matcher.feed(parts.answer))
        self._has_answered |= bool(answer)
        return ReplyParts(reasoning, answer)

    def _finish_reasoning(self, is_truncated: bool) -> str:
        text, calls = self._reasoning_extractor.finish(is_truncated or self.is_reasoning_truncated)
        self._reasoning_calls += calls
        return text

    def finish(self, is_truncated: bool = False) -> ReplyParts:
        """Flush the text and set `calls`. `is_truncated` means that there was no end token."""
        reasoning, answer = self._route_parts(self._splitter.finish())
        is_truncated |= bool(self.stop_string)
        reasoning += self._finish_reasoning(is_truncated)
        answer += self._answer_extractor.feed(self._stop_matcher.finish())
        remainder, calls = self._answer_extractor.finish(is_truncated)
        if calls and not (self._has_answered or answer):
            remainder = remainder.lstrip()
        # Calls inside the reasoning count only if the answer has none.
        self.calls = calls or self._reasoning_calls
        return ReplyParts(reasoning, answer + remainder)
