"""Rewrite a conversation that a chat template would reject or render only in part."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from flashstream.text.content_parts import convert_content
from flashstream.text.dialects import Dialect
from flashstream.text.tool_calls.syntax import ParsedCall

Message = Mapping[str, Any]
Messages = list[Message]
Tool = Mapping[str, Any]


def create_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def get_message_text(message: Message) -> str:
    return str(message.get("content") or "")


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _append_paragraph(message: Message, text: str) -> Message:
    return {**message, "content": _join_paragraphs(get_message_text(message), text)}


def _is_system(message: Message) -> bool:
    return message["role"] == "system"


def _split_system_messages(messages: Messages) -> tuple[str, Messages]:
    """Return the joined text of the system messages, and the other messages."""
    instructions = _join_paragraphs(*map(get_message_text, filter(_is_system, messages)))
    return instructions, [message for message in messages if not _is_system(message)]


def replace_role(messages: Sequence[Message], old: str, new: str) -> Messages:
    return [{**message, "role": new} if message["role"] == old else message for message in messages]


def convert_content_parts(messages: Messages) -> Messages:
    """Replace each list of content parts with its text."""
    return [
        {**message, "content": "\n".join(convert_content(content, f"messages.{index}.content"))}
        if isinstance(content := message.get("content"), list)
        else message
        for index, message in enumerate(messages)
    ]


def merge_system_messages(messages: Messages) -> Messages:
    if not any(map(_is_system, messages[1:])):
        return messages
    instructions, others = _split_system_messages(messages)
    return [create_message("system", instructions), *others]


def convert_late_system_messages(messages: Messages) -> Messages:
    """Give later system messages the user role. Moving them would invalidate the prefix cache."""
    leading = [*takewhile(_is_system, messages)]
    return merge_system_messages(leading) + replace_role(messages[len(leading) :], "system", "user")


def move_system_to_user(messages: Messages, user_index: int = 0) -> Messages:
    """Prepend the system text to a user message. `user_index` counts only user messages."""
    if not any(map(_is_system, messages)):
        return messages
    instructions, others = _split_system_messages(messages)
    user_indices = [index for index, message in enumerate(others) if message["role"] == "user"]
    if not user_indices:
        return [create_message("user", instructions), *others]
    index = user_indices[user_index]
    content = _join_paragraphs(instructions, get_message_text(others[index]))
    others[index] = {**others[index], "content": content}
    return others


def shorten_call_ids(messages: Messages) -> Messages:
    """Hash each call id to nine alphanumeric characters, as Mistral's templates require."""

    def shorten_id(record: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        if not re.fullmatch(r"[A-Za-z0-9]{9}", call_id := str(record.get(key, ""))):
            call_id = hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
        return {**record, key: call_id}

    def convert_message(message: Message) -> Message:
        if message["role"] == "tool":
            return shorten_id(message, "tool_call_id")
        if calls := message.get("tool_calls"):
            return {**message, "tool_calls": [shorten_id(call, "id") for call in calls]}
        return message

    return list(map(convert_message, messages))


def number_call_ids(messages: Messages, across_messages: bool) -> Messages:
    """Rename call ids to `functions.NAME:INDEX`, with INDEX counted per message or across them.

    Kimi's templates render a call's id in place of its name, and the model imitates them.
    """
    adapted, new_ids, start_index = Messages(), dict[Any, list[str]](), 0
    for message in messages:
        if calls := message.get("tool_calls"):
            new_calls, new_ids = [], {}
            for index, call in enumerate(calls, start_index):
                new_id = f"functions.{call.get('function', call)['name']}:{index}"
                new_calls.append({**call, "id": new_id})
                new_ids.setdefault(call.get("id") or None, []).append(new_id)
            start_index += len(calls) * across_messages
            message = {**message, "tool_calls": new_calls}
        elif message["role"] == "tool" and new_ids.get(key := message.get("tool_call_id") or None):
            message = {**message, "tool_call_id": new_ids[key].pop(0)}
        adapted.append(message)
    return adapted


def reopen_model_turn(prompt: str) -> str:
    """Open the model turn that Gemma 4's templates omit after results of calls that had text."""
    position = r"(?<=<turn\|>\n)(?=(<\|channel>thought\n)?\Z)"
    return re.sub(position, "<|turn>model\n", prompt, count=1)


def split_parallel_calls(messages: Messages) -> Messages:
    """Give each call a separate message, followed by its result."""
    adapted, index = Messages(), 0
    while index < len(messages):
        message, index = messages[index], index + 1
        calls = message.get("tool_calls") or []
        if len(calls) < 2:
            adapted.append(message)
            continue
        results = [*takewhile(lambda result: result["role"] == "tool", messages[index:])]
        index += len(results)
        call_indices = {call.get("id"): call_index for call_index, call in enumerate(calls)}
        results.sort(key=lambda result: call_indices.get(result.get("tool_call_id"), len(calls)))
        for call_index, call in enumerate(calls):
            base = create_message("assistant", "") if call_index else message
            adapted += [{**base, "tool_calls": [call]}, *results[call_index : call_index + 1]]
        adapted += results[len(calls) :]
    return adapted


def convert_calls_to_text(messages: Messages, dialect: Dialect) -> Messages:
    def convert_message(message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [ParsedCall(function["name"], function["arguments"]) for function in functions]
        fields = {key: value for key, value in message.items() if key != "tool_calls"}
        if dialect.syntax:
            return {**fields, "content": get_message_text(message) + dialect.format_calls(calls)}
        return _append_paragraph(fields, dialect.format_calls(calls))

    return list(map(convert_message, messages))


def format_tool_response(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def convert_results_to_text(messages: Messages) -> Messages:
    return [
        create_message("user", format_tool_response(get_message_text(message)))
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def convert_unpaired_results(messages: Messages) -> Messages:
    """Convert each tool result that does not follow a call to a user message."""
    adapted = Messages()
    for message in messages:
        follows_call = adapted and (adapted[-1]["role"] == "tool" or adapted[-1].get("tool_calls"))
        adapted += [message] if follows_call else convert_results_to_text([message])
    return adapted


def describe_tools(messages: Messages, tools: Sequence[Tool], dialect: Dialect) -> Messages:
    """Add the definitions of `tools`, and an example call, to the system message."""
    definitions = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    example = dialect.format_calls([ParsedCall("the tool's name", {"a parameter": "its value"})])
    description = (
        f"You can use these tools:\n{'\n'.join(definitions)}\n\nTo use one, write a call like "
        f"this, and wait for its result:\n{example.lstrip()}\n\nIf no tool is needed, just answer."
    )
    if messages and _is_system(messages[0]):
        return [_append_paragraph(messages[0], description), *messages[1:]]
    return [create_message("system", description), *messages]


def add_empty_reasoning(messages: Messages) -> Messages:
    """Default `reasoning_content` to "", since some templates fail if the client dropped it."""
    return [
        {"reasoning_content": "", **message} if message["role"] == "assistant" else message
        for message in messages
    ]


def fill_tool_defaults(tool: Tool) -> Tool:
    """Default the description and the parameters, since some templates fail without them."""
    function = {"description": "", "parameters": {}, **tool.get("function", tool)}
    function["parameters"] = {"type": "object", "properties": {}, **function["parameters"]}
    return {"type": "function", "function": function}


def alternate_roles(messages: Messages) -> Messages:
    """Make user and assistant messages alternate, user first. Calls and results do not count."""
    adapted, expected_role = Messages(), "user"
    for message in messages:
        role = message["role"]
        if role == "assistant" and not (message.get("tool_calls") or get_message_text(message)):
            continue
        if role not in ("user", "assistant") or message.get("tool_calls"):
            adapted.append(message)
        elif role == expected_role:
            adapted.append(message)
            expected_role = "assistant" if role == "user" else "user"
        elif adapted and adapted[-1]["role"] == role:
            adapted[-1] = _append_paragraph(adapted[-1], get_message_text(message))
        else:
            adapted += [create_message(expected_role, " "), message]  # a template may reject ""
    return adapted
