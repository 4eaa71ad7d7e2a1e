"""Converting a chat request's messages to the mappings that templates read."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from flashstream.chat.schemas.openai_request import ChatMessage, ToolCall
from flashstream.text.content_parts import convert_content
from flashstream.text.surrogates import replace_surrogate_escapes
from flashstream.text.tool_calls import lenient_json


def _parse_arguments(text: str) -> dict[str, Any]:
    """Templates need an object, and a history may hold truncated or malformed arguments."""
    arguments: Any = None
    try:
        arguments = from_json(text := replace_surrogate_escapes(text))
    except ValueError as error:
        with suppress(ValueError):
            if str(error).startswith("EOF"):
                arguments = from_json(text, allow_partial="trailing-strings")
            else:
                arguments = lenient_json.loads(text)
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def _convert_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def convert_message(message: ChatMessage, index: int) -> dict[str, Any]:
    converted = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    if message.role == "function":
        converted["role"] = "tool"
    texts = convert_content(message.content, f"messages.{index}.content")
    texts += convert_content([{"type": "image"}] * len(message.images), f"messages.{index}.images")
    converted["content"] = "\n".join(texts)
    calls = message.tool_calls
    if message.function_call and not calls:
        calls = [ToolCall(function=message.function_call)]
    if reasoning := message.reasoning_content or message.reasoning:
        converted["reasoning_content"] = reasoning
        if not (calls and converted["content"]):
            converted["thinking"] = reasoning  # gpt-oss's name for it
    if calls:
        converted["tool_calls"] = [*map(_convert_call, calls)]
    return converted
