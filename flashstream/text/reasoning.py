"""Split a reply into reasoning and answer, incrementally."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from flashstream.text import markers as m
from flashstream.text.dialects import Dialect
from flashstream.text.markers import Tags
from flashstream.text.scanning import WhitespaceBuffer, split_at_marker
from flashstream.text.tool_calls.syntax import TOOL_NAME
from flashstream.text.tool_calls.tag_parser import has_unclosed_parameter


class ReplyParts(NamedTuple):
    reasoning: str
    answer: str


def _has_unclosed_quote(text: str) -> bool:
    """Return whether `text` ends inside a code block or a call's argument."""
    has_odd_count = any(text.count(quote) % 2 for quote in ("```", m.GEMMA_QUOTE))
    return has_odd_count or has_unclosed_parameter(text)


def split_unopened_reasoning(reply: ReplyParts, dialect: Dialect) -> ReplyParts:
    """Split the complete `reply` again if its reasoning has a closing tag but no opening tag."""
    for tags in () if reply.reasoning else dialect.template_reasoning_tags:
        head, closer, tail = reply.answer.partition(tags.closer)
        is_line_edge = head.endswith("\n") or tail.startswith("\n")
        if closer and is_line_edge and tags.opener not in head and not _has_unclosed_quote(head):
            return ReplyParts(head.strip(), tail.lstrip())
    return reply


class ReasoningSplitter:
    """A state machine over text deltas.

    Each state is a method that consumes from `_pending`, and returns whether to run the next state.
    """

    _state: Callable[[], bool]

    def __init__(self) -> None:
        self._pending = self._reasoning = self._answer = ""

    @property
    def is_reasoning(self) -> bool:
        """Whether the next text delta would be reasoning."""
        return False

    def get_closer(self, is_final: bool) -> str:
        """Return the text that closes the open reasoning. If `is_final`, no more may follow."""
        raise NotImplementedError

    def feed(self, text_delta: str) -> ReplyParts:
        self._pending += text_delta
        while self._state():
            pass
        return self._flush_parts()

    def finish(self) -> ReplyParts:
        self._answer += self._pending
        return self._flush_parts()

    def _consume_until(self, markers: Collection[str]) -> tuple[str, str | None]:
        text, marker, self._pending = split_at_marker(self._pending, markers)
        return text, marker

    def _flush_parts(self) -> ReplyParts:
        parts = ReplyParts(self._reasoning, self._answer)
        self._reasoning = self._answer = ""
        return parts


class PassthroughSplitter(ReasoningSplitter):
    """Treats all text as answer."""

    def feed(self, text_delta: str) -> ReplyParts:
        return ReplyParts("", text_delta)


class TagSplitter(ReasoningSplitter):
    """Splits off reasoning between tags, such as <think> and </think>."""

    def __init__(self, dialect: Dialect, prompt: str) -> None:
        super().__init__()
        self._dialect, self._whitespace = dialect, WhitespaceBuffer()
        self._closers = dict(dialect.reasoning_tags)  # by opener
        self._answer_deltas: list[str] = []
        self._has_reasoned = False
        self._dropped_markers: list[str] = []  # removed from the answer
        # An answer may mention the tags, so only one that starts a line reopens reasoning.
        self._reopeners = {"\n" + tags.opener: tags for tags in dialect.template_reasoning_tags}
        if m.GEMMA_THINK in dialect.template_reasoning_tags:  # either tag may follow its answer
            self._reopeners[m.GEMMA_THINK.opener] = m.GEMMA_THINK
            self._dropped_markers.append(m.GEMMA_THINK.closer)
        self._state = self._parse_answer_start
        if tags := dialect.find_open_reasoning(prompt):
            self._open_reasoning(tags)

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._parse_reasoning_start, self._parse_reasoning)

    def get_closer(self, is_final: bool) -> str:
        return "\n" + self._tags.closer

    def _open_reasoning(self, tags: Tags) -> None:
        self._tags, self._state = tags, self._parse_reasoning_start

    def _parse_reasoning_start(self) -> bool:
        # A model may repeat the opener that its prompt ended with.
        self._pending = self._pending.lstrip().removeprefix(self._tags.opener).lstrip()
        if self._tags.opener.startswith(self._pending):
            return False
        self._state = self._parse_reasoning
        return True

    def _parse_reasoning(self) -> bool:
        text, closer = self._consume_until([self._tags.closer])
        self._reasoning += self._whitespace.feed(text)
        if closer:
            self._whitespace.flush()
            self._whitespace.feed("\n")  # separates this reasoning from any that follows
            self._has_reasoned, self._state = True, self._parse_answer_start
        return bool(closer)

    def _parse_answer_start(self) -> bool:
        text, answer_tags = self._pending.lstrip(), self._dialect.answer_tags
        if self._has_reasoned:
            self._pending = text
        tags = [*self._closers, *self._closers.values(), *(answer_tags or ())]
        if tag := next(filter(text.startswith, tags), None):
            self._pending, self._has_reasoned = text.removeprefix(tag), True
            if tag in self._closers:
                self._open_reasoning(Tags(tag, self._closers[tag]))
            elif answer_tags and tag == answer_tags.opener:
                self._dropped_markers.append(answer_tags.closer)
            return True
        if any(tag.startswith(text) for tag in tags):
            return False
        self._state = self._parse_answer
        return True

    def _parse_answer(self) -> bool:
        text, marker = self._consume_until([*self._reopeners, *self._dropped_markers])
        self._append_answer(text)
        if marker and (tags := self._reopeners.get(marker)):
            if _has_unclosed_quote("".join(self._answer_deltas)):
                self._append_answer(marker)
            else:
                self._append_answer(marker.removesuffix(tags.opener))
                self._open_reasoning(tags)
        return bool(marker)

    def _append_answer(self, text: str) -> None:
        self._answer += text
        self._answer_deltas.append(text)

    def finish(self) -> ReplyParts:
        if self.is_reasoning:
            self._reasoning += self._whitespace.feed(self._pending)
            self._pending = ""
        return super().finish()


