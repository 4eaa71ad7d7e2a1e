"""The same question in each of the server's protocols, which are named by their routes."""

import json
from typing import Any, NamedTuple

PROTOCOLS = ("chat/completions", "responses", "messages")
Json = dict[str, Any]


class Tool(NamedTuple):
    name: str
    parameters: Json

    @property
    def chat_definition(self) -> Json:
        return {"type": "function", "function": self._asdict()}


def _make_forced_call_fields(protocol: str, tool: Tool) -> Json:
    if protocol == "messages":
        definition = {"name": tool.name, "input_schema": tool.parameters}
        return {"tools": [definition], "tool_choice": {"type": "any"}}
    definition = (
        {"type": "function", **tool._asdict()} if protocol == "responses" else tool.chat_definition
    )
    return {"tools": [definition], "tool_choice": "required"}


def make_request_body(
    protocol: str, prompt: str, max_tokens: int, tool: Tool | None = None
) -> Json:
    """With a `tool`, the answer must call it."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    if protocol == "responses":
        body = {"input": prompt, "max_output_tokens": max_tokens}
    return body | (_make_forced_call_fields(protocol, tool) if tool else {})


def make_schema_fields(protocol: str, schema: Json) -> Json:
    response_format = {"type": "json_schema", "schema": schema}
    if protocol == "chat/completions":
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    return {"text" if protocol == "responses" else "output_config": {"format": response_format}}


def _get_text_delta(event: Json) -> str:
    delta = event["choices"][0]["delta"] if "choices" in event else event.get("delta", "")
    if isinstance(delta, str):
        return delta
    arguments = "".join(call["function"]["arguments"] for call in delta.get("tool_calls", []))
    return arguments + "".join(delta.get(key, "") for key in ("content", "text", "partial_json"))


def parse_streamed_text(stream: bytes) -> str:
    """All the text and arguments in a stream of any protocol."""
    lines = (line for line in stream.splitlines() if line.startswith(b"data: {"))
    return "".join(_get_text_delta(json.loads(line.removeprefix(b"data: "))) for line in lines)
