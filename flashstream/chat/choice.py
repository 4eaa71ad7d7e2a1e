"""One choice of a response: from a sequence's tokens to reply deltas."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flashstream.chat.logits_processor import LogitsProcessor, TokenLogprobs, compute_logprobs
from flashstream.chat.reasoning_budget import ReasoningBudget
from flashstream.chat.request import GenerationOptions
from flashstream.errors import RequestError
from flashstream.generation.sequence import TokenSequence
from flashstream.text.codec import IncrementalDetokenizer, TextCodec
from flashstream.text.dialects import Dialect
from flashstream.text.reasoning import (
    PassthroughSplitter,
    ReasoningSplitter,
    ReplyParts,
    split_unopened_reasoning,
)
from flashstream.text.reply_parser import ReplyParser
from flashstream.text.scanning import StopStringMatcher
from flashstream.text.tool_calls.deltas import CallDelta, CallDeltaStream
from flashstream.text.tool_calls.parser import CallValidator, ToolSchemas

if TYPE_CHECKING:
    from flashstream.grammar.matcher import GrammarMatcher

_PREFIX_TOKEN_COUNT = 8  # of the prompt, decoded with a continuation to keep its leading space


def create_call_id() -> str:
    return os.urandom(5).hex()[:9]  # Mistral's templates accept no other length


def format_tool_call(call: CallDelta) -> dict[str, Any]:
    """Convert `call` to OpenAI's form, with a new id."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": create_call_id(), "type": "function", "function": function}


