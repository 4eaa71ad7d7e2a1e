"""The fields of OpenAI's completion and chat completion requests."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, PrivateAttr, field_validator, model_validator

from flashstream.chat.request import NO_PARAMETERS
from flashstream.chat.schemas import base, ignored_parameters
from flashstream.errors import RequestError

MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_STOP_STRINGS = 16, 20, 16
REPEAT_LAST_N = 64  # llama.cpp's default
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=256)]
TokenLimit = Annotated[int, Field(ge=-1)]  # -1 is no limit


class ThinkingConfig(base.LenientModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)


class StreamOptions(base.StrictModel):
    ignored = ignored_parameters.STREAM_OPTIONS
    include_usage: bool = False


class JsonSchema(base.StrictModel):
    name: str = ""
    description: str = ""
    value: base.SchemaObject = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(base.StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: base.SchemaObject | None = Field(default=None, alias="schema")  # as llama.cpp takes it

    def get_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.value
        if self.type == "json_schema" and self.value is None:
            raise RequestError("response_format lacks its json_schema", "response_format")
        return self.value or {"type": "object"}


class CommonRequest(base.StrictModel):
    """The fields that every protocol accepts."""

    model: str | None = None  # any name is this server's one model
    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: TokenLimit | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,8}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({})
    ignore_eos: bool = False


class OpenAiRequest(CommonRequest):
    ignored = ignored_parameters.REQUEST
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False
    stop: list[StopString] = Field([])
    response_format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("stop", mode="before")
    @classmethod
    def _convert_to_list(cls, stop: Any) -> Any:
        stops = [string for string in (stop if isinstance(stop, list) else [stop]) if string != ""]
        if len(stops) > MAX_STOP_STRINGS:
            raise ValueError(f"it has {len(stops):,} strings, and the limit is {MAX_STOP_STRINGS}")
        return stops

    @property
    def token_limit(self) -> int | None:
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), None)

    @property
    def top_logprob_count(self) -> int | None:
        """The alternatives to report for each token, or None to report no logprobs."""
        raise NotImplementedError

    def get_sampling(self) -> dict[str, Any]:
        """Return the request's sampling settings, by their names in `SamplingParams`."""
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"}
        sampling = self.model_dump(include=names, exclude_none=True)
        if self.top_k == -1:
            sampling["top_k"] = 0
        if self.seed is not None:  # -1 requests a random seed
            sampling["seed"] = None if self.seed == -1 else self.seed % 2**64
        window = self.repeat_last_n
        if self.repeat_penalty is not None and self.repetition_penalty is None:
            sampling["repetition_penalty"] = self.repeat_penalty
            window = REPEAT_LAST_N if window is None else window
        if window not in (None, -1):
            sampling["repetition_window"] = window
        return sampling


class CompletionRequest(OpenAiRequest):
    # Untyped: each alternative of a union would report each element of a long list.
    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def top_logprob_count(self) -> int | None:
        return self.logprobs


class FunctionDefinition(base.StrictModel):
    name: base.ToolName
    description: str = ""
    parameters: base.SchemaObject = NO_PARAMETERS
    strict: bool = False


class ChatTool(base.StrictModel):
    type: Literal["function"]
    function: FunctionDefinition
    ignored = ignored_parameters.TOOL
    _raw: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _retain_raw(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(values)
        function = ignored_parameters.remove_ignored({}, values["function"])
        tool._raw = ignored_parameters.remove_ignored(cls.ignored, values) | {"function": function}
        return tool

    @property
    def raw(self) -> dict[str, Any]:
        """The tool as sent. Templates serialize it, so its keys and their order reach the model."""
        return self._raw


class AllowedTools(base.StrictModel):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(fail_fast=True)


class AllowedToolsChoice(base.StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(base.LenientModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(base.LenientModel):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _convert_custom_call(cls, call: Any) -> Any:
        if not (isinstance(call, dict) and isinstance(custom := call.get("custom"), dict)):
            return call
        arguments = {base.CUSTOM_INPUT: custom.get("input")}
        return call | {"function": {"name": custom.get("name"), "arguments": arguments}}


class ChatMessage(base.LenientModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = ""
    images: list[Any] = Field([])  # Ollama's field
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    ignored = ignored_parameters.MESSAGE


class ChatRequest(OpenAiRequest):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: base.Effort | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingConfig | None = None  # as in Messages
    # llama.cpp's two names, and vLLM's
    reasoning_budget_tokens: TokenLimit | None = Field(
        None,
        validation_alias=AliasChoices(
            "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
        ),
    )
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="after")
    def _apply_thinking(self) -> Self:
        if self.thinking and self.thinking.type in ("enabled", "disabled"):
            self.enable_thinking = self.thinking.type == "enabled"
        if self.thinking and self.thinking.budget_tokens is not None:
            self.reasoning_budget_tokens = self.thinking.budget_tokens
        return self

    @model_validator(mode="after")
    def _apply_allowed_tools(self) -> Self:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            allowed = self.tool_choice.allowed_tools
            names = {tool.function.name for tool in allowed.tools}
            self.tools = [tool for tool in self.tools if tool.function.name in names]
            self.tool_choice = allowed.mode
        return self

    @property
    def top_logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def max_reasoning_tokens(self) -> int | None:
        return None if self.reasoning_budget_tokens == -1 else self.reasoning_budget_tokens


class TranslatedRequest(ChatRequest):
    """Converted from a protocol whose clients send an effort to every model, so any is valid."""

    reply_prefix: str = ""  # the start of the answer, which the model continues
    field_names: dict[str, str] = Field({})  # the client protocol's names for fields, for errors
