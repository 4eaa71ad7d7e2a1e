"""Render any conversation as a prompt, adapting it to what the chat template supports."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from flashstream.errors import FlashStreamError
from flashstream.text import message_adapters as adapters
from flashstream.text import template_features as probes
from flashstream.text.dialects import CallForm, Dialect
from flashstream.text.efforts import DISABLED_NAMES, LEVELS, EffortLevels
from flashstream.text.message_adapters import Message, Messages, Tool
from flashstream.text.template import ChatTemplate
from flashstream.text.tool_calls.syntax import GEMMA, KIMI


class ChatFormat:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], added_tokens: Collection[str] = ()
    ) -> None:
        self._template = ChatTemplate(source, special_tokens)
        self._features = probes.TemplateFeatures(self._template, added_tokens)

    @property
    def dialect(self) -> Dialect:
        return self._features.dialect

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the template reads, and the standard names of its aliases."""
        return self._template.find_variables() | self._features.setting_aliases.keys()

    @property
    def supports_reasoning(self) -> bool:
        has_markers = self.dialect.template_reasoning_tags or self.dialect.answer_header
        return bool(has_markers or self.variables & probes.REASONING_SETTINGS.keys())

    @cached_property
    def call_separator(self) -> str | None:
        """The whitespace that the template puts between a reply's text and its calls.

        Any other whitespace that the model generates must stay in the text, so that the next prompt
        reproduces the reply exactly. None if the template strips it anyway.
        """
        reply, *results = probes.create_calls(probes.SECOND)
        messages = [probes.USER, {**reply, "content": probes.FIRST + "\t"}, *results]
        try:
            match = re.search(rf"{probes.FIRST}\t(\s*)", self.render(messages, [probes.TOOL]))
        except FlashStreamError:
            return None
        return match[1] if match else None

    def _add_aliases(self, variables: dict[str, Any]) -> dict[str, Any]:
        aliases = self._features.setting_aliases.items()
        return {alias: variables[name] for name, alias in aliases if name in variables} | variables

    @cached_property
    def _effort_levels(self) -> EffortLevels:
        def render_effort(effort: str) -> str | None:
            settings = {"reasoning_effort": effort, "enable_thinking": effort not in DISABLED_NAMES}
            return self._template.try_render([probes.USER], **self._add_aliases(settings))

        return EffortLevels.detect(render_effort, self.dialect.call_form is CallForm.CHANNELS)

    def _resolve_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Replace `reasoning_effort` with a supported level that agrees with `enable_thinking`."""
        effort = variables.get("reasoning_effort")
        if effort not in (*LEVELS, *DISABLED_NAMES) or "reasoning_effort" not in self.variables:
            return variables
        supported, resolved = self._effort_levels, dict(variables)
        if "enable_thinking" not in self.variables:
            is_disabled = effort in DISABLED_NAMES and supported.disabled_name is not None
        else:
            is_disabled = resolved.setdefault("enable_thinking", effort in LEVELS) is False
        del resolved["reasoning_effort"]
        level = supported.disabled_name if is_disabled else supported.find_nearest(effort)
        return resolved | {"reasoning_effort": level} if level else resolved

    def _adapt_calls(self, messages: Messages, force_text: bool) -> Messages:
        """With `force_text`, convert calls and results to text even if the template has them."""
        features = self._features
        if not any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            return messages
        if not features.supports_unpaired_results:
            messages = adapters.convert_unpaired_results(messages)
        if self.dialect.syntax is KIMI:
            messages = adapters.number_call_ids(messages, across_messages=features.renders_call_ids)
        if features.needs_calls_as_text or force_text or not features.supports_calls:
            messages = adapters.convert_calls_to_text(messages, self.dialect)
        elif not features.supports_parallel_calls:
            messages = adapters.split_parallel_calls(messages)
        if (force_text and not features.needs_calls_as_text) or not features.supports_results:
            return adapters.convert_results_to_text(messages)
        keeps_ids = features.needs_calls_as_text or features.supports_any_call_id
        return messages if keeps_ids else adapters.shorten_call_ids(messages)

    def _adapt_system_messages(self, messages: Messages) -> Messages:
        roles = [message["role"] for message in messages]
        if "system" not in roles:
            return messages
        if "system" in roles[1:] and not self._features.supports_late_system:
            messages = adapters.convert_late_system_messages(messages)
        if not self._features.supports_system:
            return adapters.move_system_to_user(messages)
        if roles[-1] == "tool" and not self._features.keeps_system_after_results:
            return adapters.move_system_to_user(messages, user_index=-1)
        return messages

    def _iter_candidates(
        self, messages: Messages, tools: Sequence[Tool]
    ) -> Iterator[tuple[Messages, Sequence[Tool] | None]]:
        """Yield messages and tools to try, from the least modified to the most."""
        if not tools or self._features.supports_tools:
            adapted = self._adapt_system_messages(self._adapt_calls(messages, force_text=False))
            yield adapted, tools or None
            if filled_tools := list(map(adapters.fill_tool_defaults, tools)) or None:
                yield adapted, filled_tools
            yield adapters.alternate_roles(adapters.merge_system_messages(adapted)), filled_tools
        if tools:
            messages = adapters.describe_tools(messages, tools, self.dialect)
        adapted = self._adapt_system_messages(self._adapt_calls(messages, force_text=True))
        yield adapted, None
        yield adapters.alternate_roles(adapted), None
        yield adapters.add_empty_reasoning(adapters.move_system_to_user(adapted)), None

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        """Render the first adaptation that the template accepts, or raise its first error."""
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise FlashStreamError("each message must be a mapping with a role")
        variables, errors = self._add_aliases(self._resolve_effort(variables)), []
        messages = adapters.replace_role(messages, "developer", "system")
        candidates = self._iter_candidates(adapters.convert_content_parts(messages), tools)
        for adapted, adapted_tools in candidates:
            try:
                prompt = self._template.render(adapted, tools=adapted_tools, **variables)
            except FlashStreamError as error:
                errors.append(error)
                continue
            if self.dialect.syntax is GEMMA and adapted and adapted[-1]["role"] == "tool":
                return adapters.reopen_model_turn(prompt)
            return prompt
        raise errors[0]
