"""Limits on a JSON schema's depth and size, and on the cost of compiling it."""

from typing import Any
from urllib.parse import urldefrag

from flashstream.errors import RequestError
from flashstream.text.json_schema import follow_pointer

MAX_DEPTH = 128  # of nested objects and arrays; a reference adds one level
MAX_VALUES = 50_000  # a reference's target counts once for each use
MAX_COMPILE_BYTES, COMPILE_TIMEOUT_S = 32 << 20, 10  # to compile and match one grammar


class _SchemaWalker:
    """Traverses a schema as a compiler would expand it, and raises at the first limit."""

    def __init__(self, root: Any, param: str) -> None:
        self._root, self._param = root, param
        self._schemas_by_name: dict[str, Any] = {}  # by `$id` or `$anchor`
        self._ancestor_ids: set[int] = set()
        self._value_count = 0

    def _resolve_reference(self, reference: str) -> Any:
        document, fragment = urldefrag(reference)
        if fragment and not fragment.startswith("/"):
            return self._schemas_by_name.get(f"#{fragment}")
        base = self._schemas_by_name.get(document.rpartition("/")[2]) if document else self._root
        return follow_pointer(base, fragment)

    def _list_members(self, schema: dict[str, Any], expand: bool) -> list[Any]:
        if type(name := schema.get("$id", schema.get("id"))) is str:
            self._schemas_by_name[name.rpartition("/")[2]] = schema
        if type(name := schema.get("$anchor")) is str:
            self._schemas_by_name[f"#{name}"] = schema
        # With `expand`, a definition counts where it is referenced.
        skipped_keys = ("$defs", "definitions") if expand else ()
        members = [value for key, value in schema.items() if key not in skipped_keys]
        if expand and type(reference := schema.get("$ref")) is str:
            members.append(self._resolve_reference(reference))
        return members

    def check_limits(self, expand: bool) -> None:
        self._value_count = 0
        self._visit_value(self._root, 1, expand)

    def _visit_value(self, value: Any, depth: int, expand: bool) -> None:
        self._value_count += 1
        if depth > MAX_DEPTH:
            message = f"the schema nests more than {MAX_DEPTH} levels deep"
            raise RequestError(f"{message}, with its references expanded", self._param)
        if self._value_count > MAX_VALUES:
            message = f"the schema has more than {MAX_VALUES:,} values"
            raise RequestError(f"{message}, with its references expanded", self._param)
        if type(value) not in (dict, list) or id(value) in self._ancestor_ids:
            return  # a recursive schema is expanded once
        self._ancestor_ids.add(id(value))
        for child in self._list_members(value, expand) if type(value) is dict else value:
            self._visit_value(child, depth + 1, expand)
        self._ancestor_ids.remove(id(value))


def check_schema(schema: Any, param: str) -> None:
    """Raise RequestError for `param` if `schema` exceeds a limit, as written or as expanded."""
    walker = _SchemaWalker(schema, param)
    walker.check_limits(expand=False)
    try:
        walker.check_limits(expand=True)
    except ValueError as error:
        raise RequestError(f"the schema has an invalid $ref: {error}", param) from None
