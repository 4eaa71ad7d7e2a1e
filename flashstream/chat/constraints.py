"""The grammar and the call validator of a reply. Only tools and schemas need this module."""

import hashlib

from flashstream.chat.request import NO_PARAMETERS, ChatPrompt
from flashstream.grammar.matcher import GrammarBackend
from flashstream.grammar.reply_grammar import ReplyConstraints, ToolSpec, build_reply_grammar
from flashstream.text.codec import TextCodec
from flashstream.text.tool_calls.argument_types import Schema
from flashstream.text.tool_calls.parser import CallValidator
from flashstream.text.tool_calls.syntax import ParsedCall


def create_tool_specs(chat: ChatPrompt) -> list[ToolSpec]:
    specs = []
    for function in (tool["function"] for tool in chat.tools):
        is_strict = chat.is_call_required or function.get("strict", False)
        parameters = function.get("parameters", NO_PARAMETERS)
        specs.append(ToolSpec(function["name"], parameters, is_strict))
    return specs


def build_tools_grammar(
    chat: ChatPrompt, answer_schema: Schema | None, codec: TextCodec, prompt: str
) -> str | None:
    """Return the Lark source for a reply that may call tools, or None if it is unconstrained."""
    tools = create_tool_specs(chat)
    if answer_schema is None and not any(tool.is_strict for tool in tools):
        return None
    has_budget = chat.max_reasoning_tokens is not None
    constraints = ReplyConstraints(
        tools, chat.is_call_required, chat.allows_parallel_calls, answer_schema, has_budget
    )
    dialect = codec.get_chat_format(has_tools=True).dialect
    return build_reply_grammar(constraints, dialect, codec.special_ids, prompt)


def create_call_validator(chat: ChatPrompt, backend: GrammarBackend) -> CallValidator | None:
    """Validate strict calls that start without a marker, which the grammar does not constrain."""
    schemas = {tool.name: tool.schema for tool in create_tool_specs(chat) if tool.is_strict}
    if chat.is_call_required or not schemas:  # the grammar constrains all of a required call
        return None
    results: dict[bytes, bool] = {}  # a stream parses its finished calls repeatedly

    def validate_call(call: ParsedCall) -> bool:
        if call.name not in schemas:
            return True
        if (key := hashlib.sha256(ascii(call).encode()).digest()) not in results:
            results[key] = backend.validate_arguments(schemas[call.name], call.arguments)
        return results[key]

    return validate_call
