"""The grammar of arguments that are each enclosed in tags, with unquoted strings."""

from collections.abc import Iterable

from flashstream.grammar import argument_schemas as schemas
from flashstream.grammar.argument_schemas import PYTHON_LITERALS, ObjectMember, list_enum_strings
from flashstream.grammar.lark import LarkBuilder, join_alternatives, quote_literal, quote_regex
from flashstream.text.json_schema import Schema, expand_alternatives, infer_type, is_plain_string
from flashstream.text.tool_calls.syntax import KEY, ParameterTags


class _TaggedArguments:
    """Each value expression includes its closing tag."""

    def __init__(self, lark: LarkBuilder, root: Schema, tags: ParameterTags) -> None:
        self._lark, self._root, self._tags = lark, root, tags
        self._any_text = lark.match_until(tags.closer)

    def _build_literals(self, texts: Iterable[str]) -> list[str]:
        return [self._lark.match_marker(text + self._tags.closer) for text in texts]

    def _build_strings(self, options: list[Schema]) -> list[str]:
        lark, closer = self._lark, self._tags.closer
        non_enums = [option for option in options if "enum" not in option]
        strings = [schemas.build_bare_string(lark, option, closer) for option in non_enums]
        enum_values = (value for option in options for value in list_enum_strings(option))
        return strings + self._build_literals(enum_values)

    def _build_non_strings(self, options: list[Schema]) -> list[str]:
        if not options:
            return []
        types = [option.get("type", "") for option in options if "enum" not in option]
        literals = (text for name in types for text in PYTHON_LITERALS.get(name, ()))
        value = schemas.build_json_value(self._lark, options, self._root)
        closer = self._lark.match_marker(self._tags.closer)
        return [*self._build_literals(literals), f"{value} {closer}"]

    def _build_opener(self, opener: str, name: str | None) -> str:
        if name is not None:
            return self._lark.match_marker(opener.replace(KEY, name))
        prefix, _, suffix = opener.partition(KEY)
        key = quote_regex(f"[^{suffix[0]}\n]{{1,128}}")
        return f"{self._lark.match_marker(prefix)} {key} {self._lark.match_marker(suffix)}"

    def _build_parameter(self, member: ObjectMember) -> str:
        tags, options = self._tags, expand_alternatives(member.schema, self._root)
        non_strings = [option for option in options if not is_plain_string(option)]
        values = self._build_strings([*filter(is_plain_string, options)])
        if self._any_text in values or None in map(infer_type, options):
            values = [self._any_text]
        values_by_opener = {tags.opener: values}
        if tags.json_opener:
            values_by_opener[tags.json_opener] = self._build_non_strings(non_strings)
        elif self._any_text not in values:  # which would already match every other value
            values += self._build_non_strings(non_strings)
        forms = [
            f"{self._build_opener(opener, member.name)} {join_alternatives(expressions)}"
            for opener, expressions in values_by_opener.items()
            if expressions
        ]
        body = f"{join_alternatives(schemas.require_values(forms))} {quote_literal(tags.separator)}"
        return self._lark.add_rule(body) + member.quantifier

    def build_parameters(self, schema: Schema) -> str:
        return " ".join(map(self._build_parameter, schemas.list_members(schema))) or '""'


def build_tagged_arguments(lark: LarkBuilder, schema: Schema, tags: ParameterTags) -> str:
    build_parameters = _TaggedArguments(lark, schema, tags).build_parameters
    return lark.add_alternatives(map(build_parameters, schemas.list_object_schemas(schema)))
