"""Infer the types of a call's arguments from the schema, for models that do not quote strings."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from flashstream.text import json_schema
from flashstream.text.json_schema import NUMBER_TYPES, Schema, expand_alternatives, infer_type
from flashstream.text.markers import INCOMPLETE
from flashstream.text.tool_calls import lenient_json

_JSON_PREFIX = re.compile(rf"""\s*(?:[\[({{"'<]|(?:[-+.\d][\w.+-]*|\w{{0,5}}){INCOMPLETE})""")
# Python's tuples, sets and signs are also ordinary text, so only a schema makes them values.
_AMBIGUOUS_LITERAL = re.compile(r"\s*(?:[(+.]|\{[^:]+\Z)")


def _get_member_schemas(name: str, parent: Schema) -> list[Any]:
    if name in (properties := json_schema.get_properties(parent)):
        return [properties[name]]
    # Matching a client's pattern could take unbounded time, so every pattern is assumed to match.
    patterns = parent.get("patternProperties")
    schemas = list(patterns.values()) if isinstance(patterns, dict) else []
    additional = parent.get("additionalProperties")
    return [*schemas, additional] if isinstance(additional, dict) else schemas


def _matches_schema(value: Any, option: Schema) -> bool:
    if "enum" in option and value not in json_schema.to_list(option["enum"]):
        return False
    actual, expected = json_schema.get_type_name(value), infer_type(option)
    return actual == expected or {actual, expected} == NUMBER_TYPES


def restore_padded_strings(arguments: dict[str, Any], root: Schema) -> dict[str, Any]:
    """Keep the digits of an integer such as 07030 where the schema allows only a string."""

    def restore_value(value: Any, get_schemas: Callable[[], list[Any]]) -> Any:
        get_options = cache(lambda: expand_alternatives({"anyOf": get_schemas()}, root))

        def get_children(key: str | None) -> list[Any]:
            if key is None:
                return [option.get("items") for option in get_options()]
            return [child for option in get_options() for child in _get_member_schemas(key, option)]

        if isinstance(value, dict):
            return {key: restore_value(value[key], partial(get_children, key)) for key in value}
        if isinstance(value, list):
            return [restore_value(item, partial(get_children, None)) for item in value]
        if not isinstance(value, lenient_json.PaddedInteger):
            return value
        types = {*map(infer_type, get_options())}
        return value.digits if "string" in types and not types & NUMBER_TYPES else int(value)

    return restore_value(arguments, lambda: [root])


class ParameterSchema:
    """The schema of one tool's parameters."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._options = schema, expand_alternatives(schema, schema)
        self.names = set[str]().union(*map(json_schema.get_properties, self._options))

    def parse_argument(self, name: str, text: str) -> Any:
        """Convert the unquoted `text` of parameter `name`. Return INCOMPLETE if undecidable yet."""
        schemas = [child for option in self._options for child in _get_member_schemas(name, option)]
        options = expand_alternatives({"anyOf": schemas}, self._root)
        is_always_string = all(map(json_schema.is_plain_string, options))
        try:
            value = lenient_json.loads(text)
        except ValueError:
            is_undecided = text.endswith(INCOMPLETE) and _JSON_PREFIX.match(text)
            return INCOMPLETE if is_undecided and not is_always_string else text
        matches = [option for option in options if _matches_schema(value, option)]
        allows_text = any(_matches_schema(text, option) for option in options)
        if isinstance(value, str):  # the quotes belong to the value, unless the schema forbids them
            should_unquote = any("format" in option or not allows_text for option in matches)
            return value if should_unquote else text
        if _AMBIGUOUS_LITERAL.match(text) and value != {} and not is_always_string:
            if text.endswith(INCOMPLETE):
                return INCOMPLETE
            return value if matches and not allows_text else text
        if allows_text:
            return value if matches and isinstance(value, list | dict | None) else text
        if matches:
            return value
        # With no declared type, keep numbers such as 3.10 or 1e3, which do not round-trip, as text.
        is_number = re.match(r"\s*-?\d", text)
        return text if is_number and json.dumps(value) != text.strip() else value
