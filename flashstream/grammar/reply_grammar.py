"""The Lark grammar of a reply that may call tools in the model's own call form."""

from collections.abc import Sequence
from dataclasses import dataclass

from flashstream.grammar.argument_schemas import relocate_references
from flashstream.grammar.lark import (
    ANY_TEXT,
    SPACE,
    LarkBuilder,
    build_json_expression,
    join_alternatives,
    quote_literal,
    quote_regex,
)
from flashstream.grammar.syntax_grammar import build_syntax_calls
from flashstream.grammar.tagged_arguments import build_tagged_arguments
from flashstream.text import markers as m
from flashstream.text.dialects import CallForm, Dialect
from flashstream.text.json_schema import Schema
from flashstream.text.tool_calls.syntax import MUSE, QWEN_TAGS

_ARGUMENTS_KEY = '"(arguments|parameters)"'
_CALL_ID = "[A-Za-z0-9]{1,9}"
_INTERCHANGEABLE_OPENERS = (m.TOOL_CALL, m.GRANITE_CALLS, m.MISTRAL_CALLS, m.PYTHON_TAG)


@dataclass(frozen=True)
class ToolSpec:
    """A tool that the model may call."""

    name: str
    parameters: Schema
    is_strict: bool  # if False, the arguments may be any object

    @property
    def schema(self) -> Schema:
        return {"type": "object", **self.parameters} if self.is_strict else {"type": "object"}

    @property
    def name_pattern(self) -> str:
        return self.name.replace(".", r"\.")


@dataclass(frozen=True)
class ReplyConstraints:
    tools: Sequence[ToolSpec]
    is_call_required: bool  # the reply is exactly one call
    allows_parallel_calls: bool
    answer_schema: Schema | None  # for an answer that is not a call
    has_reasoning_budget: bool  # the reasoning's closer must then be allowed at any token


def build_answer_grammar(schema: Schema) -> str:
    return f"start: {build_json_expression(schema, 'response_format')}"


def build_reply_grammar(
    constraints: ReplyConstraints, dialect: Dialect, special_ids: dict[int, str], prompt: str
) -> str:
    markers = dialect.get_markers(include_calls=True)
    lark = LarkBuilder({token: text for token, text in special_ids.items() if text in markers})
    if dialect.syntax is MUSE:
        start = _build_muse_reply(lark, constraints)
    elif dialect.call_form is CallForm.CHANNELS:
        start = _build_harmony_reply(lark, constraints)
    else:
        start = _MarkerGrammar(lark, constraints, dialect).build_reply(prompt)
    return lark.build_source(start)


def _build_muse_reply(lark: LarkBuilder, constraints: ReplyConstraints) -> str:
    """Match Muse-Glimmer's reasoning messages, then messages to the user, to tools, or to both."""
    message, opener = lark.match_marker(m.MESSAGE), MUSE.markers.opener
    tools = [(tool.name, tool.schema) for tool in constraints.tools]
    call = lark.add_alternatives(
        f"{quote_literal(f' to={name}')} {message} {lark.match_marker(opener)} "
        + build_syntax_calls(lark, MUSE, [(name, schema)], allow_multiple=False)
        for name, schema in tools
    )
    if constraints.is_call_required:
        return call
    start = f'{lark.match_marker(m.START)} "assistant"'
    text_and_start = f"{lark.match_until(m.END_OF_MESSAGE)} {start}"
    calls = call
    if constraints.allows_parallel_calls:
        calls += f" ({lark.match_marker(m.END_OF_MESSAGE)} {start} {call})*"
    if constraints.answer_schema is None:
        inline_call = f"{lark.match_until(opener)} {build_syntax_calls(lark, MUSE, tools, False)}"
        answer = f"({inline_call})* ({ANY_TEXT}? | {text_and_start} {calls})"
    else:
        answer = lark.add_json_rule(constraints.answer_schema, "response_format")
    reasoning = f"{quote_literal(m.TO_SELF)} {message} {text_and_start}"
    return f"({reasoning})* ({calls} | {quote_literal(m.TO_USER)}? {message} {answer})"


