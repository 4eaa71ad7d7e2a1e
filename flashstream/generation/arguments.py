"""Validate the arguments of the Python API. Each error names the parameter."""

import operator
import os
import reprlib
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from flashstream.errors import FlashStreamError

_TYPE_NAMES = {Integral: "an integer", Real: "a number", str: "a string", bool: "True or False"}
_SIZE = (str | int, "a size such as '900M', or an integer")
_PATH = (str | os.PathLike, "a string or a path")
_LOAD_ARGUMENT_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("memory", "vram", "prompt_cache_size"), _SIZE),
    **dict.fromkeys(("context", "threads", "sequences"), (Integral, "")),
    "prompt_cache": _PATH,
    "max_kl": (Real, ""),
}


def _create_error(name: str, value: object, expected: str) -> FlashStreamError:
    return FlashStreamError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def require_type(name: str, value: object, expected_type: Any, description: str = "") -> None:
    if not isinstance(value, expected_type):
        raise _create_error(name, value, description or _TYPE_NAMES[expected_type])


def validate_load_arguments(store: object, **options: object) -> None:
    require_type("store", store, *_PATH)
    for name, expected in _LOAD_ARGUMENT_TYPES.items():
        if options.get(name) is not None:
            require_type(name, options[name], *expected)


def validate_messages(messages: Any) -> None:
    require_type("messages", messages, Sequence, "a string, or one list of messages")
    if not messages:
        raise FlashStreamError("messages is empty")
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        require_type(name, message, Mapping, "a mapping with a role and content")
        require_type(f"{name}['role']", message.get("role"), str)
        if (content := message.get("content")) is not None:
            require_type(f"{name}['content']", content, str | list, "a string, or a list of parts")


def convert_token_ids(name: str, value: Any, vocabulary_size: int) -> list[int]:
    """`value` may be any flat sequence of integers, such as an array or a tensor."""
    token_ids = None
    if isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Set):
        with suppress(TypeError):
            token_ids = list(map(operator.index, value))
    if token_ids is None:
        alternative = "one string, or " if name == "prompt" else ""
        raise _create_error(name, value, f"{alternative}one flat list of integer token ids")
    if not token_ids:
        raise FlashStreamError(f"{name} is empty")
    for token_id in token_ids:
        if not 0 <= token_id < vocabulary_size:
            raise FlashStreamError(
                f"token {token_id} in {name} is outside the vocabulary of {vocabulary_size:,}"
            )
    return token_ids
