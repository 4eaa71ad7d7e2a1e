"""A request of OpenAI's Responses API, and its conversion to a chat request."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field, field_validator

from flashstream.chat.schemas import ignored_parameters
from flashstream.chat.schemas.base import LenientModel, ToolName
from flashstream.chat.schemas.openai_request import CommonRequest, TranslatedRequest
from flashstream.server.errors import STATELESS_MESSAGE
from flashstream.server.protocols import responses_items, responses_tools
from flashstream.server.protocols.request_builder import (
    ChatRequestBuilder,
    OtherItem,
    create_tool_choice,
)
from flashstream.server.protocols.writer import Json


class NamedTool(LenientModel):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class AllowedToolsMode(LenientModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(fail_fast=True)


class ResponsesRequest(CommonRequest):
    ignored = ignored_parameters.RESPONSES_REQUEST
    previous_response_id: None = None
    conversation: None = None
    instructions: str | None = None
    input: list[responses_items.InputItem] = Field(min_length=1, fail_fast=True)
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[responses_tools.ResponsesTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedToolsMode = "auto"
    parallel_tool_calls: bool = True
    reasoning: responses_items.ReasoningOptions = responses_items.ReasoningOptions()
    text: responses_items.TextOptions = responses_items.TextOptions()
    include: list[str] = Field([], fail_fast=True)

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _reject_state(cls, value: Any) -> None:
        raise ValueError(STATELESS_MESSAGE)

    @field_validator("include")
    @classmethod
    def _reject_logprobs(cls, include: list[str]) -> list[str]:
        """The other values of `include` refer to items that this server never produces."""
        if "message.output_text.logprobs" in include:
            raise ValueError("log-probabilities are served only by the two completions routes")
        return include

    @field_validator("input", mode="before")
    @classmethod
    def _convert_to_items(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("input")
    @classmethod
    def _reject_compaction(cls, items: list[LenientModel]) -> list[LenientModel]:
        if isinstance(items[-1], OtherItem) and items[-1].type == "compaction_trigger":
            raise ValueError("compaction_trigger is not supported")
        return items

    @cached_property
    def functions(self) -> dict[str, tuple[responses_tools.ToolIdentity, Json]]:
        """The callable tools, by the name that the model uses."""
        tool_set = responses_tools.ToolSet()
        tool_set.add_tools(self.tools)
        for item in self.input:
            if isinstance(item, responses_items.AdditionalTools):
                tool_set.add_tools(item.tools)
            elif isinstance(item, responses_items.ConfigurationUpdate):
                tool_set.apply_update(item.tools)
        if isinstance(self.tool_choice, AllowedToolsMode):
            allowed = self.tool_choice.tools
            tool_set.enabled &= {responses_tools.qualify_name(t.name, t.namespace) for t in allowed}
        return {name: tool for name, tool in tool_set.declared.items() if name in tool_set.enabled}

    def _convert_tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, AllowedToolsMode):
            return choice.mode
        if isinstance(choice, NamedTool):
            return create_tool_choice(responses_tools.qualify_name(choice.name, choice.namespace))
        return choice

    def to_chat_request(self) -> TranslatedRequest:
        builder, text, effort = ChatRequestBuilder(), self.text, self.reasoning.effort
        for _, function in self.functions.values():
            builder.add_tool(function)
        if self.instructions:
            builder.add_text("system", [self.instructions])
        for index, item in enumerate(self.input):
            if isinstance(item, responses_items.ConfigurationUpdate):
                text, effort = item.text or text, item.reasoning.effort or effort
            responses_items.add_item(builder, item, f"input.{index}")
        return builder.build_request(
            self,
            field_names={"messages": "input", "response_format": "text.format"},
            tool_choice=self._convert_tool_choice(),
            max_tokens=self.max_output_tokens,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=effort,
            response_format={"type": text.format.type, "schema": text.format.value},
        )
