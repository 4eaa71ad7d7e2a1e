"""The grammar of calls that a `CallSyntax` describes."""

from collections.abc import Iterable

from flashstream.grammar.lark import SPACE, LarkBuilder, quote_regex
from flashstream.grammar.literal_arguments import build_gemma_arguments, build_python_arguments
from flashstream.grammar.tagged_arguments import build_tagged_arguments
from flashstream.text.json_schema import Schema
from flashstream.text.tool_calls.syntax import INDEX, NAME, CallSyntax, Notation, ParameterTags


def _build_call(lark: LarkBuilder, syntax: CallSyntax, name: str, schema: Schema) -> str:
    if isinstance(syntax.notation, ParameterTags):
        arguments = f"{build_tagged_arguments(lark, schema, syntax.notation)} {SPACE}?"
    elif syntax.notation is Notation.GEMMA:
        arguments = build_gemma_arguments(lark, schema)
    elif syntax.notation is Notation.PYTHON:
        arguments = build_python_arguments(lark, schema)
    else:
        arguments = lark.add_json_rule(schema)
    head_parts = map(lark.match_marker, syntax.head.replace(NAME, name).split(INDEX))
    head = f" {quote_regex('[0-9]{1,6}')} ".join(head_parts)
    return f"{head} {arguments} {lark.match_marker(syntax.tail)}"


def build_syntax_calls(
    lark: LarkBuilder, syntax: CallSyntax, tools: Iterable[tuple[str, Schema]], allow_multiple: bool
) -> str:
    """Match what follows the opening marker of `syntax`, including the closing marker."""
    call = lark.add_alternatives(_build_call(lark, syntax, *tool) for tool in tools)
    later_calls = ""
    if allow_multiple and syntax.separator is not None:
        later_calls = f"({lark.match_marker(syntax.separator.strip())} {SPACE}? {call})*"
    left, right, closer = map(lark.match_marker, (*syntax.brackets, syntax.markers.closer))
    return lark.add_rule(f"{left} {call} {later_calls} {right} {closer}")
