"""Reporting pydantic's errors by the path of the field that the client sent."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from flashstream.chat.schemas.ignored_parameters import UnsupportedValueError
from flashstream.errors import RequestError


def _get_client_path(details: ErrorDetails, body: Any) -> list[str]:
    """Return the error's location without pydantic's names for union members."""
    path, value, location = [], body, details["loc"]
    for index, key in enumerate(location):
        is_index = isinstance(value, list) and isinstance(key, int)
        if is_index or (isinstance(value, dict) and key in value):
            path.append(str(key))
            value = value[key]
        elif details["type"] == "missing" and index == len(location) - 1:
            path.append(str(key))
    return path


def convert_validation_error(error: ValidationError, body: Any) -> RequestError:
    errors = error.errors(include_input=False, include_url=False)
    # Each member of a union reports an error, and the deepest is of the member that was meant.
    details = max(
        (details for details in errors if details["loc"][:1] == errors[0]["loc"][:1]),
        key=lambda details: len(_get_client_path(details, body)),
    )
    param = ".".join(_get_client_path(details, body))[:200] or None
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, UnsupportedValueError):
        param = f"{param}.{cause.name}" if param else cause.name
        return RequestError(str(cause), param, code="unsupported_value")
    if details["type"] == "extra_forbidden":
        return RequestError(f"{param} is not supported", param, code="unsupported_parameter")
    reason = details["msg"].removeprefix("Value error, ")
    return RequestError(f"{param or 'the body'}: {reason}", param)