def _build_harmony_reply(lark: LarkBuilder, constraints: ReplyConstraints) -> str:
    """Match gpt-oss's reasoning messages, then an answer or one call."""
    channel, message = lark.match_marker(m.CHANNEL), lark.match_marker(m.MESSAGE)

    def build_call(tool: ToolSpec) -> str:
        recipient = quote_literal(f" to=functions.{tool.name}")
        channel_name = f'{channel} ("commentary" | "analysis")'
        content_type = f'" "? {lark.match_marker(m.CONSTRAIN)}? "json"'
        header = f"({recipient} {channel_name} | {channel_name} {recipient}) ({content_type})?"
        return f"{header} {message} {lark.add_json_rule(tool.schema)}"

    call = lark.add_alternatives(map(build_call, constraints.tools))
    if constraints.is_call_required:
        return call
    text_and_start = f'{lark.match_until(m.END)} {lark.match_marker(m.START)} "assistant"'
    reasoning = f'{channel} ("analysis" | "commentary") {message} {text_and_start}'
    answer = f"{ANY_TEXT}?"
    if constraints.answer_schema is not None:
        answer = lark.add_json_rule(constraints.answer_schema, "response_format")
    return f'({reasoning})* ({call} | {channel} "final" {message} {answer})'


class _MarkerGrammar:
    """The grammar of every other call form: free text in which a marker starts a call."""

    def __init__(self, lark: LarkBuilder, constraints: ReplyConstraints, dialect: Dialect) -> None:
        self._lark, self._constraints, self._dialect = lark, constraints, dialect
        self._form, self._tools = dialect.call_form, constraints.tools

    def _build_parameters(self, tool: ToolSpec) -> str:
        """Match what follows `<function=name>`."""
        schema = tool.parameters if tool.is_strict else {}
        return f'"\\n" {build_tagged_arguments(self._lark, schema, QWEN_TAGS)} "</function>"'

    def _build_call_body(self, tool: ToolSpec) -> str:
        lark, name = self._lark, tool.name_pattern
        if self._form is CallForm.TAGS:
            return f"{quote_literal(f'<function={tool.name}>')} {self._build_parameters(tool)}"
        arguments = lark.add_json_rule(tool.schema)
        if self._form is CallForm.NAME_FIRST:
            call_id = f"({lark.match_marker(m.CALL_ID)} {quote_regex(_CALL_ID)})?"
            return f"{quote_literal(tool.name)} {call_id} {lark.match_marker(m.ARGS)} {arguments}"
        head = rf'\{{ ?("type": ?"function", ?)?"name": ?"{name}", ?{_ARGUMENTS_KEY}: ?'
        has_id = self._dialect.call_opener == m.MISTRAL_CALLS
        tail = rf'(, ?"id": ?"{_CALL_ID}")?\}}' if has_id else r"\}"
        return f"{quote_regex(head)} {arguments} {quote_regex(tail)}"

    def _build_after_opener(self, allow_multiple: bool) -> str:
        if syntax := self._dialect.syntax:
            tools = [(tool.name, tool.schema) for tool in self._tools]
            return build_syntax_calls(self._lark, syntax, tools, allow_multiple)
        body = self._lark.add_alternatives(map(self._build_call_body, self._tools))
        if self._form is not CallForm.JSON_LIST:
            return f"{SPACE}? {body}"
        later_calls = f'({SPACE}? "," {SPACE}? {body})*' if allow_multiple else ""
        return f'{SPACE}? "[" {SPACE}? {body} {later_calls} {SPACE}? "]"'

    def _build_calls(self, allow_multiple: bool) -> str:
        lark, opener = self._lark, self._dialect.call_opener
        start = lark.match_marker(opener) if opener else f"{lark.match_marker(m.PYTHON_TAG)}?"
        call = f"{start} {self._build_after_opener(allow_multiple)}"
        if opener == m.TOOL_CALL and not self._dialect.syntax:
            call += f" {SPACE}? {lark.match_marker(m.END_TOOL_CALL)}"
        call = lark.add_rule(call)
        if not allow_multiple or self._form is CallForm.JSON_LIST:
            return call
        return f'{call} (";"? {SPACE}? {call})* {SPACE}?'

    def _build_calls_or_json(self, answer_schema: Schema) -> str:
        lark, calls = self._lark, self._build_calls(self._constraints.allows_parallel_calls)
        if self._form is not CallForm.BARE_JSON:
            return f"({calls} | {lark.add_json_rule(answer_schema, 'response_format')})"
        # The lexer cannot backtrack, so everything that starts with a brace must be one schema.
        definitions: Schema = {}
        options = [relocate_references(answer_schema, answer_schema, definitions)]
        for tool in self._tools:
            parameters = relocate_references(tool.schema, tool.schema, definitions)
            fields = {"name": {"const": tool.name}, "parameters": parameters}
            keywords = {"properties": fields, "required": [*fields], "additionalProperties": False}
            options.append({"type": "object", **keywords})
        union = lark.add_json_rule({"anyOf": options, "$defs": definitions}, "response_format")
        return f"({union} | {lark.match_marker(m.PYTHON_TAG)} {self._build_after_opener(False)})"

    def _build_unmarked_calls(self) -> list[str]:
        """Constrain a strict tool's arguments wherever they follow its name, with no opener."""
        lark, calls = self._lark, []
        for tool in (tool for tool in self._tools if tool.is_strict):
            arguments = lark.add_json_rule(tool.schema)
            regex = rf'(?s:.*)"name"\s*:\s*"{tool.name_pattern}"\s*,\s*{_ARGUMENTS_KEY}\s*:'
            head = lark.add_rule(quote_regex(regex), lazy=True)
            calls.append(f'{head} " "? {arguments} {SPACE}? "}}"')
            head = lark.match_until(f"<function={tool.name}>")
            is_tagged = self._form is CallForm.TAGS
            calls.append(f"{head} {self._build_parameters(tool) if is_tagged else arguments}")
        return calls

    def _build_free_text(self, markers: Sequence[str], calls: Sequence[str]) -> str:
        """Match any text that ends in a special token of `markers` or in one of `calls`."""
        lark = self._lark
        segments = [*map(lark.match_until, filter(lark.is_special, markers)), *calls]
        return f"{lark.add_alternatives(segments)}*" if segments else ""

    def build_reply(self, prompt: str) -> str:
        lark, constraints, dialect = self._lark, self._constraints, self._dialect
        if constraints.is_call_required:
            prefix = dialect.syntax.prefix if dialect.syntax else ""
            return f"{quote_literal(prefix)} {self._build_calls(allow_multiple=False)}"
        unmarked_calls = self._build_unmarked_calls()
        if constraints.answer_schema is None:
            openers = [dialect.call_opener] if dialect.syntax else _INTERCHANGEABLE_OPENERS
            opener = join_alternatives(map(lark.match_until, openers))
            call = f"{opener} {self._build_after_opener(constraints.allows_parallel_calls)}"
            answer = f"{self._build_free_text(m.CALL_CLOSERS, [call, *unmarked_calls])} {ANY_TEXT}?"
            # Free text may open reasoning with any known tag, and may end before closing it.
            reasoning_tags, unclosed = dialect.reasoning_tags, f" | {ANY_TEXT}?"
        else:
            answer = f"{SPACE}? {self._build_calls_or_json(constraints.answer_schema)}"
            reasoning_tags, unclosed = [*dialect.template_reasoning_tags], ""
        answer = lark.add_rule(answer)
        # Reasoning may mention a marker without making a call.
        reasoning_calls = [] if constraints.has_reasoning_budget else unmarked_calls
        reasoning = self._build_free_text(m.CALL_MARKERS, reasoning_calls)

        def build_reasoning(closer: str) -> str:
            return f"{reasoning} ({lark.match_until(closer)} {answer}{unclosed})"

        if open_tags := dialect.find_open_reasoning(prompt):
            return build_reasoning(open_tags.closer)
        with_reasoning = [
            f"{lark.match_until(tags.opener, f'{SPACE}?')} {build_reasoning(tags.closer)}"
            for tags in reasoning_tags
        ]
        return join_alternatives([answer, *with_reasoning])
