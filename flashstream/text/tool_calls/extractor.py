"""Extract tool calls from text, incrementally."""

import re
from collections.abc import Iterable

from flashstream.text.markers import CALL_CLOSERS, CALL_OPENERS, GEMMA_CALL, INCOMPLETE, LFM_CALLS
from flashstream.text.scanning import WhitespaceBuffer, split_at_marker
from flashstream.text.tool_calls import python_parser
from flashstream.text.tool_calls.deltas import ParseThrottle, mark_incomplete
from flashstream.text.tool_calls.parser import CallParser, CallValidator, ParseResult, ToolSchemas
from flashstream.text.tool_calls.syntax import ParsedCall
from flashstream.text.tool_calls.tag_parser import FUNCTION_OPENERS

FENCE = "```"
_MARKERS = (*CALL_OPENERS, "functools[")  # the last is Phi-4 mini's
_CLOSERS = (*CALL_CLOSERS, "</function>")
_WRAPPERS = (*(FENCE + name for name in ("json", "xml", "tool_call", "tool_code")), FENCE, "[")
_FIRST_KEYS = ("name", "type", "function", "arguments", "parameters", "id")
_JSON_STARTS = tuple(f'{{"{key}":' for key in _FIRST_KEYS)
_LOOKAHEAD = 256  # characters within which a call must be recognizable
_MAX_MALFORMED = 64  # each may be parsed to the end of the text


def _build_alternation(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts))


_STARTS = (*_MARKERS, *FUNCTION_OPENERS, FENCE, "[", "{")
_START = re.compile(_build_alternation(_STARTS))
_CALL_PREFIX = re.compile(rf"(?:(?:{_build_alternation(_MARKERS + _WRAPPERS)})\s*){{0,8}}")
_MARKER = re.compile(_build_alternation(_MARKERS))
_JSON_START = re.compile(rf"""\{{\s*["']?(?:{_build_alternation(_FIRST_KEYS)})["']?\s*:""")
_CALL_SUFFIX = re.compile(rf"(?:\s*(?:{_build_alternation(_CLOSERS)}|[]}},;]))*")
_NEXT_CALL = re.compile(rf"(?:{_build_alternation(CALL_CLOSERS)})\s*(?:{_MARKER.pattern})")
_SPACE = re.compile(r"\s*")
_ARGUMENTS_START = re.compile(r"[{(]|parameter[= ]|<arg_key>")
_CLOSING_FENCE = re.compile(rf"\s*{FENCE}")


def _is_call_start(text: str, tool_names: Iterable[str]) -> bool | None:
    """Return whether `text` appears to start with a call, or None if it is too short to decide."""
    compact = "".join(text[:_LOOKAHEAD].split()).replace("'", '"')
    prefix = _CALL_PREFIX.match(compact)
    assert prefix
    if LFM_CALLS.opener in prefix[0]:  # the later calls in its list have no marker
        return True
    if GEMMA_CALL.opener in prefix[0]:  # any namespace may precede the name
        return True
    starts = (*FUNCTION_OPENERS, *_JSON_STARTS)
    if _MARKER.search(prefix[0]):
        starts += ("{", "function", "call:", *tool_names)
    if compact[prefix.end() :].startswith(starts):
        return True
    # The prefix may end in the start of a longer marker, as "[" starts "[TOOL_CALLS]".
    suffixes = [compact[offset:] for offset in range(prefix.end() + 1)]
    candidates = (*starts, *_MARKERS, *_WRAPPERS)
    is_partial = any(
        candidate.startswith(suffix) for suffix in suffixes for candidate in candidates
    )
    return None if is_partial and len(text) < _LOOKAHEAD else False


