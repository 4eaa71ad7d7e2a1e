"""Parse the arguments of a call in Python's syntax, which LFM2 uses.

Gemma 4 sometimes generates it too, with `=` or `:` after each key.
"""

import re
from collections.abc import Set
from typing import Any

from flashstream.text.markers import INCOMPLETE
from flashstream.text.tool_calls import lenient_json
from flashstream.text.tool_calls.syntax import BARE_KEY, TOOL_NAME

CALL_START = re.compile(rf":?({TOOL_NAME})\(")
_KEY = re.compile(rf'\s*(?:({BARE_KEY})|("(?:[^"\\]|\\.)*+"))\s*[=:]\s*')
_END_OF_VALUE = re.compile(r"\s*(?:,|(?=\)))")
_END = re.compile(r"\s*\)")
# Some templates escape nothing, so a quote ends the string only before another argument or call.
_UNESCAPED = re.compile(r"""(['"])(.*?)\1(?=, [\w.-]+=|\)(?:\]|, [\w.-]+\())""", re.DOTALL)


def _parse_argument_value(text: str, start: int) -> tuple[Any, int]:
    value, end = lenient_json.parse_value(text, start, is_truncated=True)
    if text.endswith(INCOMPLETE, start, end):
        return value, end
    if not _END_OF_VALUE.match(text, end) and (match := _UNESCAPED.match(text, start)):
        value, end = match[2], match.end()
    if not (separator := _END_OF_VALUE.match(text, end)):
        raise ValueError("text follows the value")
    return value, separator.end()


def parse_arguments(
    text: str, offset: int, parameter_names: Set[str]
) -> tuple[dict[str, Any], int]:
    """Return the arguments at `offset` and the call's end offset, or raise ValueError."""
    arguments = dict[str, Any]()
    if text.startswith("{", offset):  # all the arguments, as one positional object
        arguments, offset = _parse_argument_value(text, offset)
        if not (isinstance(arguments, dict) and arguments.keys() <= parameter_names):
            raise ValueError("a positional argument names no parameter")
    while key := _KEY.match(text, offset):
        name = key[1].rstrip() if key[1] else lenient_json.loads(key[2])
        arguments[name], offset = _parse_argument_value(text, key.end())
    if text.endswith(INCOMPLETE, 0, offset):
        return arguments, offset
    if not (end := _END.match(text, offset)):
        raise ValueError("the call is unfinished")
    return arguments, end.end()
