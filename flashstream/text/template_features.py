"""Detect what a chat template supports, by rendering probe conversations with it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from flashstream.text.dialects import Dialect
from flashstream.text.message_adapters import Messages, convert_calls_to_text, create_message
from flashstream.text.template import ChatTemplate

# Sentinels to search for in the rendered prompt.
FIRST, SECOND, _RESULT, _TOOL_NAME = "probe_first", "probe_second", "probe_result", "probe_tool"
USER, _SYSTEM = create_message("user", "Hello"), create_message("system", SECOND)
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": _TOOL_NAME, "description": "Looks", "parameters": _PARAMETERS}
TOOL = {"type": "function", "function": _FUNCTION}
# For each setting: its aliases (in DeepSeek V3.1; in Muse-Glimmer and Kimi K3), and two values.
REASONING_SETTINGS: dict[str, tuple[Sequence[str], Sequence[Any]]] = {
    "enable_thinking": (["thinking"], (True, False)),
    "reasoning_effort": (["reasoning_strength", "thinking_effort"], ("low", "high")),
}


def create_calls(*values: str, id_prefix: str = "abcdefgh") -> Messages:
    """Return an assistant message with one call for each of `values`, then their results."""
    calls = [
        {"id": f"{id_prefix}{index}", "type": "function"}
        | {"function": {"name": "look", "arguments": {"a": value}}}
        for index, value in enumerate(values)
    ]
    results = [{**create_message("tool", _RESULT), "tool_call_id": call["id"]} for call in calls]
    return [{**create_message("assistant", ""), "tool_calls": calls}, *results]


class TemplateFeatures:
    """Each property runs its probe on first use."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template, self._added_tokens = template, added_tokens

    def _can_render(self, messages: Messages, *texts: str) -> bool:
        """Return whether the template accepts `messages` and renders all of `texts`."""
        for tools in ([TOOL], None):
            if (prompt := self._template.try_render(messages, tools=tools)) is not None:
                return all(text in prompt for text in texts)
        return False

    def _is_setting(self, name: str, values: Sequence[Any]) -> bool:
        """Return whether `name` affects the prompt: it could also be a template's local."""
        prompts = {self._template.try_render([USER], **{name: value}) for value in values}
        return None not in prompts and len(prompts) > 1

    @cached_property
    def setting_aliases(self) -> dict[str, str]:
        """The template's name for each setting that it does not read by its standard name."""
        variables = self._template.find_variables()
        return {
            name: alias
            for name, (aliases, values) in REASONING_SETTINGS.items()
            for alias in aliases
            if name not in variables and alias in variables and self._is_setting(alias, values)
        }

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.from_template(self._template.source, self.supports_tools, self._added_tokens)

    @cached_property
    def supports_tools(self) -> bool:
        return self._can_render([USER], _TOOL_NAME)

    @cached_property
    def supports_calls(self) -> bool:
        return self._can_render([USER, *create_calls(FIRST)], FIRST)

    @cached_property
    def supports_parallel_calls(self) -> bool:
        return self._can_render([USER, *create_calls(FIRST, SECOND)], FIRST, SECOND)

    @cached_property
    def supports_any_call_id(self) -> bool:
        return self._can_render([USER, *create_calls(FIRST, id_prefix="call_made_by_a_client")])

    @cached_property
    def renders_call_ids(self) -> bool:
        return self._can_render([USER, create_calls(FIRST, id_prefix=SECOND)[0]], SECOND)

    @cached_property
    def needs_calls_as_text(self) -> bool:
        """Whether calls must be formatted in the dialect's syntax. Results may still render."""
        return bool(self.dialect.syntax) and not (self.supports_tools and self.supports_calls)

    @cached_property
    def _call_and_result(self) -> Messages:
        calls = create_calls(FIRST)
        return convert_calls_to_text(calls, self.dialect) if self.needs_calls_as_text else calls

    @cached_property
    def supports_results(self) -> bool:
        return self._can_render([USER, *self._call_and_result], _RESULT)

    @cached_property
    def supports_unpaired_results(self) -> bool:
        return self._can_render([USER, create_calls(FIRST)[1]], _RESULT)

    @cached_property
    def supports_system(self) -> bool:
        # If the template rejects every conversation, the system role is not the cause.
        return self._can_render([_SYSTEM, USER], SECOND) or not self._can_render([USER])

    @cached_property
    def supports_late_system(self) -> bool:
        turns = [USER, create_message("assistant", "Hello"), _SYSTEM, USER]
        return self._can_render([create_message("system", FIRST), *turns], FIRST, SECOND)

    @cached_property
    def keeps_system_after_results(self) -> bool:
        return self._can_render([_SYSTEM, USER, *self._call_and_result], SECOND)
