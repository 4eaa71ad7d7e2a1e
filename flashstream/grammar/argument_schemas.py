"""Schema analysis and value rules that the tagged and the literal argument grammars share."""

import re
from typing import Any, NamedTuple

from flashstream.errors import RequestError
from flashstream.grammar.lark import LarkBuilder, quote_regex
from flashstream.text import json_schema
from flashstream.text.json_schema import Schema, expand_alternatives, infer_type, to_list

# These classes match only ASCII in a JSON schema, but all of Unicode in Lark.
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
PYTHON_LITERALS = {"boolean": ("True", "False"), "null": ("None",)}  # as templates render them


class ObjectMember(NamedTuple):
    name: str | None  # None means any number of members, with any names
    schema: Any
    is_required: bool

    @property
    def quantifier(self) -> str:
        return "*" if self.name is None else "" if self.is_required else "?"


def relocate_references(schema: Any, root: Schema, definitions: Schema) -> Any:
    """Copy `schema`, a part of `root`, and add the targets of its `$ref`s to `definitions`."""
    if isinstance(schema, list):
        return [relocate_references(item, root, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {
        key: relocate_references(value, root, definitions)
        for key, value in schema.items()
        if schema is not root or key not in ("$defs", "definitions")
    }
    if isinstance(reference := schema.get("$ref"), str):
        if (target := json_schema.resolve_reference(reference, root)) is None:
            raise RequestError(f"the schema's $ref {reference!r:.200} has no target", "tools")
        name = f"part{id(target)}"
        if name not in definitions:
            definitions[name] = {}  # a placeholder, which terminates recursive references
            definitions[name] = relocate_references(target, root, definitions)
        copy["$ref"] = f"#/$defs/{name}"
    return copy


def list_object_schemas(schema: Schema) -> list[Schema]:
    options = expand_alternatives(schema, schema)
    if not (objects := [option for option in options if infer_type(option) in ("object", None)]):
        raise RequestError("a tool's parameters schema must describe an object", "tools")
    return objects


def list_members(schema: Schema) -> list[ObjectMember]:
    """List the members of the object `schema`, in declaration order."""
    properties, required = json_schema.get_properties(schema), to_list(schema.get("required"))
    extra = schema.get("additionalProperties", True)
    undeclared = [name for name in required if isinstance(name, str) and name not in properties]
    members = [
        ObjectMember(name, member_schema, name in required)
        for name, member_schema in (properties | dict.fromkeys(undeclared, extra)).items()
        if member_schema is not False
    ]
    return members if members or extra is False else [ObjectMember(None, extra, False)]


def list_enum_strings(schema: Schema) -> list[str]:
    return [value for value in to_list(schema.get("enum")) if isinstance(value, str)]


def require_values[Value](values: list[Value]) -> list[Value]:
    if not values:
        raise RequestError("the schema has a parameter that no value satisfies", "tools")
    return values


def build_json_value(lark: LarkBuilder, options: list[Schema], root: Schema) -> str:
    definitions: Schema = {}
    relocated = relocate_references(options, root, definitions)
    return lark.add_json_rule({"anyOf": relocated, "$defs": definitions})


def build_bare_string(lark: LarkBuilder, schema: Schema, closer: str) -> str:
    """Match an unquoted string that satisfies `schema`, followed by `closer`."""
    min_length, max_length = schema.get("minLength", 0), schema.get("maxLength", "")
    regex = schema.get("pattern")
    if (min_length, max_length, regex) == (0, "", None):
        return lark.match_until(closer)
    if type(min_length) is not int or not (type(max_length) is int or max_length == ""):
        raise RequestError("the schema's minLength and maxLength must be integers", "tools")
    contains_closer = quote_regex(f"(?s:.*){closer.replace('|', '[|]')}(?s:.*)")
    conditions = [quote_regex(f"(?s:.{{{min_length},{max_length}}})"), f"~{contains_closer}"]
    if isinstance(regex, str):
        regex = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), regex)
        # A schema's pattern matches anywhere in the string unless it is anchored.
        prefix = "" if regex.startswith("^") else "(?s:.*)"
        suffix = "" if regex.endswith("$") else "(?s:.*)"
        unanchored = regex.removeprefix("^").removesuffix("$")
        conditions.append(quote_regex(f"{prefix}({unanchored}){suffix}"))
    return lark.match_until(closer, f"({' & '.join(conditions)})")
