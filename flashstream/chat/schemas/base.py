"""The base classes, field types and parser that every protocol's request shares."""

import math
import sys
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from flashstream.chat.schemas.ignored_parameters import IgnoredParameters, remove_ignored
from flashstream.chat.schemas.validation_errors import convert_validation_error
from flashstream.errors import RequestError
from flashstream.text.surrogates import replace_surrogate_escapes, replace_surrogates
from flashstream.text.tool_calls.syntax import TOOL_NAME

CUSTOM_INPUT = "input"  # the one argument of a custom tool, which takes free text
MAX_TOOL_NAME_LENGTH = 128
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$", max_length=MAX_TOOL_NAME_LENGTH)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_VACUOUS_BOUNDS = {
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), math.inf),
    **dict.fromkeys(("minimum", "exclusiveMinimum"), -math.inf),
}


def _make_finite(value: Any) -> Any:
    """Rewrite a schema in place so that it can be serialized: 1e999 is parsed as infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    if isinstance(value, list):
        value[:] = map(_make_finite, value)
    elif isinstance(value, dict):
        for key, member in [*value.items()]:
            if key in _VACUOUS_BOUNDS and member == _VACUOUS_BOUNDS[key]:
                del value[key]
            else:
                value[key] = _make_finite(member)
    return value


SchemaObject = Annotated[dict[str, Any], BeforeValidator(_make_finite)]


class StrictModel(BaseModel):
    """Rejects each unknown field by name, unless `ignored` lists it."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[IgnoredParameters] = {}

    @model_validator(mode="before")
    @classmethod
    def _remove_ignored(cls, values: Any) -> Any:
        return remove_ignored(cls.ignored, values) if isinstance(values, dict) else values


class LenientModel(StrictModel):
    """Ignores unknown fields, which client libraries add to the objects that they send back."""

    model_config = ConfigDict(extra="ignore")


def parse_body[T: BaseModel](model_class: type[T], body: bytes) -> T:
    try:
        text = body.decode("utf-8-sig", "surrogatepass")
        values = from_json(replace_surrogate_escapes(replace_surrogates(text)))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    del text
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        raise convert_validation_error(error, values) from None
