"""Validate a call's arguments against its tool's schema, in the matcher process.

A grammar constrains a call only after a marker, and a model may generate one without it.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators  # type: ignore[import-untyped]
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

_STANDARD = Draft202012Validator.VALIDATORS
_BYTE_TOKENIZER = LLTokenizer("byte")
Errors = Iterator[ValidationError]


def _check_string(keyword: str, validator: Any, value: str, instance: Any, schema: Any) -> Errors:
    """Check with llguidance, so that patterns and formats mean what they do in a grammar."""
    if isinstance(instance, str):
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", keyword: value})
        matcher = LLMatcher(_BYTE_TOKENIZER, grammar, log_level=0)
        matcher.consume_tokens([*json.dumps(instance, ensure_ascii=False).encode()])
        if not matcher.is_accepting():
            yield ValidationError(f"the string does not match its {keyword}")


def _check_multiple(validator: Any, divisor: float, instance: Any, schema: Any) -> Errors:
    """Check in decimal: in binary floating point, 19.99 is not a multiple of 0.01."""
    if validator.is_type(instance, "number") and Decimal(str(instance)) % Decimal(str(divisor)):
        yield ValidationError(f"the number is not a multiple of {divisor}")


def _check_items(validator: Any, items: Any, instance: Any, schema: Any) -> Errors:
    """Accept a list of schemas, which is draft 7's form of `prefixItems`."""
    keyword = "prefixItems" if isinstance(items, list) else "items"
    return _STANDARD[keyword](validator, items, instance, schema)


def _check_type(validator: Any, types: Any, instance: Any, schema: Any) -> Errors:
    if not (instance is None and schema.get("nullable") is True):  # OpenAPI's keyword
        yield from _STANDARD["type"](validator, types, instance, schema)


_Validator = validators.extend(
    Draft202012Validator,
    {
        "pattern": partial(_check_string, "pattern"),
        "format": partial(_check_string, "format"),
        "multipleOf": _check_multiple,
        "items": _check_items,
        "type": _check_type,
    },
)


def validate_arguments(schema: dict[str, Any], arguments: Any) -> bool:
    # `$schema` would select a stock validator, and the default registry would fetch remote `$ref`s.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    try:
        return _Validator(schema, registry=Registry()).is_valid(arguments)
    except MemoryError:
        raise  # the parent retries in a new process
    except Exception:  # a malformed schema can raise any exception
        return False
