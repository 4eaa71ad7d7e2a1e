"""The input items of OpenAI's Responses API, and the conversation that they make."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from flashstream.chat.schemas import base
from flashstream.server.errors import STATELESS_MESSAGE
from flashstream.server.protocols.request_builder import ChatRequestBuilder, OtherItem, create_union
from flashstream.server.protocols.responses_tools import HistoryTool, ToolUpdate, qualify_name
from flashstream.text.content_parts import convert_content, convert_part


class TextFormat(base.StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    value: base.SchemaObject | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.value is None:
            raise ValueError("the schema is missing")
        return self


class TextOptions(base.LenientModel):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(base.LenientModel):
    effort: base.Effort | None = None


class MessageItem(base.LenientModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class AgentMessage(base.LenientModel):
    type: Literal["agent_message"]
    author: str = ""
    recipient: str = ""
    content: Any


class ReasoningItem(base.LenientModel):
    type: Literal["reasoning"]
    content: Any = None
    summary: Any = None


class CallItem(base.LenientModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""  # a custom tool's


class CallOutputItem(base.LenientModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    output: Any = ""


class AdditionalTools(base.LenientModel):
    type: Literal["additional_tools", "tool_search_output"]
    tools: list[HistoryTool] = Field(fail_fast=True)


class ConfigurationUpdate(base.LenientModel):
    type: Literal["configuration_update"]
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


def _add_default_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        raise ValueError(STATELESS_MESSAGE)
    return item if item.get("type") else {**item, "type": "message"}


_ITEMS = create_union(
    MessageItem,
    AgentMessage,
    ReasoningItem,
    CallItem,
    CallOutputItem,
    AdditionalTools,
    ConfigurationUpdate,
)
InputItem = Annotated[base.LenientModel, _ITEMS, BeforeValidator(_add_default_type)]


def add_item(builder: ChatRequestBuilder, item: base.LenientModel, path: str) -> None:
    if isinstance(item, MessageItem):
        builder.add_text(item.role, convert_content(item.content, f"{path}.content"))
    elif isinstance(item, AgentMessage):
        heading = f"[agent_message from {item.author} to {item.recipient}]"
        builder.add_text("user", [heading, *convert_content(item.content, f"{path}.content")])
    elif isinstance(item, ReasoningItem):
        key = "content" if item.content else "summary"
        builder.add_reasoning(convert_content(getattr(item, key) or "", f"{path}.{key}"))
    elif isinstance(item, CallItem):
        is_function_call = item.type == "function_call"
        arguments = item.arguments if is_function_call else {base.CUSTOM_INPUT: item.input}
        builder.add_call(item.call_id, qualify_name(item.name, item.namespace), arguments)
    elif isinstance(item, CallOutputItem):
        texts = convert_content(item.output, f"{path}.output")
        tool_name = item.name and qualify_name(item.name, item.namespace)
        builder.add_result(item.call_id, texts, tool_name)
    elif isinstance(item, OtherItem):
        builder.add_text("user", [convert_part(dict(item), path)])
