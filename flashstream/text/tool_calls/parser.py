"""Parse one tool call, in any of the supported forms."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flashstream.text.json_schema import Schema
from flashstream.text.markers import DEEPSEEK_SEPARATOR, INCOMPLETE, KIMI_SEPARATOR
from flashstream.text.tool_calls import lenient_json, python_parser, tag_parser
from flashstream.text.tool_calls.argument_types import ParameterSchema, restore_padded_strings
from flashstream.text.tool_calls.deltas import serialize_arguments
from flashstream.text.tool_calls.syntax import TOOL_NAME, ParsedCall

ToolSchemas = Mapping[str, Schema]  # each tool's parameter schema, by name
CallValidator = Callable[[ParsedCall], bool]

_NAME_FIRST = re.compile(
    rf"(?:function{DEEPSEEK_SEPARATOR}|:)?({TOOL_NAME})\s*(?:\[CALL_ID\]\s*\w*|:\d+\s*)?"
    rf"(?:\[ARGS\]|{DEEPSEEK_SEPARATOR}|{re.escape(KIMI_SEPARATOR)})?"
    r"""\s*(?:```(?:json)?\s*)?(?=[{"])"""
)
_MAX_NAME_SEGMENTS = 8
_NAMESPACE_SEPARATORS = (":", "__", ".", "_", "-")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


class ParseResult(NamedTuple):
    call: ParsedCall | None  # None if the text is well formed, but no valid call of a known tool
    end: int


def _parse_object(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        arguments = lenient_json.loads(arguments.strip() or "{}")
    if not isinstance(arguments, dict | None):
        raise ValueError("the arguments are not an object")
    return arguments or {}


class CallParser:
    def __init__(
        self, text: str, tools: ToolSchemas, is_truncated: bool, validate_call: CallValidator | None
    ) -> None:
        """`is_truncated` means that `text` ended without an end token."""
        self.text, self.is_truncated = text, is_truncated
        self._tools, self._validate_call = tools, validate_call

    def parse_call(self, start: int, has_marker: bool) -> ParseResult:
        """Parse the call at `start`, or raise ValueError if it is malformed.

        Without `has_marker`, only JSON that is unambiguously a call is accepted.
        """
        for style in tag_parser.STYLES if has_marker else ():
            if match := style.function.match(self.text, start):
                return self._parse_tagged_call(style, match[1], match.end())
        if has_marker and (match := python_parser.CALL_START.match(self.text, start)):
            names = self._get_parameters(match[1]).names
            arguments, end = python_parser.parse_arguments(self.text, match.end(), names)
            return ParseResult(self._create_call(match[1], arguments), end)
        if self.text.startswith("{", start):
            value, end = lenient_json.parse_value(self.text, start, self.is_truncated)
            return ParseResult(self._convert_object(_parse_object(value), has_marker), end)
        if has_marker and (match := _NAME_FIRST.match(self.text, start)):
            arguments, end = lenient_json.parse_value(self.text, match.end(), self.is_truncated)
            return ParseResult(self._create_call(match[1], arguments), end)
        raise ValueError("no call starts here")

    def _resolve_name(self, name: str) -> str | None:
        """Return the tool that `name` refers to, keeping as many of its namespaces as match."""
        segments = name.split(":")[-_MAX_NAME_SEGMENTS:]
        candidates = (
            separator.join(segments[start:])
            for start in range(len(segments))
            for separator in _NAMESPACE_SEPARATORS
        )
        for candidate in (name, *candidates):
            # In Muse-Glimmer's template, the namespace is the name itself.
            for prefix in ("", "functions.", candidate.rpartition(".")[2] + "."):
                if (tool := candidate.removeprefix(prefix)) in self._tools:
                    return tool
        return None

    def _get_parameters(self, name: str) -> ParameterSchema:
        return ParameterSchema(self._tools.get(self._resolve_name(name) or name, {}))

    def _create_call(self, name: Any, arguments: Any) -> ParsedCall | None:
        if not isinstance(name, str) or not (tool := self._resolve_name(name)):
            return None
        call = ParsedCall(tool, restore_padded_strings(_parse_object(arguments), self._tools[tool]))
        is_partial = self.text.endswith(INCOMPLETE) and INCOMPLETE in serialize_arguments(call)
        return call if is_partial or not self._validate_call or self._validate_call(call) else None

    def _convert_object(self, value: dict[str, Any], has_marker: bool) -> ParsedCall | None:
        if isinstance(value.get("function"), dict):
            value = value["function"]
        name = value.get("name", value.get("function"))
        if not has_marker and "description" in value:  # a tool's definition
            return None
        for key in _ARGUMENT_KEYS if has_marker else _ARGUMENT_KEYS[:2]:
            if key in value:
                return self._create_call(name, value[key])
        if INCOMPLETE in json.dumps(value, ensure_ascii=False):  # an arguments key may follow
            return None
        # Any arguments are inline, next to the name.
        name_fields = [("name", name), ("function", name), ("type", "function")]
        inline_arguments = {
            key: item for key, item in value.items() if (key, item) not in name_fields
        }
        if inline_arguments and not has_marker:
            return None
        return self._create_call(name, inline_arguments)

    def _parse_tagged_call(self, style: tag_parser.TagStyle, name: str, offset: int) -> ParseResult:
        parser = tag_parser.TagParser(style, self.text, self.is_truncated)
        arguments, end = parser.parse_arguments(offset, self._get_parameters(name))
        return ParseResult(self._create_call(name, arguments), end)
