"""A request of Anthropic's Messages API, and its conversion to a chat request."""

from typing import Any, Literal

from pydantic import Field, field_validator

from flashstream.chat.schemas import ignored_parameters, openai_request
from flashstream.chat.schemas.base import Effort, SchemaObject, StrictModel, ToolName
from flashstream.chat.schemas.openai_request import MAX_STOP_STRINGS, StopString
from flashstream.server.errors import STATELESS_MESSAGE, ApiError
from flashstream.server.protocols import messages_history
from flashstream.server.protocols.request_builder import ChatRequestBuilder, create_tool_choice
from flashstream.server.protocols.writer import Json
from flashstream.text.content_parts import convert_content

# Claude Code starts its system prompt with a varying label, which would defeat prefix caching.
_BILLING_LABEL = "x-anthropic-billing-header:"


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def to_chat_tool_choice(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise ApiError("tool_choice lacks the tool's name", "tool_choice.name")
        return create_tool_choice(self.name)


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    value: SchemaObject = Field(alias="schema")


class OutputConfig(StrictModel):
    ignored = ignored_parameters.OUTPUT_CONFIG
    effort: Effort | None = None
    format: OutputFormat | None = None


def _pop_prefill(builder: ChatRequestBuilder) -> str:
    """Remove a final assistant message, and return its text as the start of the reply."""
    last_message = builder.messages[-1] if builder.messages else {}
    if last_message.get("role") != "assistant" or "tool_calls" in last_message:
        return ""
    return "\n".join(builder.messages.pop().get("content", []))


class MessagesRequest(openai_request.CommonRequest):
    ignored = ignored_parameters.MESSAGES_REQUEST
    messages: list[messages_history.AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: Any = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    tools: list[messages_history.RequestTool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: openai_request.ThinkingConfig = openai_request.ThinkingConfig(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the format was while in beta
    thread: None = None

    @field_validator("thread", mode="before")
    @classmethod
    def _reject_state(cls, value: Any) -> None:
        raise ValueError(STATELESS_MESSAGE)

    def _create_builder(self) -> ChatRequestBuilder:
        builder = ChatRequestBuilder()
        for tool in self.tools:
            if isinstance(tool, messages_history.AnthropicTool):
                messages_history.declare_tool(builder, tool)
        system = convert_content(self.system, "system")
        if any(system := [text for text in system if not text.startswith(_BILLING_LABEL)]):
            builder.add_text("system", system)
        user_indices = (i for i, message in enumerate(self.messages) if message.role == "user")
        last_user_index = max(user_indices, default=0)
        for index, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and index < last_user_index
            messages_history.add_message(builder, message, f"messages.{index}", is_cleared)
        return builder

    def to_chat_request(self) -> openai_request.TranslatedRequest:
        builder = self._create_builder()
        efforts = (source.output_config.effort for source in reversed(self.messages))
        prefill = _pop_prefill(builder)
        output_format = self.output_config.format or self.output_format
        if prefill and (output_format or self.tool_choice.type in ("any", "tool")):
            error_message = (
                "a prefilled reply cannot be combined with an output format or tool_choice"
            )
            raise ApiError(error_message, "messages")
        format_field = "output_config.format" if self.output_config.format else "output_format"
        return builder.build_request(
            self,
            field_names={"response_format": format_field},
            reply_prefix=prefill,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tool_choice=self.tool_choice.to_chat_tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking,
            reasoning_effort=next(filter(None, efforts), self.output_config.effort),
            response_format=output_format
            and {"type": "json_schema", "schema": output_format.value},
        )
