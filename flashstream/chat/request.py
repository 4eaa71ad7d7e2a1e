"""The pipeline's input, independent of any protocol and already validated."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flashstream.text.template import Message

NO_PARAMETERS = {"type": "object", "properties": {}}  # the schema of a tool that declares none
# Clients send these variables to every model, whether or not its template reads them.
THINKING_SWITCHES = {"enable_thinking", "thinking", "preserve_thinking", "clear_thinking"}


class GenerationOptions(NamedTuple):
    """The settings that all the choices of a chat or a completion share."""

    max_tokens: int | None = None
    ignore_eos: bool = False
    sampling: Mapping[str, Any] = {}  # keyword arguments of `Model.resolve_sampling`
    choices_per_prompt: int = 1
    stop_strings: Sequence[str] = ()
    answer_schema: dict[str, Any] | None = None  # the JSON schema of an answer that is no call
    top_logprobs: int | None = None  # alternatives for each token; None reports no logprobs
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = {}


class ChatPrompt(NamedTuple):
    """A conversation, and the form that its reply may take."""

    messages: Sequence[Message]
    thinking: bool | None = None  # unless `template_variables` sets it; None is the template's own
    template_variables: Mapping[str, Any] = {}
    tools: Sequence[Mapping[str, Any]] = ()  # the callable ones, in OpenAI's form
    is_call_required: bool = False
    allows_parallel_calls: bool = True
    streams_calls: bool = False  # if False, each call is one delta at the end of the reply
    reply_prefix: str = ""  # the start of the answer, which the model continues
    max_reasoning_tokens: int | None = None
