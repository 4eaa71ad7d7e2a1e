"""Render a chat template in Jinja's sandbox, with the globals that transformers provides."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flashstream.errors import FlashStreamError
from flashstream.text.message_adapters import Message


class _GenerationTag(Extension):
    """Ignores `{% generation %}`, which only marks text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        extensions = ("jinja2.ext.loopcontrols", _GenerationTag)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        self.source = source
        environment.filters["tojson"] = _to_json
        functions = {
            "raise_exception": _raise_template_error,
            "strftime_now": lambda date_format: datetime.now().strftime(date_format),
        }
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except TemplateError as error:
            raise FlashStreamError(f"the model's chat template is invalid: {error}") from error

    def find_variables(self) -> set[str]:
        return meta.find_undeclared_variables(self._template.environment.parse(self.source))

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template can raise any exception
            raise FlashStreamError(f"the chat template rejected the messages: {error}") from error

    def try_render(self, messages: Sequence[Message], **variables: Any) -> str | None:
        """Return None if the template rejects `messages` or `variables`."""
        try:
            return self.render(messages, **variables)
        except FlashStreamError:
            return None
