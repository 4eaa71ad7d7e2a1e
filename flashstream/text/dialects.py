"""Detect from a chat template how its model marks reasoning and tool calls."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from flashstream.text import markers as m
from flashstream.text.markers import Tags
from flashstream.text.tool_calls import syntax
from flashstream.text.tool_calls.syntax import CallSyntax, ParsedCall


class CallForm(Enum):
    JSON = auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>
    JSON_LIST = auto()  # a marker, and a list of such objects
    BARE_JSON = auto()  # {"name": ..., "parameters": ...}
    NAME_FIRST = auto()  # [TOOL_CALLS]name[ARGS]{...}
    TAGS = auto()  # <tool_call><function=name><parameter=key>...
    CHANNELS = auto()  # a message to=functions.name
    CUSTOM_SYNTAX = auto()  # defined by a CallSyntax


def _detect_call_form(template: str, supports_tools: bool) -> tuple[CallForm, str]:
    if m.CHANNEL in template:
        return CallForm.CHANNELS, ""
    if "<parameter=" in template:
        return CallForm.TAGS, m.TOOL_CALL
    if m.MISTRAL_CALLS in template:
        return CallForm.NAME_FIRST if m.ARGS in template else CallForm.JSON_LIST, m.MISTRAL_CALLS
    if m.GRANITE_CALLS in template:
        return CallForm.JSON_LIST, m.GRANITE_CALLS
    if supports_tools and m.TOOL_CALL not in template:
        return CallForm.BARE_JSON, ""
    return CallForm.JSON, m.TOOL_CALL


# The first syntax whose fragments are all in a template applies.
_SYNTAX_SIGNATURES = (
    (syntax.DEEPSEEK_V3_2, [m.DSML, "function_calls>"]),
    (syntax.DEEPSEEK_V4, [m.DSML, "tool_calls>"]),
    (syntax.DEEPSEEK_V3, [m.DEEPSEEK_CALLS.opener, "```json"]),
    (syntax.DEEPSEEK_V3_1, [m.DEEPSEEK_CALLS.opener]),
    (syntax.GEMMA, [m.GEMMA_CALL.opener]),
    (syntax.GLM_4_5, [m.GLM_KEY.closer + "\n"]),
    (syntax.GLM_4_7, [m.GLM_KEY.closer]),
    (syntax.KIMI, [m.KIMI_CALLS.opener]),
    (syntax.LFM, [m.LFM_CALLS.opener]),
    (syntax.LFM, ["List of tools: ", "<|im_start|>"]),  # some templates render no calls
    (syntax.MUSE, [m.ATEM_CALLS.opener]),
)


def _detect_syntax(template: str, added_tokens: Collection[str]) -> CallSyntax | None:
    for candidate, signature in _SYNTAX_SIGNATURES:
        if all(fragment in template for fragment in signature):
            # R1's distils have DeepSeek's template, but not its tokens or its training in calls.
            is_distil = candidate.markers == m.DEEPSEEK_CALLS and signature[0] not in added_tokens
            return None if is_distil else candidate
    return None


@dataclass(frozen=True)
class Dialect:
    call_form: CallForm
    call_opener: str
    syntax: CallSyntax | None  # only for CallForm.CUSTOM_SYNTAX
    template_reasoning_tags: tuple[Tags, ...]
    answer_tags: Tags | None

    @classmethod
    def from_template(
        cls, template: str, supports_tools: bool, added_tokens: Collection[str]
    ) -> "Dialect":
        known_tags = (m.THINK, m.MISTRAL_THINK, m.GRANITE_THINK, m.GEMMA_THINK)
        form, opener = _detect_call_form(template, supports_tools)
        if syntax := _detect_syntax(template, added_tokens):
            form, opener = CallForm.CUSTOM_SYNTAX, syntax.markers.opener
        reasoning_tags = tuple(tags for tags in known_tags if any(tag in template for tag in tags))
        answer_tags = m.GRANITE_RESPONSE if m.GRANITE_RESPONSE.opener in template else None
        return cls(form, opener, syntax, reasoning_tags, answer_tags)

    @property
    def answer_header(self) -> str | None:
        """The header of the answer's message, if a reply consists of messages."""
        if self.syntax is syntax.MUSE:
            return m.TO_USER + m.MESSAGE
        return f"{m.CHANNEL}final{m.MESSAGE}" if self.call_form is CallForm.CHANNELS else None

    @property
    def reasoning_tags(self) -> list[Tags]:
        """The template's tags and the common ones, which a fine-tuned model may use regardless."""
        return list(dict.fromkeys([*self.template_reasoning_tags, m.THINK, m.MISTRAL_THINK]))

    def get_markers(self, include_calls: bool) -> set[str]:
        """Return the markers that the reply parser must see, even if they are special tokens."""
        markers = {tag for tags in self.reasoning_tags for tag in tags}
        markers.update(m.CHANNEL_MARKERS if self.answer_header else ())
        markers.update([m.GEMMA_CHANNEL] if m.GEMMA_THINK in self.template_reasoning_tags else ())
        return markers.union(m.CALL_MARKERS if include_calls else ())

    def find_open_reasoning(self, prompt: str) -> Tags | None:
        """Return the reasoning tags whose opener ends `prompt`, if any."""
        stripped_prompt = prompt.rstrip()
        matches = (tags for tags in self.reasoning_tags if stripped_prompt.endswith(tags.opener))
        return next(matches, None)

    def get_reasoning_closer(self, prompt: str) -> str:
        """Return the text to append to `prompt` so that the reply starts outside reasoning."""
        tags = self.find_open_reasoning(prompt)
        return f"\n{tags.closer}\n\n" if tags else ""

    def get_answer_prefix(self, prompt: str) -> str:
        """Return the text to append to `prompt` so that the answer comes next."""
        return self.answer_header or self.get_reasoning_closer(prompt)

    def format_calls(self, calls: Sequence[ParsedCall]) -> str:
        """Format `calls` as text, for a template that cannot render them."""
        if self.syntax:
            return self.syntax.format_calls(calls)
        objects = [json.dumps(call._asdict(), ensure_ascii=False) for call in calls]
        if self.call_form is CallForm.JSON_LIST:
            return f"{self.call_opener}[{', '.join(objects)}]"
        if self.call_form is CallForm.BARE_JSON:
            return "\n".join(objects)
        return "\n".join(f"{m.TOOL_CALL}\n{call_json}\n{m.END_TOOL_CALL}" for call_json in objects)