@dataclass
class ReplyDelta:
    """What the choice `index` has added to its reply. The last delta has a `finish_reason`."""

    index: int
    content: str = ""
    reasoning: str = ""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    calls: list[CallDelta] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "tool_calls" or "length"

    def extend(self, later: "ReplyDelta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.logprobs += later.logprobs
        self.calls += later.calls
        self.finish_reason = later.finish_reason


@dataclass
class ReplyFormat:
    """How a request's tokens are parsed. The defaults describe a completion: all is content."""

    codec: TextCodec | None  # None if the store has no tokenizer; deltas then have no text
    dialect: Dialect | None = None
    continues_prompt: bool = True
    create_splitter: Callable[[], ReasoningSplitter] = PassthroughSplitter
    max_reasoning_tokens: int | None = None
    tools: ToolSchemas = field(default_factory=dict)
    max_calls: int | None = None
    call_separator: str | None = None
    streams_calls: bool = False
    validate_call: CallValidator | None = None


class Choice:
    """Owns one reply's parser state. It replaces `sequence.sampler` if the request needs that."""

    def __init__(
        self,
        index: int,
        sequence: TokenSequence,
        options: GenerationOptions,
        reply_format: ReplyFormat,
        grammar: "GrammarMatcher | None",
    ) -> None:
        self.sequence, self._format, self._grammar = sequence, reply_format, grammar
        codec, dialect, stops = reply_format.codec, reply_format.dialect, options.stop_strings
        markers = dialect.get_markers(include_calls=bool(reply_format.tools)) if dialect else set()
        # Special tokens that are decoded only so that a stop string can match them.
        special_tokens = {*codec.special_ids.values()} - markers if codec and stops else ()
        self._hidden_markers = [name for name in special_tokens if any(name in s for s in stops)]
        visible_markers = {*markers, *self._hidden_markers}
        # These stop strings must be matched before the parser removes the markers from the text.
        self._marker_stop = StopStringMatcher(
            [stop for stop in stops if any(marker in stop for marker in visible_markers)]
        )
        self._detokenizer = codec and self._create_detokenizer(codec, visible_markers)
        self._parser = ReplyParser(
            reply_format.create_splitter(),
            reply_format.tools,
            stops,
            options.answer_schema is not None,
            reply_format.call_separator,
            reply_format.validate_call,
        )
        self._budget = None
        if codec and (max_tokens := reply_format.max_reasoning_tokens) is not None:
            detokenizer = self._create_detokenizer(codec, markers)
            splitter = reply_format.create_splitter()
            self._budget = ReasoningBudget(max_tokens, codec, detokenizer, splitter)
        self._processor = LogitsProcessor(sequence.sampler.settings, options, grammar, self._budget)
        if self._processor.is_needed:
            sequence.sampler = self._processor
        self._call_stream, self._delta = CallDeltaStream(), ReplyDelta(index)
        self.token_count = self.reasoning_token_count = 0

    def _create_detokenizer(
        self, codec: TextCodec, markers: Collection[str]
    ) -> IncrementalDetokenizer:
        prefix = self.sequence.history[-_PREFIX_TOKEN_COUNT:]
        return IncrementalDetokenizer(codec, prefix * self._format.continues_prompt, markers)

    def echo_prompt(self, text: str, top_count: int | None) -> None:
        """Start the reply with `text`, and the prompt's logprobs unless `top_count` is None."""
        self._delta.content, prompt = text, list(self.sequence.history)
        logprobs = self._delta.logprobs

        def record_logprobs(start: int, logits: np.ndarray) -> None:
            del logprobs[start + 1 :]  # a preempted prompt is prefilled again
            pairs = zip(logits, prompt[start + 1 :], strict=False)
            logprobs.extend(compute_logprobs(row, token, top_count or 0) for row, token in pairs)

        if top_count is not None:
            logprobs.append(TokenLogprobs(prompt[0], None, []))
            self.sequence.score_prompt(record_logprobs)

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the reply."""
        return self._marker_stop.matched_string or self._parser.stop_string

    def split_complete_reply(self, reasoning: str, content: str) -> ReplyParts:
        """Move reasoning that lacked its opening tag out of `content`, which a stream cannot do."""
        parts, dialect = ReplyParts(reasoning, content), self._format.dialect
        return split_unopened_reasoning(parts, dialect) if dialect else parts

    def _append_parts(self, parts: ReplyParts) -> None:
        self._delta.reasoning += parts.reasoning
        self._delta.content += parts.answer
        if parts.reasoning:
            self.reasoning_token_count = self.token_count

    def _parse_text(self, text: str) -> None:
        for marker in self._hidden_markers:
            text = text.replace(marker, "")
        self._append_parts(self._parser.feed(text))

    def _parse_token(self, token: int) -> None:
        self.token_count += 1
        if self._processor.logprobs:
            self._delta.logprobs.append(self._processor.logprobs.popleft())
        if self._detokenizer:
            self._parse_text(self._marker_stop.feed(self._detokenizer.add_token(token)))
        if (turn := self.sequence.turn) and self._parser.is_in_call and not turn.call_start:
            turn.call_start = turn.reply_start + self.token_count

    def _stream_calls(self, is_throttled: bool) -> None:
        if self._format.streams_calls:
            calls = self._parser.parse_partial_calls(is_throttled)[: self._format.max_calls]
            self._delta.calls = self._call_stream.advance_calls(calls)

    def _finish_reply(self) -> None:
        has_end_token = self.sequence.finish_reason == "stop" and not self.matched_stop
        self.token_count += has_end_token
        pending_text = self._detokenizer.get_pending_text() if self._detokenizer else ""
        self._parse_text(self._marker_stop.feed(pending_text) + self._marker_stop.finish())
        if not has_end_token:  # a truncated call is still streamed as far as it was generated
            self._stream_calls(is_throttled=False)
        self._append_parts(self._parser.finish(is_truncated=not has_end_token))
        calls = self._parser.calls[: self._format.max_calls]
        self._delta.calls += self._call_stream.complete_calls(calls)
        if has_end_token or self.matched_stop:
            self._delta.finish_reason = "tool_calls" if calls else "stop"
        else:
            self._delta.finish_reason = "length"

    def collect_delta(self, single_token: bool = False) -> ReplyDelta | None:
        """Parse the sequence's unread tokens. Return None if it needs another pass first.

        With `single_token`, each token has its own delta, and so has the end of the reply.
        """
        tokens, delta = self.sequence.unread_tokens, self._delta
        if self._grammar and self._grammar.error_message:
            raise RequestError(f"the schema cannot be followed: {self._grammar.error_message}")
        if not (tokens or self.sequence.finish_reason or self.matched_stop):
            return None
        if self._budget:
            self._parser.is_reasoning_truncated = self._budget.has_truncated
        while tokens and not self.matched_stop:
            self._parse_token(tokens.popleft())
            if single_token:
                break
        else:
            if self.sequence.finish_reason or self.matched_stop:
                self._finish_reply()
            elif self._parser.is_in_call:
                self._stream_calls(is_throttled=True)
        self._delta = ReplyDelta(delta.index)
        return delta
