"""Parse the arguments of a call that encloses each unquoted value in tags."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from flashstream.text.markers import ATEM, DSML, END_TOOL_CALL, GLM_KEY, GLM_VALUE, INCOMPLETE, Tags
from flashstream.text.tool_calls import lenient_json
from flashstream.text.tool_calls.argument_types import ParameterSchema
from flashstream.text.tool_calls.syntax import TOOL_NAME

FUNCTION_OPENERS = ("<function=", f"<{DSML}invoke", f"<{ATEM}invoke")


class TagStyle(NamedTuple):
    function: re.Pattern[str]
    parameter: re.Pattern[str]
    parameter_tags: Tags
    end_of_value: re.Pattern[str]  # uses lookahead, since a value may contain any tag
    fallback_end: re.Pattern[str]
    end_of_function: re.Pattern[str]
    endings: tuple[str, ...]  # of a complete call
    padding: str = ""  # after a value


def _build_style(function: str, parameter: str, tags: Tags, ending: str) -> TagStyle:
    return TagStyle(
        re.compile(function),
        re.compile(rf"\s*{tags.opener}{parameter}"),
        tags,
        re.compile(rf"{tags.closer}(?=\s*(?:{tags.opener}|{ending}|\Z))"),
        re.compile(rf"{tags.closer}|(?={ending})"),
        re.compile(rf"\s*{ending}"),
        (ending,),
    )


def _build_invoke_style(prefix: str) -> TagStyle:
    return _build_style(
        rf'<{prefix}invoke\s+name="({TOOL_NAME})"\s*>',
        r'\s+name="([^"\n]+)"(?:\s+string="(?P<is_string>true|false)")?\s*>',
        Tags(f"<{prefix}parameter", f"</{prefix}parameter>"),
        f"</{prefix}invoke>",
    )


_QWEN = TagStyle(
    re.compile(rf"""<function=\s*["']?({TOOL_NAME})["']?\s*>?\s*"""),
    re.compile(r"""\s*<parameter=\s*["']?([^>\n]+?)["']?\s*>(?:\r?\n)?"""),
    Tags("<parameter=", "</parameter>"),
    re.compile(
        r"</parameter>(?=\s*(?:<parameter=|</function>|</?tool_call>|<function=|\Z))"
        r"|(?=^<parameter=(?P<next>[^>\n]+)>)"
        r"|(?=</function>\s*(?:</tool_call>\s*)?(?:<tool_call>\s*)?<function=)",
        re.MULTILINE,
    ),
    re.compile(r"</parameter>|(?=</function>|</tool_call>)"),
    re.compile(r"\s*(?:</function>|(?=</tool_call>|<tool_call>|<function=))"),
    ("</function>", END_TOOL_CALL),
    padding="\n",
)
_GLM = _build_style(
    rf"({TOOL_NAME})\s*(?={GLM_KEY.opener}|{END_TOOL_CALL})",
    rf"([^<\n]+){GLM_KEY.closer}\s*{GLM_VALUE.opener}",
    Tags(GLM_KEY.opener, GLM_VALUE.closer),
    END_TOOL_CALL,
)
STYLES = (_QWEN, _GLM, _build_invoke_style(DSML), _build_invoke_style(ATEM))


def has_unclosed_parameter(text: str) -> bool:
    pairs = (style.parameter_tags for style in STYLES)
    return any(text.rfind(opener) > text.rfind(closer) for opener, closer in pairs)


def _convert_value(tag: re.Match[str], text: str, parameters: ParameterSchema) -> Any:
    """Convert `text` to the type that DeepSeek's `tag` declares, or else that the schema does."""
    is_string = tag.groupdict().get("is_string")
    if is_string is None:
        return parameters.parse_argument(tag[1], text)
    with suppress(ValueError):
        return text if is_string == "true" else lenient_json.loads(text)
    return INCOMPLETE if text.endswith(INCOMPLETE) else text


class TagParser:
    def __init__(self, style: TagStyle, text: str, is_truncated: bool) -> None:
        self._style, self._text, self._is_truncated = style, text, is_truncated

    def parse_arguments(
        self, offset: int, parameters: ParameterSchema
    ) -> tuple[dict[str, Any], int]:
        """Return the arguments at `offset` and the call's end offset, or raise ValueError."""
        style, text, arguments = self._style, self._text, dict[str, Any]()
        if text.startswith("{", offset):
            arguments, offset = lenient_json.parse_value(text, offset, self._is_truncated)
            closer = style.end_of_function.match(text, offset)
            return arguments, closer.end() if closer else offset
        while tag := style.parameter.match(text, offset):
            value, offset = self._parse_value(tag.end(), parameters.names, {tag[1], *arguments})
            arguments[tag[1]] = _convert_value(tag, value, parameters)
        if closer := style.end_of_function.match(text, offset):
            return arguments, closer.end()
        lacks_arguments = not arguments and (parameters.names or offset < len(text))
        has_unparsed_parameter = text.find(style.parameter_tags.opener, offset) >= 0
        if self._is_truncated or lacks_arguments or has_unparsed_parameter:
            raise ValueError("the call is unfinished")
        return arguments, offset

    def _parse_value(self, start: int, names: set[str], parsed_names: set[str]) -> tuple[str, int]:
        """Return a parameter's text, and the offset of the next tag."""
        style, text = self._style, self._text

        def is_end(match: re.Match[str]) -> bool:
            name = match.groupdict().get("next")
            return name is None or (name not in parsed_names and (name in names or not names))

        end = next(filter(is_end, style.end_of_value.finditer(text, start)), None)
        if not end and (not self._is_truncated or text.rstrip().endswith(style.endings)):
            end = style.fallback_end.search(text, start)
            if end and text.endswith(INCOMPLETE):
                raise ValueError("the end of the value is ambiguous until more text arrives")
        value_end, next_start = end.span() if end else (len(text),) * 2
        return text[start:value_end].removesuffix(style.padding), next_start