class ChannelSplitter(ReasoningSplitter):
    """Splits a reply that consists of messages with headers: gpt-oss's and Muse-Glimmer's.

    A message to one of `tools` is rewritten into the answer as <function=name> and its JSON.
    """

    _BODY_ENDS = tuple(end for end in m.CHANNEL_MARKERS if end not in (m.MESSAGE, m.CONSTRAIN))
    _HEADER_STARTS = (*m.CHANNEL_MARKERS, "to=", "assistant")
    _REASONING = re.compile(rf"{re.escape(m.CHANNEL)}\s*analysis|{m.TO_SELF.lstrip()}\s*\Z")

    def __init__(self, dialect: Dialect, tools: Collection[str]) -> None:
        super().__init__()
        self._dialect, self._tools, self._header_deltas = dialect, tools, list[str]()
        self._is_reasoning = False
        self._started_outputs: set[bool] = set()  # the values of `_is_reasoning` that had text
        self._state = self._parse_header_start

    @property
    def is_reasoning(self) -> bool:
        return self._is_reasoning and self._state == self._parse_body

    def get_closer(self, is_final: bool) -> str:
        """Unless `is_final`, let the model choose the next recipient, which may be a tool."""
        end = m.END_OF_MESSAGE if self._dialect.syntax else m.END
        return f"{end}{m.START}assistant{self._dialect.answer_header if is_final else ''}"

    def _parse_header_start(self) -> bool:
        text = self._pending.lstrip()
        if text.startswith(self._HEADER_STARTS):
            self._state = self._parse_header
        elif any(start.startswith(text) for start in self._HEADER_STARTS):
            return False
        else:  # the model omitted the header
            self._is_reasoning, self._state = False, self._parse_body
        return True

    def _parse_header(self) -> bool:
        text, marker = self._consume_until([m.MESSAGE])
        self._header_deltas.append(text)
        if not marker:
            return False
        header, self._header_deltas = "".join(self._header_deltas), []
        recipient = re.search(rf"to=(?:functions\.)?({TOOL_NAME})", header)
        if recipient and recipient[1] in self._tools:
            self._is_reasoning = False
            self._answer += f"<function={recipient[1]}>"
        else:
            self._is_reasoning = bool(self._REASONING.search(header))
            self._append_text("\n" if self._is_reasoning in self._started_outputs else "")
        self._state = self._parse_body
        return True

    def _parse_body(self) -> bool:
        text, marker = self._consume_until(self._BODY_ENDS)
        self._append_text(text)
        if marker:
            self._pending = (m.CHANNEL if marker == m.CHANNEL else "") + self._pending
            self._state = self._parse_header_start
        return bool(marker)

    def _append_text(self, text: str) -> None:
        if text:
            self._started_outputs.add(self._is_reasoning)
        if self._is_reasoning:
            self._reasoning += text
        else:
            self._answer += text

    def finish(self) -> ReplyParts:
        if self._state == self._parse_body:
            self._append_text(self._pending)
        return self._flush_parts()
