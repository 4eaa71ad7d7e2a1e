"""The pipeline for callers in this process: the Python API and the CLI."""

import json
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from flashstream.chat.answer import Answer
from flashstream.chat.choice import Choice
from flashstream.chat.pipeline import ChatPipeline
from flashstream.chat.request import ChatPrompt, GenerationOptions
from flashstream.errors import BudgetError, FlashStreamError
from flashstream.generation.arguments import require_type, validate_messages
from flashstream.model import Model
from flashstream.text.template import Message
from flashstream.utils.progress import ProgressCallback, ignore_progress
from flashstream.utils.sizes import MIB, format_size

SCHEMAS_BYTES = 12 * MIB  # pydantic, and the request classes
_SCHEMA_OPTIONS = ("stop", "tools", "tool_choice", "parallel_tool_calls", "response_format")


class ChatModel(Model):
    """A model that generates answers."""

    _schema_bytes = 0  # reserved for `schemas` and the matcher process

    @cached_property
    def _pipeline(self) -> ChatPipeline:
        proxy = weakref.proxy(self)  # a reference cycle would keep a dropped model open
        return ChatPipeline(
            proxy, lambda nbytes: proxy._reserve_for_schemas(nbytes), self.exit_stack
        )

    def _reserve_for_schemas(self, matcher_bytes: int) -> None:
        if (missing_bytes := SCHEMAS_BYTES + matcher_bytes - self._schema_bytes) > 0:
            if not self.reserve_memory(missing_bytes):
                size = format_size(missing_bytes)
                raise BudgetError(
                    f"following a schema takes {size} more than the budget can spare",
                    self.budget + missing_bytes,
                )
            self._schema_bytes += missing_bytes

    def _reserve_for_messages(self, messages: Sequence[Message]) -> AbstractContextManager[None]:
        return self.reserve_text_memory(sum(len(str(m.get("content"))) for m in messages))

    def encode_chat(self, messages: Sequence[Message], thinking: bool | None = None) -> list[int]:
        """Return the prompt tokens that `chat` would answer."""
        with self._reserve_for_messages(messages):
            prompt = self._pipeline.render_prompt(ChatPrompt(messages, thinking))
            return self.text.encode_prompt(prompt, self.context)

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        progress: ProgressCallback = ignore_progress,
        **sampling: Any,
    ) -> Answer:
        """Continue a text or a list of token ids. No chat template is applied."""
        if isinstance(prompt, str):
            with self.reserve_text_memory(len(prompt)):
                prompt = self.text.encode(prompt, self.context)
        options = GenerationOptions(max_tokens, ignore_eos, sampling)
        (choice,) = self._pipeline.start_completion([prompt], options)
        return Answer(choice, self.run_steps(choice.sequence, progress), per_token=True)

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        system: str | None = None,
        thinking: bool | None = None,
        max_tokens: int | None = None,
        ignore_eos: bool = False,
        progress: ProgressCallback = ignore_progress,
        **options: Any,
    ) -> Answer:
        """Answer a conversation of {"role", "content"} messages, or one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        validate_messages(messages)
        if thinking is not None:
            require_type("thinking", thinking, bool)
        if system is not None:
            require_type("system", system, str)
            if messages[0]["role"] in ("system", "developer"):
                raise FlashStreamError("the messages have a system message already")
            messages = [{"role": "system", "content": system}, *messages]
        fields = {name: options.pop(name, None) for name in _SCHEMA_OPTIONS}
        needs_schemas = any(fields.values()) or any(m.get("tool_calls") for m in messages)
        generation = GenerationOptions(max_tokens, ignore_eos, options)
        if needs_schemas:
            request = {"messages": list(messages), **fields}
            choice = self._start_request(request, thinking, generation)
        elif self.text.has_template:
            with self._reserve_for_messages(messages):
                (choice,) = self._pipeline.start_chat(ChatPrompt(messages, thinking), generation)
        else:
            tokens = self.encode_chat(messages, thinking)
            (choice,) = self._pipeline.start_completion([tokens], generation)
        return Answer(choice, self.run_steps(choice.sequence, progress), not needs_schemas)

    def _start_request(
        self, fields: dict[str, Any], thinking: bool | None, options: GenerationOptions
    ) -> Choice:
        """Validate `fields` as the server validates the body of a chat completion request."""
        try:
            body = json.dumps(fields | {"ignore_eos": options.ignore_eos}).encode()
        except (TypeError, ValueError) as error:
            raise FlashStreamError(f"messages, tools and schemas must be JSON: {error}") from None
        self._reserve_for_schemas(0)
        from flashstream.chat.schemas.base import parse_body
        from flashstream.chat.schemas.dispatch import RequestDefaults, RequestDispatcher
        from flashstream.chat.schemas.openai_request import ChatRequest

        defaults = RequestDefaults(None, options.max_tokens, options.sampling, thinking)
        with self.reserve_text_memory(len(body)):
            request = parse_body(ChatRequest, body)
            return RequestDispatcher(self._pipeline, defaults).start_request(request)[0]
