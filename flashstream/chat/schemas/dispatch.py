"""Converting a validated request to the pipeline's input, and starting its choices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from flashstream.chat.choice import Choice
from flashstream.chat.pipeline import ChatPipeline
from flashstream.chat.request import THINKING_SWITCHES, ChatPrompt, GenerationOptions
from flashstream.chat.schemas.messages import convert_message
from flashstream.chat.schemas.openai_request import (
    MAX_CHOICES,
    ChatRequest,
    ChatTool,
    CompletionRequest,
    OpenAiRequest,
    TranslatedRequest,
)
from flashstream.errors import RequestError
from flashstream.grammar.schema_limits import check_schema
from flashstream.text.chat_format import ChatFormat

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default


class RequestDefaults(NamedTuple):
    """Values for the settings that a request omits. None leaves a setting to the model."""

    system: str | None = None
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = {}  # keyword arguments of `Model.resolve_sampling`
    thinking: bool | None = None


def _get_callable_tools(request: ChatRequest) -> list[dict[str, Any]]:
    tool_choice, tools = request.tool_choice, request.tools
    if isinstance(tool_choice, ChatTool):
        tools = [tool for tool in tools if tool.function.name == tool_choice.function.name]
    if tool_choice == "none":
        return []
    if tool_choice != "auto" and not tools:
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    for tool in tools:
        check_schema(tool.function.parameters, "tools")
    return [tool.raw for tool in tools]


def _get_template_variables(request: ChatRequest, chat_format: ChatFormat) -> dict[str, Any]:
    """Reject the variables that the template would silently ignore."""
    variables, effort = dict(request.chat_template_kwargs), request.reasoning_effort
    allowed = chat_format.variables | THINKING_SWITCHES | {"reasoning_effort"}
    for name in variables.keys() - (allowed - {"messages", "tools", "add_generation_prompt"}):
        raise RequestError(f"the chat template takes no {name!r:.80}", "chat_template_kwargs")
    # The other protocols' clients send an effort to every model.
    is_explicit = effort not in (None, "none") and not isinstance(request, TranslatedRequest)
    if is_explicit and not chat_format.supports_reasoning:
        error_message = f"reasoning_effort is {effort!r}, and this model does not reason"
        raise RequestError(error_message, "reasoning_effort")
    if request.enable_thinking is not None:
        variables.setdefault("enable_thinking", request.enable_thinking)
    if effort:
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    return variables


def _get_prompts(request: CompletionRequest) -> list[str | list[int]]:
    value = request.prompt
    is_batch = isinstance(value, list) and value and type(value[0]) is not int
    if len(prompts := value if is_batch else [value]) * request.n > MAX_CHOICES:
        raise RequestError(f"a request may ask for {MAX_CHOICES} choices in all", "prompt")
    for prompt in prompts:
        if not (type(prompt) is str or (type(prompt) is list and {*map(type, prompt)} <= {int})):
            raise RequestError("prompt must be text or token ids, or a list of either", "prompt")
    return prompts


@dataclass
class RequestDispatcher:
    pipeline: ChatPipeline
    defaults: RequestDefaults

    def _convert_options(self, request: OpenAiRequest) -> GenerationOptions:
        max_tokens = request.token_limit
        if max_tokens is None or max_tokens < 0:
            max_tokens = self.defaults.max_tokens
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        vocab_size = self.pipeline.model.decoder.architecture.vocab_size
        if (token := max(logit_bias, default=0)) >= vocab_size:
            error_message = (
                f"logit_bias names token {token}, outside the vocabulary of {vocab_size}"
            )
            raise RequestError(error_message, "logit_bias")
        return GenerationOptions(
            max_tokens,
            request.ignore_eos,
            {**self.defaults.sampling, **request.get_sampling()},
            request.n,
            request.stop,
            request.response_format.get_schema(),
            request.top_logprob_count,
            request.presence_penalty,
            request.frequency_penalty,
            logit_bias,
        )

    def _convert_chat(self, request: ChatRequest) -> ChatPrompt:
        tools, system = _get_callable_tools(request), self.defaults.system
        messages = [convert_message(message, i) for i, message in enumerate(request.messages)]
        if system is not None and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        chat_format = self.pipeline.model.text.get_chat_format(bool(tools))
        return ChatPrompt(
            messages,
            self.defaults.thinking,
            _get_template_variables(request, chat_format),
            tools,
            is_call_required=bool(tools) and request.tool_choice != "auto",
            allows_parallel_calls=request.parallel_tool_calls,
            streams_calls=request.stream,
            reply_prefix=request.reply_prefix if isinstance(request, TranslatedRequest) else "",
            max_reasoning_tokens=request.max_reasoning_tokens,
        )

    def count_prompt_tokens(self, request: ChatRequest, max_tokens: int) -> int:
        """Count up to `max_tokens`, which may exceed the context."""
        has_schema = request.response_format.get_schema() is not None
        prompt = self.pipeline.render_prompt(self._convert_chat(request), has_schema)
        return len(self.pipeline.model.text.encode_prompt(prompt, max_tokens))

    def start_request(self, request: OpenAiRequest) -> list[Choice]:
        options = self._convert_options(request)
        if isinstance(request, ChatRequest):
            if request.top_logprobs and not request.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
            return self.pipeline.start_chat(self._convert_chat(request), options)
        assert isinstance(request, CompletionRequest)
        if request.token_limit is None and options.max_tokens is None:
            options = options._replace(max_tokens=DEFAULT_COMPLETION_TOKENS)
        choices = self.pipeline.start_completion(prompts := _get_prompts(request), options)
        for index, choice in enumerate(choices if request.echo else ()):
            prompt = prompts[index // request.n]
            text = prompt if isinstance(prompt, str) else self.pipeline.model.text.decode(prompt)
            choice.echo_prompt(text, request.logprobs)
        return choices