def _skip_pattern(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


class _CallSplitter:
    """Splits a text into its calls and the text segments before, between and after them."""

    def __init__(self, parser: CallParser, allow_bare_json: bool) -> None:
        self._parser, self._text, self._allow_bare_json = parser, parser.text, allow_bare_json
        self._malformed_count, self._in_code = 0, False
        self._marked_end = -1  # one marker may lead to several calls in a row

    def _parse_call(self, start: int) -> ParseResult:
        """Parse the call, if any, whose markers and code fences begin at `start`."""
        text, body = self._text, _skip_pattern(_CALL_PREFIX, self._text, start)
        marked = bool(_MARKER.search(text, start, body)) or text.startswith(FUNCTION_OPENERS, body)
        marked |= start == self._marked_end
        if not (marked or (self._allow_bare_json and _JSON_START.match(text, body))):
            return ParseResult(None, start)
        try:
            call, end = self._parser.parse_call(body, marked)
        except ValueError:
            self._malformed_count += 1
            consumes_all = self._parser.is_truncated and not _NEXT_CALL.search(text, body)
            consumes_all |= text.endswith(INCOMPLETE)
            return ParseResult(None, len(text) if consumes_all else start)
        suffix_end = _skip_pattern(_CALL_SUFFIX, text, end)
        if call:
            # A fence may open before the markers or, in DeepSeek's form, after the name.
            self._in_code |= FENCE in _ARGUMENTS_START.split(text[start:end], maxsplit=1)[0]
            if self._in_code and (fence := _CLOSING_FENCE.match(text, suffix_end)):
                suffix_end, self._in_code = _skip_pattern(_CALL_SUFFIX, text, fence.end()), False
        if marked:
            self._marked_end = _skip_pattern(_SPACE, text, suffix_end)
        return ParseResult(call, suffix_end if call else end)

    def _find_next_start(self, offset: int) -> re.Match[str] | None:
        text, marked_end = self._text, self._marked_end
        python_call = offset <= marked_end and python_parser.CALL_START.match(text, marked_end)
        return python_call or _START.search(text, offset)

    def split_text(self, in_code: bool) -> tuple[list[str], list[ParsedCall]]:
        text, self._in_code = self._text, in_code
        segments, calls, segment_start, offset = list[str](), list[ParsedCall](), 0, 0
        while self._malformed_count < _MAX_MALFORMED and (match := self._find_next_start(offset)):
            closes_code = match[0] == FENCE and self._in_code
            call, end = (
                ParseResult(None, offset) if closes_code else self._parse_call(match.start())
            )
            offset = max(end, match.end())
            if call:
                segments.append(text[segment_start : match.start()])
                calls.append(call)
                segment_start = offset
            elif match[0] == FENCE:
                self._in_code = not self._in_code
        return [*segments, text[segment_start:]], calls


class CallExtractor:
    """Passes text through until a call appears to start, and buffers the rest until `finish`."""

    def __init__(
        self,
        tools: ToolSchemas,
        allow_bare_json: bool = True,
        only_at_start: bool = False,
        call_separator: str | None = None,
        validate_call: CallValidator | None = None,
    ) -> None:
        """With `allow_bare_json`, JSON without a preceding marker may also be a call.

        Whitespace between text and a call is dropped: only `call_separator`, if that is not None.
        """
        self._tools, self._validate_call = tools, validate_call
        self._allow_bare_json, self._only_at_start = allow_bare_json, only_at_start
        self._is_searching = bool(tools)
        self._pending, self._whitespace = "", WhitespaceBuffer()
        self._buffer: list[str] = []
        self._buffer_length, self._throttle = 0, ParseThrottle()
        self._call_separator, self._has_text, self._in_code = call_separator, False, False

    @property
    def is_buffering(self) -> bool:
        return bool(self._buffer)

    def feed(self, text_delta: str) -> str:
        if self._buffer:
            self._buffer.append(text_delta)
            self._buffer_length += len(text_delta)
            return ""
        self._pending += text_delta
        output = ""
        while self._is_searching:
            text, start, remainder = split_at_marker(self._pending, _STARTS)
            self._pending = (start or "") + remainder
            output += self._emit_text(text)
            if not self._is_searching:
                break
            closes_code = start == FENCE and self._in_code
            is_call = start and not closes_code and _is_call_start(self._pending, self._tools)
            if is_call:
                self._buffer, self._pending = [self._pending], ""
                output += self._flush_space_before_call()
            if is_call is not False or not start:
                return output
            self._in_code ^= start == FENCE
            output += self._emit_text(start)
            self._pending = remainder
        text, self._pending = self._whitespace.flush() + self._pending, ""
        return output + text

    def _emit_text(self, text: str) -> str:
        self._has_text |= bool(text.strip())
        if self._only_at_start and self._has_text:
            self._is_searching = False
        return self._whitespace.feed(text)

    def _flush_space_before_call(self) -> str:
        if self._call_separator is None or not self._has_text:
            return ""
        whitespace, separator = self._whitespace.flush(), self._call_separator
        output = whitespace.removesuffix(separator) if whitespace.endswith(separator) else ""
        self._whitespace.feed(whitespace[len(output) :])
        return output

    def _split_calls(self, text: str, is_truncated: bool) -> tuple[list[str], list[ParsedCall]]:
        parser = CallParser(text, self._tools, is_truncated, self._validate_call)
        return _CallSplitter(parser, self._allow_bare_json).split_text(self._in_code)

    def parse_partial_calls(self, throttle: bool) -> list[ParsedCall]:
        """Parse the buffer, whose last call may contain INCOMPLETE.

        With `throttle`, return [] if the previous parse was too recent.
        """
        if not self._buffer or (throttle and not self._throttle.is_due(self._buffer_length)):
            return []
        self._buffer = ["".join(self._buffer)]
        text = mark_incomplete(self._buffer[0])
        _, calls = self._split_calls(text, is_truncated=False)
        self._throttle.record_parse(self._buffer_length)
        return calls

    def finish(self, is_truncated: bool) -> tuple[str, list[ParsedCall]]:
        """Return the buffered text outside calls, and the calls. `feed` may be called again."""
        buffered = "".join(self._buffer) + self._pending
        segments, calls = self._split_calls(buffered, is_truncated)
        self._buffer, self._pending = [], ""
        whitespace = self._whitespace.flush()
        if not calls:
            return whitespace + segments[0], []
        if is_truncated and any(
            candidate.startswith(segments[-1].strip()) for candidate in _CLOSERS
        ):
            segments.pop()
        text = "\n".join(segment.strip() for segment in segments if segment.strip())
        return (whitespace or "\n") + text if text else "", calls
