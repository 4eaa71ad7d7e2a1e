"""Parse JSON that has trailing commas, Python's or Gemma's literals, or unclosed brackets."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Self

from flashstream.text.markers import GEMMA_QUOTE, INCOMPLETE
from flashstream.text.surrogates import replace_surrogate_escapes
from flashstream.text.tool_calls.syntax import BARE_KEY

_OPEN_END = rf"(?<={INCOMPLETE})\Z"
_STRING = rf""""(?:[^"\\]++|\\.)*+(?:"|{_OPEN_END})|'(?:[^'\\]++|\\.)*+(?:'|{_OPEN_END})"""
_TRIPLE_QUOTE = "\"{3}|'{3}"
_QUOTE = re.escape(GEMMA_QUOTE)
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<prefix>[rR])?(?:
            (?P<triple>{_TRIPLE_QUOTE})(?P<long_string>(?:[^\\]|\\.)*?)(?:(?P=triple)|{_OPEN_END})
          | (?P<string>{_STRING})
        )
      | {_QUOTE}(?P<verbatim>.*?)(?:{_QUOTE}|{_OPEN_END})
      | (?P<incomplete>{INCOMPLETE})
      | (?P<key>(?>{BARE_KEY})(?=\s*:))
      | (?P<number>[-+]?\.?\d[\w.+-]*+)
      | (?P<scalar>true|false|null|True|False|None)
      | (?P<punctuation>[][(){{}}:,])
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|.)|"', re.DOTALL)
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MAX_DEPTH = 128
# A value with missing closing brackets must be followed by a marker, a code fence or nothing.
_AFTER_VALUE = re.compile(r"\s*(?:<|```|\Z)")


class PaddedInteger(int):
    """An integer with leading zeros, which may be a month or a postal code."""

    digits: str

    def __new__(cls, digits: str) -> Self:
        integer = super().__new__(cls, digits)
        integer.digits = digits
        return integer


@dataclass
class _Bracket:
    """An open bracket, and the separators directly inside it."""

    closer: str
    token_index: int
    has_colon: bool = False
    has_comma: bool = False


def _convert_escape(match: re.Match[str]) -> str:
    text = match[0]
    if text == "\\'":
        return "'"
    is_valid = len(text) == 6 or (len(text) == 2 and text[1] in '"\\/bfnrt')
    return text if is_valid else "\\" + text  # escapes a quote or a literal backslash


def _convert_string(token: re.Match[str]) -> str:
    quoted = token["string"]
    content = quoted[1:].removesuffix(quoted[0]) if quoted else token["long_string"]
    if token["prefix"]:
        return json.dumps(content)
    return '"' + replace_surrogate_escapes(_ESCAPE_OR_QUOTE.sub(_convert_escape, content)) + '"'


def _convert_token(token: re.Match[str]) -> str:
    if token["string"] or token["triple"]:
        return _convert_string(token)
    if token["number"]:
        return "0"  # a placeholder, since JSON lacks many of Python's number formats
    if token["incomplete"]:
        return json.dumps(INCOMPLETE)
    if token["verbatim"] is not None:
        return json.dumps(token["verbatim"])
    if token["key"]:
        return json.dumps(token["key"].rstrip())
    return token["punctuation"] or _PYTHON_LITERALS.get(token["scalar"], token["scalar"])


def _parse_number(text: str) -> int | float:
    if re.fullmatch(r"0\d+", text):
        return PaddedInteger(text)
    if re.fullmatch(r"[-+]?[\d_]+", text):
        return int(text)
    if re.match(r"[-+]?0[box]", text):
        return int(text, 0)
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is too large")
    return number


def _close_bracket(tokens: list[str], bracket: _Bracket, is_explicit: bool) -> None:
    """Close `bracket`. A tuple or a set becomes a list, and `(value)` becomes the value."""
    if is_explicit and tokens[-1] == ",":
        tokens.pop()
    is_empty = len(tokens) == bracket.token_index + 1
    if bracket.closer == "}" and (bracket.has_colon or is_empty or not is_explicit):
        opener, closer = "{", "}"
    elif bracket.closer == ")" and is_explicit and not (bracket.has_comma or is_empty):
        opener, closer = "", ""
    else:
        opener, closer = "[", "]"
    tokens[bracket.token_index] = opener
    tokens.append(closer)


def parse_value(text: str, start: int, is_truncated: bool) -> tuple[Any, int]:
    """Return the value at `start` and its end offset, or raise ValueError.

    Missing closing brackets are inferred, but not at the end of a `text` that `is_truncated`,
    unless it ends with INCOMPLETE. That sentinel stays in the last string, or replaces a missing
    value.
    """
    tokens, numbers, brackets, end = list[str](), list[str](), list[_Bracket](), start
    while (brackets or not tokens) and (token := _TOKEN.match(text, end)):
        end, json_token = token.end(), _convert_token(token)
        if brackets and json_token == brackets[-1].closer:
            _close_bracket(tokens, brackets.pop(), is_explicit=True)
            continue
        if json_token in _CLOSERS:
            brackets.append(_Bracket(_CLOSERS[json_token], len(tokens)))
            if len(brackets) > _MAX_DEPTH:
                raise ValueError(f"the value is nested more than {_MAX_DEPTH} levels deep")
        elif token["number"]:
            numbers.append(token["number"])
        elif brackets:
            brackets[-1].has_colon |= json_token == ":"
            brackets[-1].has_comma |= json_token == ","
        tokens.append(json_token)
    if brackets and not text.endswith(INCOMPLETE, start, end):
        trailer = _AFTER_VALUE.match(text, end)
        if not trailer or tokens[-1] in _CLOSERS or (is_truncated and not trailer[0].strip()):
            raise ValueError("the value is unfinished")
    for bracket in reversed(brackets):
        _close_bracket(tokens, bracket, is_explicit=False)
    values = map(_parse_number, numbers)
    return json.loads(" ".join(tokens), strict=False, parse_int=lambda _: next(values)), end


def loads(text: str) -> Any:
    """Parse a `text` that is exactly one value."""
    value, end = parse_value(text, 0, is_truncated=True)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value
