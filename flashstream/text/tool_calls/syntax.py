"""Declarative call syntaxes: fixed text around a name and its arguments.

Both the formatter and the grammars are derived from these descriptions.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from flashstream.text import markers as m
from flashstream.text.markers import Tags

NAME, INDEX, KEY = "{name}", "{index}", "{key}"  # the placeholders in a CallSyntax
# A colon separates namespaces. Before a digit it starts Kimi's call index instead.
TOOL_NAME = r"[\w.-]+(?::[A-Za-z_][\w.-]*)*"
BARE_KEY = r"[\w$@][\w$@. /-]{0,127}"


class ParsedCall(NamedTuple):
    name: str
    arguments: Any


class Notation(Enum):
    JSON = auto()
    GEMMA = auto()  # {key:<|"|>text<|"|>}
    PYTHON = auto()  # (key="text")


class ParameterTags(NamedTuple):
    """The tags around one argument. Strings are unquoted, and other values are JSON."""

    opener: str
    closer: str
    separator: str = "\n"
    json_opener: str | None = None  # for non-string values, if the tag declares the type


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def format_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) and key == key.strip() else _dump_json(key)


def format_gemma_value(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{format_key(key)}:{format_gemma_value(value[key])}" for key in value)
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(format_gemma_value, value)) + "]"
    if isinstance(value, str) and m.GEMMA_QUOTE not in value:
        return m.GEMMA_QUOTE + value + m.GEMMA_QUOTE
    return _dump_json(value)


def _format_python_argument(key: str, value: Any) -> str:
    return f"{format_key(key)}={value if isinstance(value, bool | None) else _dump_json(value)}"


def _format_parameter(tags: ParameterTags, key: str, value: Any) -> str:
    opener = tags.opener
    if not isinstance(value, str):
        opener, value = tags.json_opener or opener, _dump_json(value)
    return opener.replace(KEY, key) + value + tags.closer + tags.separator


def _format_arguments(notation: Notation | ParameterTags, arguments: Any) -> str:
    if notation is Notation.JSON or not isinstance(arguments, dict):
        return arguments if isinstance(arguments, str) else _dump_json(arguments)
    if isinstance(notation, ParameterTags):
        return "".join(_format_parameter(notation, *item) for item in arguments.items())
    if notation is Notation.GEMMA:
        return format_gemma_value(arguments)
    return "(" + ", ".join(_format_python_argument(*item) for item in arguments.items()) + ")"


@dataclass(frozen=True)
class CallSyntax:
    markers: Tags
    head: str
    notation: Notation | ParameterTags
    tail: str = ""
    separator: str | None = None  # None if each call has separate markers
    brackets: tuple[str, str] = ("", "")  # just inside the markers
    prefix: str = ""  # before the opening marker

    def format_calls(self, calls: Sequence[ParsedCall]) -> str:
        bodies = [
            self.head.replace(INDEX, str(index)).replace(NAME, call.name)
            + _format_arguments(self.notation, call.arguments)
            + self.tail
            for index, call in enumerate(calls)
        ]
        opener = self.prefix + self.markers.opener + self.brackets[0]
        closer = self.brackets[1] + self.markers.closer
        separator = closer + opener if self.separator is None else self.separator
        return opener + separator.join(bodies) + closer


def _build_glm_syntax(whitespace: str) -> CallSyntax:
    opener = m.GLM_KEY.opener + KEY + m.GLM_KEY.closer + whitespace + m.GLM_VALUE.opener
    tags = ParameterTags(opener, m.GLM_VALUE.closer, separator=whitespace)
    markers = Tags(m.TOOL_CALL, m.END_TOOL_CALL)
    return CallSyntax(markers, NAME + whitespace, tags, prefix=whitespace)


def _build_invoke_syntax(
    markers: Tags, prefix: str, tags: ParameterTags, leading_text: str = ""
) -> CallSyntax:
    head, tail = f'<{prefix}invoke name="{NAME}">\n', f"</{prefix}invoke>\n"
    return CallSyntax(
        markers, head, tags, tail, separator="", brackets=("\n", ""), prefix=leading_text
    )


QWEN_TAGS = ParameterTags(f"<parameter={KEY}>\n", "\n</parameter>")
_ATEM_TAGS = ParameterTags(f'<{m.ATEM}parameter name="{KEY}">', f"</{m.ATEM}parameter>")
_DSML_TAGS = ParameterTags(
    f'<{m.DSML}parameter name="{KEY}" string="true">',
    f"</{m.DSML}parameter>",
    json_opener=f'<{m.DSML}parameter name="{KEY}" string="false">',
)

DEEPSEEK_V3 = CallSyntax(
    m.DEEPSEEK_CALLS,
    f"{m.DEEPSEEK_CALL.opener}function{m.DEEPSEEK_SEPARATOR}{NAME}\n```json\n",
    Notation.JSON,
    tail=f"\n```{m.DEEPSEEK_CALL.closer}",
    separator="\n",
)
DEEPSEEK_V3_1 = CallSyntax(
    m.DEEPSEEK_CALLS,
    m.DEEPSEEK_CALL.opener + NAME + m.DEEPSEEK_SEPARATOR,
    Notation.JSON,
    tail=m.DEEPSEEK_CALL.closer,
    separator="",
)
DEEPSEEK_V3_2 = _build_invoke_syntax(m.DSML_FUNCTIONS, m.DSML, _DSML_TAGS, leading_text="\n\n")
DEEPSEEK_V4 = _build_invoke_syntax(m.DSML_TOOLS, m.DSML, _DSML_TAGS, leading_text="\n\n")
GEMMA = CallSyntax(m.GEMMA_CALL, f"call:{NAME}", Notation.GEMMA)
GLM_4_5, GLM_4_7 = _build_glm_syntax("\n"), _build_glm_syntax("")
KIMI = CallSyntax(
    m.KIMI_CALLS,
    f"{m.KIMI_CALL.opener}functions.{NAME}:{INDEX}{m.KIMI_SEPARATOR}",
    Notation.JSON,
    tail=m.KIMI_CALL.closer,
    separator="",
)
LFM = CallSyntax(m.LFM_CALLS, NAME, Notation.PYTHON, separator=", ", brackets=("[", "]"))
MUSE = _build_invoke_syntax(m.ATEM_CALLS, m.ATEM, _ATEM_TAGS)
