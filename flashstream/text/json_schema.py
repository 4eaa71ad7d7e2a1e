"""Resolve a JSON schema's references and combinators into plain alternatives."""

from itertools import product
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
NUMBER_TYPES = {"integer", "number"}
_MAX_STEPS = 16384  # references can make a small schema expand exponentially
_MAX_DEPTH = 64
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_IMPLIED_TYPES = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "object": {"properties"},
    "array": {"items"},
}


def to_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def get_properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def get_type_name(value: Any) -> str:
    """Return the JSON type of `value`."""
    names = (name for python_type, name in _TYPE_NAMES.items() if isinstance(value, python_type))
    return next(names, "null" if value is None else "object")


def follow_pointer(value: Any, pointer: str) -> Any:
    """Return the part of `value` at the JSON `pointer`, or None if there is none."""
    for segment in unquote(pointer).split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, ValueError, TypeError):
            return None
    return value


def resolve_reference(reference: str, root: Schema) -> Any:
    """Return the target of a `$ref` that is a JSON pointer into `root`, or None."""
    is_local = reference == "#" or reference.startswith("#/")
    return follow_pointer(root, reference) if is_local else None


def _split_by_type(schema: Schema) -> list[Schema]:
    if "const" in schema:
        schema = {**schema, "enum": [schema["const"]]}
    declared = schema.get("type")
    types = [name for name in to_list(declared) or [declared] if isinstance(name, str)]
    types = types or [*dict.fromkeys(map(get_type_name, to_list(schema.get("enum"))))]
    nullable = [{"type": "null"}] if types and schema.get("nullable") is True else []
    untyped = {key: value for key, value in schema.items() if key != "type"}
    return [{**schema, "type": name} for name in types] + nullable or [untyped]


def _intersect_schemas(left: Schema, right: Schema) -> Schema | None:
    """Return a schema for the values that match both, or None if their types conflict."""
    merged, common_keys = left | right, left.keys() & right.keys()
    types = {schema["type"] for schema in (left, right) if "type" in schema}
    if types == NUMBER_TYPES:
        merged["type"] = "integer"
    elif len(types) > 1:
        return None
    if "enum" in common_keys:
        merged["enum"] = [item for item in to_list(left["enum"]) if item in to_list(right["enum"])]
    if "properties" in common_keys:
        first, second = get_properties(left), get_properties(right)
        shared = {key: {"allOf": [first[key], second[key]]} for key in first if key in second}
        merged["properties"] = first | second | shared
    if "required" in common_keys:
        merged["required"] = to_list(left["required"]) + to_list(right["required"])
    return merged


def expand_alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Expand `schema` into alternatives that each have at most one type and no combinators."""
    steps = iter(range(_MAX_STEPS))

    def expand_schema(schema: Any, depth: int) -> list[Schema]:
        if schema is False or depth > _MAX_DEPTH or next(steps, None) is None:
            return []
        if not isinstance(schema, dict):
            return [{}]
        conjuncts = list(to_list(schema.get("allOf")))
        if isinstance(reference := schema.get("$ref"), str):
            conjuncts.append(resolve_reference(reference, root))
        factors = [expand_schema(conjunct, depth + 1) for conjunct in conjuncts]
        for keyword in ("anyOf", "oneOf"):
            if branches := to_list(schema.get(keyword)):
                expansions = (expand_schema(branch, depth + 1) for branch in branches)
                factors.append([option for expansion in expansions for option in expansion])
        options = _split_by_type({key: schema[key] for key in schema if key not in _COMBINATORS})
        for factor in factors:
            pairs = zip(product(options, factor), steps, strict=False)
            intersections = (_intersect_schemas(*pair) for pair, _ in pairs)
            options = [option for option in intersections if option is not None]
        return options

    return expand_schema(schema, 0)


def infer_type(option: Schema) -> str | None:
    """Return the type that the expanded alternative `option` declares, or its keywords imply."""
    implied = (name for name, keywords in _IMPLIED_TYPES.items() if keywords & option.keys())
    return option.get("type") or next(implied, None)


def is_plain_string(option: Schema) -> bool:
    return infer_type(option) == "string" and "format" not in option
