"""Answers in the shapes of OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator
from functools import partial
from itertools import count

from pydantic_core import from_json

from flashstream.chat.schemas.base import CUSTOM_INPUT, parse_body
from flashstream.server.errors import ApiError
from flashstream.server.protocols.blocks import BlockKind, BlockWriter, ContentBlock
from flashstream.server.protocols.responses_request import ResponsesRequest
from flashstream.server.protocols.responses_tools import ToolIdentity
from flashstream.server.protocols.writer import ChoiceGroup, Json, ParsedRequest, create_id
from flashstream.text.tool_calls.deltas import ParseThrottle

# Codex aborts a stream after five minutes without an event, and comments do not count.
MAX_EVENT_INTERVAL_S = 30
_ECHOED_FIELDS = {
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "text", "temperature", "top_p"),
}
_ID_PREFIXES = {BlockKind.REASONING: "rs_", BlockKind.TEXT: "msg_", BlockKind.CALL: "fc_"}


def _format_content_part(block: ContentBlock) -> Json:
    if block.kind is BlockKind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _parse_input(block: ContentBlock) -> str:
    """Return a custom call's input so far. The model may have misnamed its one argument."""
    encoded = block.text.encode(errors="replace") or b"{}"
    arguments = from_json(encoded, allow_partial="trailing-strings")
    value = arguments.get(CUSTOM_INPUT, next(iter(arguments.values()), ""))
    if isinstance(value, str):
        return value
    return json.dumps(value) if block.is_complete else ""


def _get_item_id(block: ContentBlock) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _create_event(block: ContentBlock, name: str, **fields: object) -> Json:
    location = {"item_id": _get_item_id(block), "output_index": block.index}
    location |= {} if block.kind is BlockKind.CALL else {"content_index": 0}
    return {"type": f"response.{name}", **location, **fields}


class ResponsesWriter(BlockWriter):
    def __init__(
        self, echoed_fields: Json, tools: dict[str, ToolIdentity], group: ChoiceGroup
    ) -> None:
        super().__init__(group)
        self._header = {
            "id": create_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": group.model_name,
            "store": False,
            **echoed_fields,
        }
        self._tools, self._sequence_numbers = tools, count()
        self._last_event_time = time.monotonic()
        self._throttle, self._sent_input_length = ParseThrottle(), 0  # of the open custom call

    def _serialize_event(self, event: Json) -> str:
        self._last_event_time = time.monotonic()
        return super()._serialize_event({**event, "sequence_number": next(self._sequence_numbers)})

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.kind is BlockKind.CALL and self._tools[block.name].is_custom

    def _format_call(self, block: ContentBlock) -> Json:
        tool = self._tools[block.name]
        call = {"call_id": block.id, "name": tool.name}
        call |= {"namespace": tool.namespace} if tool.namespace else {}
        if not tool.is_custom:
            return {"type": "function_call", **call, "arguments": block.text}
        # A client would run truncated free text as if it were complete.
        text = _parse_input(block) if block.is_complete else ""
        return {"type": "custom_tool_call", **call, "input": text}

    def _format_item(self, block: ContentBlock) -> Json:
        final_status = "completed" if block.is_complete else "incomplete"
        status = "in_progress" if block is self._open_block else final_status
        header = {"id": _get_item_id(block), "status": status}
        if block.kind is BlockKind.CALL:
            return header | self._format_call(block)
        content = [_format_content_part(block)] if block.text_deltas else []
        if block.kind is BlockKind.REASONING:
            return header | {"type": "reasoning", "summary": [], "content": content}
        return header | {"type": "message", "role": "assistant", "content": content}

    def _create_item_event(self, block: ContentBlock, event: str) -> Json:
        type_name = f"response.output_item.{event}"
        return {"type": type_name, "output_index": block.index, "item": self._format_item(block)}

    def _start_block(self, block: ContentBlock) -> Iterator[Json]:
        self._throttle, self._sent_input_length = ParseThrottle(), 0
        yield self._create_item_event(block, "added")
        if block.kind is not BlockKind.CALL:
            yield _create_event(block, "content_part.added", part=_format_content_part(block))

    def _stream_input(self, block: ContentBlock) -> Iterator[Json]:
        text = _parse_input(block)
        self._throttle.record_parse(len(block.text_deltas))
        if suffix := text[self._sent_input_length :]:
            self._sent_input_length = len(text)
            yield _create_event(block, "custom_tool_call_input.delta", delta=suffix)

    def _extend_block(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind is BlockKind.TEXT:
            yield _create_event(block, "output_text.delta", delta=text, logprobs=[])
        elif block.kind is BlockKind.REASONING:
            yield _create_event(block, "reasoning_text.delta", delta=text)
        elif not self._is_custom(block):
            yield _create_event(block, "function_call_arguments.delta", delta=text)
        elif self._throttle.is_due(len(block.text_deltas)):
            yield from self._stream_input(block)

    def _end_block(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind is BlockKind.TEXT:
            yield _create_event(block, "output_text.done", text=block.text, logprobs=[])
        elif block.kind is BlockKind.REASONING:
            yield _create_event(block, "reasoning_text.done", text=block.text)
        elif not self._is_custom(block):
            yield _create_event(block, "function_call_arguments.done", arguments=block.text)
        elif block.is_complete:
            yield from self._stream_input(block)
            yield _create_event(block, "custom_tool_call_input.done", input=_parse_input(block))
        if block.kind is not BlockKind.CALL:
            yield _create_event(block, "content_part.done", part=_format_content_part(block))
        yield self._create_item_event(block, "done")

    def _format_usage(self) -> Json:
        group = self._group
        cached = {"cached_tokens": group.reused_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": group.prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": group.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_token_count},
            "total_tokens": group.prompt_tokens + group.new_tokens,
        }

    def _build_response(self) -> Json:
        reason = self._finish_reason
        return {
            **self._header,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": [self._format_item(block) for block in self._blocks] if reason else [],
            "usage": self._format_usage() if reason else None,
        }

    def _serialize_response_event(self, event: str, response: Json) -> str:
        return self._serialize_event({"type": f"response.{event}", "response": response})

    def write_start(self) -> Iterator[str]:
        for event in ("created", "in_progress"):
            yield self._serialize_response_event(event, self._build_response())

    def write_keep_alive(self) -> str:
        if time.monotonic() - self._last_event_time < MAX_EVENT_INTERVAL_S:
            return super().write_keep_alive()
        return self._serialize_response_event("in_progress", self._build_response())

    def write_end(self) -> Iterator[str]:
        response = self._build_response()
        yield self._serialize_response_event(response["status"], response)

    def write_error(self, error: ApiError) -> Iterator[str]:
        details = {"code": "server_error", "message": str(error)}
        if error.status < 500:  # so that the client does not retry
            details["code"] = "invalid_prompt"
        response = self._build_response() | {"status": "failed", "error": details}
        yield self._serialize_response_event("failed", response)


def parse_request(body: bytes) -> ParsedRequest:
    request = parse_body(ResponsesRequest, body)
    echoed_fields = request.model_dump(include=_ECHOED_FIELDS, by_alias=True, exclude_none=True)
    tools = {name: identity for name, (identity, _) in request.functions.items()}
    return ParsedRequest(request.to_chat_request(), partial(ResponsesWriter, echoed_fields, tools))
