"""Building a chat request from the items of another protocol."""

import operator
from collections import defaultdict
from functools import reduce
from typing import Annotated, Any, get_args

from pydantic import ConfigDict, Discriminator, GetPydanticSchema, Tag

from flashstream.chat.schemas.base import MAX_TOOL_NAME_LENGTH, LenientModel
from flashstream.chat.schemas.openai_request import CommonRequest, TranslatedRequest
from flashstream.server.errors import ApiError
from flashstream.server.protocols.writer import Json
from flashstream.text.message_adapters import format_tool_response


class OtherItem(LenientModel):
    """An item of a type that has no model of its own. It keeps all its fields."""

    model_config = ConfigDict(extra="allow")
    type: str


def create_union(*models: type[LenientModel]) -> GetPydanticSchema:
    """Return an annotation that selects one of `models` by `type`, or else `OtherItem`."""
    tags = {
        type_name: model.__name__
        for model in models
        for type_name in get_args(model.model_fields["type"].annotation)
    }

    def get_tag(item: Any) -> str:
        type_name = item.get("type") if isinstance(item, dict) else None
        return tags.get(str(type_name), OtherItem.__name__)

    all_models: list[Any] = [*models, OtherItem]
    members = [Annotated[model, Tag(model.__name__)] for model in all_models]
    union: Any = Annotated[reduce(operator.or_, members), Discriminator(get_tag)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(union))


def create_function_tool(
    name: str, description: str | None, parameters: Any, strict: bool | None
) -> Json:
    """Order the keys as chat clients do, since templates serialize them."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def create_tool_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class _PendingCalls:
    """The calls of one reply that have no result yet."""

    def __init__(self) -> None:
        self._ids: list[str | None] = []  # None once a call has its result
        self._indices: defaultdict[tuple[str, str], list[int]] = defaultdict(list)

    def add_call(self, call_id: str, tool_name: str) -> None:
        for key in (("id", call_id), ("name", tool_name), ("name", "")):
            self._indices[key].append(len(self._ids))
        self._ids.append(call_id)

    def pop_match(self, call_id: str | None, tool_name: str) -> str | None:
        """Return the id of the first call with `call_id`, else to `tool_name`, else to any tool."""
        indices = self._indices.get(("id", call_id) if call_id else ("name", tool_name))
        while indices:
            if (matched_id := self._ids[index := indices.pop(0)]) is not None:
                self._ids[index] = None
                return matched_id
        return None


class ChatRequestBuilder:
    """Merges the reasoning, text and call items of each reply into one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._tools: dict[str, Json] = {}
        self._disabled_tools: set[str] = set()
        self._pending_calls = _PendingCalls()  # of the last reply
        self._result_index = 0  # in `messages`, of the last reply's next result

    def add_tool(self, tool: Json) -> None:
        if len(name := tool["function"]["name"]) > MAX_TOOL_NAME_LENGTH:
            limit = f"{MAX_TOOL_NAME_LENGTH} characters"
            raise ApiError(f"the tool name {name!r}, with its namespace, exceeds {limit}", "tools")
        self._tools[name] = tool
        self._disabled_tools.discard(name)

    def set_tool_enabled(self, name: str, is_enabled: bool) -> None:
        (self._disabled_tools.discard if is_enabled else self._disabled_tools.add)(name)

    def _get_or_add_reply(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
            self._pending_calls, self._result_index = _PendingCalls(), len(self.messages)
        return self.messages[-1]

    def _extend_reply(self, key: str, texts: list[str]) -> None:
        if any(texts):
            reply = self._get_or_add_reply()
            reply.setdefault(key, []).extend(filter(None, texts))

    def add_text(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            self._extend_reply("content", texts)
        else:
            self.messages.append({"role": role, "content": texts})

    def add_reasoning(self, texts: list[str]) -> None:
        self._extend_reply("reasoning_content", texts)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._get_or_add_reply().setdefault("tool_calls", []).append(call)
        self._pending_calls.add_call(call_id, name)

    def add_result(self, call_id: str | None, texts: list[str], tool_name: str = "") -> None:
        """Insert a result right after its call, as templates require, or else as a user message."""
        if (matched_id := self._pending_calls.pop_match(call_id, tool_name)) is not None:
            result = {"role": "tool", "tool_call_id": matched_id, "content": texts}
            self.messages.insert(self._result_index, result)
            self._result_index += 1
            return
        heading = f"[output of {tool_name or 'a tool'}]"
        self.add_text("user", [heading, format_tool_response("\n".join(texts))])

    def build_request(
        self, source: CommonRequest, field_names: dict[str, str], **converted_fields: Any
    ) -> TranslatedRequest:
        if not self.messages:
            param = field_names.get("messages", "messages")
            raise ApiError(f"{param} has no content for the model to read", param)
        for message in self.messages:
            for key in message.keys() & {"content", "reasoning_content"}:
                message[key] = "\n".join(message[key])
        tools = [tool for name, tool in self._tools.items() if name not in self._disabled_tools]
        common = source.model_dump(include=set(CommonRequest.model_fields))
        fields = {"messages": self.messages, "tools": tools, "field_names": field_names}
        return TranslatedRequest.model_validate(common | converted_fields | fields)
