"""Convert a message's content parts, in any protocol's format, to text.

A client resends its history with every turn, so rejecting a part would end the conversation. A part
that the model cannot read becomes a placeholder instead.
"""

from collections.abc import Mapping
from typing import Any

from flashstream.errors import RequestError

# The key that has the text, by part type.
_TEXT_KEYS = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
    ),
    "refusal": "refusal",
    # Codex passes a message between agents here as the model wrote it. Only OpenAI encrypts it.
    "encrypted_content": "encrypted_content",
}
_LABEL_KEYS = ("title", "filename", "name", "tool_name", "source")


def _create_type_error(path: str, expected: str) -> RequestError:
    return RequestError(f"{path} must be {expected}", path[:200])


def _get_nested_content(part: Mapping[str, Any]) -> str | list[Any]:
    """Return the content of a document, a search result or a built-in tool's result."""
    source = part.get("source")
    if isinstance(source, Mapping):
        content = source.get("data" if source.get("type") == "text" else "content")
    else:
        content = part.get("content", part.get("output"))
    if isinstance(content, list):
        return [item for item in content if isinstance(item, Mapping) and "type" in item]
    return content if isinstance(content, str) else ""


def convert_part(part: Any, path: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping) or not isinstance(part_type := part.get("type"), str):
        raise _create_type_error(path, "a string, or an object with a type")
    if key := _TEXT_KEYS.get(part_type):
        if not isinstance(text := part.get(key), str):
            raise _create_type_error(f"{path}.{key}", "a string")
        return text
    labels = [part[key] for key in _LABEL_KEYS if isinstance(part.get(key), str)]
    heading = " ".join([part_type, *labels])
    if part_type == "tool_reference":
        return f"[{heading}]"
    if texts := [*filter(None, convert_content(_get_nested_content(part), f"{path}.content"))]:
        context = [part["context"]] if isinstance(part.get("context"), str) else []
        return "\n".join([f"[{heading}]", *context, *texts])
    return f"[{heading}, left out: only text can be read]"


def convert_content(content: Any, path: str) -> list[str]:
    """Return the text of each part. `path` identifies `content` in errors."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _create_type_error(path, "a string, or a list of parts")
    return [convert_part(part, f"{path}.{index}") for index, part in enumerate(content)]
