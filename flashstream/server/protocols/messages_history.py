"""The messages and tools of Anthropic's Messages API, and the conversation that they make."""

import re
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from flashstream.chat.schemas.base import Effort, LenientModel, SchemaObject, ToolName
from flashstream.server.errors import ApiError
from flashstream.server.protocols.request_builder import (
    ChatRequestBuilder,
    OtherItem,
    create_function_tool,
    create_union,
)
from flashstream.text.content_parts import convert_content, convert_part

# Clients add these to their own tools, and a model can work without them.
_OPTIONAL_TOOL_TYPE = r"^(tool_search_tool|advisor|wait)_"


class AnthropicTool(LenientModel):
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers, or are built in
    name: ToolName
    description: str | None = None
    input_schema: SchemaObject
    strict: bool | None = None


def _get_tool_tag(tool: Any) -> str:
    is_optional = isinstance(tool, dict) and re.match(_OPTIONAL_TOOL_TYPE, str(tool.get("type")))
    return "optional" if is_optional else "custom"


RequestTool = Annotated[
    Annotated[AnthropicTool, Tag("custom")] | Annotated[OtherItem, Tag("optional")],
    Discriminator(_get_tool_tag),
]


class ThinkingBlock(LenientModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(LenientModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(LenientModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None


class ChangedTool(LenientModel):
    """A reference by `name`, or a `definition`. A built-in or MCP tool is never offered."""

    type: str
    name: str | None = None
    definition: (
        Annotated[AnthropicTool | dict[str, Any], Field(union_mode="left_to_right")] | None
    ) = None


class ToolChange(LenientModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Compaction(LenientModel):
    type: Literal["compaction"]
    content: str = ""
    tool_changes: list[ToolChange] = Field([], fail_fast=True)


class TurnConfig(LenientModel):
    effort: Effort | None = None


_BLOCKS = create_union(ThinkingBlock, ToolUse, ToolResult, ToolChange, Compaction)


class AnthropicMessage(LenientModel):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[LenientModel, _BLOCKS]] = Field([], fail_fast=True)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    @field_validator("content", mode="before")
    @classmethod
    def _convert_to_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


def declare_tool(builder: ChatRequestBuilder, tool: AnthropicTool) -> None:
    function = create_function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
    builder.add_tool(function)


def _apply_tool_change(builder: ChatRequestBuilder, change: ToolChange) -> None:
    tool = change.tool
    if isinstance(tool.definition, AnthropicTool):
        declare_tool(builder, tool.definition)
    elif tool.type == "tool_reference" and tool.name:
        builder.set_tool_enabled(tool.name, change.type == "tool_addition")


def add_message(
    builder: ChatRequestBuilder, message: AnthropicMessage, path: str, is_cleared: bool
) -> None:
    """A user's text follows the results that came with it. If `is_cleared`, it is omitted."""
    texts = []
    for index, block in enumerate(message.content):
        block_path = f"{path}.content.{index}"
        if isinstance(block, OtherItem):
            texts.append(convert_part(dict(block), block_path))
        elif isinstance(block, ToolChange):
            _apply_tool_change(builder, block)
        elif isinstance(block, Compaction):
            texts += filter(None, [block.content])
            for change in block.tool_changes:
                _apply_tool_change(builder, change)
        elif isinstance(block, ThinkingBlock) and message.role == "assistant":
            builder.add_reasoning([block.thinking])
        elif isinstance(block, ToolUse) and message.role == "assistant":
            builder.add_call(block.id, block.name, block.input)
        elif isinstance(block, ToolResult) and message.role == "user":
            result = convert_content(block.content or "", f"{block_path}.content")
            builder.add_result(block.tool_use_id, ["Error:"] * bool(block.is_error) + result)
        else:
            error_message = f"a {message.role} message holds no {dict(block)['type']}"
            raise ApiError(f"{block_path}: {error_message}", block_path)
    if texts and not is_cleared:
        builder.add_text(message.role, texts)
