"""Answers and errors in the shapes of Anthropic's Messages API."""

import json
from collections.abc import Iterator

from flashstream.chat.schemas.base import parse_body
from flashstream.server.errors import ApiError
from flashstream.server.protocols.blocks import BlockKind, BlockWriter, ContentBlock
from flashstream.server.protocols.messages_request import MessagesRequest
from flashstream.server.protocols.writer import ChoiceGroup, Json, ParsedRequest, create_id

SIGNATURE = "flashstream"  # some clients send back only thinking that has one; it is never checked
_DELTA_FIELDS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.CALL: ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def format_error(error: ApiError) -> Json:
    type_name = _ERROR_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if error.param and error.param not in message:  # this shape has no field for it
        message = f"{error.param}: {message}"
    return {"type": "error", "error": {"type": type_name, "message": message}}


def _format_block(block: ContentBlock) -> Json:
    if block.kind is BlockKind.TEXT:
        return {"type": "text", "text": block.text}
    if block.kind is BlockKind.REASONING:
        signature = SIGNATURE if block.text_deltas else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = json.loads(block.text) if block.is_complete else {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _create_event(name: str, block: ContentBlock, **fields: Json) -> Json:
    return {"type": f"content_block_{name}", "index": block.index, **fields}


class MessageWriter(BlockWriter):
    def __init__(self, group: ChoiceGroup) -> None:
        super().__init__(group)
        self._id = create_id("msg_")

    def _start_block(self, block: ContentBlock) -> Iterator[Json]:
        yield _create_event("start", block, content_block=_format_block(block))

    def _extend_block(self, block: ContentBlock, text: str) -> Iterator[Json]:
        type_name, key = _DELTA_FIELDS[block.kind]
        yield _create_event("delta", block, delta={"type": type_name, key: text})

    def _end_block(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind is BlockKind.REASONING:
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield _create_event("delta", block, delta=delta)
        yield _create_event("stop", block)

    def _get_stop_reason(self) -> str | None:
        if self._finish_reason == "length":
            is_full = self._choice.sequence.finish_reason == "context"
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if not all(block.is_complete for block in self._blocks):
            # The SDK parses incomplete JSON leniently. This reason stops it from running the calls.
            return "schema_enforcement_failed"
        if self._finish_reason == "stop":
            return "stop_sequence" if self._choice.matched_stop else "end_turn"
        return self._finish_reason and "tool_use"

    def _format_stop_fields(self) -> Json:
        reason = self._get_stop_reason()
        stop = self._choice.matched_stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _format_usage(self) -> Json:
        reused_tokens = self._group.reused_tokens
        return {
            "input_tokens": self._group.prompt_tokens - reused_tokens,
            "cache_read_input_tokens": reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._group.new_tokens if self._finish_reason else 0,
        }

    def _build_response(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._group.model_name,
            "content": [_format_block(block) for block in self._blocks],
            **self._format_stop_fields(),
            "usage": self._format_usage(),
        }

    def write_start(self) -> Iterator[str]:
        yield self._serialize_event({"type": "message_start", "message": self._build_response()})

    def write_keep_alive(self) -> str:
        return self._serialize_event({"type": "ping"})

    def write_end(self) -> Iterator[str]:
        fields = {"delta": self._format_stop_fields(), "usage": self._format_usage()}
        yield self._serialize_event({"type": "message_delta", **fields})
        yield self._serialize_event({"type": "message_stop"})

    def write_error(self, error: ApiError) -> Iterator[str]:
        yield self._serialize_event(format_error(error))


def parse_request(body: bytes) -> ParsedRequest:
    return ParsedRequest(parse_body(MessagesRequest, body).to_chat_request(), MessageWriter)
