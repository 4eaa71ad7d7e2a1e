"""The grammars of arguments in Gemma's or Python's literal syntax.

Their parser also accepts JSON, so a value with a constraint that only llguidance implements is
generated as JSON.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from flashstream.grammar import argument_schemas as schemas
from flashstream.grammar.argument_schemas import PYTHON_LITERALS, ObjectMember, list_enum_strings
from flashstream.grammar.lark import LarkBuilder, join_alternatives, quote_literal, quote_regex
from flashstream.text.json_schema import Schema, expand_alternatives, infer_type
from flashstream.text.markers import GEMMA_QUOTE
from flashstream.text.tool_calls.syntax import format_gemma_value, format_key

_MAX_DEPTH = 8  # bounds the expansion of a recursive schema; deeper values are JSON
_JSON_ONLY_KEYWORDS = {
    *("format", "not", "if", "prefixItems", "uniqueItems", "contains", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_ANY_TYPE = [{"type": name} for name in ("string", "number", "boolean", "null", "array", "object")]
_ANY_KEY = quote_regex(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_SINGLE_QUOTED = quote_regex(r"""'([^'\\]|\\['"\\nrt])*'""")


def _build_member_list(
    lark: LarkBuilder,
    members: Sequence[ObjectMember],
    key_separator: str,
    comma: str,
    build_value: Callable[[Any], str],
) -> str:
    """Match `members` in order, separated by `comma`. Optional members may be omitted."""
    # Both match the current member and all later ones: with no leading comma, and with one.
    head = tail = '""'
    for member in reversed(members):
        key = _ANY_KEY if member.name is None else quote_literal(format_key(member.name))
        pair = lark.add_rule(f"{key} {quote_literal(key_separator)} {build_value(member.schema)}")
        next_tail, tail = tail, lark.add_rule(f"({comma} {pair}){member.quantifier} {tail}")
        present = f"{pair} {tail if member.name is None else next_tail}"
        head = lark.add_rule(present if member.is_required else f"{present} | {head}")
    return head


class _GemmaArguments:
    def __init__(self, lark: LarkBuilder, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._rules: dict[tuple[str, int], str] = {}

    def build_object(self, schema: Schema, depth: int = 0) -> str:
        """Match the members in sorted order, as the template renders definitions and calls."""
        members = schemas.list_members(schema)
        members.sort(key=lambda member: (member.name or "").lower())
        build_value = partial(self._build_value, depth=depth + 1)
        return f'"{{" {_build_member_list(self._lark, members, ":", '","', build_value)} "}}"'

    def _build_array(self, schema: Schema, depth: int) -> str | None:
        min_count, max_count = schema.get("minItems", 0), schema.get("maxItems")
        if type(min_count) is not int or not isinstance(items := schema.get("items", {}), dict):
            return None
        if max_count is not None and (type(max_count) is not int or max_count < max(min_count, 1)):
            return None
        item = self._build_value(items, depth + 1)
        bounds = f"{max(min_count - 1, 0)},{'' if max_count is None else max_count - 1}"
        later_items = "" if max_count == 1 else f'("," {item}){{{bounds}}}'
        return f'"[" ({item} {later_items}){"" if min_count else "?"} "]"'

    def _build_native_value(self, schema: Schema, depth: int) -> str | None:
        """Match `schema` in Gemma's syntax, or return None if the value must be JSON."""
        lark, type_name = self._lark, infer_type(schema)
        if _JSON_ONLY_KEYWORDS & schema.keys() or depth > _MAX_DEPTH:
            return None
        if "enum" in schema:
            texts = [format_gemma_value(value) for value in list_enum_strings(schema)]
            is_native = type_name == "string" and texts
            return join_alternatives(map(lark.match_marker, texts)) if is_native else None
        if type_name == "string":
            content = schemas.build_bare_string(lark, schema, GEMMA_QUOTE)
            return f"{lark.match_marker(GEMMA_QUOTE)} {content}"
        if type_name == "null":  # older templates render Python's None
            return '("null" | "None")'
        if type_name == "object":
            return self.build_object(schema, depth)
        return self._build_array(schema, depth) if type_name == "array" else None

    def _build_alternatives(self, schema: Any, depth: int) -> str:
        options = [
            {**type_schema, **option}
            for option in expand_alternatives(schema, self._root)
            for type_schema in ([{}] if infer_type(option) else _ANY_TYPE)
        ]
        natives = [self._build_native_value(option, depth) for option in options]
        as_json = [option for option, native in zip(options, natives, strict=True) if not native]
        # The lexer cannot backtrack, so it cannot choose between JSON's brackets and Gemma's.
        if any(infer_type(option) in ("array", "object") for option in as_json):
            natives, as_json = [], options
        values = [*filter(None, natives)]
        if as_json:
            values.append(schemas.build_json_value(self._lark, as_json, self._root))
        return self._lark.add_alternatives(schemas.require_values(values))

    def _build_value(self, schema: Any, depth: int) -> str:
        key = (json.dumps(schema), depth)
        if key not in self._rules:
            self._rules[key] = self._build_alternatives(schema, depth)
        return self._rules[key]


def build_gemma_arguments(lark: LarkBuilder, schema: Schema) -> str:
    build_object = _GemmaArguments(lark, schema).build_object
    return lark.add_alternatives(map(build_object, schemas.list_object_schemas(schema)))


def _list_python_literals(schema: Schema) -> list[str]:
    """List expressions for the Python literals that match `schema` and are not valid JSON."""
    type_name = infer_type(schema)
    if "enum" in schema:
        values = list_enum_strings(schema) if type_name == "string" else []
        return [quote_literal(repr(value)) for value in values if value.isprintable()]
    names = [name for name in PYTHON_LITERALS if type_name in (name, None)]
    literals = [quote_literal(text) for name in names for text in PYTHON_LITERALS[name]]
    is_constrained = schema.keys() & {"pattern", "minLength", "maxLength", *_JSON_ONLY_KEYWORDS}
    if type_name in ("string", None) and not is_constrained:
        literals.append(_SINGLE_QUOTED)
    return literals


def build_python_arguments(lark: LarkBuilder, root: Schema) -> str:
    def build_value(schema: Any) -> str:
        options = schemas.require_values(expand_alternatives(schema, root))
        literals = [literal for option in options for literal in _list_python_literals(option)]
        return lark.add_alternatives([schemas.build_json_value(lark, options, root), *literals])

    member_lists = (
        _build_member_list(lark, schemas.list_members(schema), "=", '"," " "?', build_value)
        for schema in schemas.list_object_schemas(root)
    )
    return lark.add_rule(f'"(" {join_alternatives(member_lists)} ")"')
